#include "table.h"

#include <stdlib.h>
#include <string.h>

#include "math/verdict.h"
#include "random.h"
#include "runtime/chunks.h"

static void point_arguments(table *t) {
    fusestep_tensor **c = t->tensors;
#define COMMON(kind) sizeof t->args.kind, t->recipe.flags, t->count, sizeof(fusestep_tensor)
#define MEASURES .sum_squares = t->sum_squares, .largest = t->largest, .norm = &t->norm
    switch (t->recipe.call) {
    case NORM: t->args.norm = (fusestep_norm_args){COMMON(norm), c[TENSORS], MEASURES}; break;
    case ACCUMULATE:
        t->args.accumulate = (fusestep_accumulate_args){COMMON(accumulate), c[SUMS],  c[GRADS],
                                                        &t->multiplier,     MEASURES, .batches = &t->batches};
        break;
    case CLIP:
        t->args.clip = (fusestep_clip_args){COMMON(clip), c[TENSORS], .threshold = 0.7, &t->norm};
        break;
    case CAST: t->args.cast = (fusestep_cast_args){COMMON(cast), .sources = c[0], c[1], c[2], c[3]}; break;
    default:
        t->args.adamw = (fusestep_adamw_args){COMMON(adamw),
                                              c[PARAMS],
                                              c[GRADS],
                                              c[M],
                                              c[V],
                                              c[V_MAX],
                                              c[MASTERS],
                                              c[CAST_OUT],
                                              .rows = t->rows,
                                              .row_stride = sizeof *t->rows,
                                              .groups = t->groups,
                                              .group_count = GROUPS,
                                              .group_stride = sizeof *t->groups,
                                              .max_value = t->recipe.flags & FUSESTEP_CLIP_VALUE ? 0.625 : 0,
                                              .max_norm = t->recipe.flags & FS_NORM_CLIPS ? 0.7 : 0,
                                              .grad_multiplier = &t->multiplier,
                                              .result = &t->result};
    }
}

table *table_new(recipe r, int64_t count) {
    table *t = allocate(1, sizeof *t);
    *t = (table){.recipe = r, .count = count, .lr = 0.01, .multiplier = 0.375};
    for (int column = 0; column < COLUMNS; column++) {
        t->arrays[column] = allocate(count, sizeof(array));
        t->tensors[column] = allocate(count, sizeof(fusestep_tensor));
    }
    t->rows = allocate(count, sizeof *t->rows);
    t->sum_squares = allocate(count, sizeof(double));
    t->largest = allocate(count, sizeof(double));
    t->steps = allocate(count, sizeof(int64_t));
    t->terms = allocate(count, sizeof(int64_t));
    for (uint32_t i = 0; i < GROUPS; i++)
        t->groups[i] =
            (fusestep_group){sizeof(fusestep_group), i, &t->lr, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-3,
                             .weight_decay = 0.1};
    t->result.size = sizeof t->result;
    t->fault.size = sizeof t->fault;
    t->context = (fusestep_context){sizeof t->context, current_isa, .fault = &t->fault, .num_threads = 1};
    point_arguments(t);
    return t;
}

/* A master takes its weight's values, or every float16 weight would count as edited. */
static int value_column(call c, int column) {
    if (c == CAST) return column % 2;
    return column == MASTERS ? PARAMS : column;
}

void set_row(table *t, int64_t row, const recipe *r, shape s, const layout *layouts, value_kind kind,
             int64_t start) {
    for (int column = 0; column < COLUMNS; column++) {
        remove_tensor(t, column, row);
        if (!r->dtypes[column]) continue;
        array *a = &t->arrays[column][row];
        array_init(a, r->dtypes[column], s, layouts ? layouts[column] : (layout){0});
        bool is_square = r->call == ADAMW && (column == V || column == V_MAX);
        fill(a, kind, is_square, start + 277 * value_column(r->call, column));
        t->tensors[column][row] = tensor_of(a);
    }
    t->rows[row] = (fusestep_row){sizeof(fusestep_row), (int32_t)r->group_flags, &t->steps[row]};
}

