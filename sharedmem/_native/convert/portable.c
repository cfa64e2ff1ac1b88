/* The path for any processor, one item at a time. The others also use it for lines shorter than their stride. */
#include <fenv.h>

#include "kernels.h"

#define TARGETED
enum { LANES = 1, UNROLL = 1 };
typedef float vector;
typedef int nan_marks;

typedef union {
    float value;
    uint32_t bits;
} float_bits;

ALWAYS_INLINE uint32_t bits_of(float x) { return (float_bits){.value = x}.bits; }
ALWAYS_INLINE float float_of(uint32_t bits) { return (float_bits){.bits = bits}.value; }

ALWAYS_INLINE vector splat(float x) { return x; }
ALWAYS_INLINE vector add(vector a, vector b) { return a + b; }
ALWAYS_INLINE vector subtract(vector a, vector b) { return a - b; }
ALWAYS_INLINE vector multiply(vector a, vector b) { return a * b; }
ALWAYS_INLINE vector divide(vector a, vector b) { return a / b; }
/* rintf, but for the sign of zero, in a form that compilers vectorize. Floats from 2^23 up are whole numbers. */
ALWAYS_INLINE vector round_even(vector x) {
    uint32_t has_fraction = -(uint32_t)((bits_of(x) & 0x7FFFFFFF) < bits_of(0x1p23f));
    float shift = float_of(((bits_of(x) & 0x80000000) | bits_of(0x1p23f)) & has_fraction);
    return (x + shift) - shift;
}
ALWAYS_INLINE nan_marks no_nans(void) { return 0; }
ALWAYS_INLINE nan_marks mark_nans(nan_marks marks, vector a, vector b) { return marks | (a != a) | (b != b); }
ALWAYS_INLINE bool any_nan(nan_marks marks) { return marks; }

ALWAYS_INLINE float widen_float16(uint32_t half) {
    uint32_t sign = (half & 0x8000) << 16, rest = half & 0x7FFF;
    if (rest < 0x400) return float_of(sign | bits_of((float)rest * 0x1p-24f));
    if (rest < 0x7C00) return float_of(sign | ((rest << 13) + ((127 - 15) << 23)));
    if (rest > 0x7C00 && rest < 0x7E00) feraiseexcept(FE_INVALID), rest |= 0x200;
    return float_of(sign | 0x7F800000 | rest << 13);
}

/* This raises the same floating-point exceptions as the processors' own instructions. */
static uint16_t narrow_to_float16(float x) {
    uint32_t sign = bits_of(x) >> 16 & 0x8000, rest = bits_of(x) & 0x7FFFFFFF;
    if (rest < bits_of(0x1p-14f)) {
        /* Floats near a half are as far apart as float16's subnormals, so the addition rounds. */
        uint32_t steps = bits_of(float_of(rest) + 0.5f) - bits_of(0.5f);
        if ((float)steps * 0x1p-24f != float_of(rest) && !fetestexcept(FE_UNDERFLOW)) feraiseexcept(FE_UNDERFLOW);
        return (uint16_t)(sign | steps);
    }
    if (rest < bits_of(65520.0f))
        return (uint16_t)(sign | (rest - ((127 - 15) << 23) + 0xFFF + (rest >> 13 & 1)) >> 13);
    if (rest < 0x7F800000) feraiseexcept(FE_OVERFLOW);
    if (rest <= 0x7F800000) return (uint16_t)(sign | 0x7C00);
    if (rest < 0x7FC00000) feraiseexcept(FE_INVALID);
    return (uint16_t)(sign | 0x7E00 | (rest >> 13 & 0x3FF));
}

