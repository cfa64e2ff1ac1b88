/* Moving a tile between an operand's own layout and adjacent items, which is all that kernels take. */
#include "kernels.h"

static bool is_adjacent(const line_layout *line) {
    return line->pixel_stride == line->width * line->item_size &&
           (line->width == 1 || line->item_stride == line->item_size);
}

bool staging_is_needed(const line_layout *line) { return line->is_swapped || !is_adjacent(line); }

/* Serves whatever keeps its items close together: one channel of a frame, reversed channels, a mirrored row. */
void staging_plan_shuffle(line_layout *line) {
    ptrdiff_t pixel_size = line->width * line->item_size, pixels = SHUFFLE_BYTES / pixel_size;
    ptrdiff_t across = (line->width - 1) * line->item_stride, span = 0;
    if (!line->pixel_stride) return;
    for (; pixels > 0; pixels--) {
        span = (pixels - 1) * magnitude(line->pixel_stride) + magnitude(across) + line->item_size;
        if (span <= SHUFFLE_MAX_LOADS * SHUFFLE_BYTES) break;
    }
    /* With so few items a turn, moving them singly is as fast. */
    if (pixels * line->width < 3 || magnitude(line->pixel_stride) > SHUFFLE_MAX_LOADS * SHUFFLE_BYTES) return;

    shuffle *how = &line->shuffle;
    how->loads = (int)((span + SHUFFLE_BYTES - 1) / SHUFFLE_BYTES);
    how->in_step = pixels * line->pixel_stride;
    how->out_step = pixels * pixel_size;
    /* A window's excess lies ahead, over the pixels to come, so that no byte outside the line is read. */
    ptrdiff_t excess = how->loads * SHUFFLE_BYTES - span;
    line->turn_pixels = pixels;
    line->spare_pixels = (excess + magnitude(line->pixel_stride) - 1) / magnitude(line->pixel_stride);
    line->window_offset =
        (across < 0 ? across : 0) + (line->pixel_stride < 0 ? (pixels - 1) * line->pixel_stride - excess : 0);
    memset(how->picks, SHUFFLE_SKIP, sizeof how->picks);
    ptrdiff_t to = 0;
    for (ptrdiff_t pixel = 0; pixel < pixels; pixel++)
        for (ptrdiff_t item = 0; item < line->width; item++)
            for (ptrdiff_t byte = 0; byte < line->item_size; byte++) {
                ptrdiff_t from = pixel * line->pixel_stride + item * line->item_stride + byte - line->window_offset;
                how->picks[from / SHUFFLE_BYTES][to++] = (uint8_t)(from % SHUFFLE_BYTES);
            }
}

ALWAYS_INLINE void move_sized(size_t size, const char *in, ptrdiff_t in_stride, char *out, ptrdiff_t out_stride,
                              ptrdiff_t count) {
#pragma GCC unroll 4
    for (ptrdiff_t i = 0; i < count; i++) memcpy(out + i * out_stride, in + i * in_stride, size);
}

static void move(ptrdiff_t size, const char *in, ptrdiff_t in_stride, char *out, ptrdiff_t out_stride,
                 ptrdiff_t count) {
    switch (size) {
    case 1: move_sized(1, in, in_stride, out, out_stride, count); break;
    case 2: move_sized(2, in, in_stride, out, out_stride, count); break;
    case 4: move_sized(4, in, in_stride, out, out_stride, count); break;
    default: move_sized(8, in, in_stride, out, out_stride, count);
    }
}

static void swap_bytes(char *items, ptrdiff_t size, ptrdiff_t count) {
    for (char *item = items; item < items + count * size; item += size)
        for (char *low = item, *high = item + size - 1; low < high; low++, high--) {
            char kept = *low;
            *low = *high;
            *high = kept;
        }
}

static ptrdiff_t turns_for(const convert_path *path, const line_layout *line, ptrdiff_t pixels, ptrdiff_t readable) {
    if (!path->shuffle || !line->turn_pixels || readable <= line->spare_pixels) return 0;
    ptrdiff_t wanted = pixels + line->turn_pixels - 1, safe = readable - line->spare_pixels;
    return (wanted < safe ? wanted : safe) / line->turn_pixels;
}

ALWAYS_INLINE void gather(const convert_path *path, const line_layout *line, const char *in, char *out,
                          ptrdiff_t pixels, ptrdiff_t turns) {
    ptrdiff_t size = line->item_size, pixel_size = line->width * size, done = turns * line->turn_pixels;
    if (turns) path->shuffle(in + line->window_offset, out, turns, &line->shuffle);
    for (ptrdiff_t item = 0; done < pixels && item < line->width; item++)
        move(size, in + done * line->pixel_stride + item * line->item_stride, line->pixel_stride,
             out + done * pixel_size + item * size, pixel_size, pixels - done);
}

void staging_gather(const convert_path *path, const line_layout *line, const char *in, char *tile, ptrdiff_t pixels,
                    ptrdiff_t readable) {
    if (is_adjacent(line)) memcpy(tile, in, (size_t)(pixels * line->width * line->item_size));
    else gather(path, line, in, tile, pixels, turns_for(path, line, pixels, readable));
    if (line->is_swapped) swap_bytes(tile, line->item_size, pixels * line->width);
}

void staging_copy(const convert_path *path, const line_layout *line, const char *in, char *out, ptrdiff_t pixels,
                  convert_axis rows) {
    /* A turn stores more than its own pixels, so the shuffle must stop that much sooner. */
    ptrdiff_t pixel_size = line->width * line->item_size;
    ptrdiff_t excess = (SHUFFLE_BYTES - line->shuffle.out_step + pixel_size - 1) / pixel_size;
    ptrdiff_t turns = turns_for(path, line, pixels, pixels - excess);
    bool is_memcpy = is_adjacent(line);
    for (ptrdiff_t row = 0; row < rows.length; row++) {
        const char *from = in + row * rows.stride[SOURCE];
        char *to = out + row * rows.stride[TARGET];
        if (is_memcpy) memcpy(to, from, (size_t)(pixels * pixel_size));
        else gather(path, line, from, to, pixels, turns);
    }
}

void staging_scatter(const line_layout *line, char *tile, char *out, ptrdiff_t pixels) {
    ptrdiff_t size = line->item_size;
    if (line->is_swapped) swap_bytes(tile, size, pixels * line->width);
    for (ptrdiff_t item = 0; item < line->width; item++)
        move(size, tile + item * size, line->width * size, out + item * line->item_stride, line->pixel_stride, pixels);
}
