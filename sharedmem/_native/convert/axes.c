/* The order in which a job's items are visited, and whether its operands overlap. */
#include "kernels.h"

static void reverse(convert_job *job, convert_axis *axis) {
    for (int operand = 0; operand < OPERANDS; operand++) {
        job->data[operand] += (axis->length - 1) * axis->stride[operand];
        axis->stride[operand] = -axis->stride[operand];
    }
}

static bool continues(const convert_axis *inner, const convert_axis *outer) {
    for (int operand = 0; operand < OPERANDS; operand++)
        if (outer->stride[operand] != inner->length * inner->stride[operand]) return false;
    return true;
}

void axes_simplify(convert_job *job) {
    convert_axis *axes = job->axes;
    int sorted = 0;
    for (int i = 0; i < job->rank; i++) {
        convert_axis axis = axes[i];
        if (axis.length == 1) continue;
        if (axis.stride[TARGET] < 0) reverse(job, &axis);
        int position = sorted++;
        for (; position > 0 && axes[position - 1].stride[TARGET] > axis.stride[TARGET]; position--)
            axes[position] = axes[position - 1];
        axes[position] = axis;
    }
    if (!sorted) axes[0] = (convert_axis){1, {[SOURCE] = size_of(job->from), [TARGET] = size_of(job->to)}};
    job->rank = 1;
    for (int i = 1; i < sorted; i++) {
        if (continues(&axes[job->rank - 1], &axes[i])) axes[job->rank - 1].length *= axes[i].length;
        else axes[job->rank++] = axes[i];
    }
}

bool axes_target_may_repeat(const convert_job *job) {
    ptrdiff_t extent = size_of(job->to);
    for (const convert_axis *axis = job->axes; axis < job->axes + job->rank; axis++) {
        if (axis->stride[TARGET] < extent) return true;
        extent += (axis->length - 1) * axis->stride[TARGET];
    }
    return false;
}

bool axes_are_in_place(const convert_job *job) {
    for (int i = 0; i < job->rank; i++)
        if (job->axes[i].stride[SOURCE] != job->axes[i].stride[TARGET]) return false;
    return job->data[SOURCE] == job->data[TARGET] && size_of(job->from) == size_of(job->to);
}

typedef struct {
    uintptr_t start, end;
} bounds;

static bounds bounds_of(const convert_job *job, int operand, item_type type) {
    bounds span = {(uintptr_t)job->data[operand], (uintptr_t)job->data[operand] + (uintptr_t)size_of(type)};
    for (int i = 0; i < job->rank; i++) {
        ptrdiff_t reach = (job->axes[i].length - 1) * job->axes[i].stride[operand];
        *(reach < 0 ? &span.start : &span.end) += (uintptr_t)reach;
    }
    return span;
}

bool axes_operands_may_overlap(const convert_job *job) {
    bounds source = bounds_of(job, SOURCE, job->from), target = bounds_of(job, TARGET, job->to);
    return source.start < target.end && target.start < source.end;
}
