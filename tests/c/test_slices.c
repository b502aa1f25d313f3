/* Gathers, scatters and sparse gradients, against loops over their elements. */
#include <stdlib.h>

#include "support/refusal.h"

enum { ROWS = 5, SLICES = 6 };
static const int64_t widths[] = {1, 3, 33, 700, 30001};

/* Runs on two threads where the work is large enough. The first column is `first`. */
#define RUN(function, args, first, fault_)                                                                   \
    ({                                                                                                       \
        fusestep_context context = {                                                                         \
            .size = sizeof context, .isa = current_isa, .num_threads = 2, .fault = fault_};                  \
        context.workspace_bytes = fusestep_workspace_bytes(first, 1, sizeof *(first));                       \
        context.workspace = allocate(context.workspace_bytes, 1);                                            \
        fusestep_status status = function(args, &context);                                                   \
        free(context.workspace);                                                                             \
        status;                                                                                              \
    })

static array filled(int32_t dtype, int64_t rows, int64_t width, uint64_t *seed) {
    array a;
    array_init(&a, dtype, (shape){2, {rows, width}},
               width % 3 ? (layout){.ends_block = true} : random_layout(seed));
    for (int64_t i = 0; i < a.elements; i++) set(&a, i, (double)((i * 7 + rows) % 11 + 1));
    return a;
}

static fusestep_status gather(const array *source, const int64_t *indices, const array *target,
                              fusestep_fault *fault) {
    const fusestep_tensor from = tensor_of(source), to = tensor_of(target);
    const fusestep_gather_args args = {sizeof args, 0, 1, sizeof to, &to, &from, &indices};
    return RUN(fusestep_gather, &args, &to, fault);
}

static fusestep_status scatter(const array *target, const int64_t *indices, const array *updates,
                               int64_t op) {
    const fusestep_tensor from = tensor_of(updates), to = tensor_of(target);
    const fusestep_scatter_args args = {sizeof args, 0, 1, sizeof to, &from, &to, &indices, op};
    return RUN(fusestep_scatter, &args, &from, NULL);
}

TEST_ON_EACH_ISA(gathers_and_scatters_follow_their_indices) {
    const int64_t indices[SLICES] = {4, 0, 4, 2, 4, 1};
    uint64_t seed = 1;
    for (int w = 0; w < LENGTH_OF(widths); w++) {
        const int64_t width = widths[w];
        describe_case("width %lld", (long long)width);
        array x = filled(FUSESTEP_FLOAT32, ROWS, width, &seed),
              expected = filled(FUSESTEP_FLOAT32, ROWS, width, &seed);
        array rows = filled(FUSESTEP_BFLOAT16, SLICES, width, &seed),
              updates = filled(FUSESTEP_FLOAT32, SLICES, width, &seed);
        CHECK_OK(gather(&x, indices, &rows, NULL));
        CHECK_OK(scatter(&x, indices, &updates, FUSESTEP_SCATTER_DIV));
        for (int64_t i = 0; i < rows.elements; i++)
            CHECK(get(&rows, i) == get(&expected, indices[i / width] * width + i % width));
        for (int64_t i = 0; i < updates.elements; i++) {
            int64_t at = indices[i / width] * width + i % width;
            set(&expected, at, get(&expected, at) / get(&updates, i));
        }
        CHECK_EQUAL(first_difference(&x, &expected), -1);
        array_free(&x), array_free(&expected), array_free(&rows), array_free(&updates);
    }
}

