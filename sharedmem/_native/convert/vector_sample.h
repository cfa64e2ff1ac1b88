/* A vector path's `sample`. A register has one or two halves of 16 bytes, each for eight pixels. Besides what
   vector_levels.h needs, the file that includes this defines:

   load_halves(low, high), pick_in_halves(from, picks), either(a, b)
   zip_4, zip_8(is_high, a, b)   in each half, alternate pieces of so many bytes
   first_of(pairs)               the level of the first sample in each pair of bytes
   rise_of(pairs)                the level of the second, less that */

enum { HALVES = LEVELS / 8 };

TARGETED ALWAYS_INLINE void sample_row(int components, int windows, const char *row, const int32_t *starts,
                                       const uint8_t *picks, levels weights, levels *out) {
    int registers = registers_for(components), each = windows / registers;
    levels pairs[4];
#pragma GCC unroll 8
    for (int i = 0; i < windows; i++) {
        levels window = load_halves(row + starts[2 * i], row + starts[2 * i + HALVES - 1]);
        levels picked = pick_in_halves(window, load_levels(picks + 2 * i * SHUFFLE_BYTES));
        pairs[i / each] = i % each ? either(pairs[i / each], picked) : picked;
    }
#pragma GCC unroll 3
    for (int c = 0; c < components; c++) {
        levels own = components == 1 ? pairs[0]
                     : components == 2
                         ? zip_8(c, pairs[0], pairs[1])
                         : zip_8(c % 2, zip_4(c / 2, pairs[0], pairs[1]), zip_4(c / 2, pairs[2], pairs[3]));
        out[c] = plus(first_of(own), weigh(rise_of(own), weights));
    }
}

TARGETED ALWAYS_INLINE void sample_with(int components, int windows, bool blends, const sampler *given,
                                        const row_pair *pair, int16_t *const *lines) {
    /* Copies, which the stores cannot be suspected of changing. */
    const sampler how = *given;
    const row_pair rows = *pair;
    int16_t *out[3];
    for (int c = 0; c < components; c++) out[c] = lines[c];
    for (size_t at = 0; at < (size_t)how.pixels; at += LEVELS) {
        size_t first = at / TURN_PIXELS * 2 * (size_t)windows + (HALVES == 1 ? at / 8 % 2 : 0);
        const int32_t *starts = how.starts + first;
        /* The processor cannot foresee a jump over rows. This cannot fault. */
        for (ptrdiff_t byte = 0; at % TURN_PIXELS == 0 && byte < how.turn_bytes; byte += CACHE_LINE) {
            uintptr_t ahead = (uintptr_t)rows.ahead + (uintptr_t)(starts[0] + byte);
            __builtin_prefetch((const void *)((uintptr_t)rows.upper + ahead), 0, 2);
            if (blends) __builtin_prefetch((const void *)((uintptr_t)rows.lower + ahead), 0, 2);
        }
        levels weights = load_levels(how.weights + at), upper[3], lower[3];
        sample_row(components, windows, rows.upper, starts, how.picks[first], weights, upper);
        if (blends) sample_row(components, windows, rows.lower, starts, how.picks[first], weights, lower);
#pragma GCC unroll 3
        for (int c = 0; c < components; c++)
            store_levels(out[c] + at, blends ? between(upper[c], lower[c], same_levels(rows.weight)) : upper[c]);
    }
}

#define SAMPLE_IF(count, loads) \
    if (how->components == count && how->windows == loads) { \
        if (rows->weight) sample_with(count, loads, true, how, rows, lines); \
        else sample_with(count, loads, false, how, rows, lines); \
        return; \
    }

TARGETED static void sample(const sampler *how, const row_pair *rows, int16_t *const *lines) {
    // clang-format off: this is a table.
    SAMPLE_IF(1, 1) SAMPLE_IF(1, 2) SAMPLE_IF(1, 4) SAMPLE_IF(1, 8)
    SAMPLE_IF(2, 2) SAMPLE_IF(2, 4) SAMPLE_IF(2, 8)
    SAMPLE_IF(3, 4) SAMPLE_IF(3, 8)
    portable_path.frames.sample(how, rows, lines);
    // clang-format on
}
