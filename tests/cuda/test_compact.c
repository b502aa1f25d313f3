/* The compact formats against the CPU library, in blocks of exactly their size, for ASan's sake. */
#include <stdlib.h>
#include <string.h>

#include "cuda/work.h"
#include "device.h"
#include "support/random.h"

enum { I8 = FUSESTEP_INT8, U8 = FUSESTEP_UINT8, M_SCALES = COLUMNS, V_SCALES, V_MAX_SCALES, ALL_COLUMNS };

/* A one-row step whose 8-bit columns, which the tables do not know, are put in afterwards. */
typedef struct {
    table *t;
    fusestep_tensor bytes[ALL_COLUMNS];
    int64_t length, blocks;
} compact_step;

static fusestep_tensor *add_bytes(compact_step *s, int column, int32_t dtype, const int64_t *length,
                                  int lowest, int range) {
    uint8_t *data = malloc((size_t)*length);
    uint64_t seed = (uint64_t)column;
    for (int64_t i = 0; i < *length; i++) data[i] = (uint8_t)(lowest + random_below(&seed, range));
    s->bytes[column] = (fusestep_tensor){sizeof(fusestep_tensor), dtype, data, length, .ndim = 1};
    return &s->bytes[column];
}

static void set_up(compact_step *s, int32_t master, int32_t moment, bool amsgrad, int64_t length) {
    recipe r = adamw_recipe(BF16, BF16, 0, FUSESTEP_COMPACT, amsgrad * FUSESTEP_AMSGRAD);
    r.dtypes[MASTERS] = master == I8 ? 0 : master;
    r.dtypes[M] = r.dtypes[V] = moment == I8 ? 0 : moment;
    r.dtypes[V_MAX] = amsgrad * r.dtypes[V];
    *s = (compact_step){TABLE(r, ORDINARY, length), .length = length,
                        .blocks = (length + FUSESTEP_BLOCK - 1) / FUSESTEP_BLOCK};
    s->t->groups[r.group_flags].seed = UINT64_C(0x123456789);
    s->t->rows[0].position = 3, s->t->rows[0].offset = 2 * FUSESTEP_BLOCK;
    fusestep_adamw_args *args = &s->t->args.adamw;
    if (master == I8) args->masters = add_bytes(s, MASTERS, I8, &s->length, 0, 256);
    if (moment != I8) return;
    args->m = add_bytes(s, M, I8, &s->length, -127, 255),
    args->m_scales = add_bytes(s, M_SCALES, U8, &s->blocks, 100, 12);
    args->v = add_bytes(s, V, U8, &s->length, 0, 256),
    args->v_scales = add_bytes(s, V_SCALES, U8, &s->blocks, 85, 12);
    if (!amsgrad) return;
    args->v_max = add_bytes(s, V_MAX, U8, &s->length, 0, 256);
    args->v_max_scales = add_bytes(s, V_MAX_SCALES, U8, &s->blocks, 85, 12);
}

static void check_step(int32_t master, int32_t moment, bool amsgrad, int64_t length) {
    describe_case("master %d, moments %d, amsgrad %d, length %ld", master, moment, amsgrad, length);
    compact_step actual, expected;
    set_up(&actual, master, moment, amsgrad, length);
    set_up(&expected, master, moment, amsgrad, length);
    for (int step = 0; step < 2; step++) CHECK(!run_on_device(actual.t, 0) && !run(expected.t));
    check_same(actual.t, expected.t);
    for (int column = 0; column < ALL_COLUMNS; column++) {
        const fusestep_tensor *a = &actual.bytes[column], *b = &expected.bytes[column];
        CHECK_THAT(!a->data || memcmp(a->data, b->data, (size_t)a->shape[0]) == 0, "column %d differs",
                   column);
        free(a->data), free(b->data);
    }
    table_free(actual.t);
    table_free(expected.t);
}

TEST(compact_state_has_the_cpu_s_bits) {
    const int32_t masters[] = {I16, I8, FUSESTEP_ABSENT}, moments[] = {F32, BF16, I8};
    const int64_t lengths[] = {1, 33, 128, 1187, FS_BLOCK_CHUNK + 38};
    for (int kind = 0; kind < 3 * 3 * 2; kind++)
        for (int i = 0; i < LENGTH_OF(lengths); i++)
            check_step(masters[kind % 3], moments[kind / 3 % 3], kind / 9, lengths[i]);
}
