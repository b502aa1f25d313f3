/* fusestep_coalesce, lazy rows and sparse terms of a sum, against loops and against the dense calls. */
#include <stdlib.h>

#include "support/compact.h"
#include "support/random.h"
#include "support/refusal.h"

/* One call of fusestep_coalesce, with all that it points to. */
typedef struct {
    array values, sums;
    fusestep_tensor tensors[2];
    int64_t *indices, *sum_indices, sum_count;
    fusestep_coalesce_args args;
    fusestep_fault fault;
} coalescing;

/* The indices are `spread` times a number below `distinct`. */
static coalescing *coalescing_new(int32_t dtype, int64_t count, int64_t width, int64_t distinct,
                                  int64_t spread, uint64_t *seed) {
    coalescing *c = allocate(1, sizeof *c);
    const shape s = {2, {count, width}};
    const bool strided = count < 100 && random_below(seed, 2);
    array_init(&c->values, dtype, s, strided ? random_layout(seed) : (layout){.ends_block = true});
    array_init(&c->sums, arithmetic_of(dtype), s, strided ? random_layout(seed) : (layout){0});
    fill(&c->values, ORDINARY, false, 0);
    fill(&c->sums, ORDINARY, false, 1);
    c->tensors[0] = tensor_of(&c->values), c->tensors[1] = tensor_of(&c->sums);
    c->indices = allocate(count, sizeof(int64_t));
    c->sum_indices = allocate(3 * count, sizeof(int64_t));
    for (int64_t k = 0; k < count; k++) c->indices[k] = spread * random_below(seed, distinct);
    c->args = (fusestep_coalesce_args){sizeof c->args,
                                       0,
                                       1,
                                       sizeof c->tensors,
                                       &c->tensors[0],
                                       &c->tensors[1],
                                       (const int64_t *const *)&c->indices,
                                       &c->sum_indices,
                                       &c->sum_count};
    return c;
}

static fusestep_status coalesce(coalescing *c) {
    c->fault = (fusestep_fault){.size = sizeof c->fault};
    fusestep_context context = {sizeof context, current_isa, .fault = &c->fault, .num_threads = 3};
    context.workspace_bytes = fusestep_workspace_bytes(c->args.values, 1, c->args.stride);
    context.workspace = allocate(context.workspace_bytes, 1);
    const fusestep_status status = fusestep_coalesce(&c->args, &context);
    free(context.workspace);
    return status;
}

static void coalescing_free(coalescing *c) {
    array_free(&c->values), array_free(&c->sums);
    free(c->indices), free(c->sum_indices), free(c);
}

static void check_sums(const coalescing *c, int64_t count, int64_t width) {
    const int32_t dtype = c->sums.dtype;
    double *sum = allocate(width, sizeof *sum);
    int64_t found = 0;
    for (int64_t n = 0; n < c->sum_count; n++) {
        const int64_t before = found;
        CHECK(n == 0 || c->sum_indices[n] > c->sum_indices[n - 1]);
        memset(sum, 0, (size_t)width * sizeof *sum);
        for (int64_t k = 0; k < count; k++) {
            if (c->indices[k] != c->sum_indices[n]) continue;
            found++;
            for (int64_t j = 0; j < width; j++)
                sum[j] = decode(dtype, encode(dtype, sum[j] + get(&c->values, k * width + j)));
        }
        CHECK(found > before);
        for (int64_t j = 0; j < width; j++) CHECK(get(&c->sums, n * width + j) == sum[j]);
    }
    CHECK_EQUAL(found, count);
    free(sum);
}

TEST_ON_EACH_ISA(coalescing_sums_the_repeats_in_the_order_listed) {
    const int64_t cases[][4] = {
        {0, 4, 1, 1},       {5, 0, 3, 1},   {90, 1, 80, 1}, {40, 3, 9, 777},
        {30, 32, 20, 4099}, {20, 33, 1, 0}, {9, 700, 4, 1}, {9, 64, 7, INT64_C(1) << 60},
        {2100, 96, 500, 31}};
    uint64_t seed = 1;
    for (int i = 0; i < LENGTH_OF(cases); i++) {
        for (int32_t dtype = F32; dtype <= (cases[i][0] > 100 ? F32 : BF16); dtype++) {
            describe_case("case %d, dtype %d", i, dtype);
            coalescing *c = coalescing_new(dtype, cases[i][0], cases[i][1], cases[i][2], cases[i][3], &seed);
            CHECK_OK(coalesce(c));
            check_sums(c, cases[i][0], cases[i][1]);
            coalescing_free(c);
        }
    }
}

