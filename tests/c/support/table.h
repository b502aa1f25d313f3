/* A valid call, with all that it points to. Tests edit it before they run it. */
#pragma once

#include "harness.h"
#include "recipes.h"
#include "values.h"

enum { GROUPS = 8 }; /* group i has the flags i */

typedef struct {
    recipe recipe;
    int64_t count;
    array *arrays[COLUMNS];
    fusestep_tensor *tensors[COLUMNS];
    union {
        fusestep_norm_args norm; /* its first five fields are every call's */
        fusestep_accumulate_args accumulate;
        fusestep_clip_args clip;
        fusestep_cast_args cast;
        fusestep_adamw_args adamw;
    } args;
    fusestep_context context;
    fusestep_fault fault;
    void *workspace;
    fusestep_row *rows;
    fusestep_group groups[GROUPS];
    double lr, multiplier; /* the multiplier is accumulate's scale too */
    double *sum_squares, *largest, norm;
    int64_t *steps, *terms, batches;
    fusestep_result result;
} table;

/* With `count` rows yet to be set. It runs on `current_isa` and one thread. */
table *table_new(recipe r, int64_t count);

/* `layouts` has one for each column, or is NULL for dense. Values are those from position `start` on. */
void set_row(table *t, int64_t row, const recipe *r, shape s, const layout *layouts, value_kind kind,
             int64_t start);

/* Dense rows, whose values run on from one to the next. */
table *table_of(recipe r, value_kind kind, int64_t count, const int64_t *lengths);
#define TABLE(r, kind, ...) table_of(r, kind, LENGTH_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

/* Rows short, empty and of several chunks: enough work for four threads. */
table *parallel_table(recipe r);

void remove_tensor(table *t, int column, int64_t row);

/* Gives the context a dirty workspace of exactly the size that the library asks for, unless it had one. */
const fusestep_context *prepared_context(table *t);

fusestep_status run_call(call c, const void *args, const fusestep_context *context);
fusestep_status run(table *t);
fusestep_status run_phases(table *t, uint32_t phases);

/* Of all that a call may write, but for the workspace and the fault. */
uint64_t table_hash(const table *t);

void check_same_row(const table *actual, const table *expected, int64_t row);
void check_same(const table *actual, const table *expected);

/* Fails if a guard was written. */
void table_free(table *t);
void check_same_and_free(table *actual, table *expected);
