/* Test tensors in any layout, each in a heap block of its own. Bytes that are not elements are guards. */
#pragma once

#include <stddef.h>

#include "formats.h"

enum { MAX_AXES = 4 };

typedef struct {
    int ndim;
    int64_t lengths[MAX_AXES];
} shape;

static inline shape flat(int64_t length) { return (shape){1, {length}}; }

/* All zero is dense, aligned to 64 bytes and guarded. */
typedef struct {
    int offset;        /* in bytes */
    int rotation;      /* of the order of the axes in memory */
    int gap[MAX_AXES]; /* bytes added to an axis's stride */
    unsigned reversed; /* the bits 1 << axis */
    bool ends_block;   /* no guard follows the last element, so that ASan sees a read past it too */
} layout;

layout random_layout(uint64_t *seed);

/* Shapes whose rotations are walked in tiles or transposed in stages: with rows of whole blocks and of ragged
 * ones, with several tiles each way, across chunks, and as stacks of matrices. */
enum { CROSSED_SHAPES = 7 };
extern const shape crossed_shapes[CROSSED_SHAPES];

/* Rotated, and now and then not quite dense, so that axes do not merge or columns run backwards. */
layout crossed_layout(uint64_t *seed, shape s, int rotation);

typedef struct {
    int32_t dtype;
    shape shape;
    int64_t strides[MAX_AXES], elements;
    bool dense;
    unsigned char *data, *block;
    size_t block_bytes;
} array;

void array_init(array *a, int32_t dtype, shape s, layout l);

/* Fails if a guard was written. */
void array_free(array *a);

fusestep_tensor tensor_of(const array *a);

/* Indices count in C order, whatever the layout. */
uint64_t get_bits(const array *a, int64_t index);
void set_bits(array *a, int64_t index, uint64_t bits);
static inline double get(const array *a, int64_t index) { return decode(a->dtype, get_bits(a, index)); }
static inline void set(array *a, int64_t index, double x) { set_bits(a, index, encode(a->dtype, x)); }

/* The first index at which the bits differ, or -1. Any NaN equals any NaN. */
int64_t first_difference(const array *a, const array *b);

uint64_t array_hash(uint64_t hash, const array *a);
