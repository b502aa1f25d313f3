/* Casts round once, to nearest even, and masters hold a float32. */
#include <math.h>

#include "support/random.h"
#include "support/table.h"

enum { PATTERNS = 1 << 16 };

static table *cast_table(recipe r, int64_t length) { return TABLE(r, ORDINARY, length); }
static recipe plain_cast(int32_t from, int32_t to) { return (recipe){CAST, 0, 0, {from, to}}; }

static void run_against_the_oracle(table *t) {
    CHECK_OK(run(t));
    const array *source = t->arrays[SOURCES], *target = t->arrays[TARGETS];
    for (int64_t i = 0; i < source->elements; i++) {
        uint64_t actual = canonical(target->dtype, get_bits(target, i)),
                 expected = encode(target->dtype, get(source, i));
        CHECK_THAT(actual == expected, "%s: %#lx became %#lx, not %#lx", recipe_name(&t->recipe),
                   get_bits(source, i), actual, expected);
    }
    table_free(t);
}

TEST(the_oracle_rounds_to_float32_as_the_processor_does) {
    uint64_t seed = 1;
    for (int i = 0; i < 100000; i++) {
        double x = (double)(int32_t)random_bits(&seed);
        x = ldexp(x, (int)random_below(&seed, 300) - 190);
        CHECK(rounded(F32, x) == (float)x && rounded(F64, x) == x);
    }
    CHECK(decode(F16, 0x7BFF) == 65504 && decode(F16, 1) == 0x1p-24 && decode(BF16, 0xBF80) == -1);
}

TEST_ON_EACH_ISA(every_16_bit_pattern_casts_to_every_dtype) {
    for (int32_t from = F16; from <= BF16; from++)
        for (int32_t to = F32; to <= BF16; to++) {
            table *t = cast_table(plain_cast(from, to), PATTERNS);
            for (int pattern = 0; pattern < PATTERNS; pattern++)
                set_bits(t->arrays[SOURCES], pattern, pattern);
            run_against_the_oracle(t);
        }
}

/* Halfway from a pattern to the next larger magnitude. Past the largest, that is where overflow begins. */
static double midpoint_after(int32_t dtype, uint64_t pattern) {
    double here = decode(dtype, pattern), next = decode(dtype, pattern + 1);
    return here + (isinf(next) ? here - decode(dtype, pattern - 1) : next - here) / 2;
}

/* A float64 beside a midpoint becomes a tie if it is rounded to float32 first. */
TEST_ON_EACH_ISA(midpoints_and_their_neighbours_round_once) {
    for (int32_t from = F32; from <= F64; from++)
        for (int32_t to = F16; to <= BF16; to++) {
            table *t = cast_table(plain_cast(from, to), 6 * PATTERNS);
            for (int64_t pattern = 0, i = 0; pattern < PATTERNS; pattern++) {
                const uint64_t centres[] = {encode(from, decode(to, pattern)),
                                            encode(from, midpoint_after(to, pattern))};
                for (int n = 0; n < 6; n++) set_bits(t->arrays[SOURCES], i++, centres[n / 3] + n % 3 - 1);
            }
            run_against_the_oracle(t);
        }
}

/* Any one bit below a tie must break it, and any one bit of payload must keep a NaN from becoming inf. */
TEST_ON_EACH_ISA(no_low_bit_is_overlooked) {
    for (int32_t from = F32; from <= F64; from++)
        for (int32_t to = F32; to <= BF16; to++) {
            int bits = fraction_bits(from);
            const double centres[] = {midpoint_after(to, 0), midpoint_after(to, 2), 1 + roundoff(to),
                                      -INFINITY};
            table *t = cast_table(plain_cast(from, to), LENGTH_OF(centres) * bits);
            for (int i = 0; i < LENGTH_OF(centres) * bits; i++)
                set_bits(t->arrays[SOURCES], i, encode(from, centres[i / bits]) | UINT64_C(1) << i % bits);
            run_against_the_oracle(t);
        }
}

TEST_ON_EACH_ISA(awkward_values_cast_between_all_dtypes) {
    for (int32_t from = F32; from <= BF16; from++)
        for (int32_t to = F32; to <= BF16; to++)
            run_against_the_oracle(TABLE(plain_cast(from, to), NONFINITE, 2000));
}

