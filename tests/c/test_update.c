/* The update's arithmetic, element by element. */
#include <float.h>
#include <math.h>

#include "support/table.h"

static double weight_of(const table *t, int64_t row, int64_t i) {
    const array *param = &t->arrays[PARAMS][row], *master = &t->arrays[MASTERS][row];
    if (param->dtype == BF16) return decode(F32, (get_bits(param, i) << 16) + (int16_t)get_bits(master, i));
    bool has_master = param->dtype == F16 && encode(F16, get(master, i)) == get_bits(param, i);
    return get(has_master ? master : param, i);
}

static double unscaled(const table *t, int64_t row, int64_t i) {
    double g = get(&t->arrays[GRADS][row], i) * t->multiplier, limit = t->args.adamw.max_value;
    return t->recipe.flags & FUSESTEP_CLIP_VALUE ? fmax(-limit, fmin(g, limit)) : g;
}

static double clip_factor(const table *t, int64_t own_row) {
    double squares = 0;
    for (int64_t row = 0; row < t->count; row++) {
        uint32_t clips = FUSESTEP_CLIP_GLOBAL_NORM | (row == own_row ? FUSESTEP_CLIP_TENSOR_NORM : 0);
        for (int64_t i = 0; t->recipe.flags & clips && i < t->arrays[GRADS][row].elements; i++)
            squares += unscaled(t, row, i) * unscaled(t, row, i);
    }
    return fmin(1, t->args.adamw.max_norm / sqrt(squares));
}

static void check_row(const table *before, const table *after, int64_t row, int64_t table_elements) {
    const fusestep_group *group = &before->groups[before->recipe.group_flags];
    const int32_t real = before->recipe.dtypes[M];
    const double b1 = group->beta1, b2 = group->beta2, step = (double)before->steps[row] + 1;
    const double lr = rounded(real, before->lr), correction = sqrt(1 - pow(b2, step));
    const double eps = group->eps * (group->flags & FUSESTEP_KERAS_EPS ? 1 : correction);
    const double factor = clip_factor(before, row) * (group->flags & FUSESTEP_MAXIMIZE ? -1 : 1);
    /* No term passes through more than 16 roundings, here or there. A norm adds one in float64 for each
     * element, and 1 - beta2^t magnifies the error of the power. */
    const double error = 16 * (roundoff(real) + roundoff(F64)) + 2 * (double)table_elements * roundoff(F64);
    const double step_error = error + 2 * step / (1 - pow(b2, step)) * roundoff(F64);

    for (int64_t i = 0; i < before->arrays[PARAMS][row].elements; i++) {
        double g = unscaled(before, row, i) * factor, old_m = get(&before->arrays[M][row], i);
        double m = get(&after->arrays[M][row], i), v = get(&after->arrays[V][row], i);
        CHECK_NEAR(m, b1 * old_m + (1 - b1) * g, error * (b1 * fabs(old_m) + (1 - b1) * fabs(g)));
        CHECK_NEAR(v, b2 * get(&before->arrays[V][row], i) + (1 - b2) * g * g, error * v);
        if (group->flags & FUSESTEP_AMSGRAD) {
            v = fmax(v, get(&before->arrays[V_MAX][row], i));
            CHECK(get(&after->arrays[V_MAX][row], i) == v);
        }
        double decayed = weight_of(before, row, i) * (1 - lr * group->weight_decay);
        double move = lr * correction / (1 - pow(b1, step)) * m / (sqrt(v) + eps);
        CHECK_NEAR(weight_of(after, row, i), decayed - move, error * fabs(decayed) + step_error * fabs(move));

        const array *copy = &after->arrays[CAST_OUT][row];
        if (copy->block)
            CHECK_EQUAL(get_bits(copy, i), encode(copy->dtype, get(&after->arrays[PARAMS][row], i)));
        CHECK_EQUAL(get_bits(&after->arrays[GRADS][row], i), before->recipe.flags & FUSESTEP_ZERO_GRADS
                                                                 ? 0
                                                                 : get_bits(&before->arrays[GRADS][row], i));
    }
}

