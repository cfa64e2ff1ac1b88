/* The path for aarch64, where every processor has NEON and its float16 conversions. */
#include "kernels.h"

#ifdef __AARCH64EL__
#include <arm_neon.h>

#define TARGETED
enum { LANES = 8, UNROLL = 2 };
/* Two registers, so that eight bytes widen in one load. */
typedef struct {
    float32x4_t low, high;
} vector;
/* The greatest value so far, which a NaN replaces for good. */
typedef float32x4_t nan_marks;

ALWAYS_INLINE vector splat(float x) { return (vector){vdupq_n_f32(x), vdupq_n_f32(x)}; }
ALWAYS_INLINE vector add(vector a, vector b) { return (vector){vaddq_f32(a.low, b.low), vaddq_f32(a.high, b.high)}; }
ALWAYS_INLINE vector subtract(vector a, vector b) {
    return (vector){vsubq_f32(a.low, b.low), vsubq_f32(a.high, b.high)};
}
ALWAYS_INLINE vector multiply(vector a, vector b) {
    return (vector){vmulq_f32(a.low, b.low), vmulq_f32(a.high, b.high)};
}
ALWAYS_INLINE vector divide(vector a, vector b) { return (vector){vdivq_f32(a.low, b.low), vdivq_f32(a.high, b.high)}; }
ALWAYS_INLINE vector round_even(vector x) { return (vector){vrndnq_f32(x.low), vrndnq_f32(x.high)}; }
ALWAYS_INLINE nan_marks no_nans(void) { return vdupq_n_f32(0); }
ALWAYS_INLINE nan_marks mark_nans(nan_marks marks, vector a, vector b) {
    return vmaxq_f32(marks, vmaxq_f32(vmaxq_f32(a.low, a.high), vmaxq_f32(b.low, b.high)));
}
ALWAYS_INLINE bool any_nan(nan_marks marks) { return !vminvq_u32(vceqq_f32(marks, marks)); }

/* Memory is read and written as bytes, which need no alignment. */
typedef uint8x16_t bytes16;
ALWAYS_INLINE bytes16 load_16(const char *in) { return vld1q_u8((const uint8_t *)in); }
ALWAYS_INLINE void store_16(char *out, bytes16 bytes) { vst1q_u8((uint8_t *)out, bytes); }

ALWAYS_INLINE vector from_unsigned(uint16x8_t x) {
    return (vector){vcvtq_f32_u32(vmovl_u16(vget_low_u16(x))), vcvtq_f32_u32(vmovl_high_u16(x))};
}

ALWAYS_INLINE vector from_signed(int16x8_t x) {
    return (vector){vcvtq_f32_s32(vmovl_s16(vget_low_s16(x))), vcvtq_f32_s32(vmovl_high_s16(x))};
}

ALWAYS_INLINE vector from_float16(float16x8_t x) {
    return (vector){vcvt_f32_f16(vget_low_f16(x)), vcvt_high_f32_f16(x)};
}

ALWAYS_INLINE vector from_bfloat16(uint16x8_t x) {
    return (vector){vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(x), 16)),
                    vreinterpretq_f32_u32(vshll_high_n_u16(x, 16))};
}

ALWAYS_INLINE vector load(item_type type, const char *in) {
    switch (type) {
    case U8: return from_unsigned(vmovl_u8(vld1_u8((const uint8_t *)in)));
    case I8: return from_signed(vmovl_s8(vld1_s8((const int8_t *)in)));
    case U16: return from_unsigned(vreinterpretq_u16_u8(load_16(in)));
    case I16: return from_signed(vreinterpretq_s16_u8(load_16(in)));
    case F16: return from_float16(vreinterpretq_f16_u8(load_16(in)));
    case BF16: return from_bfloat16(vreinterpretq_u16_u8(load_16(in)));
    default: return (vector){vreinterpretq_f32_u8(load_16(in)), vreinterpretq_f32_u8(load_16(in + 16))};
    }
}

/* Both the rounding and the narrowing saturate. */
ALWAYS_INLINE uint16x8_t to_unsigned(vector x) {
    return vqmovn_high_u32(vqmovn_u32(vcvtnq_u32_f32(x.low)), vcvtnq_u32_f32(x.high));
}

ALWAYS_INLINE int16x8_t to_signed(vector x) {
    return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(x.low)), vcvtnq_s32_f32(x.high));
}

ALWAYS_INLINE uint16x4_t to_bfloat16(float32x4_t x) {
    uint32x4_t bits = vreinterpretq_u32_f32(x);
    uint32x4_t half = vaddq_u32(vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1)), vdupq_n_u32(0x7FFF));
    uint32x4_t nan = vorrq_u32(vandq_u32(bits, vdupq_n_u32(0x80000000)), vdupq_n_u32(0x7FC00000));
    return vshrn_n_u32(vbslq_u32(vceqq_f32(x, x), vaddq_u32(bits, half), nan), 16);
}

ALWAYS_INLINE bytes16 pack_16(item_type type, vector x) {
    switch (type) {
    case U16: return vreinterpretq_u8_u16(to_unsigned(x));
    case I16: return vreinterpretq_u8_s16(to_signed(x));
    case F16: return vreinterpretq_u8_f16(vcvt_high_f16_f32(vcvt_f16_f32(x.low), x.high));
    default: return vreinterpretq_u8_u16(vcombine_u16(to_bfloat16(x.low), to_bfloat16(x.high)));
    }
}