TEST(kept_repeats_are_sorted_stably) {
    uint64_t seed = 1;
    coalescing *c = coalescing_new(BF16, 50, 3, 6, 5000, &seed);
    c->args.flags = FUSESTEP_KEEP_REPEATS;
    CHECK_OK(coalesce(c));
    CHECK_EQUAL(c->sum_count, 50);
    for (int64_t index = 0, n = 0; index < 6 * 5000; index += 5000) {
        for (int64_t k = 0; k < 50; k++) {
            if (c->indices[k] != index) continue;
            CHECK_EQUAL(c->sum_indices[n], index);
            CHECK(get(&c->sums, 3 * n++ + 2) == get(&c->values, 3 * k + 2));
        }
    }
    coalescing_free(c);
}

#define CHECK_COALESCING_MISTAKE(mistake, status, name)                                                      \
    do {                                                                                                     \
        coalescing *c = coalescing_new(F16, 4, 3, 9, 1, &(uint64_t){1});                                     \
        const uint64_t before = array_hash(0, &c->sums);                                                     \
        mistake;                                                                                             \
        CHECK_EQUAL(coalesce(c), status);                                                                    \
        CHECK(same_name(c->fault.field, name) && array_hash(0, &c->sums) == before && c->sum_count == 0);    \
        coalescing_free(c);                                                                                  \
    } while (0)

TEST(a_malformed_coalescing_is_refused) {
    CHECK_COALESCING_MISTAKE(c->indices[3] = -1, FUSESTEP_BAD_INDEX, "indices");
    CHECK_COALESCING_MISTAKE(c->args.indices = NULL, FUSESTEP_BAD_VALUE, "indices");
    CHECK_COALESCING_MISTAKE(c->args.sum_indices = NULL, FUSESTEP_BAD_VALUE, "sum_indices");
    CHECK_COALESCING_MISTAKE(c->args.sum_counts = NULL, FUSESTEP_BAD_VALUE, "sum_counts");
    CHECK_COALESCING_MISTAKE(c->tensors[1].dtype = F16, FUSESTEP_BAD_DTYPE, "sums");
    CHECK_COALESCING_MISTAKE(c->tensors[1].ndim = 1, FUSESTEP_SHAPE_MISMATCH, "sums");
    CHECK_COALESCING_MISTAKE(c->tensors[0].ndim = c->tensors[1].ndim = 0, FUSESTEP_BAD_VALUE, "values");
}

/* Gives a table of one row a sparse gradient with every `every`th slice of its dense one, and zeroes the
 * other slices there. Returns the indices, for the caller to free with `slices`. */
static int64_t *thin_out(table *t, int64_t every, array *slices) {
    array *dense = t->arrays[GRADS];
    const int64_t width = dense->shape.lengths[1], count = dense->shape.lengths[0] / every;
    int64_t *indices = allocate(count + 1, sizeof *indices);
    array_init(slices, dense->dtype, (shape){2, {count, width}}, (layout){.ends_block = true});
    for (int64_t k = 0; k < count; k++) indices[k] = (k + 1) * every - 1;
    for (int64_t i = 0; i < dense->elements; i++) {
        if ((i / width + 1) % every)
            set(dense, i, 0);
        else
            set_bits(slices, i / width / every * width + i % width, get_bits(dense, i));
    }
    return indices;
}

static void check_lazy_step(compact_recipe r, shape s, const layout *layouts, int64_t every) {
    compact_table *tables[3];
    for (int i = 0; i < 3; i++) {
        tables[i] = compact_new(r, s, layouts, ORDINARY, 0);
        compact_run(tables[i], ORDINARY, 1, 0);
        fill(tables[i]->t->arrays[GRADS], ORDINARY, false, 5);
        tables[i]->t->args.adamw.flags &= ~(uint32_t)FUSESTEP_ZERO_GRADS;
    }
    table *dense = tables[0]->t, *lazy = tables[1]->t;
    array slices;
    int64_t *indices = thin_out(dense, every, &slices);
    lazy->tensors[GRADS][0] = tensor_of(&slices);
    lazy->args.adamw.grad_indices = (const int64_t *const *)&indices;
    lazy->groups[r.group_flags].flags |= FUSESTEP_LAZY_ROWS;
    lazy->context.num_threads = 3;
    CHECK_OK(run(dense));
    CHECK_OK(run(lazy));
    CHECK_EQUAL(lazy->steps[0], 2);

    const int64_t width = s.lengths[1];
    for (int64_t i = 0; i < lazy->arrays[PARAMS]->elements; i++) {
        const compact_table *expected = tables[(i / width + 1) % every ? 2 : 0];
        for (int column = PARAMS; column < COLUMNS; column++)
            if (column != GRADS && lazy->tensors[column]->dtype)
                CHECK_EQUAL(get_bits(lazy->arrays[column], i), get_bits(expected->t->arrays[column], i));
        for (int moment = 0; moment < 3; moment++)
            if (expected->scales[moment].elements)
                CHECK_EQUAL(get_bits(&tables[1]->scales[moment], i / FUSESTEP_BLOCK),
                            get_bits(&expected->scales[moment], i / FUSESTEP_BLOCK));
    }
    array_free(&slices), free(indices);
    for (int i = 0; i < 3; i++) compact_free(tables[i]);
}

