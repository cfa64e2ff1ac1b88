/* Where in a frame each of the target's pixels lies, and which windows hold its samples. */
#include <stdlib.h>

#include "kernels.h"

frame_axis axis_between(ptrdiff_t start, ptrdiff_t end, int halves, ptrdiff_t count) {
    return (frame_axis){start, end, halves, (double)(end - start) / (double)count};
}

/* A sample stands at the centre of the pixels that it covers. Nothing outside the axis is blended in. */
tap tap_at(const frame_axis *axis, ptrdiff_t index) {
    const int64_t one = 1 << WEIGHT_BITS;
    double centre = (double)axis->start + ((double)index + 0.5) * axis->step;
    int64_t at = (int64_t)(centre * (double)(one >> axis->halves) + 0.5) - one / 2;
    int64_t lowest = (axis->start >> axis->halves) * one, highest = ((axis->end - 1) >> axis->halves) * one;
    at = at < lowest ? lowest : at > highest ? highest : at;
    int16_t weight = (int16_t)(at & (one - 1));
    return (tap){at >> WEIGHT_BITS, (at >> WEIGHT_BITS) + (weight != 0), weight};
}

typedef struct {
    ptrdiff_t start, end;
} span;

/* The bytes of the pixels from one tap to a later one, given those of a `pixel` at offset 0. */
static span span_of(const tap *first, const tap *last, span pixel) {
    ptrdiff_t from = first->first, to = last->second;
    return (span){(from < to ? from : to) + pixel.start, (from < to ? to : from) + pixel.end};
}

static bool windows_suffice(const sampler *how, int windows, span pixel) {
    for (ptrdiff_t at = 0, each = 8 / windows; at < how->pixels; at += each) {
        span needed = span_of(&how->taps[at], &how->taps[at + each - 1], pixel);
        if (needed.end - needed.start > SHUFFLE_BYTES) return false;
    }
    return true;
}

ALWAYS_INLINE void place_windows(int components, const sampler how, span pixel, span row) {
    ptrdiff_t each = 8 / how.windows, register_pixels = 8 / registers_for(components);
    memset(how.picks, SHUFFLE_SKIP, (size_t)(how.pixels / 8 * how.windows) * SHUFFLE_BYTES);
    for (ptrdiff_t half = 0, at = 0; at < how.pixels; half++)
        for (int window = 0; window < how.windows; window++) {
            ptrdiff_t index = (half / 2 * how.windows + window) * 2 + half % 2;
            ptrdiff_t start = span_of(&how.taps[at], &how.taps[at + each - 1], pixel).start;
            if (start > row.end - SHUFFLE_BYTES) start = row.end - SHUFFLE_BYTES;
            how.starts[index] = (int32_t)start;
            for (ptrdiff_t end = at + each; at < end; at++) {
                tap own = how.taps[at];
                how.weights[at] = own.weight;
                for (int c = 0; c < components; c++) {
                    uint8_t *pair = &how.picks[index][2 * (c * register_pixels + (at & (register_pixels - 1)))];
                    pair[0] = (uint8_t)(own.first + how.offsets[c] - start);
                    pair[1] = (uint8_t)(own.second + how.offsets[c] - start);
                }
            }
        }
}

static void plan_windows(sampler *how) {
    span pixel = {0, 1};
    for (int c = 1; c < how->components; c++) {
        if (how->offsets[c] < pixel.start) pixel.start = how->offsets[c];
        if (how->offsets[c] >= pixel.end) pixel.end = how->offsets[c] + 1;
    }
    /* No window leaves the bytes between the first sample and the last. */
    span row = span_of(&how->taps[0], &how->taps[how->pixels - 1], pixel);
    if (row.end - row.start < SHUFFLE_BYTES) return;
    int windows = registers_for(how->components);
    while (windows <= 8 && !windows_suffice(how, windows, pixel)) windows *= 2;
    if (windows > 8) return;
    how->windows = windows;
    how->turn_bytes = (row.end - row.start) / (how->pixels / TURN_PIXELS);
    /* Where pixels are far apart, most of the row is not needed. */
    if (how->turn_bytes > TURN_PIXELS * CACHE_LINE) how->turn_bytes = 0;
    if (how->components == 1) place_windows(1, *how, pixel, row);
    else if (how->components == 2) place_windows(2, *how, pixel, row);
    else place_windows(3, *how, pixel, row);
}

bool sampler_plan(sampler *how, const frame_axis *columns, ptrdiff_t pixel_stride, bool wants_windows) {
    ptrdiff_t shown = how->pixels, pixels = how->pixels = round_up(shown, TURN_PIXELS);
    size_t pixel_bytes = sizeof *how->taps + sizeof *how->picks + sizeof *how->starts + sizeof *how->weights;
    if (!(how->taps = malloc((size_t)pixels * pixel_bytes + CACHE_LINE))) return false;
    how->picks = (void *)next_cache_line(how->taps + pixels);
    how->starts = (int32_t *)(how->picks + pixels);
    how->weights = (int16_t *)(how->starts + pixels);
    for (ptrdiff_t i = 0; i < pixels; i++) {
        tap at = tap_at(columns, i < shown ? i : shown - 1);
        how->taps[i] = (tap){at.first * pixel_stride, at.second * pixel_stride, at.weight};
    }
    /* Windows also read the gaps between pixels, which must be too small to hide a page. */
    if (wants_windows && magnitude(pixel_stride) <= CACHE_LINE) plan_windows(how);
    return true;
}
