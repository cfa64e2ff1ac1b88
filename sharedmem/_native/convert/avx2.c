/* The path for x86-64 with AVX2 and F16C. Only the marked functions use them, so the library loads anywhere. */
#include "kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <math.h>

#define TARGETED __attribute__((target("avx2,f16c")))
enum { LANES = 8, UNROLL = 4 };
typedef __m256 vector, nan_marks;

/* __builtin_cpu_supports needs a run-time library that Windows' toolchains do not link. */
bool avx2_is_usable(void) {
    unsigned eax, ebx, ecx, edx;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || !(ecx & bit_OSXSAVE) || !(ecx & bit_AVX) || !(ecx & bit_F16C))
        return false;
    /* The system must also save the wide registers. */
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    return (eax & 6) == 6 && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_AVX2);
}

TARGETED ALWAYS_INLINE vector splat(float x) { return _mm256_set1_ps(x); }
TARGETED ALWAYS_INLINE vector add(vector a, vector b) { return _mm256_add_ps(a, b); }
TARGETED ALWAYS_INLINE vector subtract(vector a, vector b) { return _mm256_sub_ps(a, b); }
TARGETED ALWAYS_INLINE vector multiply(vector a, vector b) { return _mm256_mul_ps(a, b); }
TARGETED ALWAYS_INLINE vector divide(vector a, vector b) { return _mm256_div_ps(a, b); }
TARGETED ALWAYS_INLINE vector round_even(vector x) {
    return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}
TARGETED ALWAYS_INLINE nan_marks no_nans(void) { return _mm256_setzero_ps(); }
TARGETED ALWAYS_INLINE nan_marks mark_nans(nan_marks marks, vector a, vector b) {
    return _mm256_or_ps(marks, _mm256_cmp_ps(a, b, _CMP_UNORD_Q));
}
TARGETED ALWAYS_INLINE bool any_nan(nan_marks marks) { return _mm256_movemask_ps(marks); }

TARGETED ALWAYS_INLINE __m128i load_8(const char *in) { return _mm_loadl_epi64((const __m128i_u *)in); }
TARGETED ALWAYS_INLINE __m128i load_16(const void *in) { return _mm_loadu_si128((const __m128i_u *)in); }
TARGETED ALWAYS_INLINE void store_32(char *out, __m256i bytes) { _mm256_storeu_si256((__m256i_u *)out, bytes); }

TARGETED ALWAYS_INLINE vector load(item_type type, const char *in) {
    switch (type) {
    case U8: return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(load_8(in)));
    case I8: return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_8(in)));
    case U16: return _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(load_16(in)));
    case I16: return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(load_16(in)));
    case F16: return _mm256_cvtph_ps(load_16(in));
    case BF16: return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16(in)), 16));
    default: return _mm256_castsi256_ps(_mm256_loadu_si256((const __m256i_u *)in));
    }
}

/* Whatever int32 cannot hold becomes its lowest value, which is right only for negative numbers. Packing saturates
   the rest. */
TARGETED ALWAYS_INLINE __m256i to_integers(vector x) { return _mm256_cvtps_epi32(_mm256_min_ps(x, splat(65536))); }

TARGETED ALWAYS_INLINE __m256i to_bfloat16(vector x) {
    __m256i bits = _mm256_castps_si256(x), top = _mm256_srli_epi32(bits, 16);
    __m256i half = _mm256_add_epi32(_mm256_and_si256(top, _mm256_set1_epi32(1)), _mm256_set1_epi32(0x7FFF));
    __m256i nan = _mm256_or_si256(_mm256_and_si256(top, _mm256_set1_epi32(0x8000)), _mm256_set1_epi32(0x7FC0));
    return _mm256_blendv_epi8(_mm256_srli_epi32(_mm256_add_epi32(bits, half), 16), nan,
                              _mm256_castps_si256(_mm256_cmp_ps(x, x, _CMP_UNORD_Q)));
}

/* Packing works within each half of a register, so its results have to be put in order. */
TARGETED ALWAYS_INLINE __m256i pack_16(item_type type, vector a, vector b) {
    if (type == BF16) return _mm256_packus_epi32(to_bfloat16(a), to_bfloat16(b));
    if (type == U16) return _mm256_packus_epi32(to_integers(a), to_integers(b));
    return _mm256_packs_epi32(to_integers(a), to_integers(b));
}

