/* Lines of pixels with three items each: splitting them into planes, merging planes, and reordering them.
   Those with four are split here too, and otherwise left to a shuffle, since 16 bytes hold whole pixels of them. */
#include "kernels.h"

/* Where an item lies among a turn's three times 16 bytes. */
static ptrdiff_t place_in_turn(const weave_side *side, ptrdiff_t size, ptrdiff_t pixel, ptrdiff_t item) {
    if (side->pixel_stride < 0) pixel = SHUFFLE_BYTES / size - 1 - pixel;
    if (side->pixel_stride == size) return item * SHUFFLE_BYTES + pixel * size;
    return (3 * pixel + (side->item_stride < 0 ? 2 - item : item)) * size;
}

/* False unless it is three planes, or whole pixels with no gaps. */
static bool plan_side(weave_side *side, ptrdiff_t size) {
    bool is_planar = side->pixel_stride == size;
    if (!is_planar && (magnitude(side->pixel_stride) != 3 * size || magnitude(side->item_stride) != size)) return false;
    side->step = SHUFFLE_BYTES / size * side->pixel_stride;
    ptrdiff_t lowest = side->pixel_stride < 0 ? side->step - side->pixel_stride : 0;
    if (!is_planar && side->item_stride < 0) lowest -= 2 * size;
    for (int i = 0; i < 3; i++) side->offsets[i] = lowest + i * (is_planar ? side->item_stride : SHUFFLE_BYTES);
    return true;
}

/* Each window's picks leave four bytes of each item side by side, in the pixels' order. */
static bool plan_four_items(weave *how, ptrdiff_t size) {
    weave_side *in = &how->in;
    if (size > 4 || how->out.pixel_stride != size || magnitude(in->pixel_stride) != 4 * size ||
        magnitude(in->item_stride) != size)
        return false;
    ptrdiff_t window_step = 4 / size * in->pixel_stride;
    ptrdiff_t lowest = (window_step < 0 ? window_step - in->pixel_stride : 0) - (in->item_stride < 0 ? 3 * size : 0);
    in->step = 4 * window_step;
    for (ptrdiff_t i = 0; i < 4; i++) {
        in->offsets[i] = lowest + i * window_step;
        how->out.offsets[i] = i * how->out.item_stride;
        for (ptrdiff_t byte = 0; byte < 4; byte++)
            how->picks[0][0][4 * i + byte] =
                (uint8_t)(byte / size * in->pixel_stride + i * in->item_stride + byte % size - lowest);
    }
    return true;
}

bool weave_plan(const convert_path *path, weave *how, ptrdiff_t size, ptrdiff_t pixels) {
    how->turn_pixels = SHUFFLE_BYTES / size;
    if (!path->weave || pixels < LEAST_WEAVE_TURNS * how->turn_pixels) return false;
    if (how->has_four_items) return plan_four_items(how, size);
    bool keeps_planes = how->in.pixel_stride == size && how->out.pixel_stride == size;
    if (keeps_planes || !plan_side(&how->in, size) || !plan_side(&how->out, size)) return false;
    memset(how->picks, SHUFFLE_SKIP, sizeof how->picks);
    for (ptrdiff_t pixel = 0; pixel < how->turn_pixels; pixel++)
        for (ptrdiff_t item = 0; item < 3; item++) {
            size_t from = (size_t)place_in_turn(&how->in, size, pixel, item);
            size_t to = (size_t)place_in_turn(&how->out, size, pixel, item);
            for (ptrdiff_t byte = 0; byte < size; byte++, from++, to++)
                how->picks[to / SHUFFLE_BYTES][from / SHUFFLE_BYTES][to % SHUFFLE_BYTES] = from % SHUFFLE_BYTES;
        }
    return true;
}