table *table_of(recipe r, value_kind kind, int64_t count, const int64_t *lengths) {
    table *t = table_new(r, count);
    for (int64_t row = 0, start = 0; row < count; start += lengths[row++])
        set_row(t, row, &r, flat(lengths[row]), NULL, kind, start);
    return t;
}

table *parallel_table(recipe r) {
    return TABLE(r, ORDINARY, 0, 3 * FS_MIN_CHUNK + 17, 5, 0, FS_MIN_CHUNK, 1000, 1, 0);
}

void remove_tensor(table *t, int column, int64_t row) {
    array_free(&t->arrays[column][row]);
    t->tensors[column][row] = (fusestep_tensor){0};
}

const fusestep_context *prepared_context(table *t) {
    if (!t->workspace) {
        size_t bytes = fusestep_workspace_bytes(t->tensors[0], t->count, sizeof(fusestep_tensor));
        CHECK(bytes > 0);
        t->context.workspace = t->workspace = memset(allocate(1, bytes), 0xFF, bytes);
        t->context.workspace_bytes = bytes;
    }
    return &t->context;
}

fusestep_status run_call(call c, const void *args, const fusestep_context *context) {
    switch (c) {
    case NORM: return fusestep_norm(args, context);
    case ACCUMULATE: return fusestep_accumulate(args, context);
    case CLIP: return fusestep_clip(args, context);
    case CAST: return fusestep_cast(args, context);
    default: return fusestep_adamw(args, FUSESTEP_STEP, context);
    }
}

fusestep_status run(table *t) { return run_call(t->recipe.call, &t->args, prepared_context(t)); }

fusestep_status run_phases(table *t, uint32_t phases) {
    return fusestep_adamw(&t->args.adamw, phases, prepared_context(t));
}

static uint64_t hash_double(uint64_t hash, double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    return hash_in(hash, canonical(F64, bits));
}

static uint64_t hash_of_scalars(const table *t) {
    const fusestep_result *r = &t->result;
    const int64_t counts[] = {t->batches, r->skipped,       r->has_norm,
                              r->steps,   r->skipped_steps, r->skips_in_a_row};
    uint64_t hash = hash_double(hash_double(0, t->norm), r->grad_norm);
    for (int i = 0; i < LENGTH_OF(counts); i++) hash = hash_in(hash, counts[i]);
    for (int64_t row = 0; row < t->count; row++) {
        hash = hash_double(hash_double(hash, t->sum_squares[row]), t->largest[row]);
        hash = hash_in(hash_in(hash, t->steps[row]), t->terms[row]);
    }
    return hash;
}

uint64_t table_hash(const table *t) {
    uint64_t hash = hash_of_scalars(t);
    for (int column = 0; column < COLUMNS; column++)
        for (int64_t row = 0; row < t->count; row++) hash = array_hash(hash, &t->arrays[column][row]);
    return hash;
}

void check_same_row(const table *actual, const table *expected, int64_t row) {
    for (int column = 0; column < COLUMNS; column++) {
        const array *a = &actual->arrays[column][row], *b = &expected->arrays[column][row];
        int64_t i = a->block && b->block ? first_difference(a, b) : -1;
        CHECK_THAT(i < 0, "column %d, row %ld, element %ld of %ld is %#lx, not %#lx", column, row, i,
                   a->elements, get_bits(a, i), get_bits(b, i));
    }
}

void check_same(const table *actual, const table *expected) {
    for (int64_t row = 0; row < expected->count; row++) check_same_row(actual, expected, row);
    CHECK(hash_of_scalars(actual) == hash_of_scalars(expected));
}

void table_free(table *t) {
    for (int column = 0; column < COLUMNS; column++) {
        for (int64_t row = 0; row < t->count; row++) array_free(&t->arrays[column][row]);
        free(t->arrays[column]);
        free(t->tensors[column]);
    }
    void *owned[] = {t->rows, t->sum_squares, t->largest, t->steps, t->terms, t->workspace, t};
    for (int i = 0; i < LENGTH_OF(owned); i++) free(owned[i]);
}

void check_same_and_free(table *actual, table *expected) {
    check_same(actual, expected);
    table_free(actual);
    table_free(expected);
}
