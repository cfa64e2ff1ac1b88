/* Passing each row of a frame's target through the kernels. Between them it stays in the first-level cache. */
#include <stdlib.h>

#include "frame.h"
#include "kernels.h"

/* Components that are read together. */
typedef struct {
    sampler sampler;
    frame_plane plane;
    frame_axis rows;
    tap next; /* of the target's next row */
    int16_t *const *lines;
    /* Where the target's rows share the frame's, each of those is sampled once, and kept by its parity. */
    bool keeps_rows;
    ptrdiff_t kept_rows[2];
    int16_t *kept[2][3];
} reader;

typedef struct {
    const convert_path *path;
    const frame_job *job;
    ptrdiff_t pixels, item_size;
    int reader_count;
    reader readers[3];
    int16_t *sampled[3], *mixed[3];
    yuv_matrix matrix;
    kernel *finish[3];
    float scale[3]; /* for levels */
    line_layout layout;
    bool is_planar, is_interleaved, merges, merges_levels;
    weave merge;
    char *items[3], *border[3];
    char *room, *unused;
} pass;

/* Fewer of the frame's rows than this for each of the target's, and keeping them is faster than sampling twice. */
static const double KEEPING_STEP = 1.4;

static int16_t as_weight(double x) { return (int16_t)(x * (1 << WEIGHT_BITS) + (x < 0 ? -0.5 : 0.5)); }

static yuv_matrix matrix_of(const frame_job *job) {
    double red = job->red_share, blue = job->blue_share, green = 1 - red - blue;
    double chroma = (job->is_full_range ? 1 : 255.0 / 224) / 4;
    double red_v = 2 * (1 - red) * chroma, blue_u = 2 * (1 - blue) * chroma;
    return (yuv_matrix){.black = job->is_full_range ? 0 : 16 << LEVEL_BITS,
                        .luma = as_weight((job->is_full_range ? 1 : 255.0 / 219) / 2),
                        .red_v = as_weight(red_v),
                        .green_u = as_weight(-blue_u * blue / green),
                        .green_v = as_weight(-red_v * red / green),
                        .blue_u = as_weight(blue_u)};
}

static void *take(pass *p, ptrdiff_t nbytes) {
    char *taken = p->unused;
    p->unused += round_up(nbytes, CACHE_LINE);
    return taken;
}

static bool allocate_lines(pass *p) {
    ptrdiff_t line = round_up(p->pixels * (ptrdiff_t)sizeof(int16_t), CACHE_LINE);
    ptrdiff_t row = round_up(p->job->width * p->item_size, CACHE_LINE);
    /* Zeroed, since the kernels also read a line's padding. */
    if (!(p->room = calloc((size_t)(3 * (4 * line + 2 * row) + CACHE_LINE), 1))) return false;
    p->unused = next_cache_line(p->room);
    for (int c = 0; c < 3; c++) p->sampled[c] = take(p, line), p->mixed[c] = take(p, line), p->items[c] = take(p, row);
    for (int c = 0; c < 3; c++) p->border[c] = take(p, row);
    return true;
}

static bool can_join(const reader *r, const frame_plane *plane) {
    uintptr_t distance = (uintptr_t)plane->data - (uintptr_t)r->plane.data;
    return plane->row_stride == r->plane.row_stride && plane->pixel_stride == r->plane.pixel_stride &&
           distance + SHUFFLE_BYTES / 2 < SHUFFLE_BYTES;
}

static bool plan_readers(pass *p) {
    const frame_job *job = p->job;
    int wanted = job->is_yuv && job->channels == 1 ? 1 : job->components;
    for (int c = 0; c < wanted;) {
        reader *r = &p->readers[p->reader_count++];
        int halves_columns = c ? job->halves_columns : 0, halves_rows = c ? job->halves_rows : 0;
        int end = !c && (job->halves_columns || job->halves_rows) ? 1 : wanted;
        r->plane = job->source[c];
        r->lines = &p->sampled[c];
        r->rows = axis_between(job->from.top, job->from.bottom, halves_rows, job->to.bottom - job->to.top);
        r->next = tap_at(&r->rows, 0);
        r->keeps_rows = r->rows.step < KEEPING_STEP * (1 << halves_rows);
        r->kept_rows[0] = r->kept_rows[1] = -1;
        for (; c < end && can_join(r, &job->source[c]); c++) {
            for (int i = 0; i < 2; i++) r->kept[i][r->sampler.components] = take(p, p->pixels * 2);
            r->sampler.offsets[r->sampler.components++] = job->source[c].data - r->plane.data;
        }
        r->sampler.pixels = p->pixels;
        frame_axis columns = axis_between(job->from.left, job->from.right, halves_columns, p->pixels);
        if (!sampler_plan(&r->sampler, &columns, r->plane.pixel_stride, p->path != &portable_path)) return false;
    }
    if (job->is_yuv) p->matrix = matrix_of(job);
    /* Gray is Y with no colour. */
    for (int c = wanted; c < job->components; c++)
        for (ptrdiff_t i = 0; i < p->pixels; i++) p->sampled[c][i] = 128 << LEVEL_BITS;
    return true;
}

