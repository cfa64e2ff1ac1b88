/* Casting, scaling and a change of layout in one pass. Only module.c knows Python.

   path      the kernels for one kind of processor: portable, AVX2 or NEON. All give the same numbers
   kernel    a loop over adjacent items
   recipe    the few kernels that lead from one type to another
   line      what one call of a recipe covers: pixels along one axis, each of one item or a few
   tile      a piece of a line, small enough to stay in the first-level cache between kernels
   narrow    a type whose every value float32 holds. Arithmetic between narrow types is done in float32 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CONVERT_MAX_RANK 64

/* The types with vector kernels come first. */
typedef enum {
    U8,
    I8,
    U16,
    I16,
    F16,
    BF16,
    F32,
    BOOL,
    U32,
    I32,
    U64,
    I64,
    F64,
    ITEM_TYPES,
    VECTOR_TYPES = BOOL
} item_type;

/* Every operation rounds on its own, as numpy's do: none is fused with the next. */
typedef enum {
    CAST,       /* x */
    AFFINE,     /* x * scale + bias */
    QUANTIZE,   /* rint(x / scale) + bias */
    DEQUANTIZE, /* (x - bias) * scale */
    FIND_NAN,   /* writes nothing; the target must describe the source */
    FORMULAS = FIND_NAN
} formula;

enum { SOURCE, TARGET, SCALE, BIAS, OPERANDS };

typedef struct {
    ptrdiff_t length;
    ptrdiff_t stride[OPERANDS]; /* in bytes */
} convert_axis;

typedef struct {
    formula formula;
    item_type from, to;
    bool source_is_swapped, target_is_swapped; /* in the other byte order */
    char *data[OPERANDS];                      /* scale and bias are of convert_working_type */
    int rank;
    convert_axis axes[CONVERT_MAX_RANK];
} convert_job;

/* What convert_run met. After the last four, nothing has been written. */
enum {
    CONVERT_NAN = 1, /* for an integer target, which then holds an arbitrary number there */
    CONVERT_OVERFLOW = 2,
    CONVERT_UNDERFLOW = 4,
    CONVERT_INVALID = 8,
    CONVERT_OPERANDS_MAY_OVERLAP = 16,
    CONVERT_TARGET_MAY_REPEAT = 32,
    CONVERT_IN_PLACE = 64, /* each result would replace its own item, which is safe */
    CONVERT_NO_MEMORY = 128,
};

typedef struct convert_path convert_path;

/* The paths that this processor can run, fastest first, and then NULL. */
const convert_path *convert_path_at(int index);
const char *convert_path_name(const convert_path *path);

/* F32 or F64. */
item_type convert_working_type(formula wanted, item_type from, item_type to);

/* Reorders the job's axes. `waived` has the doubts about overlap that the caller has settled. */
int convert_run(const convert_path *path, convert_job *job, int waived);
