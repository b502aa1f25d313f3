#include "harness.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

/* Turns a hang into a failure. Far more than any test takes, even under emulation. */
enum { WATCHDOG_SECONDS = 900 };

int32_t current_isa = FUSESTEP_ISA_DEFAULT;
static char current_case[256];

void describe_case(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(current_case, sizeof current_case, format, arguments);
    va_end(arguments);
}

void fail(const char *file, int line, const char *format, ...) {
    fprintf(stderr, "%s:%d: ", file, line);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s%s\n", *current_case ? "\n    in case: " : "", current_case);
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
    abort(); /* so that libFuzzer keeps the input */
#else
    _exit(EXIT_FAILURE);
#endif
}

bool passes_in_child(void (*body)(void)) {
    fflush(stdout);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        alarm(WATCHDOG_SECONDS);
        body();
        exit(EXIT_SUCCESS); /* not _exit, since the sanitizers give their verdict at exit */
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    if (WIFSIGNALED(status)) fprintf(stderr, "ended by a signal: %s\n", strsignal(WTERMSIG(status)));
    return status == 0;
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    CHECK(memory);
    return memory;
}
