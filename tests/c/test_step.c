/* What a step decides: counts, groups and skips. */
#include <float.h>
#include <math.h>

#include "support/table.h"

static table *three_rows(recipe r) { return TABLE(r, ORDINARY, 40, 40, 40); }

TEST(a_shared_count_advances_once) {
    table *shared = three_rows(full_recipe(ADAMW)), *separate = three_rows(full_recipe(ADAMW));
    int64_t steps = 5;
    for (int64_t row = 0; row < 3; row++) {
        shared->rows[row].steps = &steps;
        separate->steps[row] = steps;
    }
    CHECK_OK(run(shared));
    CHECK_OK(run(separate));
    CHECK_EQUAL(steps, 6);
    for (int64_t row = 0; row < 3; row++) shared->steps[row] = steps;
    check_same_and_free(shared, separate);
}

/* Neighbours differ in one of group, count and precision, or in none. */
static table *mixed_rows(const double *other_lr) {
    const struct {
        int32_t dtype;
        uint32_t group;
        int64_t steps;
    } rows[] = {{F32, 0, 3},
                {F32, 0, 3},
                {F32, 0, 8},
                {F64, 0, 8},
                {F64, FUSESTEP_KERAS_EPS, 8},
                {BF16, FUSESTEP_AMSGRAD, 8}};
    table *t = table_new(adamw_recipe(F32, F32, 0, 0, 0), LENGTH_OF(rows));
    for (int64_t row = 0; row < t->count; row++) {
        recipe r = adamw_recipe(rows[row].dtype, F32, 0, 0, rows[row].group);
        set_row(t, row, &r, flat(40), NULL, ORDINARY, row);
        t->steps[row] = rows[row].steps;
    }
    t->groups[FUSESTEP_AMSGRAD].lr = other_lr;
    t->groups[FUSESTEP_AMSGRAD].beta1 = 0.5;
    return t;
}

TEST(each_row_steps_as_it_would_alone) {
    const double other_lr = 0.25;
    table *together = mixed_rows(&other_lr);
    CHECK_OK(run(together));
    for (int64_t row = 0; row < together->count; row++) {
        table *alone = mixed_rows(&other_lr);
        for (int64_t other = 0; other < alone->count; other++)
            if (other != row) remove_tensor(alone, GRADS, other);
        CHECK_OK(run(alone));
        check_same_row(together, alone, row);
        table_free(alone);
    }
    table_free(together);
}

TEST_ON_EACH_ISA(maximize_negates_the_gradient) {
    const uint32_t flags = FUSESTEP_CLIP_VALUE | FUSESTEP_CLIP_GLOBAL_NORM | FUSESTEP_ZERO_GRADS;
    table *ascent = TABLE(adamw_recipe(F32, F32, 0, flags, FUSESTEP_MAXIMIZE), ORDINARY, 99);
    table *descent = TABLE(adamw_recipe(F32, F32, 0, flags, 0), ORDINARY, 99);
    for (int i = 0; i < 99; i++) set(descent->arrays[GRADS], i, -get(descent->arrays[GRADS], i));
    CHECK_OK(run(ascent));
    CHECK_OK(run(descent));
    check_same_and_free(ascent, descent);
}

/* Only the copy is written, and the gradient zeroed. */
static void check_row_did_not_step(const table *t, int64_t row) {
    table *expected = three_rows(t->recipe);
    array *copy = &expected->arrays[CAST_OUT][row];
    for (int64_t i = 0; i < copy->elements; i++) {
        set(copy, i, get(&expected->arrays[PARAMS][row], i));
        set(&expected->arrays[GRADS][row], i, 0);
    }
    check_same_row(t, expected, row);
    CHECK_EQUAL(t->steps[row], 0);
    table_free(expected);
}