ALWAYS_INLINE void store(item_type type, char *out, const vector *x) {
    if (type == U8) {
        store_16(out, vqmovn_high_u16(vqmovn_u16(to_unsigned(x[0])), to_unsigned(x[1])));
    } else if (type == I8) {
        store_16(out, vreinterpretq_u8_s8(vqmovn_high_s16(vqmovn_s16(to_signed(x[0])), to_signed(x[1]))));
    } else if (type == F32) {
        for (int i = 0; i < UNROLL; i++) {
            store_16(out + 32 * i, vreinterpretq_u8_f32(x[i].low));
            store_16(out + 32 * i + 16, vreinterpretq_u8_f32(x[i].high));
        }
    } else {
        for (int i = 0; i < UNROLL; i++) store_16(out + 16 * i, pack_16(type, x[i]));
    }
}

enum { LEVELS = 8 };
typedef int16x8_t levels;

ALWAYS_INLINE levels same_levels(int16_t x) { return vdupq_n_s16(x); }
ALWAYS_INLINE levels plus(levels a, levels b) { return vaddq_s16(a, b); }
ALWAYS_INLINE levels minus(levels a, levels b) { return vsubq_s16(a, b); }
ALWAYS_INLINE levels shift_up(levels x, int bits) { return vshlq_s16(x, vdupq_n_s16((int16_t)bits)); }
ALWAYS_INLINE levels weigh(levels x, levels weight) { return vqrdmulhq_s16(x, weight); }
ALWAYS_INLINE levels visible_sum(levels a, levels b) {
    return vminq_s16(vmaxq_s16(vqaddq_s16(a, b), same_levels(0)), same_levels(TOP_LEVEL));
}
ALWAYS_INLINE levels load_rounded(const char *in) {
    levels low = vreinterpretq_s16_u8(load_16(in)), high = vreinterpretq_s16_u8(load_16(in + 16));
    return vreinterpretq_s16_u8(vqrshrun_high_n_s16(vqrshrun_n_s16(low, LEVEL_BITS), high, LEVEL_BITS));
}

/* A register is only the low half. */
ALWAYS_INLINE levels load_halves(const void *low, const void *high) { return vreinterpretq_s16_u8(load_16(low)); }
ALWAYS_INLINE levels from_halves(const bytes16 *halves) { return vreinterpretq_s16_u8(halves[0]); }
ALWAYS_INLINE bytes16 insert(int size, int index, bytes16 half, const char *in) {
    if (size == 8) {
        uint8x8_t piece = vld1_u8((const uint8_t *)in);
        return vcombine_u8(index ? vget_low_u8(half) : piece, piece);
    }
    if (size == 4) {
        uint32x4_t pieces = vreinterpretq_u32_u8(half);
        pieces[index] = load_piece(in, 4);
        return vreinterpretq_u8_u32(pieces);
    }
    uint16x8_t pieces = vreinterpretq_u16_u8(half);
    pieces[index] = (uint16_t)load_piece(in, 2);
    return vreinterpretq_u8_u16(pieces);
}
ALWAYS_INLINE levels sum_of(levels pairs, levels weights) {
    uint8x16_t x = vreinterpretq_u8_s16(pairs), y = vreinterpretq_u8_s16(weights);
    return vreinterpretq_s16_u16(vpaddq_u16(vmull_u8(vget_low_u8(x), vget_low_u8(y)), vmull_high_u8(x, y)));
}
ALWAYS_INLINE void store_halves(char *low, char *high, levels x) { store_16(low, vreinterpretq_u8_s16(x)); }
ALWAYS_INLINE void store_turns(char *out, const levels *x) {
    for (int i = 0; i < 3; i++) store_16(out + 16 * i, vreinterpretq_u8_s16(x[i]));
}
ALWAYS_INLINE levels pick_in_halves(levels from, levels picks) {
    return vreinterpretq_s16_u8(vqtbl1q_u8(vreinterpretq_u8_s16(from), vreinterpretq_u8_s16(picks)));
}
ALWAYS_INLINE levels either(levels a, levels b) { return vorrq_s16(a, b); }
ALWAYS_INLINE levels zip_4(bool is_high, levels a, levels b) {
    int32x4_t x = vreinterpretq_s32_s16(a), y = vreinterpretq_s32_s16(b);
    return vreinterpretq_s16_s32(is_high ? vzip2q_s32(x, y) : vzip1q_s32(x, y));
}
ALWAYS_INLINE levels zip_8(bool is_high, levels a, levels b) {
    int64x2_t x = vreinterpretq_s64_s16(a), y = vreinterpretq_s64_s16(b);
    return vreinterpretq_s16_s64(is_high ? vzip2q_s64(x, y) : vzip1q_s64(x, y));
}
ALWAYS_INLINE levels first_of(levels pairs) { return vshlq_n_s16(vandq_s16(pairs, same_levels(0xFF)), LEVEL_BITS); }
ALWAYS_INLINE levels rise_of(levels pairs) {
    uint16x8_t second = vshlq_n_u16(vshrq_n_u16(vreinterpretq_u16_s16(pairs), 8), LEVEL_BITS);
    return minus(vreinterpretq_s16_u16(second), first_of(pairs));
}

#include "vector_kernels.h"
#include "vector_levels.h"
#include "vector_sample.h"
#include "vector_shuffle.h"

const convert_path neon_path = {.name = "neon", PATH_KERNELS, FRAME_KERNELS, SHUFFLE_KERNELS};
#endif
