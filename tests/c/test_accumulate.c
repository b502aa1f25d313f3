/* Accumulation, and how a step takes over its sums. */
#include <math.h>

#include "support/table.h"

static void check_measures_match_a_norm(const table *t) {
    table *measured = table_new(full_recipe(NORM), t->count);
    for (int64_t row = 0; row < t->count; row++) measured->tensors[TENSORS][row] = t->tensors[SUMS][row];
    CHECK_OK(run(measured));
    for (int64_t row = 0; row < t->count; row++)
        CHECK(t->sum_squares[row] == measured->sum_squares[row] && t->largest[row] == measured->largest[row]);
    CHECK(t->norm == measured->norm);
    table_free(measured);
}

TEST_ON_EACH_ISA(sums_gain_the_scaled_gradient_and_are_measured) {
    FOR_EACH_RECIPE (r) {
        if (r->call != ACCUMULATE) continue;
        describe_case("%s", recipe_name(r));
        table *before = TABLE(*r, ORDINARY, 200, 0, 3), *after = TABLE(*r, ORDINARY, 200, 0, 3);
        CHECK_OK(run(after));
        const int32_t real = r->dtypes[SUMS];
        for (int i = 0; i < 200; i++) {
            double sum = r->flags & FUSESTEP_OVERWRITE ? 0 : get(before->arrays[SUMS], i);
            double grad = r->dtypes[GRADS] ? rounded(real, get(before->arrays[GRADS], i)) : 0;
            CHECK(get(after->arrays[SUMS], i) ==
                  rounded(real, sum + rounded(real, grad * after->multiplier)));
        }
        check_measures_match_a_norm(after);
        CHECK_EQUAL(after->batches, 1);
        table_free(before);
        table_free(after);
    }
}

static table *counted_sums(void) {
    table *t = TABLE(full_recipe(ACCUMULATE), DYADIC, 50, 50, 50);
    for (int64_t row = 0; row < t->count; row++) set(&t->arrays[SUMS][row], 7, NAN);
    t->args.accumulate.terms = t->terms;
    t->args.accumulate.scale = NULL;
    remove_tensor(t, GRADS, 2);
    return t;
}

TEST_ON_EACH_ISA(a_sum_of_no_terms_is_empty_whatever_it_holds) {
    table *t = counted_sums();
    CHECK_OK(run(t));
    double first_measure = t->sum_squares[1];
    t->tensors[GRADS][1] = (fusestep_tensor){0};
    CHECK_OK(run(t));
    for (int64_t row = 0; row < t->count; row++) CHECK_EQUAL(t->terms[row], 2 - row);
    for (int64_t row = 0; row < 2; row++)
        for (int i = 0; i < 50; i++)
            CHECK(get(&t->arrays[SUMS][row], i) == (double)t->terms[row] * get(&t->arrays[GRADS][row], i));
    CHECK(isnan(get(&t->arrays[SUMS][2], 7)) && t->sum_squares[2] == 0 && t->largest[2] == 0);
    CHECK(t->sum_squares[1] == first_measure && t->norm == sqrt(t->sum_squares[0] + first_measure));
    CHECK_EQUAL(t->batches, 2);
    table_free(t);
}

TEST_ON_EACH_ISA(a_step_uses_the_measures_of_sums_and_empties_them_even_if_skipped) {
    for (int32_t skip = 0; skip <= 1; skip++) {
        recipe r = adamw_recipe(BF16, F32, 0, FUSESTEP_CLIP_GLOBAL_NORM, 0);
        table *sums = counted_sums(), *actual = TABLE(r, ORDINARY, 50, 50, 50),
              *expected = TABLE(r, ORDINARY, 50, 50, 50);
        CHECK_OK(run(sums));
        remove_tensor(expected, GRADS, 2);
        for (int64_t row = 0; row < 2; row++) expected->tensors[GRADS][row] = sums->tensors[SUMS][row];
        fusestep_adamw_args *args = &actual->args.adamw;
        args->skip = expected->args.adamw.skip = &skip;
        args->grads = sums->tensors[SUMS];
        args->sum_squares = sums->sum_squares;
        args->largest = sums->largest;
        args->terms = sums->terms;
        args->batches = &sums->batches;
        CHECK_OK(run(expected));
        CHECK_OK(run_phases(actual, FUSESTEP_PLAN | FUSESTEP_DECIDE | FUSESTEP_APPLY));
        check_same(actual, expected);
        CHECK_EQUAL(actual->steps[0], !skip);
        CHECK(sums->terms[0] == 0 && sums->terms[1] == 0 && sums->batches == 0);
        table_free(sums);
        table_free(actual);
        table_free(expected);
    }
}
