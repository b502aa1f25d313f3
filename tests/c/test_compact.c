/* Compact state through the ABI. The Python tests hold its bits to the specification. */
#include "support/compact.h"
#include "support/refusal.h"

static const compact_recipe smallest = {BF16, I8, I8, BF16, 0, FUSESTEP_AMSGRAD};

static uint64_t run_and_free(compact_table *c, value_kind kind) {
    uint64_t hash = compact_run(c, kind, 3, 0);
    compact_free(c);
    return hash;
}

TEST_ON_EACH_ISA(compact_bits_depend_on_no_layout_or_instruction_set) {
    uint64_t seed = 1;
    for (int index = 0; index < COMPACT_RECIPES; index++) {
        for (value_kind kind = 0; kind < VALUE_KINDS; kind++) {
            describe_case("recipe %d, values %d", index, kind);
            layout layouts[COLUMNS];
            const shape s = compact_random_case(&seed, layouts);
            compact_table *plain = compact_new(compact_recipe_at(index), s, NULL, kind, 0);
            plain->t->context.isa = FUSESTEP_ISA_SCALAR;
            CHECK_EQUAL(run_and_free(compact_new(compact_recipe_at(index), s, layouts, kind, 0), kind),
                        run_and_free(plain, kind));
        }
    }
}

TEST(transposed_compact_rows_have_the_bits_of_dense_ones) {
    uint64_t seed = 2;
    for (const shape *s = crossed_shapes; s < crossed_shapes + CROSSED_SHAPES; s++)
        for (int rotation = 1; rotation < s->ndim; rotation++)
            for (int crosses_state = 0; crosses_state < 2; crosses_state++) {
                describe_case("seed %lu", seed);
                layout layouts[COLUMNS] = {0};
                for (int column = 0; column <= (crosses_state ? MASTERS : GRADS); column++)
                    layouts[column] = crossed_layout(&seed, *s, rotation);
                CHECK_EQUAL(run_and_free(compact_new(smallest, *s, layouts, ORDINARY, 0), ORDINARY),
                            run_and_free(compact_new(smallest, *s, NULL, ORDINARY, 0), ORDINARY));
            }
}

TEST_ON_EACH_ISA(a_compact_shard_has_the_bits_of_the_whole_tensor) {
    const struct {
        int32_t m;
        int64_t offset;
    } cases[] = {{I8, 7 * FUSESTEP_BLOCK}, {BF16, 201}};
    for (int i = 0; i < LENGTH_OF(cases); i++) {
        const int64_t offset = cases[i].offset;
        compact_recipe r = smallest;
        r.m = cases[i].m;
        compact_table *whole = compact_new(r, flat(1000), NULL, ORDINARY, 0);
        compact_table *shard = compact_new(r, flat(1000 - offset), NULL, ORDINARY, offset);
        shard->t->rows->offset = offset;
        compact_run(whole, ORDINARY, 3, 0);
        compact_run(shard, ORDINARY, 3, offset);
        for (int column = PARAMS; column <= MASTERS; column++)
            for (int64_t k = offset; k < 1000; k++)
                CHECK_EQUAL(get_bits(shard->t->arrays[column], k - offset),
                            get_bits(whole->t->arrays[column], k));
        compact_free(whole);
        compact_free(shard);
    }
}

TEST(a_sparse_gradient_steps_compact_state_as_the_dense_one_does) {
    const int64_t indices[] = {0, 1, 2, 3, 4, 5, 6}, *const columns[] = {indices};
    const shape s = {2, {LENGTH_OF(indices), 99}};
    compact_table *sparse = compact_new(smallest, s, NULL, ORDINARY, 0);
    sparse->t->args.adamw.grad_indices = columns;
    CHECK_EQUAL(run_and_free(sparse, ORDINARY),
                run_and_free(compact_new(smallest, s, NULL, ORDINARY, 0), ORDINARY));
}

#define CHECK_COMPACT_MISTAKE(mistake, status, field)                                                        \
    do {                                                                                                     \
        compact_table *c = compact_new(smallest, flat(70), NULL, ORDINARY, 0);                               \
        table *t = c->t;                                                                                     \
        mistake;                                                                                             \
        CHECK_REFUSED(t, run(t), status, field, 0);                                                          \
        compact_free(c);                                                                                     \
    } while (0)

TEST(malformed_compact_state_is_refused) {
    CHECK_COMPACT_MISTAKE(t->args.adamw.flags = 0, FUSESTEP_BAD_DTYPE, "m");
    CHECK_COMPACT_MISTAKE(t->tensors[M]->dtype = U8, FUSESTEP_BAD_DTYPE, "m");
    CHECK_COMPACT_MISTAKE(t->tensors[V]->dtype = I8, FUSESTEP_BAD_DTYPE, "v");
    CHECK_COMPACT_MISTAKE(t->tensors[V_MAX]->dtype = BF16, FUSESTEP_BAD_DTYPE, "v_max");
    CHECK_COMPACT_MISTAKE(t->tensors[MASTERS]->dtype = U8, FUSESTEP_BAD_DTYPE, "masters");
    CHECK_COMPACT_MISTAKE(t->args.adamw.m_scales = NULL, FUSESTEP_MISSING_TENSOR, "m_scales");
    CHECK_COMPACT_MISTAKE(c->scale_tensors[1].dtype = I8, FUSESTEP_BAD_DTYPE, "v_scales");
    CHECK_COMPACT_MISTAKE(c->scales[2].shape.lengths[0] = 2, FUSESTEP_SHAPE_MISMATCH, "v_max_scales");
    CHECK_COMPACT_MISTAKE(c->scale_tensors[0].ndim = 0, FUSESTEP_SHAPE_MISMATCH, "m_scales");
    const int64_t every_other = 2;
    CHECK_COMPACT_MISTAKE(c->scale_tensors[0].strides = &every_other, FUSESTEP_BAD_LAYOUT, "m_scales");
    CHECK_COMPACT_MISTAKE(c->scale_tensors[0].flags = FUSESTEP_TENSOR_READ_ONLY, FUSESTEP_READ_ONLY,
                          "m_scales");
    CHECK_COMPACT_MISTAKE(t->rows->offset = FUSESTEP_BLOCK + 1, FUSESTEP_BAD_VALUE, "offset");
    CHECK_COMPACT_MISTAKE(t->rows->offset = -FUSESTEP_BLOCK, FUSESTEP_BAD_VALUE, "offset");
    CHECK_COMPACT_MISTAKE(t->rows->position = -1, FUSESTEP_BAD_VALUE, "position");
}

TEST(shared_scales_are_an_overlap) {
    compact_table *c = compact_new(smallest, flat(70), NULL, ORDINARY, 0);
    c->t->args.adamw.v_scales = c->t->args.adamw.m_scales = c->scale_tensors;
    CHECK_EQUAL(run(c->t), FUSESTEP_OVERLAP);
    compact_free(c);
}
