/* What the files of this folder share. */
#pragma once

#include <string.h>

#include "convert.h"

enum { CACHE_LINE = 64 };

#define ALWAYS_INLINE static inline __attribute__((always_inline))

ALWAYS_INLINE ptrdiff_t size_of(item_type type) {
    switch (type) {
    case U8:
    case I8:
    case BOOL: return 1;
    case U16:
    case I16:
    case F16:
    case BF16: return 2;
    case F32:
    case U32:
    case I32: return 4;
    default: return 8;
    }
}

ALWAYS_INLINE bool is_float(item_type type) { return type == F16 || type == BF16 || type == F32 || type == F64; }
ALWAYS_INLINE ptrdiff_t magnitude(ptrdiff_t stride) { return stride < 0 ? -stride : stride; }

typedef struct {
    const void *scale, *bias;
    bool vary; /* one of each for every item, or else one for all */
} coefficients;

/* `in` and `out` lie apart, and need no alignment. True if a NaN was bound for an integer. */
typedef bool kernel(const char *restrict in, char *restrict out, ptrdiff_t count, const coefficients *with);

/* Picks up to 16 bytes out of a window of `loads` times 16, which then moves on. */
enum { SHUFFLE_BYTES = 16, SHUFFLE_MAX_LOADS = 4, SHUFFLE_SKIP = 0x80 };
typedef struct {
    uint8_t picks[SHUFFLE_MAX_LOADS][SHUFFLE_BYTES];
    int loads;
    ptrdiff_t in_step, out_step;
} shuffle;

/* A vector kernel reads or writes float32, except for the camera's common cases. */
struct convert_path {
    const char *name;
    kernel *kernels[FORMULAS][VECTOR_TYPES][VECTOR_TYPES];
    kernel *quantize_to_bytes[I8 + 1]; /* may be NULL; the same results as those above, sooner */
    kernel *find_nan;
    /* May be NULL. Each turn stores a whole 16 bytes. */
    void (*shuffle)(const char *in, char *out, ptrdiff_t turns, const shuffle *how);
    /* May be NULL. A copy past the caches, which spares reading what it replaces. Others see it after the fence. */
    void (*stream)(char *out, const char *in, size_t nbytes);
    void (*fence)(void);
};

extern const convert_path portable_path, avx2_path, neon_path;
bool avx2_is_usable(void);

/* wide.c: plain loops for the types that float32 cannot hold. */
extern kernel *const to_float32[ITEM_TYPES], *const to_float64[ITEM_TYPES], *const from_float64[ITEM_TYPES];
extern kernel *const to_int32[ITEM_TYPES], *const to_int64[ITEM_TYPES], *const from_int64[ITEM_TYPES];
extern kernel *const float64_formulas[FORMULAS];
kernel float64_to_odd_float32, quantize_float64_narrowly;

/* recipes.c */
typedef struct {
    int count; /* none for a plain copy */
    kernel *kernels[5];
} recipe;

recipe recipe_for(const convert_path *path, formula wanted, item_type from, item_type to);

/* staging.c: between an operand's own layout and adjacent items. */
typedef struct {
    ptrdiff_t item_size, width; /* a pixel has `width` items */
    ptrdiff_t item_stride, pixel_stride;
    bool is_swapped;
    /* Set by staging_plan_shuffle. */
    shuffle shuffle;
    ptrdiff_t turn_pixels, window_offset, spare_pixels;
} line_layout;

bool staging_is_needed(const line_layout *line);
void staging_plan_shuffle(line_layout *line);
/* The line goes on for `readable` pixels, at least `pixels`. `tile` needs SHUFFLE_BYTES to spare. */
void staging_gather(const convert_path *path, const line_layout *line, const char *in, char *tile, ptrdiff_t pixels,
                    ptrdiff_t readable);
void staging_scatter(const line_layout *line, char *tile, char *out, ptrdiff_t pixels);

/* axes.c */
/* Sorts the axes, the target's fastest first, and joins those that continue each other. Leaves at least one. */
void axes_simplify(convert_job *job);
/* These need simplified axes. */
bool axes_target_may_repeat(const convert_job *job);
bool axes_are_in_place(const convert_job *job);
bool axes_operands_may_overlap(const convert_job *job);
