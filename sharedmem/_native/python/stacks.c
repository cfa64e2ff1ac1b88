/* The thread that is read goes on running, and may free whatever a pointer leads to. So nothing is dereferenced here:
   every byte is copied by the system, which fails where a load would fault, and is checked before it is believed. */
#include "stacks.h"

enum { DEEPEST = 512, FRAME_BYTES = 96, CODE_BYTES = 320, TABLE_CHUNK = 1024 };

PyTypeObject *stack_code_type;

static const char *pointer_in(const char *copy, size_t offset) {
    const char *pointer;
    memcpy(&pointer, copy + offset, sizeof pointer);
    return pointer;
}

static size_t size_in(const char *copy, size_t offset) { return (size_t)pointer_in(copy, offset); }

static const char *read_pointer(const char *base, size_t offset) {
    const char *pointer;
    return base && os_read_memory(base + offset, &pointer, sizeof pointer) ? pointer : NULL;
}

static bool has_type(const char *copy, PyTypeObject *type) {
    return pointer_in(copy, offsetof(PyObject, ob_type)) == (const char *)type;
}

/* A thread's state begins with `prev` and `next`. */
const void *stack_next_thread(const void *thread_state) { return read_pointer(thread_state, sizeof(void *)); }

/* A str has its length, hash and flags after the object's header. Its kind is the bytes in each character. */
static bool read_name(const stack_layout *layout, const char *text, file_name *out) {
    char head[sizeof(PyObject) + 3 * sizeof(size_t)];
    if (!os_read_memory(text, head, sizeof head) || !has_type(head, &PyUnicode_Type)) return false;
    size_t flags = size_in(head, sizeof(PyObject) + 2 * sizeof(size_t)) >> layout->kind_bit, kind = flags & 7;
    bool is_compact = flags & 8, is_ascii = flags & 16;
    out->length = size_in(head, sizeof(PyObject));
    if (!is_compact || (kind != 1 && kind != 2 && kind != 4) || out->length > LONGEST_FILENAME) return false;
    unsigned char data[sizeof out->characters];
    if (!os_read_memory(text + (is_ascii ? layout->ascii_data : layout->text_data), data, out->length * kind))
        return false;
    for (size_t i = 0; i < out->length; i++) {
        out->characters[i] = 0;
        memcpy(&out->characters[i], data + i * kind, kind);
        if (out->characters[i] > 0x10FFFF) return false;
    }
    return true;
}

static file_owner owner_of(const file_owners *owners, const file_name *file) {
    for (size_t start = 0, end = 0; start < owners->length; start = end += 2) {
        while (owners->prefixes[end]) end++;
        if (end - start <= file->length &&
            !memcmp(owners->prefixes + start, file->characters, (end - start) * sizeof(Py_UCS4)))
            return (file_owner)owners->prefixes[end + 1];
    }
    return USERS_FILE;
}

/* ---- Line tables, whose format CPython describes in InternalDocs/code_objects.md ---- */

typedef struct {
    const char *unread;
    size_t unread_bytes, position, filled;
    unsigned char chunk[TABLE_CHUNK];
} table_reader;

static int next_byte(table_reader *table) {
    if (table->position == table->filled) {
        size_t wanted = table->unread_bytes < TABLE_CHUNK ? table->unread_bytes : TABLE_CHUNK;
        if (!wanted || !os_read_memory(table->unread, table->chunk, wanted)) return -1;
        table->unread += wanted;
        table->unread_bytes -= wanted;
        table->position = 0;
        table->filled = wanted;
    }
    return table->chunk[table->position++];
}

static int line_step(table_reader *table, int form) {
    if (form < 10 || form == 15) return 0;
    if (form < 13) return form - 10;
    int value = 0;
    for (int shift = 0, byte = 64; byte > 0 && byte & 64 && shift < 30; shift += 6)
        value |= ((byte = next_byte(table)) & 63) << shift;
    return value & 1 ? -(value >> 1) : value >> 1;
}

static bool find_lineno(const stack_layout *layout, const char *code_copy, size_t instruction, int *out) {
    const char *bytes = pointer_in(code_copy, layout->line_table);
    char head[sizeof(PyVarObject)];
    if (!os_read_memory(bytes, head, sizeof head) || !has_type(head, &PyBytes_Type)) return false;
    table_reader table = {bytes + layout->bytes_data, size_in(head, offsetof(PyVarObject, ob_size)), 0, 0, {0}};
    unsigned lineno;
    memcpy(&lineno, code_copy + layout->first_line, sizeof lineno);
    size_t covered = 0;
    for (int byte; covered <= instruction;) {
        if ((byte = next_byte(&table)) < 0) return false;
        /* Only the first byte of an entry has the top bit. */
        if (!(byte & 128)) continue;
        lineno += (unsigned)line_step(&table, byte >> 3 & 15);
        covered += (size_t)(byte & 7) + 1;
    }
    *out = (int)lineno;
    return true;
}

