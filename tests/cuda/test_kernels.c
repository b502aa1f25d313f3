/* The kernels' own source against the CPU library, bit for bit. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "cuda/work.h"
#include "device.h"
#include "support/random.h"

enum { ALL_ON_HOST = 15 };

static bool measures(const recipe *r) {
    return r->call == NORM || r->call == ACCUMULATE || couples_elements(r);
}

/* Each row has one more axis than the last, and every other one is in random layouts. */
static table *random_table(const recipe *r, value_kind kind, uint64_t seed) {
    table *t = table_new(*r, 4);
    for (int row = 0; row < t->count; row++) {
        shape s = {.ndim = row};
        for (int axis = 0; axis < s.ndim; axis++) s.lengths[axis] = random_below(&seed, 1 << (11 / s.ndim));
        layout layouts[COLUMNS];
        for (int column = 0; column < COLUMNS; column++) layouts[column] = random_layout(&seed);
        set_row(t, row, r, s, (row + kind) % 2 ? layouts : NULL, kind, random_below(&seed, 1 << 20));
        t->steps[row] = random_below(&seed, 1000);
    }
    if (random_below(&seed, 5) == 0) t->lr = 0;
    return t;
}

static int64_t elements_of(const table *t) {
    int64_t elements = 0;
    for (int64_t row = 0; row < t->count; row++) elements += t->arrays[0][row].elements;
    return elements;
}

/* Two orders of adding n non-negative terms differ by at most 2n roundings. */
static void reconcile(double *actual, double expected, int64_t terms) {
    if (isfinite(expected)) {
        CHECK_NEAR(*actual, expected, (double)(terms + 2) * DBL_EPSILON * expected);
        *actual = expected;
    }
}

/* Sums of squares may differ in their last bits, and nothing else in any. */
static void check_agreement(table *actual, table *expected) {
    const int64_t terms = elements_of(expected);
    for (int64_t row = 0; row < expected->count; row++)
        reconcile(&actual->sum_squares[row], expected->sum_squares[row], terms);
    reconcile(&actual->norm, expected->norm, terms);
    reconcile(&actual->result.grad_norm, expected->result.grad_norm, terms);
    check_same(actual, expected);
}

static void run_both(table *actual, table *expected, uint32_t device_flags) {
    CHECK_OK(run(expected));
    CHECK_OK(run_on_device(actual, device_flags));
    check_agreement(actual, expected);
}

static void free_both(table *actual, table *expected) {
    table_free(actual);
    table_free(expected);
}

TEST(every_call_and_dtype_gives_the_cpu_s_bits) {
    uint64_t seed = 0;
    FOR_EACH_RECIPE (r) {
        for (value_kind kind = 0; kind < VALUE_KINDS; kind++) {
            describe_case("%s, values %d", recipe_name(r), kind);
            seed++;
            table *actual = random_table(r, kind, seed), *expected = random_table(r, kind, seed);
            /* The same bits are promised for the same clip factor, which only exact sums make certain. */
            if (couples_elements(r) && kind != DYADIC && r->call == ADAMW)
                actual->args.adamw.max_norm = expected->args.adamw.max_norm = INFINITY;
            else if (couples_elements(r) && kind != DYADIC)
                actual->args.clip.threshold = expected->args.clip.threshold = INFINITY;
            run_both(actual, expected, seed % 3 ? 0 : ALL_ON_HOST);
            free_both(actual, expected);
        }
    }
}

TEST(lengths_around_packets_blocks_and_chunks_give_the_cpu_s_bits) {
    const int64_t sweep = FS_THREADS * FS_PACKET, chunk = FS_DEVICE_CHUNK;
    const int64_t lengths[] = {
        0, 1, 2, 3, 4, 5, 0, 0, sweep - 1, sweep, sweep + 1, chunk - 1, chunk, 2 * chunk + 3, 0};
    const uint32_t clip = FUSESTEP_CLIP_GLOBAL_NORM;
    const recipe recipes[] = {
        full_recipe(NORM),
        full_recipe(ACCUMULATE),
        full_recipe(CLIP),
        full_recipe(CAST),
        full_recipe(ADAMW),
        adamw_recipe(F32, F32, 0, clip, 0),
        adamw_recipe(BF16, BF16, 0, clip, 0),
        adamw_recipe(BF16, F32, 0, 0, 0),
    };
    for (const recipe *r = recipes; r < recipes + LENGTH_OF(recipes); r++) {
        describe_case("%s", recipe_name(r));
        table *actual = table_of(*r, DYADIC, LENGTH_OF(lengths), lengths);
        table *expected = table_of(*r, DYADIC, LENGTH_OF(lengths), lengths);
        run_both(actual, expected, 0);
        free_both(actual, expected);
    }
}

/* More rows than a block has threads, of both precisions, some without a gradient, sharing two counts. */
static table *motley_table(uint32_t flags) {
    table *t = table_new(adamw_recipe(F32, F32, 0, flags, 0), FS_THREADS + 9);
    for (int64_t row = 0; row < t->count; row++) {
        recipe r = adamw_recipe(F32 + row % 4, row % 5 ? F32 + row / 4 % 4 : 0, 0, flags, row % GROUPS);
        set_row(t, row, &r, flat(row % 11), NULL, DYADIC, row);
        t->rows[row].steps = &t->steps[row % 2];
    }
    return t;
}