TEST_ON_EACH_ISA(each_element_follows_the_formula) {
    FOR_EACH_RECIPE (r) {
        if (r->call != ADAMW || !r->dtypes[GRADS]) continue;
        describe_case("%s", recipe_name(r));
        table *before = TABLE(*r, ORDINARY, 70, 1, 129), *after = TABLE(*r, ORDINARY, 70, 1, 129);
        before->steps[2] = after->steps[2] = 99;
        CHECK_OK(run(after));
        for (int64_t row = 0; row < after->count; row++) {
            check_row(before, after, row, 70 + 1 + 129);
            CHECK_EQUAL(after->steps[row], before->steps[row] + 1);
        }
        table_free(before);
        table_free(after);
    }
}

static void set_all(table *t, int column, double x) {
    for (int64_t i = 0; i < t->arrays[column]->elements; i++) set(t->arrays[column], i, x);
}

TEST_ON_EACH_ISA(a_zero_rate_moves_no_weight_whatever_the_moments) {
    for (int32_t dtype = F32; dtype <= BF16; dtype++) {
        recipe r = adamw_recipe(dtype, F32, 0, 0, 0);
        table *before = TABLE(r, NONFINITE, 500), *after = TABLE(r, NONFINITE, 500);
        after->lr = 0;
        CHECK_OK(run(after));
        CHECK_EQUAL(first_difference(after->arrays[PARAMS], before->arrays[PARAMS]), -1);
        if (master_of(dtype))
            CHECK_EQUAL(first_difference(after->arrays[MASTERS], before->arrays[MASTERS]), -1);
        CHECK(first_difference(after->arrays[M], before->arrays[M]) >= 0);
        table_free(before);
        table_free(after);
    }
}

TEST_ON_EACH_ISA(idle_moments_reach_zero_without_becoming_subnormal) {
    for (int32_t dtype = F32; dtype <= F64; dtype++) {
        const double smallest = dtype == F32 ? FLT_MIN : DBL_MIN;
        table *t = TABLE(adamw_recipe(dtype, dtype, 0, 0, 0), ORDINARY, 33);
        set_all(t, GRADS, 0);
        set_all(t, M, -smallest);
        set_all(t, V, smallest);
        CHECK_OK(run(t));
        for (int i = 0; i < 33; i++) CHECK(get(t->arrays[M], i) == 0 && get(t->arrays[V], i) == 0);
        table_free(t);
    }
}

TEST_ON_EACH_ISA(a_zero_gradient_moves_nothing_at_the_least_eps) {
    recipe r = adamw_recipe(F32, F16, 0, 0, 0);
    table *before = TABLE(r, ORDINARY, 33), *after = TABLE(r, ORDINARY, 33);
    for (int column = GRADS; column <= V; column++) set_all(after, column, 0);
    after->groups[0].eps = 1e-15;
    after->groups[0].weight_decay = 0;
    CHECK_OK(run(after));
    CHECK_EQUAL(first_difference(after->arrays[PARAMS], before->arrays[PARAMS]), -1);
    table_free(before);
    table_free(after);
}

TEST_ON_EACH_ISA(a_gradient_whose_scaling_overflows_is_still_clipped) {
    table *t = TABLE(adamw_recipe(F32, F32, 0, FUSESTEP_CLIP_GLOBAL_NORM, 0), ORDINARY, 4);
    set_all(t, GRADS, FLT_MAX);
    set_all(t, M, 0);
    t->multiplier = 1024;
    CHECK_OK(run(t));
    CHECK(!t->result.skipped);
    /* Four equal elements share the norm. The factor, the gain and two products are rounded. */
    double expected = (1 - t->groups[0].beta1) * t->args.adamw.max_norm / 2;
    CHECK_NEAR(get(t->arrays[M], 3), expected, 5 * roundoff(F32) * expected);
    table_free(t);
}