TEST(bad_indices_ops_and_divisors_are_refused) {
    uint64_t seed = 1;
    array x = filled(FUSESTEP_FLOAT16, ROWS, 4, &seed), rows = filled(FUSESTEP_FLOAT16, 2, 4, &seed);
    array narrow = filled(FUSESTEP_FLOAT16, 2, 2, &seed);
    set(&rows, 7, -0.0);
    const uint64_t before = array_hash(array_hash(0, &x), &rows);
    fusestep_fault fault = {.size = sizeof fault};
    CHECK_EQUAL(gather(&x, (int64_t[]){0, ROWS}, &rows, &fault), FUSESTEP_BAD_INDEX);
    CHECK(same_name(fault.field, "indices") && fault.index == 0 && fault.other_index == 1);
    CHECK_EQUAL(gather(&x, NULL, &rows, NULL), FUSESTEP_BAD_VALUE);
    CHECK_EQUAL(gather(&x, (int64_t[]){0, 1}, &narrow, NULL), FUSESTEP_SHAPE_MISMATCH);
    CHECK_EQUAL(scatter(&x, (int64_t[]){0, -1}, &rows, FUSESTEP_SCATTER_ADD), FUSESTEP_BAD_INDEX);
    CHECK_EQUAL(scatter(&x, (int64_t[]){0, 1}, &rows, FUSESTEP_SCATTER_MAX + 1), FUSESTEP_BAD_VALUE);
    CHECK_EQUAL(scatter(&x, (int64_t[]){0, 1}, &rows, FUSESTEP_SCATTER_DIV), FUSESTEP_BAD_VALUE);
    CHECK(array_hash(array_hash(0, &x), &rows) == before);
    array_free(&x), array_free(&rows), array_free(&narrow);
}

static fusestep_status whole_step(const fusestep_adamw_args *args, const fusestep_context *context) {
    return fusestep_adamw(args, FUSESTEP_STEP, context);
}

/* `state` is the parameter and its two moments. */
static fusestep_status step(const array *state, const array *grad, const int64_t *indices, uint32_t flags) {
    const fusestep_tensor t[] = {tensor_of(&state[0]), tensor_of(grad), tensor_of(&state[1]),
                                 tensor_of(&state[2])};
    const fusestep_group group = {sizeof group, 0, &(double){0.01}, 0.9, 0.999, 1e-8, 0.1};
    const fusestep_row row = {sizeof row, 0, &(int64_t){0}};
    const fusestep_adamw_args args = {.size = sizeof args,
                                      .flags = flags,
                                      .count = 1,
                                      .stride = sizeof t,
                                      .params = &t[0],
                                      .grads = &t[1],
                                      .m = &t[2],
                                      .v = &t[3],
                                      .rows = &row,
                                      .row_stride = sizeof row,
                                      .groups = &group,
                                      .group_count = 1,
                                      .group_stride = sizeof group,
                                      .grad_indices = &indices};
    return RUN(whole_step, &args, &t[0], NULL);
}

TEST_ON_EACH_ISA(a_sparse_step_is_the_dense_step_of_the_summed_slices) {
    const int64_t indices[SLICES] = {0, 2, 2, 2, 4, 4};
    uint64_t seed = 1;
    for (int w = 0; w < LENGTH_OF(widths); w++) {
        const int64_t width = widths[w];
        describe_case("width %lld", (long long)width);
        array state[6], slices = filled(FUSESTEP_BFLOAT16, SLICES, width, &seed);
        array dense = filled(FUSESTEP_FLOAT32, ROWS, width, &seed);
        for (int i = 0; i < 6; i++) state[i] = filled(FUSESTEP_FLOAT32, ROWS, width, &seed);
        for (int64_t i = 0; i < dense.elements; i++) set(&dense, i, 0);
        for (int64_t i = 0; i < slices.elements; i++) {
            int64_t at = indices[i / width] * width + i % width;
            set(&dense, at, get(&dense, at) + get(&slices, i));
        }
        CHECK_EQUAL(step(state, &slices, (int64_t[]){0, 2, 1, 2, 4, 4}, 0), FUSESTEP_BAD_INDEX);
        CHECK_EQUAL(step(state, &slices, indices, FUSESTEP_ZERO_GRADS), FUSESTEP_BAD_VALUE);
        CHECK_OK(step(state, &slices, indices, FUSESTEP_SKIP_NONFINITE));
        CHECK_OK(step(state + 3, &dense, NULL, 0));
        for (int i = 0; i < 3; i++) CHECK_EQUAL(first_difference(&state[i], &state[i + 3]), -1);
        for (int i = 0; i < 6; i++) array_free(&state[i]);
        array_free(&slices), array_free(&dense);
    }
}
