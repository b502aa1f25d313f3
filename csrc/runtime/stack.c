#include "runtime/stack.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime/validate.h"

/* More than the deepest call takes, as a test checks. The header and the docs state this limit. */
enum { NEEDED_BYTES = 64 << 10 };

/* Holds the lowest address of each thread's stack, which is slow to look up. */
static pthread_key_t stack_end;
static bool has_key;

__attribute__((constructor)) static void make_key(void) {
    has_key = pthread_key_create(&stack_end, NULL) == 0;
}

/* The main thread's stack grows on demand and has no fixed end, so it gets an address far from any stack. */
static void *find_stack_end(void) {
    void *end = (void *)1;
    pthread_attr_t attributes;
    size_t bytes;
    if (syscall(SYS_gettid) != getpid() && pthread_getattr_np(pthread_self(), &attributes) == 0) {
        pthread_attr_getstack(&attributes, &end, &bytes);
        pthread_attr_destroy(&attributes);
    }
    return end;
}

fusestep_status fs_check_stack(const fs_job *job) {
    if (!has_key) return FUSESTEP_OK;
    void *end = pthread_getspecific(stack_end);
    if (!end) pthread_setspecific(stack_end, end = find_stack_end());
    /* A coroutine's stack lies elsewhere. Its distance is then huge, or wraps around to be, and passes. */
    uintptr_t free_bytes = (uintptr_t)__builtin_frame_address(0) - (uintptr_t)end;
    return free_bytes < NEEDED_BYTES ? fs_fail(job, FUSESTEP_SMALL_STACK, "stack", -1) : FUSESTEP_OK;
}
