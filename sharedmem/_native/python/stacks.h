/* Finding the line that a thread is on, from another thread and without the GIL. */
#pragma once

#include "py.h"

enum { LONGEST_FILENAME = 1024, CACHED_CODES = 512 };

/* Where this Python keeps things, in bytes from the start of each struct. _profiling/sampling.py finds them. */
typedef struct {
    int frame;                     /* in a thread's state */
    int frame_in_cframe;           /* where that leads to a _PyCFrame first, as before Python 3.13; else -1 */
    int code, caller, instruction; /* in a frame */
    int filename, line_table, first_line, bytecode;  /* in a code object */
    int bytes_data, ascii_data, text_data, kind_bit; /* in bytes and in a str */
} stack_layout;

typedef struct {
    size_t length;
    Py_UCS4 characters[LONGEST_FILENAME];
} file_name;

typedef struct {
    file_name file;
    int lineno;
} source_line;

typedef enum { OUR_FILE, INSTALLED_FILE, USERS_FILE } file_owner;

/* How files are told apart: by the first prefix that fits. A 0 ends each prefix, and its owner follows that. */
typedef struct {
    Py_UCS4 *prefixes;
    size_t length;
} file_owners;

/* What one thread needs to read the others. */
typedef struct {
    const stack_layout *layout;
    const file_owners *owners;
    struct known_code {
        const char *code, *filename, *line_table;
        file_owner owner;
    } known[CACHED_CODES];
} stack_reader;

/* The stable ABI has no name for it. */
extern PyTypeObject *stack_code_type;

/* The innermost line of the user's; or with `any_package`, failing that, of an installed package.
   Returns its owner, or OUR_FILE if there is none. */
file_owner stack_find_line(stack_reader *reader, const void *thread_state, bool any_package, source_line *out);
const void *stack_next_thread(const void *thread_state);
/* Whether its fields lie within the copies that are made of each struct. */
bool stack_layout_fits(const stack_layout *layout);
