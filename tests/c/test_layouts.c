/* Results do not depend on length, alignment, position or strides, and guards stay intact. The standard is
 * the scalar kernels on dense arrays, which other files hold to the formulas. */
#include "runtime/walk.h"
#include "support/random.h"
#include "support/table.h"

enum { MISALIGNMENTS = 11 }; /* a prime, so that columns can go through them at different paces */

/* 0 to 7 elements, then bytes that split an element. */
static int misalignment(int which, int32_t dtype) {
    static const int odd_bytes[] = {1, 3, 61};
    return which < 8 ? which * bytes_of(dtype) : odd_bytes[which - 8];
}

static table *single_row(const recipe *r, shape s, const layout *layouts, value_kind kind, int64_t start,
                         int32_t isa) {
    table *t = table_new(*r, 1);
    set_row(t, 0, r, s, layouts, kind, start);
    t->context.isa = isa;
    CHECK_OK(run(t));
    return t;
}

static void check_length(const recipe *r, int64_t length, int rounds) {
    value_kind kind = length % 2 ? ORDINARY : couples_elements(r) ? AWKWARD : NONFINITE;
    describe_case("%s, length %ld", recipe_name(r), length);
    table *expected = single_row(r, flat(length), NULL, kind, 31 * length, FUSESTEP_ISA_SCALAR);
    for (int round = 0; round < rounds; round++) {
        layout layouts[COLUMNS];
        for (int column = 0; column < COLUMNS; column++) {
            int which = (round * (column + 1) + length * column) % MISALIGNMENTS;
            layouts[column] = (layout){misalignment(which, r->dtypes[column]), .ends_block = round % 2};
        }
        table *actual = single_row(r, flat(length), layouts, kind, 31 * length, current_isa);
        check_same(actual, expected);
        table_free(actual);
    }
    table_free(expected);
}

TEST_ON_EACH_ISA(short_lengths_agree_at_each_misalignment) {
    FOR_EACH_RECIPE (r) {
        for (int64_t length = 0; length <= 130; length++) check_length(r, length, MISALIGNMENTS);
        for (int64_t length = 1023; length <= 1025; length++) check_length(r, length, MISALIGNMENTS);
    }
}

TEST_ON_EACH_ISA(lengths_around_a_chunk_boundary_agree) {
    FOR_EACH_RECIPE (r)
        for (int64_t length = FS_MIN_CHUNK - 1; length <= FS_MIN_CHUNK + 1; length++)
            check_length(r, length, 1);
}

/* A row of one element is all tail, and a long one is mostly vector body. */
static void check_positions(const recipe *r, int64_t length, int64_t first) {
    describe_case("%s", recipe_name(r));
    table *whole = single_row(r, flat(length), NULL, NONFINITE, 0, current_isa);
    table *apart = table_new(*r, length - first);
    for (int64_t row = 0; row < apart->count; row++)
        set_row(apart, row, r, (shape){0}, NULL, NONFINITE, first + row);
    CHECK_OK(run(apart));
    for (int column = 0; column < COLUMNS; column++)
        for (int64_t row = 0; r->dtypes[column] && row < apart->count; row++)
            CHECK_EQUAL(canonical(r->dtypes[column], get_bits(whole->arrays[column], first + row)),
                        canonical(r->dtypes[column], get_bits(&apart->arrays[column][row], 0)));
    table_free(whole);
    table_free(apart);
}

TEST_ON_EACH_ISA(a_result_does_not_depend_on_position) {
    FOR_EACH_RECIPE (r)
        if (!couples_elements(r)) check_positions(r, 300, 0);
    for (call c = ACCUMULATE; c < CALLS; c++) {
        recipe r = full_recipe(c);
        r.flags = c == CLIP ? FUSESTEP_CLIP_VALUE : 0;
        check_positions(&r, FS_MIN_CHUNK + 100, FS_MIN_CHUNK - 100);
    }
}

static void check_strides(const recipe *r, shape s, uint64_t *seed) {
    describe_case("%s, seed %lu", recipe_name(r), *seed);
    layout layouts[COLUMNS];
    bool alike = random_below(seed, 4) == 0;
    for (int column = 0; column < COLUMNS; column++)
        layouts[column] = alike && column ? layouts[0] : random_layout(seed);
    /* Strides change the order of a sum, so what is measured gets values whose order cannot matter. */
    value_kind kind = r->call == NORM || r->call == ACCUMULATE || couples_elements(r) ? DYADIC : NONFINITE;
    table *expected = single_row(r, s, NULL, kind, 0, FUSESTEP_ISA_SCALAR);
    table *actual = single_row(r, s, layouts, kind, 0, current_isa);
    check_same_and_free(actual, expected);
}

TEST_ON_EACH_ISA(a_result_does_not_depend_on_strides) {
    static const shape shapes[] = {{1, {77}},         {1, {1100}},    {2, {3, 4}},
                                   {2, {2, 600}},     {2, {35, 33}},  {3, {5, 1, 9}},
                                   {4, {2, 3, 5, 7}}, {3, {4, 0, 3}}, {2, {1, 1}}};
    uint64_t seed = 1;
    FOR_EACH_RECIPE (r)
        for (int i = 0; i < LENGTH_OF(shapes); i++) check_strides(r, shapes[i], &seed);
}

