/* Every call with every combination of dtypes, so that one loop reaches all the kernels. */
#pragma once

#include "formats.h"

typedef enum { NORM, ACCUMULATE, CLIP, CAST, ADAMW, CALLS } call;

/* The columns of each call, in the order of its arguments. */
enum { TENSORS };
enum { SUMS, GRADS };
enum { SOURCES, TARGETS, SOURCE_MASTERS, TARGET_MASTERS };
enum { PARAMS, /* GRADS */ M = 2, V, V_MAX, MASTERS, CAST_OUT, COLUMNS };

typedef struct {
    call call;
    uint32_t flags, group_flags;
    int32_t dtypes[COLUMNS]; /* 0 where absent */
} recipe;

recipe adamw_recipe(int32_t param, int32_t grad, int32_t cast_out, uint32_t flags, uint32_t group_flags);

/* One for each call, which fills all of its columns. */
recipe full_recipe(call c);

/* The list runs from the first to the end. */
const recipe *first_recipe(void);
const recipe *end_of_recipes(void);
#define FOR_EACH_RECIPE(r) for (const recipe *r = first_recipe(); r < end_of_recipes(); r++)

/* Whether an element's result depends on the others. */
static inline bool couples_elements(const recipe *r) {
    return (r->call == CLIP || r->call == ADAMW) &&
           r->flags & (FUSESTEP_CLIP_TENSOR_NORM | FUSESTEP_CLIP_GLOBAL_NORM | FUSESTEP_SKIP_NONFINITE);
}

const char *call_name(call c);

/* Valid until the next call. */
const char *recipe_name(const recipe *r);