TEST_ON_EACH_ISA(lazy_rows_get_the_dense_bits_and_the_others_keep_theirs) {
    const int64_t any_widths[] = {1, 7, 33, 530}, block_widths[] = {32, 96, 544};
    uint64_t seed = 1;
    for (int index = 0; index < COMPACT_RECIPES; index++) {
        describe_case("recipe %d", index);
        const compact_recipe r = compact_recipe_at(index);
        layout layouts[COLUMNS];
        shape s = compact_random_case(&seed, layouts);
        s.lengths[1] = r.m == I8 ? block_widths[random_below(&seed, 3)] : any_widths[random_below(&seed, 4)];
        check_lazy_step(r, s, index % 2 ? layouts : NULL, 1 + random_below(&seed, 5));
    }
}

TEST(lazy_rows_are_shared_among_threads) {
    check_lazy_step((compact_recipe){F32, 0, F32, F32, FUSESTEP_ZERO_GRADS}, (shape){2, {8400, 48}}, NULL, 2);
}

TEST(a_lazy_row_has_the_chunks_of_its_gradient) {
    table *t = TABLE(adamw_recipe(F32, F32, 0, 0, 0), ORDINARY, 300000);
    t->arrays[GRADS]->shape.lengths[0] = 2;
    t->args.adamw.grad_indices = (const int64_t *[]){(int64_t[]){7, 299999}};
    CHECK_OK(run_phases(t, FUSESTEP_PLAN));
    CHECK_EQUAL(fusestep_chunk_count(&t->context), 5);
    t->groups[0].flags = FUSESTEP_LAZY_ROWS;
    CHECK_OK(run_phases(t, FUSESTEP_PLAN));
    CHECK_EQUAL(fusestep_chunk_count(&t->context), 1);
    t->arrays[GRADS]->shape.lengths[0] = 300000;
    table_free(t);
}

TEST(lazy_rows_refuse_slices_that_share_a_block_of_codes) {
    compact_table *c = compact_new((compact_recipe){F32, 0, I8, F32}, (shape){2, {2, 48}}, NULL, ORDINARY, 0);
    c->t->groups[0].flags = FUSESTEP_LAZY_ROWS;
    CHECK_OK(run(c->t));
    c->t->args.adamw.grad_indices = (const int64_t *[]){(int64_t[]){0, 1}};
    CHECK_REFUSED(c->t, run(c->t), FUSESTEP_BAD_VALUE, "lazy_rows", 0);
    compact_free(c);
}

TEST_ON_EACH_ISA(a_sparse_term_is_added_as_the_dense_one_is) {
    FOR_EACH_RECIPE (r) {
        if (r->call != ACCUMULATE || !r->dtypes[GRADS]) continue;
        describe_case("%s", recipe_name(r));
        table *dense = table_new(*r, 1), *sparse = table_new(*r, 1);
        set_row(dense, 0, r, (shape){2, {40, 35}}, NULL, ORDINARY, 0);
        set_row(sparse, 0, r, (shape){2, {40, 35}}, NULL, ORDINARY, 0);
        array slices;
        int64_t *indices = thin_out(dense, 3, &slices);
        sparse->tensors[GRADS][0] = tensor_of(&slices);
        sparse->args.accumulate.grad_indices = (const int64_t *const *)&indices;
        CHECK_OK(run(dense));
        CHECK_OK(run(sparse));
        CHECK_EQUAL(first_difference(sparse->arrays[SUMS], dense->arrays[SUMS]), -1);
        CHECK(sparse->norm == dense->norm);
        indices[1] = 40;
        CHECK_REFUSED(sparse, run(sparse), FUSESTEP_BAD_INDEX, "grad_indices", 0);
        array_free(&slices), free(indices), table_free(dense), table_free(sparse);
    }
}

TEST(the_first_release_s_accumulate_arguments_still_work) {
    table *t = TABLE(full_recipe(ACCUMULATE), ORDINARY, 40),
          *expected = TABLE(full_recipe(ACCUMULATE), ORDINARY, 40);
    t->args.accumulate.size = offsetof(fusestep_accumulate_args, grad_indices);
    t->args.accumulate.grad_indices = (const int64_t *const *)8; /* past the struct's end, so never read */
    CHECK_OK(run(t));
    CHECK_OK(run(expected));
    check_same_and_free(t, expected);
}
