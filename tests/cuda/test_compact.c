/* The compact formats against the CPU library, bit for bit. */
#include "cuda/work.h"
#include "device.h"
#include "support/compact.h"

static void check_steps(compact_recipe r, shape s, const layout *layouts, value_kind kind) {
    compact_table *actual = compact_new(r, s, layouts, kind, 0), *expected = compact_new(r, s, NULL, kind, 0);
    actual->t->rows->position = expected->t->rows->position = 3;
    actual->t->rows->offset = expected->t->rows->offset = 2 * FUSESTEP_BLOCK;
    for (int step = 1; step <= 3; step++) {
        fill(actual->t->arrays[GRADS], kind, false, 1009 * step);
        fill(expected->t->arrays[GRADS], kind, false, 1009 * step);
        CHECK(!run_on_device(actual->t, 0) && !run(expected->t));
    }
    check_same(actual->t, expected->t);
    for (int moment = 0; moment < 3; moment++)
        CHECK(array_hash(0, &actual->scales[moment]) == array_hash(0, &expected->scales[moment]));
    compact_free(actual);
    compact_free(expected);
}

TEST(compact_state_has_the_cpu_s_bits_in_any_layout) {
    uint64_t seed = 1;
    for (int index = 0; index < COMPACT_RECIPES; index++) {
        for (value_kind kind = 0; kind < VALUE_KINDS; kind++) {
            describe_case("recipe %d, values %d", index, kind);
            layout layouts[COLUMNS];
            const shape s = compact_random_case(&seed, layouts);
            check_steps(compact_recipe_at(index), s, (index + kind) % 2 ? layouts : NULL, kind);
        }
    }
}

TEST(the_common_compact_kernels_have_the_cpu_s_bits_at_every_kind_of_end) {
    const int64_t lengths[] = {1, 33, 128, 1187};
    for (int i = 0; i < LENGTH_OF(lengths); i++) {
        describe_case("length %ld", lengths[i]);
        check_steps((compact_recipe){BF16, I8, I8, .grad = BF16}, flat(lengths[i]), NULL, NONFINITE);
        check_steps((compact_recipe){BF16, I16, I8, .grad = BF16}, flat(lengths[i]), NULL, ORDINARY);
    }
}

TEST(every_common_kernel_has_the_cpu_s_bits_in_both_loops_and_with_both_gradients) {
#define LISTED(param, master, m)                                                                             \
    {FUSESTEP_##param, FUSESTEP_##master, FUSESTEP_##m, .grad = FUSESTEP_##param},
    compact_recipe recipes[] = {FS_COMMON_DTYPES(LISTED)};
    for (int i = 0; i < LENGTH_OF(recipes); i++) {
        describe_case("kernel %d", i);
        check_steps(recipes[i], flat(FS_DEVICE_CHUNK + 38), NULL, NONFINITE);
        recipes[i].grad = F32;
        check_steps(recipes[i], flat(FS_DEVICE_CHUNK + 38), NULL, ORDINARY);
    }
}