static const uint16_t low_halves[] = {0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF};

TEST_ON_EACH_ISA(the_split_master_is_lossless) {
    const int64_t length = PATTERNS * LENGTH_OF(low_halves);
    table *split = cast_table((recipe){CAST, 0, 0, {F32, BF16, 0, I16}}, length);
    table *join = cast_table((recipe){CAST, 0, 0, {BF16, F32, I16}}, length);
    for (int64_t i = 0; i < length; i++)
        set_bits(split->arrays[SOURCES], i, i % PATTERNS << 16 | low_halves[i / PATTERNS]);
    join->tensors[SOURCES][0] = split->tensors[TARGETS][0];
    join->tensors[SOURCE_MASTERS][0] = split->tensors[TARGET_MASTERS][0];
    CHECK_OK(run(split));
    CHECK_OK(run(join));
    for (int64_t i = 0; i < length; i++) {
        double master = get(split->arrays[SOURCES], i), weight = get(split->arrays[TARGETS], i);
        /* Moving off a tie, away from zero, turns nearest even into nearest away. */
        uint64_t nearest = isnan(master) ? 0x7FC0 : encode(BF16, master * (1 + 0x1p-40));
        CHECK_EQUAL(get_bits(split->arrays[TARGETS], i), nearest);
        uint64_t restored = canonical(F32, get_bits(join->arrays[TARGETS], i));
        CHECK_EQUAL(restored, encode(F32, weight == 0 || isinf(weight) ? weight : master));
    }
    table_free(split);
    table_free(join);
}

TEST_ON_EACH_ISA(a_stale_residual_cannot_spoil_a_weight) {
    const int64_t length = PATTERNS * LENGTH_OF(low_halves);
    table *t = cast_table((recipe){CAST, 0, 0, {BF16, F32, I16}}, length);
    for (int64_t i = 0; i < length; i++) {
        set_bits(t->arrays[SOURCES], i, i % PATTERNS);
        set_bits(t->arrays[SOURCE_MASTERS], i, low_halves[i / PATTERNS]);
    }
    CHECK_OK(run(t));
    for (int64_t i = 0; i < length; i++) {
        double weight = get(t->arrays[SOURCES], i);
        if (weight == 0 || !isfinite(weight))
            CHECK_EQUAL(canonical(F32, get_bits(t->arrays[TARGETS], i)), encode(F32, weight));
        else
            CHECK_NEAR(get(t->arrays[TARGETS], i), weight, fmax(fabs(weight), 0x1p-126) * roundoff(BF16));
    }
    table_free(t);
}

TEST_ON_EACH_ISA(a_float16_weight_replaces_its_master_only_if_edited) {
    table *t = cast_table((recipe){CAST, 0, 0, {F16, F32, F32}}, 2 * PATTERNS);
    for (int64_t i = 0; i < 2 * PATTERNS; i++) {
        uint64_t pattern = i / 2, masters_pattern = i % 2 ? pattern ^ UINT64_C(1) << pattern % 16 : pattern;
        set_bits(t->arrays[SOURCES], i, pattern);
        set(t->arrays[SOURCE_MASTERS], i, decode(F16, masters_pattern) * (1 + roundoff(F16) / 4));
    }
    CHECK_OK(run(t));
    for (int64_t i = 0; i < 2 * PATTERNS; i++) {
        const array *truth = t->arrays[i % 2 ? SOURCES : SOURCE_MASTERS];
        CHECK_EQUAL(canonical(F32, get_bits(t->arrays[TARGETS], i)), encode(F32, get(truth, i)));
    }
    table_free(t);
}

TEST_ON_EACH_ISA(a_float16_weight_is_written_as_the_cast_of_its_master) {
    table *t = TABLE(((recipe){CAST, 0, 0, {F64, F16, 0, F32}}), NONFINITE, 2000);
    CHECK_OK(run(t));
    for (int64_t i = 0; i < 2000; i++) {
        double master = rounded(F32, get(t->arrays[SOURCES], i));
        CHECK_EQUAL(canonical(F32, get_bits(t->arrays[TARGET_MASTERS], i)), encode(F32, master));
        CHECK_EQUAL(canonical(F16, get_bits(t->arrays[TARGETS], i)), encode(F16, master));
    }
    table_free(t);
}
