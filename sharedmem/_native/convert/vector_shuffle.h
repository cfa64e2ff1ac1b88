/* A path's shuffle and weave. Besides what vector_sample.h needs, the file that includes this defines bytes16,
   pick(from, picks), join(a, b) and store_halves(low, high, x). */

TARGETED ALWAYS_INLINE void shuffle_with(int loads, const char *in, char *out, ptrdiff_t turns, const shuffle *how) {
    bytes16 picks[SHUFFLE_MAX_LOADS], window[SHUFFLE_MAX_LOADS];
    for (int i = 0; i < loads; i++) memcpy(&picks[i], how->picks[i], SHUFFLE_BYTES);
    ptrdiff_t in_step = how->in_step, out_step = how->out_step;
#pragma GCC unroll 2
    for (ptrdiff_t turn = 0; turn < turns; turn++) {
        for (int i = 0; i < loads; i++) memcpy(&window[i], in + turn * in_step + i * SHUFFLE_BYTES, SHUFFLE_BYTES);
        bytes16 picked = pick(window[0], picks[0]);
        for (int i = 1; i < loads; i++) picked = join(picked, pick(window[i], picks[i]));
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

/* Each half of a register takes a turn of its own. */
TARGETED ALWAYS_INLINE void weave_with(bool splits, bool merges, const char *const *in, char *const *out,
                                       ptrdiff_t turns, const weave *how) {
    levels picks[3][3], window[3];
    const char *from[3] = {in[0], in[1], in[2]};
    char *to[3] = {out[0], out[1], out[2]};
    for (int i = 0; i < 3; i++)
        for (int j = 0; j < 3; j++) picks[i][j] = load_halves(how->picks[i][j], how->picks[i][j]);
    ptrdiff_t in_step = how->in_step, out_step = how->out_step;
    for (ptrdiff_t next = 0; next < turns; next += HALVES) {
        ptrdiff_t turn = next > turns - HALVES ? turns - HALVES : next, last = turn + HALVES - 1;
        for (int j = 0; j < 3; j++)
            window[j] = merges ? load_levels(from[j] + turn * in_step)
                               : load_halves(from[j] + turn * in_step, from[j] + last * in_step);
        for (int i = 0; i < 3; i++) {
            levels picked = pick_in_halves(window[0], picks[i][0]);
            for (int j = 1; j < 3; j++) picked = either(picked, pick_in_halves(window[j], picks[i][j]));
            if (splits) store_levels(to[i] + turn * out_step, picked);
            else store_halves(to[i] + turn * out_step, to[i] + last * out_step, picked);
        }
    }
}

TARGETED static void run_weave(const char *const *in, char *const *out, ptrdiff_t turns, const weave *how) {
    if (how->in_step == SHUFFLE_BYTES) weave_with(false, true, in, out, turns, how);
    else if (how->out_step == SHUFFLE_BYTES) weave_with(true, false, in, out, turns, how);
    else weave_with(false, false, in, out, turns, how);
}
