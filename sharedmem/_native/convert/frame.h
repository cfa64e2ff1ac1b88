/* A frame's crop, resize, colour conversion, scaling and layout, one row of the target at a time.

   component  one colour's samples, such as R or U, wherever they lie in the frame's planes
   level      a sample times 64, in an int16. All the arithmetic before the scaling is on these, and so is exact
   line       the levels of one component along one row of the target
   tap        the two neighbouring samples that a level lies between, and the weight of the second
   window     16 bytes of a row, which hold the taps of a few pixels */
#pragma once

#include "convert.h"

/* This keeps a window's offset within an int32, and a position exact in a double. */
enum { FRAME_MAX_SIDE = 1 << 24 };

typedef struct {
    char *data;
    ptrdiff_t row_stride, pixel_stride;
} frame_plane;

typedef struct {
    ptrdiff_t left, top, right, bottom;
} frame_box;

typedef struct {
    int components; /* R, G and B; or Y, U and V; or gray */
    frame_plane source[3];
    int halves_columns, halves_rows; /* 1 where the second and third component have a sample for two pixels */
    bool is_yuv, is_full_range;
    double red_share, blue_share; /* of luma */
    frame_box from;

    int channels; /* three, or one for gray */
    frame_plane target[3];
    bool is_bgr, target_is_swapped;
    item_type type; /* one of the VECTOR_TYPES */
    ptrdiff_t width, height;
    frame_box to; /* the rest is filled */
    float scale[3], bias[3], fill[3];
} frame_job;

/* The boxes must lie inside their planes, and the target apart from the source. False if memory ran out. */
bool frame_run(const convert_path *path, const frame_job *job);
