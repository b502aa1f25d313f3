/* The memory that a call can see. During the call ASan guards all that is not exposed, and afterwards all
 * that was not allowed to change is compared. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The bytes [low, high). */
typedef struct {
    uintptr_t low, high;
} range;

typedef struct {
    const char *name;
    unsigned char *bytes, *expected;
    size_t used;
    range *exposed;
    int exposed_count;
} arena;

void arena_clear(arena *a, const char *name);

/* Aligned to 64 bytes, with a gap on either side. */
void *arena_take(arena *a, size_t bytes);

/* Likewise, but zeroed and exposed. */
void *arena_record(arena *a, size_t bytes);

bool arena_holds(const arena *a, range r);
void arena_expose(arena *a, range r);

/* Around a call, in this order. `arena_allow` passes over NULL. */
void arena_guard(arena *a);
void arena_unguard(arena *a);
void arena_allow(arena *a, const void *start, size_t bytes);
void arena_check_the_rest(const arena *a);

/* Between `arena_unguard` and `arena_allow`. */
bool arena_changed(const arena *a);
