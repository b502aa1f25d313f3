/* How many threads the process uses. */
#pragma once

#include "fusestep.h"

enum { FS_MAX_THREADS = 1024 };

fusestep_status fs_thread_count(int *count, fusestep_fault *fault);

/* Fills the fields of `info` that concern threads. */
fusestep_status fs_describe_threads(fusestep_info *info, fusestep_fault *fault);

/* The default, where `quota` is 0 for none. */
int fs_default_threads(int affinity, int quota, int local_ranks);
