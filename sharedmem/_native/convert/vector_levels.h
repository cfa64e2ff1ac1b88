/* A path's arithmetic on a frame's lines, written once. The file that includes this defines:

   TARGETED, LEVELS, levels      the functions' attribute, and LEVELS int16s
   same_levels, plus, minus, shift_up
   weigh(x, weight)              x * weight / 2^WEIGHT_BITS, with ties rounded up
   visible_sum(a, b)             a + b, clamped between 0 and TOP_LEVEL
   load_rounded(in)              twice LEVELS as bytes, with ties rounded up

   It also defines `sample`, and then puts FRAME_KERNELS in its convert_path. */

TARGETED ALWAYS_INLINE levels load_levels(const void *in) {
    levels x;
    memcpy(&x, in, sizeof x);
    return x;
}

TARGETED ALWAYS_INLINE void store_levels(void *out, levels x) { memcpy(out, &x, sizeof x); }

TARGETED ALWAYS_INLINE levels between(levels first, levels second, levels weight) {
    return plus(first, weigh(minus(second, first), weight));
}

TARGETED static void blend(const int16_t *first, const int16_t *second, int16_t weight, int16_t *out,
                           ptrdiff_t pixels) {
    for (ptrdiff_t at = 0; at < pixels; at += LEVELS)
        store_levels(out + at, between(load_levels(first + at), load_levels(second + at), same_levels(weight)));
}

TARGETED static void yuv_to_rgb(const int16_t *const *yuv, int16_t *const *rgb, ptrdiff_t pixels,
                                const yuv_matrix *matrix) {
    const int16_t *ys = yuv[0], *us = yuv[1], *vs = yuv[2];
    int16_t *restrict red = rgb[0], *restrict green = rgb[1], *restrict blue = rgb[2];
    yuv_matrix m = *matrix;
    levels neutral = same_levels(128 << LEVEL_BITS);
    for (ptrdiff_t at = 0; at < pixels; at += LEVELS) {
        levels y = weigh(shift_up(minus(load_levels(ys + at), same_levels(m.black)), 1), same_levels(m.luma));
        levels u = shift_up(minus(load_levels(us + at), neutral), 2);
        levels v = shift_up(minus(load_levels(vs + at), neutral), 2);
        store_levels(red + at, visible_sum(y, weigh(v, same_levels(m.red_v))));
        store_levels(green + at,
                     visible_sum(y, plus(weigh(u, same_levels(m.green_u)), weigh(v, same_levels(m.green_v)))));
        store_levels(blue + at, visible_sum(y, weigh(u, same_levels(m.blue_u))));
    }
}

TARGETED static bool levels_to_bytes(const char *restrict in, char *restrict out, ptrdiff_t count,
                                     const coefficients *with) {
    ptrdiff_t at = 0;
    for (; at + 2 * LEVELS <= count; at += 2 * LEVELS) store_levels(out + at, load_rounded(in + 2 * at));
    if (at < count) {
        levels last = load_rounded(in + 2 * at);
        memcpy(out + at, &last, (size_t)(count - at));
    }
    return false;
}

#define FRAME_KERNELS .frames = {sample, blend, yuv_to_rgb, levels_to_bytes}
