/* Where in a frame each of the target's pixels lies, and which windows hold its samples. */
#include <stdlib.h>

#include "kernels.h"

typedef struct {
    ptrdiff_t start, end;
} span;

/* The bytes of the pixels from one tap to a later one, given those of a `pixel` at offset 0. */
static span span_of(const tap *first, const tap *last, span pixel) {
    ptrdiff_t from = first->first, to = last->second;
    return (span){(from < to ? from : to) + pixel.start, (from < to ? to : from) + pixel.end};
}

static bool windows_suffice(const sampler *how, int windows, ptrdiff_t size, span pixel) {
    for (ptrdiff_t at = 0, each = 8 / windows; at < how->pixels; at += each) {
        span needed = span_of(&how->taps[at], &how->taps[at + each - 1], pixel);
        if (needed.end - needed.start > size) return false;
    }
    return true;
}

/* Where the nth item of a table lies, if each half of a turn has `count` and the two alternate. */
ALWAYS_INLINE size_t alternated(size_t n, size_t count) {
    size_t within = n & (count - 1);
    return (n & ~(2 * count - 1)) + 2 * within + ((n & count) != 0);
}

static ptrdiff_t window_size(const sampler *how) {
    return how->is_narrow ? 2 * registers_for(how->components) : SHUFFLE_BYTES;
}

ALWAYS_INLINE void place_windows(int components, const sampler how, span pixel, span row, ptrdiff_t from,
                                 ptrdiff_t to) {
    const size_t registers = (size_t)registers_for(components), held = 8 / registers, windows = (size_t)how.windows;
    const size_t each = 8 / windows;
    const ptrdiff_t size = window_size(&how);
    for (size_t at = (size_t)from, window = at / each; at < (size_t)to; window++) {
        ptrdiff_t start = span_of(&how.taps[at], &how.taps[at + each - 1], pixel).start;
        if (start > row.end - size) start = row.end - size;
        how.starts[alternated(window, windows)] = (int32_t)start;
        size_t own_register = alternated(at / held, registers);
        uint8_t *picks = how.picks[how.is_narrow ? own_register : alternated(window, windows)];
        if (at % held == 0 || !how.is_narrow) memset(picks, SHUFFLE_SKIP, SHUFFLE_BYTES);
        if (at % held == 0) memset(how.weights[own_register], 0, sizeof *how.weights);
        if (how.is_narrow) start -= (ptrdiff_t)(at % held) * size;
        for (size_t end = at + each; at < end; at++) {
            tap own = how.taps[at];
            for (int c = 0; c < components; c++) {
                size_t pair = (size_t)c * held + at % held;
                picks[2 * pair] = (uint8_t)(own.first + how.offsets[c] - start);
                picks[2 * pair + 1] = (uint8_t)(own.second + how.offsets[c] - start);
                how.weights[own_register][pair] = own.weight;
            }
        }
    }
}

static void place(const sampler *how, span pixel, span row, ptrdiff_t from, ptrdiff_t to) {
    if (how->components == 1) place_windows(1, *how, pixel, row, from, to);
    else if (how->components == 2) place_windows(2, *how, pixel, row, from, to);
    else place_windows(3, *how, pixel, row, from, to);
}

/* Needs the first turn's tables. */
static void find_regular_pixels(sampler *how, span row) {
    const int fine_bits = WEIGHT_BITS - LEVEL_BITS;
    const tap *taps = how->taps;
    ptrdiff_t step = taps[8].first - taps[0].first, count = 8;
    if (step <= 0) return;
    while (count < how->pixels && taps[count].first == taps[count - 8].first + step &&
           taps[count].weight == taps[count - 8].weight && taps[count].weight % (1 << fine_bits) == 0)
        count++;
    /* The last window of the last half must end inside the row. */
    ptrdiff_t halves = (row.end - window_size(how) - how->starts[2 * how->windows - 2]) / step + 1;
    how->regular_pixels = (count < 8 * halves ? count : 8 * halves) / TURN_PIXELS * TURN_PIXELS;
    how->half_bytes = step;
    for (int i = 0; i < registers_for(how->components); i++)
        for (int pair = 0; pair < 8; pair++) {
            int second = how->weights[2 * i][pair] >> fine_bits;
            how->pair_weights[i][2 * pair] = (uint8_t)((1 << LEVEL_BITS) - second);
            how->pair_weights[i][2 * pair + 1] = (uint8_t)second;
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
    int registers = registers_for(how->components), windows = registers;
    while (windows < 8 && !windows_suffice(how, windows, SHUFFLE_BYTES, pixel)) windows *= 2;
    how->is_narrow = windows == 8 && windows_suffice(how, 8, 2 * registers, pixel);
    if (windows == 8 && !how->is_narrow && !windows_suffice(how, 8, SHUFFLE_BYTES, pixel)) return;
    how->windows = windows;
    place(how, pixel, row, 0, TURN_PIXELS);
    find_regular_pixels(how, row);
    place(how, pixel, row, how->regular_pixels ? how->regular_pixels : TURN_PIXELS, how->pixels);
}

bool sampler_plan(sampler *how, const frame_axis *columns, ptrdiff_t pixel_stride, bool wants_windows) {
    ptrdiff_t shown = how->pixels, pixels = how->pixels = round_up(shown, TURN_PIXELS);
    size_t pixel_bytes = sizeof *how->taps + sizeof *how->picks + sizeof *how->starts + sizeof *how->weights / 2;
    if (!(how->taps = malloc((size_t)pixels * pixel_bytes + CACHE_LINE))) return false;
    how->picks = (void *)next_cache_line(how->taps + pixels);
    how->starts = (int32_t *)(how->picks + pixels);
    how->weights = (void *)(how->starts + pixels);
    for (ptrdiff_t i = 0; i < pixels; i++) {
        tap at = tap_at(columns, i < shown ? i : shown - 1);
        how->taps[i] = (tap){at.first * pixel_stride, at.second * pixel_stride, at.weight};
    }
    how->eight_bytes = (ptrdiff_t)(8 * columns->step * (double)magnitude(pixel_stride)) >> columns->halves;
    /* Windows also read the gaps between pixels, which must be too small to hide a page. */
    if (wants_windows && magnitude(pixel_stride) <= CACHE_LINE) plan_windows(how);
    return true;
}
