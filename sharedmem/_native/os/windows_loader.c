/* Questions about the code that the process has loaded. */
#include "os.h"

#include <stdlib.h>
#include <string.h>
#include <windows.h>

#include <psapi.h>

enum { MOST_FRAMES = 48, PATH_BYTES = 1024 };

void *os_find_symbol(const char *name) {
    DWORD room = 0, needed = 0;
    K32EnumProcessModules(GetCurrentProcess(), NULL, 0, &room);
    HMODULE *libraries = malloc(room);
    void *found = NULL;
    if (libraries && K32EnumProcessModules(GetCurrentProcess(), libraries, room, &needed))
        for (size_t i = 0; !found && i < (needed < room ? needed : room) / sizeof *libraries; i++)
            found = (void *)GetProcAddress(libraries[i], name);
    free(libraries);
    return found;
}

bool os_is_writable(void *address) {
    MEMORY_BASIC_INFORMATION pages;
    return VirtualQuery(address, &pages, sizeof pages) && pages.State == MEM_COMMIT &&
           (pages.Protect & (PAGE_READWRITE | PAGE_WRITECOPY | PAGE_EXECUTE_READWRITE | PAGE_EXECUTE_WRITECOPY));
}

static HMODULE library_around(const void *address) {
    void *base;
    return RtlPcToFileHeader((void *)address, &base);
}

static bool has_in_path(HMODULE library, const char *path_part) {
    char path[PATH_BYTES];
    if (!library || !GetModuleFileNameA(library, path, sizeof path)) return false;
    for (char *separator = path; (separator = strchr(separator, '\\'));) *separator = '/';
    return strstr(path, path_part) != NULL;
}

bool os_is_called_from(const char *path_part, const void *go_between) {
    HMODULE ours = library_around((void *)library_around), between = library_around(go_between);
    void *frames[MOST_FRAMES];
    int count = RtlCaptureStackBackTrace(0, MOST_FRAMES, frames, NULL);
    for (int i = 0; i < count; i++) {
        HMODULE caller = library_around(frames[i]);
        if (caller != ours && caller != between) return has_in_path(caller, path_part);
    }
    return false;
}
