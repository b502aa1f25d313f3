/* Tables and tensors from empty to past 2^32 elements. */
#include <stdlib.h>

#include "runtime/chunks.h"
#include "support/table.h"

static const int64_t lengths[] = {0,
                                  1,
                                  FS_MIN_CHUNK,
                                  FS_MIN_CHUNK + 1,
                                  (int64_t)FS_MIN_CHUNK * FS_MAX_CHUNKS,
                                  (int64_t)FS_MIN_CHUNK * FS_MAX_CHUNKS + 1,
                                  (INT64_C(1) << 31) + 17,
                                  (INT64_C(1) << 32) + 1,
                                  (INT64_C(1) << 55) - 1};

TEST(chunks_cover_a_tensor_of_any_length) {
    for (int i = 0; i < LENGTH_OF(lengths); i++) {
        int64_t chunks = fs_chunks_in(lengths[i]), each = fs_chunk_length(lengths[i]);
        CHECK(chunks * each >= lengths[i] && (chunks - 1) * each < lengths[i]);
        CHECK(chunks <= FS_MAX_CHUNKS && each % FS_BLOCK == 0);
    }
}

TEST(the_workspace_is_at_most_20_kib_a_row) {
    for (int i = 0; i < LENGTH_OF(lengths); i++) {
        const fusestep_tensor tensor = {sizeof tensor, F32, .shape = &lengths[i], .ndim = 1};
        size_t bytes = fusestep_workspace_bytes(&tensor, 1, sizeof tensor);
        CHECK(bytes > 0 && bytes <= 20 << 10);
    }
}

TEST(a_malformed_column_has_no_workspace_size) {
    const fusestep_tensor good = {sizeof good, .dtype = F32}, bad = {sizeof bad, F32, .ndim = -1};
    CHECK_EQUAL(fusestep_workspace_bytes(&bad, 1, sizeof bad), 0);
    CHECK_EQUAL(fusestep_workspace_bytes(&good, -1, sizeof good), 0);
    CHECK_EQUAL(fusestep_workspace_bytes(&good, 1, sizeof good - 8), 0);
    CHECK_EQUAL(fusestep_workspace_bytes(NULL, 1, sizeof good), 0);
}

TEST(a_call_stays_within_the_workspace_it_asked_for) {
    for (call c = 0; c < CALLS; c++) {
        table *t = TABLE(full_recipe(c), ORDINARY, 1, FS_MIN_CHUNK + 1, 3);
        array guarded;
        array_init(&guarded, I16, flat(prepared_context(t)->workspace_bytes / 2), (layout){.offset = 8});
        t->context.workspace = guarded.data;
        CHECK_OK(run(t));
        array_free(&guarded);
        table_free(t);
    }
}

TEST(tables_and_tensors_may_be_empty) {
    const int64_t vast_but_empty[] = {INT64_MAX, INT64_MAX, 0};
    for (call c = 0; c < CALLS; c++)
        for (int64_t count = 0; count <= 1; count++) {
            table *t = table_of(full_recipe(c), ORDINARY, count, (int64_t[]){0});
            for (int column = 0; count && column < COLUMNS && t->recipe.dtypes[column]; column++)
                t->tensors[column][0] = (fusestep_tensor){sizeof(fusestep_tensor), t->recipe.dtypes[column],
                                                          .shape = vast_but_empty, .ndim = 3};
            t->norm = t->result.grad_norm = 1;
            CHECK_OK(run(t));
            if (c != CAST) CHECK((c == ADAMW ? t->result.grad_norm : t->norm) == 0);
            table_free(t);
        }
}

TEST(a_tensor_may_have_64_axes) {
    int64_t axes[64];
    for (int axis = 0; axis < 64; axis++) axes[axis] = axis % 9 ? 1 : 2;
    table *t = TABLE(full_recipe(ADAMW), ORDINARY, 256), *expected = TABLE(full_recipe(ADAMW), ORDINARY, 256);
    for (int column = 0; column < COLUMNS; column++)
        t->tensors[column][0] = (fusestep_tensor){sizeof(fusestep_tensor), t->recipe.dtypes[column],
                                                  t->arrays[column]->data, axes, .ndim = 64};
    CHECK_OK(run(t));
    CHECK_OK(run(expected));
    check_same_and_free(t, expected);
}

/* 641 broadcast copies of one vector of 6,700,417 make 2^32 + 1 elements. */
TEST(a_norm_counts_each_of_four_billion_elements_once) {
    const int64_t axes[] = {641, 6700417}, strides[] = {0, 2};
    table *t = TABLE(((recipe){NORM, 0, 0, {BF16}}), DYADIC, axes[1]),
          *once = TABLE(t->recipe, DYADIC, axes[1]);
    t->tensors[TENSORS][0] =
        (fusestep_tensor){sizeof(fusestep_tensor), BF16, t->arrays[TENSORS]->data, axes, strides, .ndim = 2};
    t->context.num_threads = 0;
    CHECK_OK(run(t));
    CHECK_OK(run(once));
    CHECK(t->sum_squares[0] == (double)axes[0] * once->sum_squares[0]);
    table_free(t);
    table_free(once);
}
