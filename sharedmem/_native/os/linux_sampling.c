#define _GNU_SOURCE
#include "os.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

int64_t os_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

bool os_read_memory(const void *address, void *out, size_t nbytes) {
    struct iovec to = {out, nbytes}, from = {(void *)address, nbytes};
    return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == (ssize_t)nbytes;
}

static void *run(void *task) {
    ((os_task *)task)->work(task);
    return NULL;
}

bool os_start_thread(os_task *task) {
    /* A signal that went to this thread would not wake the one that Python handles it in. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool is_started = !pthread_create(&thread, NULL, run, task);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (is_started) pthread_detach(thread);
    return is_started;
}

/* From Linux 6.12, a thread that asks for a short time slice preempts those with longer ones. */
void os_prefer_prompt_wakeups(void) {
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime_ns, deadline_ns, period_ns;
    } attributes = {0};
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) || attributes.policy != SCHED_OTHER) return;
    attributes.runtime_ns = 100000;
    (void)syscall(SYS_sched_setattr, 0, &attributes, 0);
}