static void plan_target(pass *p) {
    const frame_job *job = p->job;
    const frame_plane *planes = job->target;
    ptrdiff_t size = p->item_size;
    p->layout = (line_layout){
        .item_size = size, .width = 1, .pixel_stride = planes->pixel_stride, .is_swapped = job->target_is_swapped};
    p->is_planar = !staging_is_needed(&p->layout);
    p->is_interleaved = job->channels == 3 && !job->target_is_swapped && planes->pixel_stride == 3 * size &&
                        planes[1].data - planes[0].data == size;
    p->merge.in = (weave_side){.item_stride = p->items[1] - p->items[0], .pixel_stride = size};
    p->merge.out = (weave_side){.item_stride = size, .pixel_stride = 3 * size};
    p->merges = p->merges_levels = p->is_interleaved && weave_plan(p->path, &p->merge, size, p->pixels);
    for (int c = 0; c < job->channels; c++) {
        bool is_plain = job->type == U8 && job->scale[c] == 1 && job->bias[c] == 0;
        p->finish[c] = is_plain ? p->path->frames.levels_to_bytes : p->path->kernels[AFFINE][I16][job->type];
        p->merges_levels &= is_plain;
        p->scale[c] = job->scale[c] / (1 << LEVEL_BITS);
    }
}

static char *pixel_at(const frame_plane *plane, ptrdiff_t row, ptrdiff_t column) {
    return plane->data + row * plane->row_stride + column * plane->pixel_stride;
}

static void repeat(char *items, ptrdiff_t nbytes, ptrdiff_t total) {
    for (; nbytes < total; nbytes *= 2)
        memcpy(items + nbytes, items, (size_t)(total - nbytes < nbytes ? total - nbytes : nbytes));
}

/* Makes one row of the fill: for each channel, or of whole pixels across all three borders' memory. */
static void plan_border(pass *p) {
    const frame_job *job = p->job;
    ptrdiff_t size = p->item_size;
    for (int c = 0; c < job->channels; c++) {
        char *first = p->is_interleaved ? p->border[0] + c * size : p->border[c];
        coefficients with = {&job->scale[c], &job->bias[c], false};
        p->path->kernels[AFFINE][F32][job->type]((const char *)&job->fill[c], first, 1, &with);
        if (!p->is_interleaved) repeat(first, size, job->width * size);
    }
    if (p->is_interleaved) repeat(p->border[0], 3 * size, job->width * 3 * size);
}

static void fill(pass *p, ptrdiff_t row, ptrdiff_t left, ptrdiff_t right) {
    size_t nbytes = (size_t)((right - left) * p->item_size);
    for (int c = 0; c < (p->is_interleaved ? 1 : p->job->channels); c++) {
        char *out = pixel_at(&p->job->target[c], row, left);
        if (p->is_interleaved || p->is_planar) memcpy(out, p->border[c], p->is_planar ? nbytes : 3 * nbytes);
        else staging_scatter(&p->layout, memcpy(p->items[c], p->border[c], nbytes), out, right - left);
    }
}

static int16_t *const *kept_row(const pass *p, reader *r, ptrdiff_t row) {
    if (r->kept_rows[row % 2] != row) {
        const char *start = pixel_at(&r->plane, row, 0);
        p->path->frames.sample(&r->sampler, &(row_pair){start, start, 0, r->plane.row_stride}, r->kept[row % 2]);
        r->kept_rows[row % 2] = row;
    }
    return r->kept[row % 2];
}

