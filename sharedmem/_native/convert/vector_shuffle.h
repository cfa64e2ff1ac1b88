/* A path's shuffle and weave. Besides what vector_sample.h needs, the file that includes this defines
   store_halves(low, high, x), and store_turns(out, three), which stores their low halves and then their high ones. It
   then puts SHUFFLE_KERNELS in its convert_path. */

/* Each half of a register takes a turn of its own, or the same one if `apart` is 0. */
TARGETED ALWAYS_INLINE levels shuffled(int loads, const char *in, ptrdiff_t apart, const levels *picks) {
    levels picked = pick_in_halves(load_halves(in, in + apart), picks[0]);
    for (int i = 1; i < loads; i++) {
        const char *window = in + i * SHUFFLE_BYTES;
        picked = either(picked, pick_in_halves(load_halves(window, window + apart), picks[i]));
    }
    return picked;
}

TARGETED ALWAYS_INLINE void shuffle_with(int loads, const char *in, char *out, ptrdiff_t turns, const shuffle *how) {
    levels picks[SHUFFLE_MAX_LOADS];
    for (int i = 0; i < loads; i++) picks[i] = load_halves(how->picks[i], how->picks[i]);
    ptrdiff_t in_step = how->in_step, out_step = how->out_step, turn = 0, paired = turns - turns % HALVES;
    /* A mirrored row takes a cache line at a time, and fetches the next row, which the processor would not guess. */
    if (loads == 1 && in_step == -SHUFFLE_BYTES && out_step == SHUFFLE_BYTES)
        for (const ptrdiff_t each = CACHE_LINE / SHUFFLE_BYTES, to_next = how->row_stride; turn + each <= turns;
             turn += each) {
            fetch_close(in, turn * in_step + to_next);
#pragma GCC unroll 4
            for (ptrdiff_t i = 0; i < each; i += HALVES)
                store_levels(out + (turn + i) * out_step,
                             shuffled(1, in + (turn + i) * in_step, (HALVES - 1) * in_step, picks));
        }
#pragma GCC unroll 2
    for (; turn < paired; turn += HALVES) {
        levels picked = shuffled(loads, in + turn * in_step, (HALVES - 1) * in_step, picks);
        if (out_step == SHUFFLE_BYTES) store_levels(out + turn * out_step, picked);
        else store_halves(out + turn * out_step, out + (turn + 1) * out_step, picked);
    }
    if (turn < turns) {
        levels picked = shuffled(loads, in + turn * in_step, 0, picks);
        memcpy(out + turn * out_step, &picked, SHUFFLE_BYTES);
    }
}

TARGETED static void run_shuffle(const char *in, char *out, ptrdiff_t turns, const shuffle *how) {
    switch (how->loads) {
    case 1: shuffle_with(1, in, out, turns, how); break;
    case 2: shuffle_with(2, in, out, turns, how); break;
    case 3: shuffle_with(3, in, out, turns, how); break;
    default: shuffle_with(4, in, out, turns, how);
    }
}

typedef enum { SPLITS, MERGES, MERGES_LEVELS, REORDERS, SPLITS_FOUR } weaving;

/* After the picks, the four windows are a square of four-byte pieces, which is transposed. */
TARGETED ALWAYS_INLINE void split_four(const char *in, char *out, const weave_side *source, const weave_side *target,
                                       levels picks) {
    levels x[4];
#pragma GCC unroll 4
    for (int j = 0; j < 4; j++) {
        const char *at = in + (source->offsets[j] - source->offsets[0]);
        x[j] = pick_in_halves(load_halves(at, at + (HALVES - 1) * source->step), picks);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        fetch_close(out, target->offsets[i] + READ_AHEAD / 4);
        store_levels(out + target->offsets[i], zip_8(i % 2, zip_4(i / 2, x[0], x[1]), zip_4(i / 2, x[2], x[3])));
    }
}

