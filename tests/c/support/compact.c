#include "compact.h"

#include <stdlib.h>

#include "random.h"

shape compact_random_case(uint64_t *seed, layout layouts[COLUMNS]) {
    const shape s = {2, {1 + random_below(seed, 30), random_below(seed, 60)}};
    for (int column = 0; column < COLUMNS; column++) layouts[column] = random_layout(seed);
    return s;
}

compact_recipe compact_recipe_at(int index) {
    static const int32_t weights[][2] = {{BF16, I8}, {BF16, 0}, {BF16, I16}, {F32, 0}, {F16, F32}};
    static const int32_t moments[] = {I8, BF16, F32};
    static const compact_recipe paths[] = {
        {.grad = BF16},
        {.grad = F32, .flags = FUSESTEP_ZERO_GRADS, .group_flags = FUSESTEP_MAXIMIZE},
        {.grad = F16, .flags = FUSESTEP_CLIP_VALUE, .group_flags = FUSESTEP_AMSGRAD},
        {.grad = F64, .group_flags = FUSESTEP_AMSGRAD}};
    compact_recipe r = paths[index / 15];
    r.param = weights[index % 5][0];
    r.master = weights[index % 5][1];
    r.m = moments[index / 5 % 3];
    return r;
}

static void set_zeros(array *a, fusestep_tensor *tensor, int32_t dtype, shape s, layout l) {
    array_free(a);
    array_init(a, dtype, s, l);
    for (int64_t i = 0; i < a->elements; i++) set_bits(a, i, 0);
    *tensor = tensor_of(a);
}

compact_table *compact_new(compact_recipe r, shape s, const layout *layouts, value_kind kind, int64_t start) {
    compact_table *c = allocate(1, sizeof *c);
    int32_t cast_out = r.flags & FUSESTEP_ZERO_GRADS ? F16 : 0;
    table *t = c->t =
        table_new(adamw_recipe(r.param, r.grad, cast_out, r.flags | FUSESTEP_COMPACT, r.group_flags), 1);
    set_row(t, 0, &t->recipe, s, layouts, kind, start);
    const shape blocks = flat((t->arrays[PARAMS]->elements + FUSESTEP_BLOCK - 1) / FUSESTEP_BLOCK);
    for (int column = M; column <= MASTERS; column++) {
        int32_t dtype = column == MASTERS ? r.master : column > M && r.m == I8 ? U8 : r.m;
        if (!dtype || !t->recipe.dtypes[column]) {
            remove_tensor(t, column, 0);
            continue;
        }
        set_zeros(t->arrays[column], t->tensors[column], dtype, s, layouts ? layouts[column] : (layout){0});
        if (column != MASTERS && r.m == I8)
            set_zeros(&c->scales[column - M], &c->scale_tensors[column - M], U8, blocks,
                      (layout){.ends_block = true});
    }
    t->args.adamw.m_scales = &c->scale_tensors[0];
    t->args.adamw.v_scales = &c->scale_tensors[1];
    t->args.adamw.v_max_scales = &c->scale_tensors[2];
    t->groups[r.group_flags].seed = UINT64_C(0xFEDCBA9876543210);
    return c;
}

uint64_t compact_run(compact_table *c, value_kind kind, int steps, int64_t start) {
    for (int step = 1; step <= steps; step++) {
        fill(c->t->arrays[GRADS], kind, false, start + 1009 * step);
        CHECK_OK(run(c->t));
    }
    uint64_t hash = table_hash(c->t);
    for (int moment = 0; moment < 3; moment++) hash = array_hash(hash, &c->scales[moment]);
    return hash;
}

void compact_free(compact_table *c) {
    for (int moment = 0; moment < 3; moment++) array_free(&c->scales[moment]);
    table_free(c->t);
    free(c);
}
