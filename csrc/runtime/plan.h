/* The start of a workspace, where a step's plan phase leaves what its later phases need.
 *
 * The Python package checks a table only once. While the table stays as it was planned, the package sets
 * `phases` back to FUSESTEP_PLAN, and runs just the later phases again. */
#pragma once

#include <stdint.h>

typedef struct {
    uint64_t magic;
    int64_t count, chunks, elements;
    uint32_t phases; /* the phases of a step that have run */
} fs_plan;
