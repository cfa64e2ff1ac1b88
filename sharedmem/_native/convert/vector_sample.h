/* A vector path's `sample`. A register has one or two halves of 16 bytes, each for eight pixels. Besides what
   vector_levels.h needs, the file that includes this defines:

   bytes16, load_halves(low, high), from_halves(halves), pick_in_halves(from, picks), either(a, b)
   insert(size, index, half, in) the half, with its piece of that size and index loaded
   zip_4, zip_8(is_high, a, b)   in each half, alternate pieces of so many bytes
   first_of(pairs)               the level of the first sample in each pair of bytes
   rise_of(pairs)                the level of the second, less that
   sum_of(pairs, weights)        each pair of bytes times its pair of weights, added up */

enum { HALVES = LEVELS / 8 };

/* What a loop is compiled for. */
typedef struct {
    int components, windows;
    bool is_narrow, blends, is_regular;
} sampling;

/* The tables of one turn, as a regular sampler keeps them in registers. */
typedef struct {
    ptrdiff_t starts[8][2];
    levels picks[8], weights[4];
} turn_tables;

/* Fills a register with pairs of samples, for each row. Each half of each row has a pointer. */
TARGETED ALWAYS_INLINE void gather(sampling kind, const char *rows[2][2], const turn_tables *turn, int index,
                                   levels *pairs) {
    int each = kind.windows / registers_for(kind.components);
    bytes16 halves[2][2] = {0};
#pragma GCC unroll 8
    for (int i = 0; i < each; i++)
#pragma GCC unroll 2
        for (int r = 0; r <= kind.blends; r++) {
            const ptrdiff_t *starts = turn->starts[index * each + i];
            const char *at[2] = {rows[r][0] + starts[0], rows[r][HALVES - 1] + starts[HALVES - 1]};
            if (kind.is_narrow) {
                for (int h = 0; h < HALVES; h++) halves[r][h] = insert(SHUFFLE_BYTES / each, i, halves[r][h], at[h]);
                if (i == each - 1) pairs[r] = pick_in_halves(from_halves(halves[r]), turn->picks[index]);
            } else {
                levels picked = pick_in_halves(load_halves(at[0], at[1]), turn->picks[index * each + i]);
                pairs[r] = i ? either(pairs[r], picked) : picked;
            }
        }
}

TARGETED ALWAYS_INLINE levels component_of(int components, int c, const levels *registers) {
    if (components == 1) return registers[0];
    if (components == 2) return zip_8(c, registers[0], registers[1]);
    return zip_8(c % 2, zip_4(c / 2, registers[0], registers[1]), zip_4(c / 2, registers[2], registers[3]));
}

/* Loads what one register needs for the pixels from `at` on. */
TARGETED ALWAYS_INLINE void load_tables(sampling kind, const sampler *how, size_t at, int index, turn_tables *turn) {
    int registers = registers_for(kind.components), each = kind.windows / registers;
    int picks_each = kind.is_narrow ? 1 : each;
    size_t half = HALVES == 1 ? at / 8 % 2 : 0, halves_before = at / 8 - half;
    const int32_t *starts = how->starts + halves_before * (size_t)kind.windows + half;
    const uint8_t *picks = how->picks[halves_before * (size_t)(registers * picks_each) + half];
#pragma GCC unroll 8
    for (int i = index * each; i < (index + 1) * each; i++)
        for (int h = 0; h < HALVES; h++) turn->starts[i][h] = starts[2 * i + (kind.is_regular ? 0 : h)];
#pragma GCC unroll 8
    for (int i = index * picks_each; i < (index + 1) * picks_each; i++)
        turn->picks[i] = load_levels(picks + 2 * i * SHUFFLE_BYTES);
    turn->weights[index] =
        kind.is_regular ? load_halves(how->pair_weights[index], how->pair_weights[index])
                        : load_levels(how->weights[halves_before * (size_t)registers + half + 2 * (size_t)index]);
}

