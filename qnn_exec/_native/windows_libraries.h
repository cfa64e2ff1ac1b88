/* Loading a DLL, for both qnn_exec._core and the sim backend. Paths and messages are in UTF-8. */
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <windows.h>

/* What the library needs is looked for beside it first. NULL, with the reason in GetLastError, on failure. */
static inline HMODULE load_for_good(const char *path) {
    int length = MultiByteToWideChar(CP_UTF8, 0, path, -1, NULL, 0);
    wchar_t *wide = length ? malloc((size_t)length * sizeof *wide) : NULL;
    if (!wide) return NULL;
    MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, length);
    for (wchar_t *separator = wide; (separator = wcschr(separator, L'/'));) *separator = L'\\';
    /* A damaged file would otherwise open a dialog. */
    DWORD mode;
    SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);
    HMODULE library = LoadLibraryExW(wide, NULL, wcschr(wide, L'\\') ? LOAD_WITH_ALTERED_SEARCH_PATH : 0);
    DWORD error = GetLastError();
    SetThreadErrorMode(mode, NULL);
    if (library)
        GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN, (void *)library,
                           &library);
    free(wide);
    SetLastError(error);
    return library;
}

/* The text lasts until this thread's next call. Windows' own words do not say which file they are about. */
static inline const char *describe_failure(const char *path, DWORD error) {
    static _Thread_local char text[2048];
    const char *reason = error == ERROR_MOD_NOT_FOUND    ? "it is missing, or a DLL that it needs is"
                         : error == ERROR_BAD_EXE_FORMAT ? "it is not a DLL for this Python's architecture"
                         : error == ERROR_PROC_NOT_FOUND ? "a function is missing from it, or from a DLL that it needs"
                                                         : "it cannot be loaded";
    snprintf(text, sizeof text, "%s: %s (Windows error %lu)", path, reason, error);
    return text;
}