static void read_row(const pass *p, reader *r, ptrdiff_t index, const int16_t **lines) {
    tap at = r->next;
    r->next = tap_at(&r->rows, index + 1);
    int16_t *const *result = r->lines;
    if (!r->keeps_rows) {
        row_pair rows = {pixel_at(&r->plane, at.first, 0), pixel_at(&r->plane, at.second, 0), at.weight,
                         (r->next.first - at.first) * r->plane.row_stride};
        p->path->frames.sample(&r->sampler, &rows, result);
    } else if (at.weight) {
        int16_t *const *upper = kept_row(p, r, at.first), *const *lower = kept_row(p, r, at.second);
        for (int c = 0; c < r->sampler.components; c++)
            p->path->frames.blend(upper[c], lower[c], at.weight, result[c], p->pixels);
    } else {
        result = kept_row(p, r, at.first);
    }
    for (int c = 0; c < r->sampler.components; c++) lines[r->lines - p->sampled + c] = result[c];
}

/* Turns the components' lines into those of red, green and blue, or into gray in the first. */
static void mix_colours(const pass *p, const int16_t **lines) {
    const frame_job *job = p->job;
    const frame_kernels *kernels = &p->path->frames;
    if (job->is_yuv) {
        kernels->yuv_to_rgb(lines, p->mixed, p->pixels, &p->matrix);
        for (int c = 0; c < 3; c++) lines[c] = p->mixed[c];
    } else if (job->components == 1) {
        lines[1] = lines[2] = lines[0];
    } else if (job->channels == 1) {
        kernels->blend(lines[1], lines[0], as_weight(job->red_share / (1 - job->blue_share)), p->mixed[0], p->pixels);
        kernels->blend(p->mixed[0], lines[2], as_weight(job->blue_share), p->mixed[1], p->pixels);
        lines[0] = p->mixed[1];
    }
}

static void write_row(const pass *p, ptrdiff_t row, const int16_t *const *colours) {
    const frame_job *job = p->job;
    bool reverses = job->is_bgr && job->channels == 3;
    const int16_t *lines[3] = {colours[reverses ? 2 : 0], colours[1], colours[reverses ? 0 : 2]};
    char *first = pixel_at(job->target, row, job->to.left);
    if (p->merges_levels) {
        p->path->weave_levels(lines, first, p->pixels, &p->merge);
        return;
    }
    for (int c = 0; c < job->channels; c++) {
        char *out = pixel_at(&job->target[c], row, job->to.left);
        coefficients with = {&p->scale[c], &job->bias[c], false};
        for (ptrdiff_t at = 0; p->is_planar && at < p->pixels * p->item_size; at += CACHE_LINE)
            fetch(out, job->target[c].row_stride + at);
        p->finish[c]((const char *)lines[c], p->is_planar ? out : p->items[c], p->pixels, &with);
        if (!p->is_planar && !p->merges) staging_scatter(&p->layout, p->items[c], out, p->pixels);
    }
    if (p->merges) p->path->weave(p->items[0], first, p->pixels, 1, &p->merge);
}

static void convert_rows(pass *p) {
    const frame_job *job = p->job;
    for (ptrdiff_t row = 0; row < job->height; row++) {
        if (row < job->to.top || row >= job->to.bottom) {
            fill(p, row, 0, job->width);
            continue;
        }
        const int16_t *lines[3] = {p->sampled[0], p->sampled[1], p->sampled[2]};
        for (int i = 0; i < p->reader_count; i++) read_row(p, &p->readers[i], row - job->to.top, lines);
        mix_colours(p, lines);
        if (job->to.left) fill(p, row, 0, job->to.left);
        write_row(p, row, lines);
        if (job->to.right < job->width) fill(p, row, job->to.right, job->width);
    }
}

bool frame_run(const convert_path *path, const frame_job *job) {
    pass p = {.path = path, .job = job, .pixels = job->to.right - job->to.left, .item_size = size_of(job->type)};
    bool is_planned = allocate_lines(&p) && plan_readers(&p);
    if (is_planned) {
        plan_target(&p);
        plan_border(&p);
        convert_rows(&p);
    }
    for (int i = 0; i < p.reader_count; i++) free(p.readers[i].sampler.taps);
    free(p.room);
    return is_planned;
}
