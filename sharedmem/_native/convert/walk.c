/* Cutting a job into lines and tiles, and passing each through its recipe. */
#include <fenv.h>
#include <stdlib.h>

#include "kernels.h"

enum {
    TILE_ITEMS = 1024,
    /* Where each item has a cache line to itself, those of one tile must last until the next line uses them. */
    SPARSE_TILE_ITEMS = 384,
    TILE_BYTES = TILE_ITEMS * sizeof(double) + 5 * CACHE_LINE, /* with room for a shuffle's last store */
    /* A fastest axis shorter than this, such as a frame's channels, goes inside the pixel. */
    SHORT_AXIS = 32,
    /* A target this large would leave the caches before anyone reads it. */
    LEAST_STREAMED_BYTES = 10 << 20,
};

typedef struct {
    char gathered[OPERANDS][TILE_BYTES], between[2][TILE_BYTES];
} tiles;

typedef struct {
    const convert_path *path;
    recipe steps;
    line_layout lines[OPERANDS];
    convert_axis along;  /* the line's axis */
    convert_axis beside; /* lines that share the source's cache lines, such as a frame's channels, take turns */
    ptrdiff_t tile_pixels;
    /* Items that are only moved need no tiles, and so little time that their rows get a loop of their own. */
    bool only_moves, weaves;
    convert_axis rows;
    weave weave;
    bool gathers, scatters, streams, coefficients_vary;
    tiles *tiles;
    char *room_for_tiles;
    const char *gathered_from[OPERANDS]; /* spares gathering the same coefficients again */
    bool met_nan;
} walk;

static const void *coefficient_tile(walk *w, int operand, const char *at, ptrdiff_t pixels) {
    const line_layout *line = &w->lines[operand];
    if (!w->coefficients_vary || !staging_is_needed(line)) return at;
    if (w->gathered_from[operand] != at) {
        /* Those that repeat in each pixel will serve later tiles, which may be longer. */
        if (!line->pixel_stride) pixels = w->tile_pixels;
        staging_gather(w->path, line, at, w->tiles->gathered[operand], pixels, pixels);
        w->gathered_from[operand] = at;
    }
    return w->tiles->gathered[operand];
}

static void convert_tile(walk *w, char *const *at, ptrdiff_t pixels, ptrdiff_t readable) {
    ptrdiff_t count = pixels * w->lines[SOURCE].width;
    const char *in = at[SOURCE];
    size_t nbytes = (size_t)(count * w->lines[TARGET].item_size);
    char *out = w->scatters || w->streams ? w->tiles->gathered[TARGET] : at[TARGET];
    if (w->gathers) {
        staging_gather(w->path, &w->lines[SOURCE], in, w->tiles->gathered[SOURCE], pixels, readable);
        in = w->tiles->gathered[SOURCE];
    }
    coefficients with = {coefficient_tile(w, SCALE, at[SCALE], pixels), coefficient_tile(w, BIAS, at[BIAS], pixels),
                         w->coefficients_vary};
    if (!w->steps.count) memcpy(out, in, nbytes);
    for (int i = 0; i < w->steps.count; i++) {
        char *next = i == w->steps.count - 1 ? out : w->tiles->between[i % 2];
        w->met_nan |= w->steps.kernels[i](in, next, count, &with);
        in = next;
    }
    if (w->scatters) staging_scatter(&w->lines[TARGET], out, at[TARGET], pixels);
    if (w->streams) w->path->stream(at[TARGET], out, nbytes);
}

static void convert_lines(walk *w, char *const *start) {
    for (ptrdiff_t first = 0; first < w->along.length; first += w->tile_pixels) {
        ptrdiff_t left = w->along.length - first;
        for (ptrdiff_t line = 0; line < w->beside.length; line++) {
            char *at[OPERANDS];
            for (int i = 0; i < OPERANDS; i++)
                at[i] = start[i] + first * w->along.stride[i] + line * w->beside.stride[i];
            convert_tile(w, at, left < w->tile_pixels ? left : w->tile_pixels, left);
        }
    }
}

static void convert_all(walk *w, const convert_job *job) {
    ptrdiff_t index[CONVERT_MAX_RANK];
    char *at[OPERANDS];
    memset(index, 0, (size_t)job->rank * sizeof *index);
    memcpy(at, job->data, sizeof at);
    for (int axis = -1; axis < job->rank;) {
        if (w->weaves) w->path->weave(at[SOURCE], at[TARGET], w->along.length, w->rows.length, &w->weave);
        else if (w->only_moves)
            staging_copy(w->path, &w->lines[SOURCE], at[SOURCE], at[TARGET], w->along.length, w->rows);
        else convert_lines(w, at);
        for (axis = 0; axis < job->rank; axis++) {
            bool wraps = ++index[axis] == job->axes[axis].length;
            for (int i = 0; i < OPERANDS; i++) at[i] += (wraps ? 1 - index[axis] : 1) * job->axes[axis].stride[i];
            if (!wraps) break;
            index[axis] = 0;
        }
    }
}

static convert_axis take_axis(convert_job *job, int index) {
    convert_axis taken = job->axes[index];
    memmove(&job->axes[index], &job->axes[index + 1], (size_t)(--job->rank - index) * sizeof taken);
    return taken;
}

static convert_axis take_axis_beside(convert_job *job, const convert_axis *along) {
    int closest = -1;
    ptrdiff_t least = magnitude(along->stride[SOURCE]);
    for (int i = 0; i < job->rank; i++) {
        ptrdiff_t stride = magnitude(job->axes[i].stride[SOURCE]);
        if (stride && stride < least) closest = i, least = stride;
    }
    return closest < 0 ? (convert_axis){.length = 1} : take_axis(job, closest);
}

