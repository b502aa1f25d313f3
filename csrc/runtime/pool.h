/* The library's own threads: started on first need, asleep when idle, forgotten in a forked child. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Makes sure that a region can have `threads` threads, the caller's included. */
bool fs_pool_reserve(int threads);

/* Runs each task once, on the caller and on up to `threads` - 1 workers as they come free. */
void fs_pool_run(int threads, int64_t tasks, void (*run)(void *work, int64_t task), void *work);
