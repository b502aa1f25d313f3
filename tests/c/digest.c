/* Usage: digest THREADS
 * Runs seeded work on the default instruction set. Prints that set's name, then hashes of the results,
 * which must be the same for every instruction set, compiler and thread count. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "support/compact.h"
#include "support/random.h"

enum { ROWS = 4, REPEATS = 2 };

static double one_of(uint64_t *seed, double usual, double rare, double rarer) {
    int64_t draw = random_below(seed, 8);
    return draw == 0 ? rarer : draw == 1 ? rare : usual * (0.5 + random_fraction(seed) / 2);
}

static void vary_options(table *t, uint64_t *seed) {
    t->lr = one_of(seed, 0.01, 0, 1e-40);
    t->multiplier = one_of(seed, 1, -0x1p-16, 3e10);
    for (fusestep_group *group = t->groups; group < t->groups + GROUPS; group++) {
        group->beta1 = one_of(seed, 0.99, 0.9, 0);
        group->beta2 = one_of(seed, 0.99, 0.999, 0);
        group->eps = one_of(seed, 1e-8, 1e-15, t->recipe.flags & FUSESTEP_COMPACT ? 1 : 0);
        group->weight_decay = one_of(seed, 0.1, 0, 5);
    }
    for (int64_t row = 0; row < t->count; row++) t->steps[row] = (int64_t)one_of(seed, 1000, 0, 1e12);
    double threshold = one_of(seed, 2, 1e-30, INFINITY);
    if (t->recipe.call == CLIP) t->args.clip.threshold = threshold;
    if (t->recipe.call == ADAMW && t->args.adamw.max_norm) t->args.adamw.max_norm = threshold;
    if (t->recipe.call == ADAMW && t->args.adamw.max_value) t->args.adamw.max_value = threshold;
}

static void set_random_row(table *t, int64_t row, shape s, value_kind kind, uint64_t *seed) {
    layout layouts[COLUMNS];
    for (int column = 0; column < COLUMNS; column++) layouts[column] = random_layout(seed);
    set_row(t, row, &t->recipe, s, row % 2 ? layouts : NULL, kind, random_below(seed, 1 << 20));
}

static uint64_t run_and_hash(table *t, uint64_t hash) {
    t->context.num_threads = 0;
    for (int repeat = 0; repeat < REPEATS; repeat++) {
        CHECK_OK(run(t));
        hash = hash_in(hash, table_hash(t));
    }
    table_free(t);
    return hash;
}

static uint64_t digest_of_small_tables(const recipe *r, uint64_t *seed) {
    uint64_t hash = 0;
    for (value_kind kind = 0; kind < VALUE_KINDS; kind++) {
        table *t = table_new(*r, ROWS);
        for (int row = 0; row < ROWS; row++) {
            shape s = {.ndim = row};
            for (int axis = 0; axis < s.ndim; axis++)
                s.lengths[axis] = random_below(seed, 1 << (10 / s.ndim));
            set_random_row(t, row, s, kind, seed);
        }
        vary_options(t, seed);
        hash = run_and_hash(t, hash);
    }
    return hash;
}

/* Long enough for several threads. */
static uint64_t digest_of_a_long_table(call c, uint64_t *seed) {
    table *t = table_new(full_recipe(c), 2);
    set_random_row(t, 0, flat(250007), ORDINARY, seed);
    set_random_row(t, 1, (shape){2, {301, 299}}, ORDINARY, seed);
    return run_and_hash(t, 0);
}

static uint64_t digest_of_compact_state(int index, int64_t length, value_kind kinds, uint64_t *seed) {
    uint64_t hash = 0;
    for (value_kind kind = 0; kind < kinds; kind++) {
        compact_table *c = compact_new(compact_recipe_at(index), flat(length), NULL, kind, index);
        vary_options(c->t, seed);
        c->t->rows->offset = FUSESTEP_BLOCK * random_below(seed, INT64_C(1) << 40);
        c->t->context.num_threads = 0;
        hash = hash_in(hash, compact_run(c, kind, REPEATS, index));
        compact_free(c);
    }
    return hash;
}

int main(int argc, char **argv) {
    CHECK_THAT(argc == 2, "usage: digest THREADS");
    CHECK_OK(fusestep_set_num_threads(atoi(argv[1])));
    fusestep_info info = {.size = sizeof info};
    fusestep_status status = fusestep_get_info(&info, NULL);
    puts(status ? fusestep_status_message(status) : fusestep_isa_name(info.isa));
    if (status) return status;

    uint64_t seed = 1;
    FOR_EACH_RECIPE (r) printf("%016" PRIx64 " %s\n", digest_of_small_tables(r, &seed), recipe_name(r));
    for (call c = 0; c < CALLS; c++)
        printf("%016" PRIx64 " long %s\n", digest_of_a_long_table(c, &seed), call_name(c));
    for (int i = 0; i < COMPACT_RECIPES; i++)
        printf("%016" PRIx64 " compact %d\n", digest_of_compact_state(i, 500 + i, VALUE_KINDS, &seed), i);
    printf("%016" PRIx64 " long compact\n", digest_of_compact_state(0, 200003, 1, &seed));
    return 0;
}
