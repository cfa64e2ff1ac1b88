#include "os.h"

#include <windows.h>

int64_t os_now_ns(void) {
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return ticks.QuadPart / per_second.QuadPart * 1000000000 +
           ticks.QuadPart % per_second.QuadPart * 1000000000 / per_second.QuadPart;
}

bool os_read_memory(const void *address, void *out, size_t nbytes) {
    return ReadProcessMemory(GetCurrentProcess(), address, out, nbytes, NULL);
}

static DWORD WINAPI run(void *task) {
    ((os_task *)task)->work(task);
    return 0;
}

bool os_start_thread(os_task *task) {
    HANDLE thread = CreateThread(NULL, 0, run, task, 0, NULL);
    if (thread) CloseHandle(thread);
    return thread != NULL;
}

void os_prefer_prompt_wakeups(void) { SetThreadPriority(GetCurrentThread(), THREAD_PRIORITY_HIGHEST); }