/* ---- Frames ---- */

static bool find_instruction(const stack_layout *layout, const char *code, const char *code_copy, const char *running,
                             size_t *out) {
    size_t count = size_in(code_copy, offsetof(PyVarObject, ob_size));
    *out = ((uintptr_t)running - (uintptr_t)code - (size_t)layout->bytecode) / 2;
#if defined Py_GIL_DISABLED && PY_VERSION_HEX >= 0x030E0000
    /* Each thread runs a copy of the bytecode. The last field leads to their number, which they follow. */
    const char *copies = pointer_in(code_copy, (size_t)layout->bytecode - sizeof(void *));
    size_t known = *out < count ? 0 : (size_t)read_pointer(copies, 0);
    for (size_t i = 1; i <= known && i <= DEEPEST && *out >= count; i++)
        *out = ((uintptr_t)running - (uintptr_t)read_pointer(copies, i * sizeof(void *))) / 2;
#endif
    return *out < count;
}

/* Fills in the line only if its file's owner is at least the one that is wanted. Any other frame counts as ours. */
static file_owner read_frame(stack_reader *reader, const char *frame_copy, file_owner wanted, source_line *out) {
    const stack_layout *layout = reader->layout;
    /* From Python 3.14, the lowest bits are a tag. */
    const char *code = (const char *)(size_in(frame_copy, layout->code) & ~(size_t)3);
    char copy[CODE_BYTES];
    if (!os_read_memory(code, copy, layout->bytecode) || !has_type(copy, stack_code_type)) return OUR_FILE;
    const char *filename = pointer_in(copy, layout->filename), *line_table = pointer_in(copy, layout->line_table);
    struct known_code *known = &reader->known[pool_hash(0, (uintptr_t)code) % CACHED_CODES];
    if (known->code == code && known->filename == filename && known->line_table == line_table && known->owner < wanted)
        return OUR_FILE;

    source_line line;
    size_t instruction;
    if (!read_name(layout, filename, &line.file)) return OUR_FILE;
    *known = (struct known_code){code, filename, line_table, owner_of(reader->owners, &line.file)};
    if (known->owner < wanted ||
        !find_instruction(layout, code, copy, pointer_in(frame_copy, layout->instruction), &instruction) ||
        !find_lineno(layout, copy, instruction, &line.lineno))
        return OUR_FILE;
    *out = line;
    return known->owner;
}

file_owner stack_find_line(stack_reader *reader, const void *thread_state, bool any_package, source_line *out) {
    const stack_layout *layout = reader->layout;
    const char *frame = read_pointer(thread_state, layout->frame);
    if (layout->frame_in_cframe >= 0) frame = read_pointer(frame, layout->frame_in_cframe);
    char copy[FRAME_BYTES];
    file_owner found = OUR_FILE;
    for (int depth = 0; frame && depth < DEEPEST; depth++, frame = pointer_in(copy, layout->caller)) {
        if (!os_read_memory(frame, copy, layout->instruction + sizeof(void *))) return OUR_FILE;
        file_owner owner =
            read_frame(reader, copy, any_package && found == OUR_FILE ? INSTALLED_FILE : USERS_FILE, out);
        if (owner == USERS_FILE) return owner;
        if (owner == INSTALLED_FILE) found = owner;
    }
    return found;
}

bool stack_layout_fits(const stack_layout *layout) {
    const int *offsets = (const int *)layout;
    for (size_t i = 0; i < sizeof *layout / sizeof *offsets; i++)
        if (offsets[i] > CODE_BYTES || (offsets[i] < 0 && offsets + i != &layout->frame_in_cframe)) return false;
    int last_in_code = layout->bytecode - (int)sizeof(void *);
    return layout->code < layout->instruction && layout->caller < layout->instruction &&
           layout->instruction + sizeof(void *) <= FRAME_BYTES && layout->filename <= last_in_code &&
           layout->line_table <= last_in_code && layout->first_line <= last_in_code && layout->kind_bit < 32;
}
