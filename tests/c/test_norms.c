/* Norms, and the clips that stand alone. */
#include <math.h>

#include "runtime/chunks.h"
#include "support/table.h"

static double sum_of_squares(const array *a) {
    double sum = 0;
    for (int64_t i = 0; i < a->elements; i++) sum += get(a, i) * get(a, i);
    return sum;
}

static double largest_of(const array *a) {
    double largest = 0;
    for (int64_t i = 0; i < a->elements; i++) largest = fmax(largest, fabs(get(a, i)));
    return largest;
}

TEST_ON_EACH_ISA(every_element_is_counted_once) {
    for (int32_t dtype = F32; dtype <= BF16; dtype++) {
        table *t = TABLE(((recipe){NORM, 0, 0, {dtype}}), DYADIC, 0, 1, 31, FS_MIN_CHUNK + 33, 0, 64);
        CHECK_OK(run(t));
        double total = 0;
        for (int64_t row = 0; row < t->count; row++) {
            CHECK(t->sum_squares[row] == sum_of_squares(&t->arrays[TENSORS][row]));
            CHECK(t->largest[row] == largest_of(&t->arrays[TENSORS][row]));
            total += t->sum_squares[row];
        }
        CHECK(t->norm == sqrt(total));
        table_free(t);
    }
}

TEST_ON_EACH_ISA(squares_are_summed_in_float64) {
    for (int32_t dtype = F32; dtype <= BF16; dtype++)
        for (value_kind kind = ORDINARY; kind <= AWKWARD; kind++) {
            table *t = TABLE(((recipe){NORM, 0, 0, {dtype}}), kind, 2000);
            CHECK_OK(run(t));
            double expected = sum_of_squares(t->arrays[TENSORS]);
            /* One rounding a term, in each of the two sums. */
            CHECK_NEAR(t->sum_squares[0], expected, 2 * 2000 * roundoff(F64) * expected);
            table_free(t);
        }
}

TEST_ON_EACH_ISA(an_outlier_is_seen_at_any_position) {
    const double outliers[] = {-1024, -INFINITY, NAN};
    for (int32_t dtype = F32; dtype <= BF16; dtype++)
        for (int i = 0; i < 100 * LENGTH_OF(outliers); i++) {
            double outlier = outliers[i / 100];
            table *t = TABLE(((recipe){NORM, 0, 0, {dtype}}), ORDINARY, 100, 7);
            set(t->arrays[TENSORS], i % 100, outlier);
            CHECK_OK(run(t));
            CHECK(t->largest[0] == (isnan(outlier) ? INFINITY : -outlier) && isfinite(t->largest[1]));
            CHECK(!isfinite(t->norm) == !isfinite(outlier));
            table_free(t);
        }
}

static void check_clipped(const table *before, const table *after, double threshold) {
    const uint32_t clip = before->recipe.flags;
    const array *originals = before->arrays[TENSORS];
    double total = 0;
    for (int64_t row = 0; row < before->count; row++) total += sum_of_squares(&originals[row]);
    if (clip != FUSESTEP_CLIP_VALUE) CHECK(after->norm == sqrt(total));
    for (int64_t row = 0; row < before->count; row++) {
        double norm = sqrt(clip == FUSESTEP_CLIP_GLOBAL_NORM ? total : sum_of_squares(&originals[row]));
        const int32_t dtype = originals->dtype, real = arithmetic_of(dtype);
        for (int64_t i = 0; i < originals[row].elements; i++) {
            double x = get(&originals[row], i), limit = rounded(real, threshold);
            double expected = clip == FUSESTEP_CLIP_VALUE ? fmax(-limit, fmin(x, limit))
                                                          : x * rounded(real, fmin(1, threshold / norm));
            CHECK(get(&after->arrays[TENSORS][row], i) == rounded(dtype, rounded(real, expected)));
        }
    }
}

TEST_ON_EACH_ISA(clips_change_only_what_exceeds_the_threshold) {
    const double thresholds[] = {0.7, 10, 1000, INFINITY};
    FOR_EACH_RECIPE (r)
        for (int i = 0; r->call == CLIP && i < LENGTH_OF(thresholds); i++) {
            describe_case("%s at %g", recipe_name(r), thresholds[i]);
            table *before = TABLE(*r, DYADIC, 100, 0, 3), *after = TABLE(*r, DYADIC, 100, 0, 3);
            after->args.clip.threshold = thresholds[i];
            CHECK_OK(run(after));
            check_clipped(before, after, thresholds[i]);
            table_free(before);
            table_free(after);
        }
}

TEST_ON_EACH_ISA(a_clip_does_not_hide_a_nonfinite_value) {
    FOR_EACH_RECIPE (r)
        for (int infinite = 0; r->call == CLIP && infinite <= (r->flags != FUSESTEP_CLIP_VALUE); infinite++) {
            describe_case("%s", recipe_name(r));
            table *t = TABLE(*r, ORDINARY, 40, 40);
            set(t->arrays[TENSORS], 9, infinite ? INFINITY : NAN);
            CHECK_OK(run(t));
            CHECK(isnan(get(t->arrays[TENSORS], 9)));
            CHECK(!isnan(get(&t->arrays[TENSORS][1], 0)) == (r->flags != FUSESTEP_CLIP_GLOBAL_NORM));
            table_free(t);
        }
}
