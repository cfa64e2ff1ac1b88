/* Kernels for bool and for the types that float32 cannot hold. They are plain loops, which every path shares. */
#include <math.h>

#include "kernels.h"

/* `result` is an expression in the item `x` and its index `i`. It may set `met_nan`. */
#define KERNEL(name, in_type, out_type, result) HINTED_KERNEL(, name, in_type, out_type, result)
#define HINTED_KERNEL(hint, name, in_type, out_type, result) \
    bool name(const char *restrict in, char *restrict out, ptrdiff_t count, const coefficients *with) { \
        bool met_nan = false; \
        hint for (ptrdiff_t i = 0; i < count; i++) { \
            in_type x; \
            memcpy(&x, in + i * (ptrdiff_t)sizeof x, sizeof x); \
            out_type y = (out_type)(result); \
            memcpy(out + i * (ptrdiff_t)sizeof y, &y, sizeof y); \
        } \
        return met_nan; \
    }

/* SSE2 cannot compare 64-bit integers, and clang's imitation takes twice as long as a scalar loop. */
#if defined(__clang__) && defined(__x86_64__)
#define SCALAR_COMPARISONS _Pragma("clang loop vectorize(disable)")
#else
#define SCALAR_COMPARISONS
#endif

// clang-format off: it cannot tell that each KERNEL is a function.
/* As a double, the highest 64-bit integer is one too high, so it is never converted back. */
#define INTEGER_KERNELS(type, c_type, lowest, highest)                                                         \
    static KERNEL(type##_to_float64, c_type, double, x)                                                        \
    static KERNEL(type##_from_float64, double, c_type,                                                         \
                  x >= (double)highest ? highest : x > (double)lowest ? (c_type)rint(x) : (met_nan |= x != x, lowest))
#define WITHIN_INT64_KERNELS(type, c_type, lowest, highest)                                                    \
    INTEGER_KERNELS(type, c_type, lowest, highest)                                                             \
    static KERNEL(type##_to_int64, c_type, int64_t, x)                                                         \
    static HINTED_KERNEL(SCALAR_COMPARISONS, type##_from_int64, int64_t, c_type,                               \
                         x < lowest ? lowest : x > highest ? highest : x)

WITHIN_INT64_KERNELS(U8, uint8_t, 0, UINT8_MAX)
WITHIN_INT64_KERNELS(I8, int8_t, INT8_MIN, INT8_MAX)
WITHIN_INT64_KERNELS(U16, uint16_t, 0, UINT16_MAX)
WITHIN_INT64_KERNELS(I16, int16_t, INT16_MIN, INT16_MAX)
WITHIN_INT64_KERNELS(U32, uint32_t, 0, UINT32_MAX)
WITHIN_INT64_KERNELS(I32, int32_t, INT32_MIN, INT32_MAX)
INTEGER_KERNELS(U64, uint64_t, 0, UINT64_MAX)
INTEGER_KERNELS(I64, int64_t, INT64_MIN, INT64_MAX)
static KERNEL(U64_to_int64, uint64_t, int64_t, x > INT64_MAX ? INT64_MAX : x)
static KERNEL(U64_from_int64, int64_t, uint64_t, x < 0 ? 0 : x)

static KERNEL(BOOL_to_float32, uint8_t, float, x != 0)
static KERNEL(BOOL_to_float64, uint8_t, double, x != 0)
static KERNEL(BOOL_to_int64, uint8_t, int64_t, x != 0)
static KERNEL(BOOL_from_float64, double, uint8_t, x != 0)
static KERNEL(BOOL_from_int64, int64_t, uint8_t, x != 0)

static KERNEL(BOOL_to_int32, uint8_t, int32_t, x != 0)
static KERNEL(U8_to_int32, uint8_t, int32_t, x)
static KERNEL(I8_to_int32, int8_t, int32_t, x)
static KERNEL(U16_to_int32, uint16_t, int32_t, x)
static KERNEL(I16_to_int32, int16_t, int32_t, x)

static KERNEL(U32_to_float32, uint32_t, float, x)
static KERNEL(I32_to_float32, int32_t, float, x)
static KERNEL(U64_to_float32, uint64_t, float, x)
static KERNEL(I64_to_float32, int64_t, float, x)
static KERNEL(F64_to_float32, double, float, x)
static KERNEL(F32_to_float64, float, double, x)

/* Rounds towards zero, and sets the last bit if anything was lost. Rounding that to 16 bits gives what rounding the
   double would; rounding to nearest twice does not. */
static inline float to_odd(double x) {
    union { float x; uint32_t bits; } item = {(float)x};
    item.bits = (item.bits - (isgreater(fabs(item.x), fabs(x)) ? 1 : 0)) | (item.x != x);
    return item.x;
}
KERNEL(float64_to_odd_float32, double, float, to_odd(x))

#define COEFFICIENT(which) ((const double *)with->which)[with->vary ? i : 0]
static KERNEL(affine, double, double, x * COEFFICIENT(scale) + COEFFICIENT(bias))
static KERNEL(quantize, double, double, rint(x / COEFFICIENT(scale)) + COEFFICIENT(bias))
static KERNEL(dequantize, double, double, (x - COEFFICIENT(bias)) * COEFFICIENT(scale))
/* For a narrow target, only the division is done in float64. */
KERNEL(quantize_float64_narrowly, double, float, rintf((float)(x / COEFFICIENT(scale))) + (float)COEFFICIENT(bias))

#define ROW(type, suffix) [type] = type##_##suffix
#define ALL_BUT_INT64(suffix) \
    ROW(BOOL, suffix), ROW(U8, suffix), ROW(I8, suffix), ROW(U16, suffix), ROW(I16, suffix), ROW(U32, suffix), \
        ROW(I32, suffix), ROW(U64, suffix)

kernel *const to_float32[ITEM_TYPES] = {ROW(BOOL, to_float32), ROW(U32, to_float32), ROW(I32, to_float32),
                                        ROW(U64, to_float32),  ROW(I64, to_float32), ROW(F64, to_float32)};
// clang-format on
kernel *const to_float64[ITEM_TYPES] = {ALL_BUT_INT64(to_float64), ROW(I64, to_float64), ROW(F32, to_float64)};
kernel *const from_float64[ITEM_TYPES] = {ALL_BUT_INT64(from_float64), ROW(I64, from_float64), [F32] = F64_to_float32};
kernel *const to_int32[ITEM_TYPES] = {ROW(BOOL, to_int32), ROW(U8, to_int32), ROW(I8, to_int32), ROW(U16, to_int32),
                                      ROW(I16, to_int32)};
kernel *const to_int64[ITEM_TYPES] = {ALL_BUT_INT64(to_int64)};
kernel *const from_int64[ITEM_TYPES] = {ALL_BUT_INT64(from_int64)};
kernel *const float64_formulas[FORMULAS] = {[AFFINE] = affine, [QUANTIZE] = quantize, [DEQUANTIZE] = dequantize};
