/* The kernels of a path, written once. The file that includes this defines:

   TARGETED, LANES, vector       the functions' attribute, and LANES float32s
   load(type, in)                LANES items as a vector
   store(type, out, vectors)     UNROLL vectors as items; integers round to nearest even and saturate
   splat, add, subtract, multiply, divide, round_even
   nan_marks, no_nans(), mark_nans(marks, a, b), any_nan(marks)

   and then puts PATH_KERNELS in its convert_path. */

enum { STRIDE = UNROLL * LANES, READ_AHEAD = 2048 };

/* The processor's own reading ahead starts again at each page. */
ALWAYS_INLINE void read_ahead(const char *in, ptrdiff_t nbytes) {
    for (ptrdiff_t at = 0; LANES > 1 && at < nbytes; at += CACHE_LINE) fetch_close(in, READ_AHEAD + at);
}

TARGETED ALWAYS_INLINE vector apply(formula wanted, vector x, vector scale, vector bias) {
    switch (wanted) {
    case AFFINE: return add(multiply(x, scale), bias);
    case QUANTIZE: return add(round_even(divide(x, scale)), bias);
    case DEQUANTIZE: return multiply(subtract(x, bias), scale);
    default: return x;
    }
}

TARGETED ALWAYS_INLINE bool sweep(formula wanted, item_type from, item_type to, bool vary, const char *restrict in,
                                  char *restrict out, ptrdiff_t count, const float *scales, const float *biases) {
    vector scale = splat(wanted == CAST ? 1 : *scales), bias = splat(wanted == CAST ? 0 : *biases);
    nan_marks nans = no_nans();
    /* The last turn steps back to end with the items, and so does a few of them twice. */
    for (ptrdiff_t next = 0; next < count; next += STRIDE) {
        ptrdiff_t start = STRIDE > 1 && next > count - STRIDE ? count - STRIDE : next;
        vector results[UNROLL];
        read_ahead(in + start * size_of(from), STRIDE * size_of(from));
#pragma GCC unroll 4
        for (int part = 0; part < UNROLL; part++) {
            ptrdiff_t at = start + part * LANES;
            if (vary) scale = load(F32, (const char *)(scales + at)), bias = load(F32, (const char *)(biases + at));
            results[part] = apply(wanted, load(from, in + at * size_of(from)), scale, bias);
        }
        if (!is_float(to))
            nans =
                mark_nans(mark_nans(nans, results[0], results[UNROLL / 4]), results[UNROLL / 2], results[UNROLL - 1]);
        store(to, out + start * size_of(to), results);
    }
    return any_nan(nans);
}

#define DEFINE_KERNEL(wanted, from, to) \
    TARGETED static bool wanted##_##from##_##to(const char *restrict in, char *restrict out, ptrdiff_t count, \
                                                const coefficients *with) { \
        if (STRIDE > 1 && count < STRIDE) return portable_path.kernels[wanted][from][to](in, out, count, with); \
        if (wanted != CAST && with->vary) \
            return sweep(wanted, from, to, true, in, out, count, with->scale, with->bias); \
        return sweep(wanted, from, to, false, in, out, count, with->scale, with->bias); \
    }
#define LIST_KERNEL(wanted, from, to) [wanted][from][to] = wanted##_##from##_##to,

// clang-format off: these are tables.
#define FOR_INTEGER(DO, type)                                                                   \
    DO(CAST, type, F32) DO(CAST, F32, type) DO(AFFINE, type, F32) DO(AFFINE, F32, type)         \
    DO(DEQUANTIZE, type, F32) DO(QUANTIZE, F32, type)
#define FOR_HALF(DO, type) DO(CAST, type, F32) DO(CAST, F32, type) DO(AFFINE, type, F32) DO(AFFINE, F32, type)
#define FOR_EACH_KERNEL(DO)                                                                     \
    FOR_INTEGER(DO, U8) FOR_INTEGER(DO, I8) FOR_INTEGER(DO, U16) FOR_INTEGER(DO, I16)           \
    FOR_HALF(DO, F16) FOR_HALF(DO, BF16) DO(AFFINE, F32, F32)                                   \
    DO(AFFINE, U8, F16) DO(AFFINE, U8, U8) DO(AFFINE, U8, I8) DO(AFFINE, U8, U16)              \
    DO(AFFINE, I16, F16) DO(AFFINE, I16, U8) DO(AFFINE, I16, I8) DO(AFFINE, I16, U16)
// clang-format on

FOR_EACH_KERNEL(DEFINE_KERNEL)

TARGETED static bool find_nan(const char *restrict in, char *restrict out, ptrdiff_t count, const coefficients *with) {
    nan_marks nans = no_nans();
    ptrdiff_t at = 0;
#pragma GCC unroll 2
    for (; at + 2 * LANES <= count; at += 2 * LANES) {
        read_ahead(in + 4 * at, 4 * 2 * LANES);
        nans = mark_nans(nans, load(F32, in + 4 * at), load(F32, in + 4 * (at + LANES)));
    }
    for (float x; at < count; at++) {
        memcpy(&x, in + 4 * at, sizeof x);
        if (x != x) return true;
    }
    return any_nan(nans);
}

#define PATH_KERNELS .kernels = {FOR_EACH_KERNEL(LIST_KERNEL)}, .find_nan = find_nan
