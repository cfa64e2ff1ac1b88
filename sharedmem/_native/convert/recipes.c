/* Which path runs, and which of its kernels lead from one type to another. */
#include "kernels.h"

const convert_path *convert_path_at(int index) {
#if defined(__x86_64__)
    if (avx2_is_usable() && index-- == 0) return &avx2_path;
#elif defined(__AARCH64EL__)
    if (index-- == 0) return &neon_path;
#endif
    return index == 0 ? &portable_path : NULL;
}

const char *convert_path_name(const convert_path *path) { return path->name; }

static bool is_narrow(item_type type) { return type < VECTOR_TYPES || type == BOOL; }

item_type convert_working_type(formula wanted, item_type from, item_type to) {
    if (wanted == DEQUANTIZE) return is_narrow(from) ? F32 : F64;
    /* These casts round only once. An integer that float32 rounds is too large for float16. */
    if (wanted == CAST && (to == F32 || (to == F16 && from != F64))) return F32;
    return is_narrow(from) && is_narrow(to) ? F32 : F64;
}

/* The tables have NULL where there is nothing to do. */
static void append(recipe *steps, kernel *step) {
    if (step) steps->kernels[steps->count++] = step;
}

static void append_to_float32(recipe *steps, const convert_path *path, item_type from) {
    append(steps, from < VECTOR_TYPES ? path->kernels[CAST][from][F32] : to_float32[from]);
}

static void append_from_float32(recipe *steps, const convert_path *path, item_type to) {
    if (to < VECTOR_TYPES) {
        append(steps, path->kernels[CAST][F32][to]);
    } else {
        append(steps, to_float64[F32]);
        append(steps, from_float64[to]);
    }
}

static void append_in_float32(recipe *steps, const convert_path *path, formula wanted, item_type from, item_type to) {
    kernel *const(*kernels)[VECTOR_TYPES] = path->kernels[wanted];
    if (wanted == QUANTIZE) {
        append_to_float32(steps, path, from);
        append(steps, to <= I8 && path->quantize_to_bytes[to] ? path->quantize_to_bytes[to] : kernels[F32][to]);
    } else if (from < VECTOR_TYPES && to < VECTOR_TYPES && kernels[from][to]) {
        append(steps, kernels[from][to]);
    } else {
        if (from >= VECTOR_TYPES) append_to_float32(steps, path, from), from = F32;
        append(steps, kernels[from][F32]);
        append_from_float32(steps, path, to);
    }
}

static void append_in_float64(recipe *steps, const convert_path *path, formula wanted, item_type from, item_type to) {
    if (from == F16 || from == BF16) append_to_float32(steps, path, from), from = F32;
    append(steps, to_float64[from]);
    if (wanted == QUANTIZE && is_narrow(to)) {
        append(steps, quantize_float64_narrowly);
        append_from_float32(steps, path, to);
        return;
    }
    append(steps, float64_formulas[wanted]);
    if (to == F16 || to == BF16) {
        append(steps, float64_to_odd_float32);
        append_from_float32(steps, path, to);
    } else {
        append(steps, from_float64[to]);
    }
}

recipe recipe_for(const convert_path *path, formula wanted, item_type from, item_type to) {
    recipe steps = {0};
    if (wanted == CAST && from == to) return steps;
    if (wanted == FIND_NAN) {
        append_to_float32(&steps, path, from);
        append(&steps, path->find_nan);
    } else if (convert_working_type(wanted, from, to) == F32) {
        append_in_float32(&steps, path, wanted, from, to);
    } else if (wanted == CAST && to == I32 && to_int32[from]) {
        append(&steps, to_int32[from]);
    } else if (wanted == CAST && !is_float(from) && !is_float(to)) {
        append(&steps, to_int64[from]);
        append(&steps, from_int64[to]);
    } else {
        append_in_float64(&steps, path, wanted, from, to);
    }
    return steps;
}