TEST(a_table_of_many_kinds_of_row_gives_the_cpu_s_bits) {
    for (uint32_t floats = 0; floats <= FUSESTEP_FLOAT_STEPS; floats += FUSESTEP_FLOAT_STEPS) {
        table *actual = motley_table(FUSESTEP_CLIP_GLOBAL_NORM | floats);
        table *expected = motley_table(FUSESTEP_CLIP_GLOBAL_NORM | floats);
        for (int step = 0; step < 2; step++) run_both(actual, expected, 0);
        free_both(actual, expected);
    }
}

TEST(a_tensor_of_more_chunks_than_a_block_has_threads_is_measured_whole) {
    const int64_t length = (FS_THREADS + 1) * (int64_t)FS_DEVICE_CHUNK + 1;
    table *actual = TABLE(full_recipe(NORM), DYADIC, length),
          *expected = TABLE(full_recipe(NORM), DYADIC, length);
    run_both(actual, expected, 0);
    free_both(actual, expected);
}

TEST(a_norm_does_not_depend_on_alignment) {
    FOR_EACH_RECIPE (r) {
        if (!measures(r) || r->call == ADAMW) continue;
        describe_case("%s", recipe_name(r));
        table *aligned = TABLE(*r, ORDINARY, 3001), *shifted = table_new(*r, 1);
        set_row(shifted, 0, r, flat(3001), (layout[COLUMNS]){{.offset = 1}, {.offset = 4}}, ORDINARY, 0);
        CHECK_OK(run_on_device(aligned, 0));
        CHECK_OK(run_on_device(shifted, 0));
        check_same(shifted, aligned);
        free_both(shifted, aligned);
    }
}

TEST(a_known_norm_and_the_host_s_skip_are_read_from_either_memory) {
    const double norms[] = {3.7, INFINITY};
    for (int variant = 0; variant < 8; variant++) {
        const int32_t skip = variant / 2 % 2;
        table *both[] = {TABLE(full_recipe(ADAMW), ORDINARY, 50, 7),
                         TABLE(full_recipe(ADAMW), ORDINARY, 50, 7)};
        for (int i = 0; i < 2; i++)
            both[i]->args.adamw.known_norm = &norms[variant % 2], both[i]->args.adamw.skip = &skip;
        run_both(both[0], both[1], variant / 4 * ALL_ON_HOST);
        CHECK_EQUAL(both[0]->result.skipped, variant % 4 != 0);
        free_both(both[0], both[1]);
    }
}

TEST(terms_count_sums_and_a_step_empties_them) {
    table *sums[2], *steps[2];
    for (int i = 0; i < 2; i++) {
        sums[i] = TABLE(full_recipe(ACCUMULATE), DYADIC, 70, 9, 30);
        sums[i]->args.accumulate.terms = sums[i]->terms;
        remove_tensor(sums[i], GRADS, 1);
        steps[i] = TABLE(adamw_recipe(F32, F32, 0, FUSESTEP_CLIP_GLOBAL_NORM, 0), DYADIC, 70, 9, 30);
        fusestep_adamw_args *step = &steps[i]->args.adamw;
        step->grads = sums[i]->tensors[SUMS];
        step->terms = sums[i]->terms, step->batches = &sums[i]->batches;
        step->sum_squares = sums[i]->sum_squares, step->largest = sums[i]->largest;
    }
    run_both(sums[0], sums[1], 0);
    for (int i = 0; i < 2; i++) remove_tensor(sums[i], GRADS, 2);
    run_both(sums[0], sums[1], 0);
    CHECK(sums[0]->terms[0] == 2 && sums[0]->terms[1] == 0 && sums[0]->terms[2] == 1);
    run_both(steps[0], steps[1], 0);
    check_same(sums[0], sums[1]);
    CHECK(sums[0]->batches == 0 && steps[0]->steps[1] == 0 && steps[0]->steps[2] == 1);
    free_both(sums[0], sums[1]);
    free_both(steps[0], steps[1]);
}

TEST(scaling_gives_the_cpu_s_bits) {
    table *actual = TABLE(full_recipe(CLIP), AWKWARD, 99), *expected = TABLE(full_recipe(CLIP), AWKWARD, 99);
    fusestep_scale_args args = {sizeof args,     0, 1, sizeof(fusestep_tensor), expected->tensors[0],
                                &(double){1e-41}};
    CHECK_OK(fusestep_scale(&args, prepared_context(expected)));
    fusestep_device device = device_for(actual);
    args.tensors = actual->tensors[0];
    actual->context.device = &device;
    CHECK_OK(EMULATED(fusestep_scale)(&args, prepared_context(actual)));
    EMULATED(emulator_wait)(NULL);
    check_same(actual, expected);
    free(device.workspace);
    free_both(actual, expected);
}