TEST_ON_EACH_ISA(strides_carry_across_chunks) {
    uint64_t seed = 2;
    for (call c = 0; c < CALLS; c++) {
        recipe r = full_recipe(c);
        check_strides(&r, (shape){3, {3, 151, 149}}, &seed);
    }
}

/* Each bit of `columns` rotates a column. The second rotation makes a last column cross memory in another
 * way. */
static void check_crossed(const recipe *r, shape s, int rotation, unsigned columns, uint64_t *seed) {
    describe_case("%s, rotation %d of columns %x, seed %lu", recipe_name(r), rotation, columns, *seed);
    layout layouts[COLUMNS] = {0};
    for (int column = 0; column < COLUMNS; column++)
        if (columns >> column & 1)
            layouts[column] = crossed_layout(seed, s, rotation + (column == COLUMNS - 1));
    const value_kind kind = r->call == ADAMW && couples_elements(r) ? DYADIC : ORDINARY;
    check_same_and_free(single_row(r, s, layouts, kind, 0, current_isa),
                        single_row(r, s, NULL, kind, 0, current_isa));
}

/* The sums of an accumulation stay in C order here, so their squares must have the very bits of the dense
 * case. */
TEST(transposed_operands_give_the_bits_of_dense_ones) {
    const recipe recipes[] = {adamw_recipe(F32, F32, 0, 0, 0),
                              adamw_recipe(F64, F64, F16, FUSESTEP_ZERO_GRADS, FUSESTEP_AMSGRAD),
                              full_recipe(ADAMW),
                              full_recipe(CAST),
                              full_recipe(ACCUMULATE),
                              {ACCUMULATE, FUSESTEP_OVERWRITE, 0, {F64, F32}}};
    uint64_t seed = 3;
    for (int i = 0; i < LENGTH_OF(recipes); i++)
        for (const shape *s = crossed_shapes; s < crossed_shapes + CROSSED_SHAPES; s++)
            for (int rotation = 1; rotation < s->ndim; rotation++) {
                check_crossed(&recipes[i], *s, rotation, 1u << GRADS, &seed);
                check_crossed(&recipes[i], *s, rotation, (unsigned)random_below(&seed, 1u << COLUMNS) & ~1u,
                              &seed);
            }
}

TEST_ON_EACH_ISA(the_stride_of_an_axis_of_length_one_is_ignored) {
    recipe r = full_recipe(ADAMW);
    const shape s = {3, {1, 50, 1}};
    table *expected = single_row(&r, s, NULL, ORDINARY, 0, current_isa), *actual = table_new(r, 1);
    set_row(actual, 0, &r, s, NULL, ORDINARY, 0);
    for (int column = 0; column < COLUMNS; column++) {
        actual->arrays[column]->strides[0] = column % 2 ? INT64_MIN : 0;
        actual->arrays[column]->strides[2] = column % 3 ? INT64_MAX : 1;
        actual->tensors[column]->strides = actual->arrays[column]->strides;
    }
    CHECK_OK(run(actual));
    check_same_and_free(actual, expected);
}

/* Every recipe of a call as rows of one table, at offsets that can stream and that cannot. */
static table *all_recipes_of(recipe ballast, int64_t ballast_length) {
    static const int offsets[] = {0, 16, 32, 8, 1};
    int64_t rows = 0;
    FOR_EACH_RECIPE (r) rows += r->call == ballast.call ? LENGTH_OF(offsets) : 0;
    table *t = table_new(ballast, rows + 1);
    int64_t row = 0;
    FOR_EACH_RECIPE (r)
        for (int i = 0; r->call == ballast.call && i < LENGTH_OF(offsets); i++, row++) {
            layout layouts[COLUMNS];
            for (int column = 0; column < COLUMNS; column++) layouts[column] = (layout){.offset = offsets[i]};
            set_row(t, row, r, flat(333), layouts, NONFINITE, row);
        }
    set_row(t, row, &ballast, flat(ballast_length), NULL, ORDINARY, 0);
    CHECK_OK(run(t));
    return t;
}

/* A job streams its write-only outputs if it is long in all, so one row of ballast switches that on. */
TEST_ON_EACH_ISA(streamed_outputs_agree_with_cached_ones) {
    const recipe ballasts[] = {{CAST, 0, 0, {BF16, F32}},
                               {ACCUMULATE, FUSESTEP_OVERWRITE, 0, {F32}},
                               adamw_recipe(F32, FUSESTEP_ABSENT, 0, FUSESTEP_ZERO_GRADS, 0)};
    for (int i = 0; i < LENGTH_OF(ballasts); i++) {
        describe_case("%s", call_name(ballasts[i].call));
        table *cached = all_recipes_of(ballasts[i], 0),
              *streamed = all_recipes_of(ballasts[i], FS_STREAM_ELEMENTS);
        for (int64_t row = 0; row < cached->count - 1; row++) check_same_row(streamed, cached, row);
        table_free(cached);
        table_free(streamed);
    }
}