TARGETED ALWAYS_INLINE void store_bytes(item_type type, char *out, __m256i low, __m256i high) {
    __m256i bytes = type == U8 ? _mm256_packus_epi16(low, high) : _mm256_packs_epi16(low, high);
    store_32(out, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

TARGETED ALWAYS_INLINE void store(item_type type, char *out, const vector *x) {
    if (type == U8 || type == I8) {
        store_bytes(type, out, pack_16(I16, x[0], x[1]), pack_16(I16, x[2], x[3]));
    } else if (type == F32) {
        for (int i = 0; i < UNROLL; i++) store_32(out + 32 * i, _mm256_castps_si256(x[i]));
    } else if (type == F16) {
        for (int i = 0; i < UNROLL; i++)
            _mm_storeu_si128((__m128i_u *)(out + 16 * i), _mm256_cvtps_ph(x[i], _MM_FROUND_TO_NEAREST_INT));
    } else {
        for (int i = 0; i < UNROLL; i += 2)
            store_32(out + 16 * i, _mm256_permute4x64_epi64(pack_16(type, x[i], x[i + 1]), _MM_SHUFFLE(3, 1, 2, 0)));
    }
}

TARGETED static void stream(char *out, const char *in, size_t nbytes) {
    size_t at = -(uintptr_t)out % CACHE_LINE;
    if (at > nbytes) at = nbytes;
    if (at) memcpy(out, in, at);
    for (; at + CACHE_LINE <= nbytes; at += CACHE_LINE) {
        _mm256_stream_si256((__m256i *)(out + at), _mm256_loadu_si256((const __m256i_u *)(in + at)));
        _mm256_stream_si256((__m256i *)(out + at + 32), _mm256_loadu_si256((const __m256i_u *)(in + at + 32)));
    }
    if (at < nbytes) memcpy(out + at, in + at, nbytes - at);
}

static void fence(void) { _mm_sfence(); }

typedef __m128i bytes16;

enum { LEVELS = 16 };
typedef __m256i levels;

TARGETED ALWAYS_INLINE levels same_levels(int16_t x) { return _mm256_set1_epi16(x); }
TARGETED ALWAYS_INLINE levels plus(levels a, levels b) { return _mm256_add_epi16(a, b); }
TARGETED ALWAYS_INLINE levels minus(levels a, levels b) { return _mm256_sub_epi16(a, b); }
TARGETED ALWAYS_INLINE levels shift_up(levels x, int bits) { return _mm256_slli_epi16(x, bits); }
TARGETED ALWAYS_INLINE levels weigh(levels x, levels weight) { return _mm256_mulhrs_epi16(x, weight); }
TARGETED ALWAYS_INLINE levels visible_sum(levels a, levels b) {
    return _mm256_min_epi16(_mm256_max_epi16(_mm256_adds_epi16(a, b), same_levels(0)), same_levels(TOP_LEVEL));
}

TARGETED ALWAYS_INLINE levels load_halves(const void *low, const void *high) {
    return _mm256_blend_epi32(_mm256_castsi128_si256(load_16(low)), _mm256_broadcastsi128_si256(load_16(high)), 0xF0);
}
/* Packing works within each half, so the halves are loaded in the order that it needs. */
TARGETED ALWAYS_INLINE levels load_rounded(const char *in) {
    levels unit = same_levels(1 << (WEIGHT_BITS - LEVEL_BITS));
    return _mm256_packus_epi16(weigh(load_halves(in, in + 32), unit), weigh(load_halves(in + 16, in + 48), unit));
}
TARGETED ALWAYS_INLINE levels from_halves(const bytes16 *halves) { return _mm256_setr_m128i(halves[0], halves[1]); }
TARGETED ALWAYS_INLINE bytes16 insert(int size, int index, bytes16 half, const char *in) {
    if (size == 8) {
        half = index ? (bytes16)_mm_loadh_pi((__m128)half, (const void *)in) : load_8(in);
    } else if (size == 4) {
        __v4si pieces = (__v4si)half;
        pieces[index] = (int32_t)load_piece(in, 4);
        half = (bytes16)pieces;
    } else {
        __v8hi pieces = (__v8hi)half;
        pieces[index] = (int16_t)load_piece(in, 2);
        half = (bytes16)pieces;
    }
    /* Without this, gcc builds the half as a tree, through the integer registers. */
    __asm__ volatile("" : "+x"(half));
    return half;
}
TARGETED ALWAYS_INLINE levels sum_of(levels pairs, levels weights) { return _mm256_maddubs_epi16(pairs, weights); }
TARGETED ALWAYS_INLINE void store_halves(char *low, char *high, levels x) {
    _mm_storeu_si128((__m128i_u *)low, _mm256_castsi256_si128(x));
    _mm_storeu_si128((__m128i_u *)high, _mm256_extracti128_si256(x, 1));
}
TARGETED ALWAYS_INLINE void store_turns(char *out, const levels *x) {
    store_32(out, _mm256_inserti128_si256(x[0], _mm256_castsi256_si128(x[1]), 1));
    store_32(out + 32, _mm256_blend_epi32(x[2], x[0], 0xF0));
    store_32(out + 64, _mm256_permute2x128_si256(x[1], x[2], 0x31));
}
TARGETED ALWAYS_INLINE levels pick_in_halves(levels from, levels picks) { return _mm256_shuffle_epi8(from, picks); }
TARGETED ALWAYS_INLINE levels either(levels a, levels b) { return _mm256_or_si256(a, b); }
TARGETED ALWAYS_INLINE levels zip_4(bool is_high, levels a, levels b) {
    return is_high ? _mm256_unpackhi_epi32(a, b) : _mm256_unpacklo_epi32(a, b);
}
TARGETED ALWAYS_INLINE levels zip_8(bool is_high, levels a, levels b) {
    return is_high ? _mm256_unpackhi_epi64(a, b) : _mm256_unpacklo_epi64(a, b);
}
TARGETED ALWAYS_INLINE levels first_of(levels pairs) {
    return _mm256_maddubs_epi16(pairs, same_levels(1 << LEVEL_BITS));
}
TARGETED ALWAYS_INLINE levels rise_of(levels pairs) {
    return _mm256_maddubs_epi16(pairs, same_levels(256 << LEVEL_BITS | (256 - (1 << LEVEL_BITS))));
}

#include "vector_kernels.h"
#include "vector_levels.h"
#include "vector_sample.h"
#include "vector_shuffle.h"

TARGETED ALWAYS_INLINE __m256i steps_of(const char *in, vector factor) {
    return _mm256_packs_epi32(_mm256_cvtps_epi32(multiply(load(F32, in), factor)),
                              _mm256_cvtps_epi32(multiply(load(F32, in + 32), factor)));
}

/* Dividing is slower than memory. Rounding keeps order, so a quotient lies between the products with the floats on
   either side of 1 / scale, and needs no division if both round to one step. With 8 bits they nearly always do. */
TARGETED ALWAYS_INLINE bool quantize_bytes(item_type to, kernel *dividing, const char *restrict in, char *restrict out,
                                           ptrdiff_t count, const coefficients *with) {
    float scale = *(const float *)with->scale, bias = *(const float *)with->bias;
    if (with->vary || !(scale > 0x1p-100f && scale < 0x1p100f && fabsf(bias) < 1024 && bias == (int16_t)bias))
        return dividing(in, out, count, with);
    float nearest = 1 / scale;
    double product = (double)nearest * scale; /* exact */
    /* One is negated, so that steps that agree cancel, and those of a NaN or of too large a number do not. */
    vector below = splat(product > 1 ? nextafterf(nearest, 0) : nearest);
    vector minus_above = splat(-(product < 1 ? nextafterf(nearest, INFINITY) : nearest));
    __m256i zero_point = _mm256_set1_epi16((int16_t)bias);
    bool met_nan = false;
    ptrdiff_t at = 0;
    for (; at + STRIDE <= count; at += STRIDE) {
        const char *first = in + 4 * at, *second = first + 64;
        read_ahead(first, 4 * STRIDE);
        __m256i low = steps_of(first, below), high = steps_of(second, below);
        __m256i doubts = _mm256_or_si256(_mm256_adds_epi16(low, steps_of(first, minus_above)),
                                         _mm256_adds_epi16(high, steps_of(second, minus_above)));
        if (__builtin_expect(_mm256_testz_si256(doubts, doubts), 1))
            store_bytes(to, out + at, _mm256_adds_epi16(low, zero_point), _mm256_adds_epi16(high, zero_point));
        else met_nan |= sweep(QUANTIZE, F32, to, false, first, out + at, STRIDE, &scale, &bias);
    }
    return (at < count && dividing(in + 4 * at, out + at, count - at, with)) || met_nan;
}

TARGETED static bool quantize_uint8(const char *restrict in, char *restrict out, ptrdiff_t count,
                                    const coefficients *with) {
    return quantize_bytes(U8, QUANTIZE_F32_U8, in, out, count, with);
}

TARGETED static bool quantize_int8(const char *restrict in, char *restrict out, ptrdiff_t count,
                                   const coefficients *with) {
    return quantize_bytes(I8, QUANTIZE_F32_I8, in, out, count, with);
}

const convert_path avx2_path = {.name = "avx2",
                                PATH_KERNELS,
                                FRAME_KERNELS,
                                SHUFFLE_KERNELS,
                                .stream = stream,
                                .fence = fence,
                                .quantize_to_bytes = {[U8] = quantize_uint8, [I8] = quantize_int8}};
#endif
