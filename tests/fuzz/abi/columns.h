/* What fusestep.h asks of the tensor in each place of a table. */
#pragma once

#include "scene.h"

#define BIT(n) (1u << (n))

typedef enum { SAME_SHAPE, SAME_SLICES, ONE_FOR_EACH_BLOCK } shape_rule;

typedef struct {
    uint32_t dtypes; /* with the bit of FUSESTEP_ABSENT if it may be left out */
    bool written;
    shape_rule shape;
    int model; /* the column whose shape it follows */
} column_rule;

column_rule rule_for(const scene *s, int column, int64_t row);

/* Whether the row's group can be looked up. */
bool has_group(const scene *s, int64_t row);

/* Whether `count` structs, `stride` bytes apart, can exist. */
static inline bool stride_fits(size_t stride, size_t size, int64_t count) {
    return count == 0 || (stride >= size && stride % 8 == 0 && (__int128)stride * (count - 1) >> 62 == 0);
}
