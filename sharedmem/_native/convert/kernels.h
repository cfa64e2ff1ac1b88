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
ALWAYS_INLINE ptrdiff_t round_up(ptrdiff_t count, ptrdiff_t unit) { return (count + unit - 1) / unit * unit; }
/* Two bytes or four, with no alignment. */
ALWAYS_INLINE uint32_t load_piece(const char *in, int size) {
    uint16_t two;
    uint32_t four;
    memcpy(size == 2 ? (void *)&two : &four, in, (size_t)size);
    return size == 2 ? two : four;
}
/* These ask for a cache line ahead of its use, for the first level or the second, which takes more requests at once.
   They cannot fault, so the address need not be valid. */
ALWAYS_INLINE void fetch_close(const char *base, ptrdiff_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset), 0, 3);
}
ALWAYS_INLINE void fetch(const char *base, ptrdiff_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset), 0, 2);
}
/* Windows has no aligned_alloc. */
ALWAYS_INLINE char *next_cache_line(void *memory) { return (char *)memory + -(uintptr_t)memory % CACHE_LINE; }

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
    ptrdiff_t row_stride; /* of the source, where whole rows are only moved */
} shuffle;

/* Deals three times 16 bytes out into three times 16, which then move on. That splits, merges or reorders channels.
   Pixels of four items take four times 16, and are only split. */
enum { LEAST_WEAVE_TURNS = 2 };
typedef struct {
    ptrdiff_t item_stride, pixel_stride, row_stride;
    ptrdiff_t offsets[4], step; /* of the first turn's bytes from the line's first item, and to the next turn's */
} weave_side;

typedef struct {
    weave_side in, out;
    bool has_four_items;
    ptrdiff_t turn_pixels;
    uint8_t picks[3][3][SHUFFLE_BYTES]; /* by output and input. With four items, the first serves every input */
} weave;

/* The words that frame.h defines are used from here on. Lines are padded to whole turns. */
enum { LEVEL_BITS = 6, TOP_LEVEL = 255 << LEVEL_BITS, WEIGHT_BITS = 15, TURN_PIXELS = 16 };

typedef struct {
    ptrdiff_t first, second;
    int16_t weight;
} tap;

/* How to read one row of up to three components that lie among each other. */
typedef struct {
    int components;
    ptrdiff_t offsets[3]; /* of each component, from the first one */
    ptrdiff_t pixels;
    tap *taps;             /* in bytes */
    ptrdiff_t eight_bytes; /* about how far eight pixels reach along the row */
    /* Eight pixels take 1, 2, 4 or 8 windows, or 0 if none can serve. */
    int windows;
    bool is_narrow; /* each pixel has a window of only its share of a register, and a register has one set of picks */
    /* In these, the two halves of a turn alternate. A register has a weight for each of its pairs. */
    int32_t *starts;
    uint8_t (*picks)[SHUFFLE_BYTES];
    int16_t (*weights)[8];
    /* At ratios such as 3 or 1.5, every half of these first pixels repeats the first one, `half_bytes` further on.
       Their weights are whole in LEVEL_BITS, so each sample of a pair can have its own in a byte. */
    ptrdiff_t regular_pixels, half_bytes;
    uint8_t pair_weights[4][SHUFFLE_BYTES];
} sampler;

/* The picks fill 1, 2 or 4 registers with pairs of samples, each with its pixels' first component first. */
ALWAYS_INLINE int registers_for(int components) { return components == 3 ? 4 : components; }

typedef struct {
    const char *upper, *lower; /* the lower one is read only if it has a weight */
    int16_t weight;
    ptrdiff_t to_next; /* the bytes from these rows to those that are sampled next, or past the plane's end */
} row_pair;

/* The factors have WEIGHT_BITS. Luma's is halved and the others are quartered, so that they stay below one. */
typedef struct {
    int16_t black, luma, red_v, green_u, green_v, blue_u;
} yuv_matrix;

