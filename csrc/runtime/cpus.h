/* Which CPUs the library's threads may use. */
#pragma once

#include <sched.h>
#include <stdbool.h>
#include <sys/types.h>

/* One cpu_set_t holds 1,024 CPUs, and the kernel refuses a set that is smaller than its own. */
typedef struct {
    cpu_set_t sets[8];
} fs_cpus;

static inline int fs_count_cpus(const fs_cpus *cpus) { return CPU_COUNT_S(sizeof *cpus, cpus->sets); }

static inline bool fs_same_cpus(const fs_cpus *a, const fs_cpus *b) {
    return CPU_EQUAL_S(sizeof *a, a->sets, b->sets);
}

/* Adds the affinity mask of a thread, where 0 is the caller. A thread that cannot be asked adds nothing. */
void fs_add_affinity(fs_cpus *cpus, pid_t thread);

/* Turns the calling thread's mask into the CPUs for its helpers. The two differ where the host has pinned
 * the caller alone, which says nothing about where other threads belong. */
void fs_widen_if_pinned(fs_cpus *cpus);