ALWAYS_INLINE uint16_t narrow_to_bfloat16(float x) {
    uint32_t bits = bits_of(x);
    return (uint16_t)(x != x ? (bits >> 16 & 0x8000) | 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

/* Floats near 1.5 * 2^23 are whole numbers, so the addition rounds. Positive floats are ordered as their bits are. */
ALWAYS_INLINE int32_t saturate(float x, int32_t lowest, int32_t highest) {
    int32_t zero = (int32_t)bits_of(0x1.8p23f), bits = (int32_t)bits_of(x + 0x1.8p23f);
    bits = bits > zero + lowest ? bits : zero + lowest;
    return (bits < zero + highest ? bits : zero + highest) - zero;
}

ALWAYS_INLINE vector load(item_type type, const char *in) {
    union {
        uint8_t u8;
        int8_t i8;
        uint16_t u16;
        int16_t i16;
        float f32;
    } item;
    memcpy(&item, in, (size_t)size_of(type));
    switch (type) {
    case U8: return item.u8;
    case I8: return item.i8;
    case U16: return item.u16;
    case I16: return item.i16;
    case F16: return widen_float16(item.u16);
    case BF16: return float_of((uint32_t)item.u16 << 16);
    default: return item.f32;
    }
}

ALWAYS_INLINE void store(item_type type, char *out, const vector *x) {
    union {
        uint8_t u8;
        uint16_t u16;
        float f32;
    } item;
    switch (type) {
    case U8: item.u8 = (uint8_t)saturate(*x, 0, UINT8_MAX); break;
    case I8: item.u8 = (uint8_t)saturate(*x, INT8_MIN, INT8_MAX); break;
    case U16: item.u16 = (uint16_t)saturate(*x, 0, UINT16_MAX); break;
    case I16: item.u16 = (uint16_t)saturate(*x, INT16_MIN, INT16_MAX); break;
    case F16: item.u16 = narrow_to_float16(*x); break;
    case BF16: item.u16 = narrow_to_bfloat16(*x); break;
    default: item.f32 = *x;
    }
    memcpy(out, &item, (size_t)size_of(type));
}

#include "vector_kernels.h"

enum { LEVELS = 1 };
typedef int16_t levels;

ALWAYS_INLINE levels same_levels(int16_t x) { return x; }
ALWAYS_INLINE levels clamp(int x, int lowest, int highest) {
    return (levels)(x < lowest ? lowest : x > highest ? highest : x);
}
ALWAYS_INLINE levels plus(levels a, levels b) { return (levels)(a + b); }
ALWAYS_INLINE levels minus(levels a, levels b) { return (levels)(a - b); }
ALWAYS_INLINE levels shift_up(levels x, int bits) { return (levels)(x * (1 << bits)); }
ALWAYS_INLINE levels weigh(levels x, levels weight) {
    return (levels)((x * weight + (1 << (WEIGHT_BITS - 1))) >> WEIGHT_BITS);
}
ALWAYS_INLINE levels visible_sum(levels a, levels b) { return clamp(a + b, 0, TOP_LEVEL); }
ALWAYS_INLINE levels load_rounded(const char *in) {
    levels two[2], both;
    uint8_t bytes[2];
    memcpy(two, in, sizeof two);
    for (int i = 0; i < 2; i++) bytes[i] = (uint8_t)((two[i] + (1 << (LEVEL_BITS - 1))) >> LEVEL_BITS);
    memcpy(&both, bytes, sizeof both);
    return both;
}

#include "vector_levels.h"

ALWAYS_INLINE levels level_at(const char *row, const tap *at) {
    return between(shift_up((uint8_t)row[at->first], LEVEL_BITS), shift_up((uint8_t)row[at->second], LEVEL_BITS),
                   at->weight);
}

static void sample(const sampler *how, const row_pair *rows, int16_t *const *lines) {
    for (int c = 0; c < how->components; c++) {
        const char *upper = rows->upper + how->offsets[c], *lower = rows->lower + how->offsets[c];
        int16_t *restrict line = lines[c];
        for (ptrdiff_t i = 0; i < how->pixels; i++) {
            levels level = level_at(upper, &how->taps[i]);
            line[i] = rows->weight ? between(level, level_at(lower, &how->taps[i]), rows->weight) : level;
        }
    }
}

const convert_path portable_path = {.name = "portable", PATH_KERNELS, FRAME_KERNELS};
