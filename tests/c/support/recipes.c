#include "recipes.h"

#include <stdio.h>

#include "harness.h"

static recipe recipes[256];
static int recipe_count;

recipe adamw_recipe(int32_t param, int32_t grad, int32_t cast_out, uint32_t flags, uint32_t group_flags) {
    int32_t moment = arithmetic_of(param), maximum = group_flags & FUSESTEP_AMSGRAD ? moment : 0;
    return (recipe){
        ADAMW, flags, group_flags, {param, grad, moment, moment, maximum, master_of(param), cast_out}};
}

recipe full_recipe(call c) {
    switch (c) {
    case NORM: return (recipe){NORM, 0, 0, {F32}};
    case ACCUMULATE: return (recipe){ACCUMULATE, 0, 0, {F32, BF16}};
    case CLIP: return (recipe){CLIP, FUSESTEP_CLIP_GLOBAL_NORM, 0, {F32}};
    case CAST: return (recipe){CAST, 0, 0, {F16, BF16, F32, I16}};
    default:
        return adamw_recipe(BF16, F32, F16, FUSESTEP_CLIP_GLOBAL_NORM | FUSESTEP_ZERO_GRADS,
                            FUSESTEP_AMSGRAD);
    }
}

static void add(recipe r) {
    CHECK(recipe_count < LENGTH_OF(recipes));
    recipes[recipe_count++] = r;
}

static void add_casts(int32_t from, int32_t to) {
    for (int reads_master = 0; reads_master <= !!master_of(from); reads_master++)
        for (int writes_master = 0; writes_master <= !!master_of(to); writes_master++)
            add((recipe){
                CAST, 0, 0, {from, to, reads_master * master_of(from), writes_master * master_of(to)}});
}

static void add_steps(int32_t param, int32_t grad) {
    add(adamw_recipe(param, grad, 0, 0, 0));
    add(adamw_recipe(param, grad, 0, FUSESTEP_CLIP_GLOBAL_NORM, FUSESTEP_MAXIMIZE));
    add(adamw_recipe(param, grad, BF16, FUSESTEP_CLIP_VALUE | FUSESTEP_ZERO_GRADS, FUSESTEP_AMSGRAD));
    add(adamw_recipe(param, grad, F16,
                     FUSESTEP_CLIP_VALUE | FUSESTEP_CLIP_TENSOR_NORM | FUSESTEP_SKIP_NONFINITE,
                     FUSESTEP_KERAS_EPS));
}

__attribute__((constructor)) static void list_recipes(void) {
    for (int32_t first = F32; first <= BF16; first++) {
        add((recipe){NORM, 0, 0, {first}});
        for (uint32_t clip = FUSESTEP_CLIP_VALUE; clip <= FUSESTEP_CLIP_GLOBAL_NORM; clip *= 2)
            add((recipe){CLIP, clip, 0, {first}});
        for (int32_t second = FUSESTEP_ABSENT; second <= BF16; second++) {
            for (uint32_t flags = 0; first <= F64 && flags <= FUSESTEP_OVERWRITE; flags++)
                add((recipe){ACCUMULATE, flags, 0, {first, second}});
            if (second == FUSESTEP_ABSENT) continue;
            add_casts(first, second);
            add_steps(first, second);
        }
        add(adamw_recipe(first, FUSESTEP_ABSENT, F16, 0, 0));
    }
}

const recipe *first_recipe(void) { return recipes; }
const recipe *end_of_recipes(void) { return recipes + recipe_count; }

const char *call_name(call c) { return (const char *[]){"norm", "accumulate", "clip", "cast", "adamw"}[c]; }

const char *recipe_name(const recipe *r) {
    static const char *const dtypes[] = {"-", "f32", "f64", "f16", "bf16", "i16"};
    static char name[128];
    int used = sprintf(name, "%s flags=%u group=%u", call_name(r->call), r->flags, r->group_flags);
    for (int column = 0; column < COLUMNS; column++)
        used += sprintf(name + used, " %s", dtypes[r->dtypes[column]]);
    return name;
}
