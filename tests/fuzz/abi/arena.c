#include "arena.h"

#include <sanitizer/asan_interface.h>
#include <string.h>

#include "support/harness.h"

enum { CAPACITY = 1 << 26, MAX_EXPOSED = 1 << 17, GAP = 64 };

void arena_clear(arena *a, const char *name) {
    static const size_t alignment = 1 << 12;
    if (!a->bytes) {
        unsigned char *block = allocate(CAPACITY + alignment, 1);
        *a = (arena){name, block + -(uintptr_t)block % alignment, allocate(CAPACITY, 1),
                     .exposed = allocate(MAX_EXPOSED, sizeof(range))};
    }
    memset(a->bytes, 0, a->used);
    a->used = GAP;
    a->exposed_count = 0;
}

void *arena_take(arena *a, size_t bytes) {
    void *start = a->bytes + a->used;
    a->used += (bytes + 2 * GAP - 1) / GAP * GAP;
    CHECK(a->used <= CAPACITY);
    return start;
}

void *arena_record(arena *a, size_t bytes) {
    void *start = arena_take(a, bytes);
    arena_expose(a, (range){(uintptr_t)start, (uintptr_t)start + bytes});
    return start;
}

bool arena_holds(const arena *a, range r) {
    return r.low >= (uintptr_t)a->bytes && r.high <= (uintptr_t)a->bytes + a->used;
}

void arena_expose(arena *a, range r) {
    CHECK(a->exposed_count < MAX_EXPOSED && arena_holds(a, r));
    a->exposed[a->exposed_count++] = r;
}

void arena_guard(arena *a) {
    memcpy(a->expected, a->bytes, a->used);
    ASAN_POISON_MEMORY_REGION(a->bytes, a->used);
    for (const range *r = a->exposed; r < a->exposed + a->exposed_count; r++)
        ASAN_UNPOISON_MEMORY_REGION((void *)r->low, r->high - r->low);
}

void arena_unguard(arena *a) { ASAN_UNPOISON_MEMORY_REGION(a->bytes, a->used); }

void arena_allow(arena *a, const void *start, size_t bytes) {
    if (start) memcpy(a->expected + ((const unsigned char *)start - a->bytes), start, bytes);
}

bool arena_changed(const arena *a) { return memcmp(a->bytes, a->expected, a->used) != 0; }

void arena_check_the_rest(const arena *a) {
    for (size_t i = arena_changed(a) ? 0 : a->used; i < a->used; i++)
        CHECK_THAT(a->bytes[i] == a->expected[i], "byte %zu of the %s should not have been written", i,
                   a->name);
}