TEST_ON_EACH_ISA(a_row_without_a_gradient_is_left_alone) {
    table *t = three_rows(full_recipe(ADAMW));
    remove_tensor(t, GRADS, 1);
    CHECK_OK(run(t));
    check_row_did_not_step(t, 1);
    CHECK(t->steps[0] == 1 && t->steps[2] == 1);
    table_free(t);
}

static void check_skip(int32_t dtype, uint32_t flags, double value, double multiplier, bool skips) {
    describe_case("dtype %d, flags %u, %g times %g", dtype, flags, value, multiplier);
    table *t = three_rows(adamw_recipe(dtype, F64, F16, flags | FUSESTEP_ZERO_GRADS, FUSESTEP_AMSGRAD));
    set(&t->arrays[GRADS][2], 39, value);
    t->multiplier = multiplier;
    CHECK_OK(run(t));
    CHECK_EQUAL(t->result.skipped, skips);
    for (int64_t row = 0; row < 3; row++)
        if (skips)
            check_row_did_not_step(t, row);
        else
            CHECK_EQUAL(t->steps[row], 1);
    table_free(t);
}

TEST_ON_EACH_ISA(a_step_is_skipped_exactly_when_its_options_say) {
    for (int32_t dtype = F32; dtype <= BF16; dtype++)
        for (uint32_t flags = 0; flags < FUSESTEP_ZERO_GRADS; flags++) {
            if (flags & FUSESTEP_CLIP_TENSOR_NORM && flags & FUSESTEP_CLIP_GLOBAL_NORM) continue;
            bool needs_norm = flags & (FUSESTEP_CLIP_TENSOR_NORM | FUSESTEP_CLIP_GLOBAL_NORM);
            bool guards = flags & FUSESTEP_SKIP_NONFINITE, clamps = flags & FUSESTEP_CLIP_VALUE;
            bool infinity_skips = guards || (needs_norm && !clamps), single = dtype != F64;
            check_skip(dtype, flags, NAN, 1, guards || needs_norm);
            check_skip(dtype, flags, -INFINITY, 1, infinity_skips);
            check_skip(dtype, flags, 1e100, 1, infinity_skips && single);
            check_skip(dtype, flags, FLT_MAX, 1, false);
            check_skip(dtype, flags, FLT_MAX, 2, guards && single);
        }
}

TEST(the_host_can_skip_and_the_result_keeps_count) {
    table *t = three_rows(full_recipe(ADAMW));
    int32_t skip = 1;
    t->args.adamw.skip = &skip;
    CHECK_OK(run(t));
    check_row_did_not_step(t, 0);
    CHECK_OK(run(t));
    CHECK(t->result.skipped && t->result.steps == 0 && t->result.skipped_steps == 2 &&
          t->result.skips_in_a_row == 2);
    skip = 0;
    CHECK_OK(run(t));
    CHECK(!t->result.skipped && t->result.steps == 1 && t->result.skipped_steps == 2 &&
          t->result.skips_in_a_row == 0);
    table_free(t);
}

static double stored_norm(const table *t) {
    table *measured = table_new(full_recipe(NORM), t->count);
    for (int64_t row = 0; row < t->count; row++) measured->tensors[TENSORS][row] = t->tensors[GRADS][row];
    CHECK_OK(run(measured));
    double norm = measured->norm;
    table_free(measured);
    return norm;
}

TEST_ON_EACH_ISA(a_known_norm_replaces_measuring) {
    table *told = three_rows(full_recipe(ADAMW)), *measuring = three_rows(full_recipe(ADAMW));
    const double norm = stored_norm(told);
    told->multiplier = measuring->multiplier = -0.5;
    told->args.adamw.known_norm = &norm;
    CHECK_OK(run_phases(told, FUSESTEP_PLAN | FUSESTEP_DECIDE | FUSESTEP_APPLY));
    CHECK_OK(run(measuring));
    CHECK(told->result.has_norm && told->result.grad_norm == norm / 2);
    check_same_and_free(told, measuring);
}

