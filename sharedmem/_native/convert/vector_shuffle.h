/* A path's shuffle. The file that includes this defines TARGETED, bytes16, pick(from, picks) and join(a, b). */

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