/* Each half of a register takes a turn of its own. */
TARGETED ALWAYS_INLINE void weave_turns(weaving kind, const char *const *in, ptrdiff_t read, char *out,
                                        const weave_side *source, const weave_side *target, levels picks[3][3]) {
    if (kind == SPLITS_FOUR) {
        split_four(in[0] + read, out, source, target, picks[0][0]);
        return;
    }
    levels window[3], picked[3];
#pragma GCC unroll 3
    for (int j = 0; j < 3; j++) {
        const char *at = (kind == SPLITS || kind == REORDERS ? in[0] + j * SHUFFLE_BYTES : in[j]) + read;
        window[j] = kind == MERGES_LEVELS ? load_rounded(at)
                    : kind == MERGES      ? load_levels(at)
                                          : load_halves(at, at + (HALVES - 1) * source->step);
    }
#pragma GCC unroll 3
    for (int i = 0; i < 3; i++) {
        picked[i] = pick_in_halves(window[0], picks[i][0]);
        for (int j = 1; j < 3; j++) picked[i] = either(picked[i], pick_in_halves(window[j], picks[i][j]));
        if (kind == SPLITS) store_levels(out + target->offsets[i], picked[i]);
    }
    if (kind != SPLITS) store_turns(out, picked);
}

TARGETED ALWAYS_INLINE void weave_with(weaving kind, const char *const *in, char *out, ptrdiff_t pixels, ptrdiff_t rows,
                                       const weave *how) {
    levels picks[3][3];
    for (int i = 0; i < 3; i++)
        for (int j = 0; j < 3; j++) picks[i][j] = load_halves(how->picks[i][j], how->picks[i][j]);
    const weave_side source = how->in, target = how->out;
    ptrdiff_t in_stride = kind == MERGES_LEVELS ? (ptrdiff_t)sizeof(int16_t) : source.pixel_stride;
    ptrdiff_t stride = HALVES * how->turn_pixels, last = pixels - stride;
    /* The processor's own reading ahead follows neither mirrored rows, nor a source and four planes at once. */
    ptrdiff_t to_fetch = in_stride < 0 ? source.row_stride : kind == SPLITS_FOUR ? READ_AHEAD : 0;
    for (ptrdiff_t row = 0; row < rows; row++) {
        ptrdiff_t read = row * source.row_stride;
        char *line = out + row * target.row_stride;
        for (ptrdiff_t at = 0; at < last; at += stride) {
            for (int i = 0; i < HALVES && to_fetch; i++)
                fetch_close(in[0], read + at * in_stride + to_fetch + i * CACHE_LINE);
            weave_turns(kind, in, read + at * in_stride, line + at * target.pixel_stride, &source, &target, picks);
        }
        /* The last turns step back to end with the line. */
        weave_turns(kind, in, read + last * in_stride, line + last * target.pixel_stride, &source, &target, picks);
    }
}

TARGETED static void run_weave(const char *in, char *out, ptrdiff_t pixels, ptrdiff_t rows, const weave *how) {
    const char *from[3] = {in + how->in.offsets[0], in + how->in.offsets[1], in + how->in.offsets[2]};
    if (how->has_four_items) weave_with(SPLITS_FOUR, from, out, pixels, rows, how);
    else if (how->in.step == SHUFFLE_BYTES) weave_with(MERGES, from, out, pixels, rows, how);
    else if (how->out.step == SHUFFLE_BYTES) weave_with(SPLITS, from, out, pixels, rows, how);
    else weave_with(REORDERS, from, out, pixels, rows, how);
}

TARGETED static void weave_levels(const int16_t *const *lines, char *out, ptrdiff_t pixels, const weave *how) {
    const char *from[3] = {(const char *)lines[0], (const char *)lines[1], (const char *)lines[2]};
    weave_with(MERGES_LEVELS, from, out, pixels, 1, how);
}

#define SHUFFLE_KERNELS .shuffle = run_shuffle, .weave = run_weave, .weave_levels = weave_levels