/* False if lines that share the source's cache lines would have to take turns. */
static bool plan_moves(walk *w, convert_job *job, const convert_axis *pixel) {
    const convert_axis *items = pixel->length > 1 ? pixel : &w->beside;
    if ((items->length == 3 || items->length == 4) && pixel->length * w->beside.length == items->length) {
        w->weave.has_four_items = items->length == 4;
        w->weave.in = (weave_side){.item_stride = items->stride[SOURCE], .pixel_stride = w->along.stride[SOURCE]};
        w->weave.out = (weave_side){.item_stride = items->stride[TARGET], .pixel_stride = w->along.stride[TARGET]};
        w->weaves = w->gathers && weave_plan(w->path, &w->weave, size_of(job->to), w->along.length);
    }
    if (!w->weaves && w->beside.length > 1) return false;
    if (!w->weaves && w->gathers) staging_plan_shuffle(&w->lines[SOURCE]);
    w->rows = job->rank ? take_axis(job, 0) : (convert_axis){.length = 1};
    w->weave.in.row_stride = w->lines[SOURCE].shuffle.row_stride = w->rows.stride[SOURCE];
    w->weave.out.row_stride = w->rows.stride[TARGET];
    return true;
}

/* Takes the innermost axes out of the job. False if memory ran out. */
static bool plan(walk *w, convert_job *job, bool is_in_place) {
    ptrdiff_t target_bytes = size_of(job->to);
    for (int i = 0; i < job->rank; i++) target_bytes *= job->axes[i].length;
    convert_axis pixel =
        job->rank > 1 && job->axes[0].length < SHORT_AXIS ? take_axis(job, 0) : (convert_axis){.length = 1};
    w->along = take_axis(job, 0);
    w->beside = take_axis_beside(job, &w->along);
    item_type working = convert_working_type(job->formula, job->from, job->to);
    item_type types[OPERANDS] = {job->from, job->to, working, working};
    for (int i = 0; i < OPERANDS; i++) {
        w->lines[i] = (line_layout){.item_size = size_of(types[i]),
                                    .width = pixel.length,
                                    .item_stride = pixel.stride[i],
                                    .pixel_stride = w->along.stride[i]};
        if (i >= SCALE) w->coefficients_vary |= pixel.stride[i] || w->along.stride[i];
    }
    w->lines[SOURCE].is_swapped = job->source_is_swapped;
    w->lines[TARGET].is_swapped = job->target_is_swapped;
    w->gathers = is_in_place || staging_is_needed(&w->lines[SOURCE]);
    w->scatters = job->formula != FIND_NAN && staging_is_needed(&w->lines[TARGET]);
    w->only_moves =
        !w->steps.count && !w->scatters && !is_in_place && !job->source_is_swapped && plan_moves(w, job, &pixel);
    if (w->only_moves) return true;
    bool is_sparse = w->beside.length > 1 && magnitude(w->along.stride[SOURCE]) >= CACHE_LINE;
    bool is_memcpy = !w->gathers && !w->steps.count, has_long_lines = w->along.length * pixel.length >= TILE_ITEMS;
    /* Where most of the traffic is reading, pausing to stream costs more than it saves. */
    bool is_mostly_writing = job->formula != FIND_NAN && size_of(job->to) >= size_of(job->from);
    w->streams = w->path->stream && target_bytes >= LEAST_STREAMED_BYTES && is_mostly_writing && has_long_lines &&
                 !w->scatters && !is_in_place && !is_sparse && !is_memcpy;
    w->tile_pixels = w->along.length;
    if (!w->gathers && !w->scatters && !w->streams && !w->coefficients_vary && w->steps.count <= 1) return true;

    ptrdiff_t most = (is_sparse ? SPARSE_TILE_ITEMS : TILE_ITEMS) / pixel.length;
    if (most > SHORT_AXIS) most -= most % SHORT_AXIS;
    if (most < w->tile_pixels) w->tile_pixels = most;
    if (w->gathers) staging_plan_shuffle(&w->lines[SOURCE]);
    /* Not on the stack, since a thread's may be smaller than this. */
    if (!(w->room_for_tiles = malloc(sizeof(tiles) + CACHE_LINE))) return false;
    w->tiles = (tiles *)next_cache_line(w->room_for_tiles);
    return true;
}

int convert_run(const convert_path *path, convert_job *job, int waived) {
    for (int i = 0; i < job->rank; i++)
        if (!job->axes[i].length) return 0;
    axes_simplify(job);
    bool is_in_place = false;
    if (job->formula != FIND_NAN) {
        is_in_place = axes_are_in_place(job);
        int doubts = (axes_target_may_repeat(job) ? CONVERT_TARGET_MAY_REPEAT : 0) |
                     (is_in_place                      ? CONVERT_IN_PLACE
                      : axes_operands_may_overlap(job) ? CONVERT_OPERANDS_MAY_OVERLAP
                                                       : 0);
        if (doubts & ~waived) return doubts;
    }
    walk w = {.path = path, .steps = recipe_for(path, job->formula, job->from, job->to)};
    if (!plan(&w, job, is_in_place)) return CONVERT_NO_MEMORY;

    const int watched = FE_OVERFLOW | FE_UNDERFLOW | FE_INVALID;
    if (fetestexcept(watched)) feclearexcept(watched);
    convert_all(&w, job);
    if (w.streams) path->fence();
    int raised = fetestexcept(watched);
    free(w.room_for_tiles);
    return (w.met_nan ? CONVERT_NAN : 0) | (raised & FE_OVERFLOW ? CONVERT_OVERFLOW : 0) |
           (raised & FE_UNDERFLOW ? CONVERT_UNDERFLOW : 0) | (raised & FE_INVALID ? CONVERT_INVALID : 0);
}