TEST(a_known_norm_that_is_not_finite_skips) {
    const double norms[] = {INFINITY, NAN};
    for (int i = 0; i < LENGTH_OF(norms); i++) {
        table *t = three_rows(full_recipe(ADAMW));
        t->args.adamw.known_norm = &norms[i];
        CHECK_OK(run(t));
        check_row_did_not_step(t, 0);
        table_free(t);
    }
}

TEST(an_infinite_threshold_measures_without_clipping) {
    table *measuring = three_rows(adamw_recipe(F32, F32, 0, FUSESTEP_CLIP_GLOBAL_NORM, 0));
    table *plain = three_rows(adamw_recipe(F32, F32, 0, 0, 0));
    measuring->args.adamw.max_norm = INFINITY;
    CHECK_OK(run(measuring));
    CHECK_OK(run(plain));
    CHECK(measuring->result.grad_norm == stored_norm(plain) * plain->multiplier && !plain->result.has_norm);
    plain->result = measuring->result;
    check_same_and_free(measuring, plain);
}

TEST(a_gradient_may_be_read_only_broadcast_and_shared) {
    recipe r = adamw_recipe(F32, F32, 0, FUSESTEP_CLIP_GLOBAL_NORM, 0);
    table *broadcast = three_rows(r), *dense = three_rows(r);
    float value = 1.5f;
    const int64_t no_stride = 0;
    for (int64_t row = 0; row < 3; row++) {
        remove_tensor(broadcast, GRADS, row);
        broadcast->tensors[GRADS][row] = (fusestep_tensor){sizeof(fusestep_tensor),      F32,        &value,
                                                           dense->tensors[GRADS]->shape, &no_stride, 1,
                                                           FUSESTEP_TENSOR_READ_ONLY};
        for (int i = 0; i < 40; i++) set(&dense->arrays[GRADS][row], i, value);
    }
    CHECK_OK(run(broadcast));
    CHECK_OK(run(dense));
    check_same_and_free(broadcast, dense);
}

TEST(counts_may_be_floats) {
    table *floats = three_rows(full_recipe(ADAMW)), *integers = three_rows(full_recipe(ADAMW));
    float steps[] = {0, 7, 0x1p24f};
    floats->args.adamw.flags |= FUSESTEP_FLOAT_STEPS;
    for (int64_t row = 0; row < 3; row++) {
        floats->rows[row].steps = &steps[row];
        integers->steps[row] = (int64_t)steps[row];
    }
    const float not_counts[] = {-1, 0.5f, NAN, INFINITY, 0};
    for (int i = 0; i < LENGTH_OF(not_counts); i++) {
        steps[0] = not_counts[i];
        CHECK_EQUAL(run(floats), not_counts[i] == 0 ? FUSESTEP_OK : FUSESTEP_BAD_VALUE);
    }
    CHECK_OK(run(integers));
    CHECK(steps[0] == 1 && steps[1] == 8 && steps[2] == 0x1p24f);
    for (int64_t row = 0; row < 3; row++) floats->steps[row] = integers->steps[row];
    check_same_and_free(floats, integers);
}

TEST(a_float_count_never_stands_still_under_compact_state) {
    table *t = three_rows(full_recipe(ADAMW));
    float steps[] = {0x1p24f - 1, 0x1p24f, 0x1p25f - 2};
    t->args.adamw.flags |= FUSESTEP_FLOAT_STEPS | FUSESTEP_COMPACT;
    for (int64_t row = 0; row < 3; row++) t->rows[row].steps = &steps[row];
    CHECK_OK(run(t));
    CHECK(steps[0] == 0x1p24f && steps[1] == 0x1p24f + 2 && steps[2] == 0x1p24f);
    table_free(t);
}

TEST(a_result_may_start_as_all_zeros) {
    table *t = three_rows(full_recipe(ADAMW));
    t->result = (fusestep_result){0};
    CHECK_OK(run(t));
    CHECK(t->result.steps == 1 && t->result.has_norm);
    table_free(t);
}
