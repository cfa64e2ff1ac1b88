/* Questions about the code that the process has loaded. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>
#include <unwind.h>

#include "os.h"

void *os_find_symbol(const char *name) { return dlsym(RTLD_DEFAULT, name); }

/* Where a store would fault, the kernel returns an error. So it is asked to put one byte back as it was. */
bool os_is_writable(void *address) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0) return false;
    bool is_writable = write(ends[1], address, 1) == 1 && read(ends[0], address, 1) == 1;
    close(ends[0]);
    close(ends[1]);
    return is_writable;
}

typedef struct {
    uintptr_t address, start, end;
    const char *path;
} code_range;

static int match_segment(struct dl_phdr_info *library, size_t size, void *state) {
    code_range *range = state;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        uintptr_t start = library->dlpi_addr + segment->p_vaddr;
        if (segment->p_type != PT_LOAD || range->address - start >= segment->p_memsz) continue;
        *range = (code_range){range->address, start, start + segment->p_memsz, library->dlpi_name};
        return 1;
    }
    return 0;
}

static bool contains(const code_range *range, uintptr_t address) {
    return range->start <= address && address < range->end;
}

/* Extension modules are never unloaded, so a range stays true. */
static const code_range *range_around(code_range *remembered, uintptr_t address) {
    if (!contains(remembered, address)) {
        *remembered = (code_range){.address = address, .path = ""};
        dl_iterate_phdr(match_segment, remembered);
    }
    return remembered;
}

typedef struct {
    const code_range *ours, *go_between;
    uintptr_t caller;
} search;

static _Unwind_Reason_Code look_at_frame(struct _Unwind_Context *frame, void *state) {
    search *found = state;
    found->caller = _Unwind_GetIP(frame);
    return contains(found->ours, found->caller) || contains(found->go_between, found->caller) ? _URC_NO_REASON
                                                                                              : _URC_END_OF_STACK;
}

bool os_is_called_from(const char *path_part, const void *go_between) {
    static _Thread_local code_range ours, between, caller;
    search found = {range_around(&ours, (uintptr_t)look_at_frame), range_around(&between, (uintptr_t)go_between), 0};
    _Unwind_Backtrace(look_at_frame, &found);
    return strstr(range_around(&caller, found.caller)->path, path_part) != NULL;
}
