/* How many threads the process uses. */
#pragma once

#include "fusestep.h"

enum { FS_MAX_THREADS = 1024 };

fusestep_status fs_thread_count(int *count, fusestep_fault *fault);

/* Fills the fields of `info` that concern threads. */
fusestep_status fs_describe_threads(fusestep_info *info, fusestep_fault *fault);

/* One rank's share of the CPUs that all local ranks have together, but no more than the rank may run on.
 * `quota` is 0 for none. */
int fs_default_threads(int own_cpus, int shared_cpus, int quota, int local_ranks);