TARGETED ALWAYS_INLINE void sample_with(sampling kind, const sampler *given, const row_pair *pair,
                                        int16_t *const *lines) {
    /* Copies, which the stores cannot be suspected of changing. */
    const sampler how = *given;
    const char *upper = pair->upper, *lower = pair->lower;
    /* Pixels that are over a cache line apart skip some. */
    ptrdiff_t to_next = pair->to_next, fetch_step = how.eight_bytes > 8 * CACHE_LINE ? how.eight_bytes / 8 : CACHE_LINE;
    int16_t *out[3];
    for (int c = 0; c < kind.components; c++) out[c] = lines[c];
    levels down = same_levels(pair->weight);
    int registers = registers_for(kind.components);
    turn_tables turn;
#pragma GCC unroll 4
    for (int i = 0; i < registers; i++)
        if (kind.is_regular) load_tables(kind, &how, 0, i, &turn);

    ptrdiff_t step = kind.is_regular ? how.half_bytes : 0, end = kind.is_regular ? how.regular_pixels : how.pixels;
    for (ptrdiff_t at = kind.is_regular ? 0 : how.regular_pixels; at < end; at += LEVELS) {
        const char *rows[2][2] = {{upper, upper + step}, {lower, lower + step}};
        /* The processor cannot guess which rows come next, and a new frame is in none of its caches. */
        ptrdiff_t next = to_next + (kind.is_regular ? 0 : how.taps[at].first);
#pragma GCC unroll 1
        for (ptrdiff_t i = next; i < next + HALVES * how.eight_bytes; i += fetch_step)
            for (int r = 0; r <= kind.blends; r++) fetch(rows[r][0], i);
        upper += HALVES * step, lower += HALVES * step;
        levels results[4];
#pragma GCC unroll 4
        for (int i = 0; i < registers; i++) {
            levels pairs[2];
            if (!kind.is_regular) load_tables(kind, &how, (size_t)at, i, &turn);
            gather(kind, rows, &turn, i, pairs);
            for (int r = 0; r <= kind.blends; r++)
                pairs[r] = kind.is_regular ? sum_of(pairs[r], turn.weights[i])
                                           : plus(first_of(pairs[r]), weigh(rise_of(pairs[r]), turn.weights[i]));
            results[i] = kind.blends ? between(pairs[0], pairs[1], down) : pairs[0];
        }
#pragma GCC unroll 3
        for (int c = 0; c < kind.components; c++) store_levels(out[c] + at, component_of(kind.components, c, results));
    }
}

typedef void sampling_loop(const sampler *how, const row_pair *rows, int16_t *const *lines);

#define DEFINE_LOOP(components, windows, is_narrow, blends, is_regular) \
    TARGETED static void sample_##components##windows##is_narrow##blends##is_regular( \
        const sampler *how, const row_pair *rows, int16_t *const *lines) { \
        sample_with((sampling){components, windows, is_narrow, blends, is_regular}, how, rows, lines); \
    }
#define LIST_LOOP(components, windows, is_narrow, blends, is_regular) \
    [components - 1][windows - 1 + is_narrow][blends][is_regular] = \
        sample_##components##windows##is_narrow##blends##is_regular,

// clang-format off: these are tables.
#define FOR_WINDOWS(DO, ...) DO(__VA_ARGS__, 0, 0) DO(__VA_ARGS__, 0, 1) DO(__VA_ARGS__, 1, 0) DO(__VA_ARGS__, 1, 1)
#define FOR_COMPONENTS(DO, count) \
    FOR_WINDOWS(DO, count, 4, 0) FOR_WINDOWS(DO, count, 8, 0) FOR_WINDOWS(DO, count, 8, 1)
#define FOR_EACH_LOOP(DO) \
    FOR_COMPONENTS(DO, 1) FOR_COMPONENTS(DO, 2) FOR_COMPONENTS(DO, 3) \
    FOR_WINDOWS(DO, 1, 1, 0) FOR_WINDOWS(DO, 1, 2, 0) FOR_WINDOWS(DO, 2, 2, 0)
// clang-format on

FOR_EACH_LOOP(DEFINE_LOOP)

static void sample(const sampler *how, const row_pair *rows, int16_t *const *lines) {
    static sampling_loop *const all[3][9][2][2] = {FOR_EACH_LOOP(LIST_LOOP)};
    if (!how->windows) {
        portable_path.frames.sample(how, rows, lines);
        return;
    }
    sampling_loop *const *loops = all[how->components - 1][how->windows - 1 + how->is_narrow][rows->weight != 0];
    if (how->regular_pixels) loops[true](how, rows, lines);
    if (how->regular_pixels < how->pixels) loops[false](how, rows, lines);
}
