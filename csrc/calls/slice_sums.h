/* Adds up the slices of a sparse gradient in a stage's buffer, which has a block to spare.
 * Every sum starts at zero and takes its slices in the order listed, so it is the dense gradient's value. */
#pragma once

#include "runtime/route.h"
#include "runtime/walk.h"

typedef struct {
    fs_slices values;     /* unset if the gradient has no elements */
    const int64_t *order; /* where given, slice k of the list is values[order[k]] */
    int32_t dtype;        /* of the sums */
    fs_kernel *combine;
    fs_scaling scaling; /* clips each slice as it is added */
} fs_adder;

#define FS_UNSCALED ((fs_scaling){.multiplier = 1, .limit = INFINITY, .factor = 1})

/* The pass of an adder. Its FS_SUM operand stands for the buffer, and has only a dtype. */
fs_pass fs_adding_pass(const fusestep_tensor *values, bool single);

void fs_init_adder(fs_adder *adder, const fs_job *job, const fusestep_tensor *values, bool single,
                   fs_scaling scaling);

/* The most runs that a stage takes, however short their slices are. */
enum { FS_MAX_RUNS = 64 };

static inline int64_t fs_runs_in_a_stage(int64_t width) {
    return width > FS_STAGE ? 1 : fs_least(FS_STAGE / width, FS_MAX_RUNS);
}

/* A run is the slices of the list that share an index: run r is slices [starts[r], starts[r + 1]).
 * Writes elements [at, at + length) of each run's sum, one run after the other. If `length` is whole
 * blocks it writes nothing past them, and `sums` then needs no block to spare. */
void fs_sum_runs(const fs_adder *adder, const int64_t *starts, int64_t runs, int64_t at, int64_t length,
                 char *sums);

/* The position of the first entry that is at least `least`, or `count`. */
int64_t fs_first_at_least(const int64_t *sorted, int64_t count, int64_t least);

/* A sparse gradient with sorted indices, as an operand that is made dense one stage at a time. */
typedef struct {
    fs_producer producer;
    fs_adder adder;
    const int64_t *indices;
    int64_t count;
} fs_dense_grad;

void fs_init_dense_grad(fs_dense_grad *grad, const fs_job *job, const fusestep_tensor *values,
                        const int64_t *indices, bool single, fs_scaling scaling);
