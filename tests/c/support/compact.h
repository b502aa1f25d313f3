/* A step on one row of compact state, which starts as zeros. */
#pragma once

#include "table.h"

typedef struct {
    int32_t param, master, m, grad;
    uint32_t flags, group_flags;
} compact_recipe;

enum { COMPACT_RECIPES = 60 };

/* Every kind of weight with every kind of moment, on each of the kernel's paths. */
compact_recipe compact_recipe_at(int index);

/* A small matrix of a random shape, with a random layout for each column. */
shape compact_random_case(uint64_t *seed, layout layouts[COLUMNS]);

typedef struct {
    table *t;
    array scales[3];
    fusestep_tensor scale_tensors[3];
} compact_table;

/* `layouts` is as for set_row. */
compact_table *compact_new(compact_recipe r, shape s, const layout *layouts, value_kind kind, int64_t start);

/* Steps with a new gradient each time, and returns a hash of all that was written. */
uint64_t compact_run(compact_table *c, value_kind kind, int steps, int64_t start);

void compact_free(compact_table *c);
