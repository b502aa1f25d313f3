#include "array.h"

#include <stdlib.h>
#include <string.h>

#include "harness.h"
#include "random.h"

/* As any dtype this is a large finite number, so a guard that is read spoils a result too. */
enum { GUARD = 0x5A, GUARD_BYTES = 64 };

layout random_layout(uint64_t *seed) {
    layout l = {.offset = (int)random_below(seed, 64)};
    if (random_below(seed, 4) == 0) return l;
    l.rotation = (int)random_below(seed, MAX_AXES);
    for (int axis = 0; axis < MAX_AXES; axis++) {
        if (random_below(seed, 3) == 0) l.gap[axis] = (int)random_below(seed, 17);
        if (random_below(seed, 4) == 0) l.reversed |= 1u << axis;
    }
    l.ends_block = random_below(seed, 2);
    return l;
}

const shape crossed_shapes[CROSSED_SHAPES] = {{2, {67, 1013}},    {2, {40, 576}},    {2, {3, 2999}},
                                              {2, {900, 9}},      {3, {2, 35, 290}}, {4, {3, 41, 3, 3}},
                                              {4, {9, 2, 17, 33}}};

layout crossed_layout(uint64_t *seed, shape s, int rotation) {
    layout l = {
        .offset = (int)random_below(seed, 64), .rotation = rotation, .ends_block = random_below(seed, 2)};
    if (random_below(seed, 4) == 0) l.gap[random_below(seed, s.ndim)] = 8;
    if (random_below(seed, 4) == 0) l.reversed = 1u << random_below(seed, s.ndim);
    return l;
}

void array_init(array *a, int32_t dtype, shape s, layout l) {
    *a = (array){.dtype = dtype, .shape = s, .elements = 1, .dense = true};
    int64_t span = bytes_of(dtype), start = 0;
    for (int place = s.ndim - 1; place >= 0; place--) {
        int axis = (place + l.rotation) % s.ndim;
        int64_t stride = span + l.gap[axis], reach = s.lengths[axis] ? stride * (s.lengths[axis] - 1) : 0;
        bool reversed = l.reversed >> axis & 1;
        a->strides[axis] = reversed ? -stride : stride;
        a->dense &= axis == place && !reversed && l.gap[axis] == 0;
        a->elements *= s.lengths[axis];
        start += reversed ? reach : 0;
        span += reach;
    }
    a->block_bytes = GUARD_BYTES + l.offset + (a->elements ? span : 0) + (l.ends_block ? 0 : GUARD_BYTES);
    void *block;
    CHECK(posix_memalign(&block, 64, a->block_bytes) == 0);
    a->block = memset(block, GUARD, a->block_bytes);
    a->data = a->block + GUARD_BYTES + l.offset + (a->elements ? start : 0);
}

static bool all_guards(const unsigned char *from, const unsigned char *to) {
    return from == to || (*from == GUARD && memcmp(from, from + 1, to - from - 1) == 0);
}

void array_free(array *a) {
    if (!a->block) return;
    unsigned char *end = a->block + a->block_bytes;
    if (a->dense) {
        CHECK(all_guards(a->block, a->data));
        CHECK(all_guards(a->data + a->elements * bytes_of(a->dtype), end));
    } else {
        for (int64_t i = 0; i < a->elements; i++) set_bits(a, i, GUARD * (UINT64_MAX / 0xFF));
        CHECK(all_guards(a->block, end));
    }
    free(a->block);
    *a = (array){0};
}

fusestep_tensor tensor_of(const array *a) {
    return (fusestep_tensor){.size = sizeof(fusestep_tensor),
                             .dtype = a->dtype,
                             .data = a->data,
                             .shape = a->shape.lengths,
                             .strides = a->dense && a->elements % 2 ? NULL : a->strides, /* both spellings */
                             .ndim = a->shape.ndim};
}

static unsigned char *address_of(const array *a, int64_t index) {
    if (a->dense) return a->data + index * bytes_of(a->dtype);
    int64_t offset = 0;
    for (int axis = a->shape.ndim - 1; axis >= 0; axis--) {
        offset += index % a->shape.lengths[axis] * a->strides[axis];
        index /= a->shape.lengths[axis];
    }
    return a->data + offset;
}

/* These two rely on little-endian order, which both supported architectures have. */
uint64_t get_bits(const array *a, int64_t index) {
    uint64_t bits = 0;
    memcpy(&bits, address_of(a, index), bytes_of(a->dtype));
    return bits;
}

void set_bits(array *a, int64_t index, uint64_t bits) {
    memcpy(address_of(a, index), &bits, bytes_of(a->dtype));
}

int64_t first_difference(const array *a, const array *b) {
    CHECK(a->dtype == b->dtype && a->elements == b->elements);
    if (a->dense && b->dense && memcmp(a->data, b->data, a->elements * bytes_of(a->dtype)) == 0) return -1;
    for (int64_t i = 0; i < a->elements; i++)
        if (canonical(a->dtype, get_bits(a, i)) != canonical(b->dtype, get_bits(b, i))) return i;
    return -1;
}

uint64_t array_hash(uint64_t hash, const array *a) {
    for (int64_t i = 0; i < a->elements; i++) hash = hash_in(hash, canonical(a->dtype, get_bits(a, i)));
    return hash;
}