typedef struct {
    void (*sample)(const sampler *how, const row_pair *rows, int16_t *const *lines);
    void (*blend)(const int16_t *first, const int16_t *second, int16_t weight, int16_t *out, ptrdiff_t pixels);
    void (*yuv_to_rgb)(const int16_t *const *yuv, int16_t *const *rgb, ptrdiff_t pixels, const yuv_matrix *matrix);
    kernel *levels_to_bytes;
} frame_kernels;

/* A vector kernel reads or writes float32, except for the camera's common cases. */
struct convert_path {
    const char *name;
    kernel *kernels[FORMULAS][VECTOR_TYPES][VECTOR_TYPES];
    kernel *quantize_to_bytes[I8 + 1]; /* may be NULL; the same results as those above, sooner */
    kernel *find_nan;
    /* May be NULL. Each turn stores a whole 16 bytes. */
    void (*shuffle)(const char *in, char *out, ptrdiff_t turns, const shuffle *how);
    /* May be NULL. `in` and `out` lie apart. */
    void (*weave)(const char *in, char *out, ptrdiff_t pixels, ptrdiff_t rows, const weave *how);
    /* The same, for merging three lines of levels into pixels of bytes. */
    void (*weave_levels)(const int16_t *const *lines, char *out, ptrdiff_t pixels, const weave *how);
    frame_kernels frames;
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
/* The line goes on for at least `readable` pixels. `tile` needs SHUFFLE_BYTES to spare. */
void staging_gather(const convert_path *path, const line_layout *line, const char *in, char *tile, ptrdiff_t pixels,
                    ptrdiff_t readable);
/* Gathers a whole line for each of the rows, and writes nothing past it. The items must not be swapped. */
void staging_copy(const convert_path *path, const line_layout *line, const char *in, char *out, ptrdiff_t pixels,
                  convert_axis rows);
void staging_scatter(const line_layout *line, char *tile, char *out, ptrdiff_t pixels);

/* weaving.c */
/* Needs the strides of both sides, and those of `out` positive. False if the path cannot weave lines of this kind and
 * length. */
bool weave_plan(const convert_path *path, weave *how, ptrdiff_t item_size, ptrdiff_t pixels);

/* samplers.c */
/* The target's pixels cover the frame's from `start` to `end`, each a `step` of them. */
typedef struct {
    ptrdiff_t start, end;
    int halves;
    double step;
} frame_axis;

ALWAYS_INLINE frame_axis axis_between(ptrdiff_t start, ptrdiff_t end, int halves, ptrdiff_t count) {
    return (frame_axis){start, end, halves, (double)(end - start) / (double)count};
}

/* A sample stands at the centre of the pixels that it covers. Nothing outside the axis is blended in. */
ALWAYS_INLINE tap tap_at(const frame_axis *axis, ptrdiff_t index) {
    const int64_t one = 1 << WEIGHT_BITS;
    double centre = (double)axis->start + ((double)index + 0.5) * axis->step;
    int64_t at = (int64_t)(centre * (double)(one >> axis->halves) + 0.5) - one / 2;
    int64_t lowest = (axis->start >> axis->halves) * one, highest = ((axis->end - 1) >> axis->halves) * one;
    at = at < lowest ? lowest : at > highest ? highest : at;
    int16_t weight = (int16_t)(at & (one - 1));
    return (tap){at >> WEIGHT_BITS, (at >> WEIGHT_BITS) + (weight != 0), weight};
}

/* Needs the components, their offsets and the pixels. False if memory ran out. Free the taps afterwards. */
bool sampler_plan(sampler *how, const frame_axis *columns, ptrdiff_t pixel_stride, bool wants_windows);

/* axes.c */
/* Sorts the axes, the target's fastest first, and joins those that continue each other. Leaves at least one. */
void axes_simplify(convert_job *job);
/* These need simplified axes. */
bool axes_target_may_repeat(const convert_job *job);
bool axes_are_in_place(const convert_job *job);
bool axes_operands_may_overlap(const convert_job *job);
