/* A caller built against a newer header has longer structs. They work while the new fields are zero. */
#include <stdlib.h>

#include "support/refusal.h"

enum { GROWTH = 16, PADDING = 8 };

typedef struct {
    const char *name;
    unsigned char *last_new_byte;
    int64_t index;
} grown;

static size_t wide(size_t size) { return size + GROWTH + PADDING; }

/* Copies structs into longer ones, with rubbish between them. Absent tensors stay all zero. */
static void *grow(const void *structs, int64_t count, uint32_t size) {
    unsigned char *copies = allocate(count, wide(size));
    for (int64_t i = 0; i < count; i++) {
        unsigned char *copy = memcpy(copies + i * wide(size), (const char *)structs + i * size, size);
        if (*(uint32_t *)copy) *(uint32_t *)copy = size + GROWTH;
        memset(copy + size + GROWTH, 0xFF, PADDING);
    }
    return copies;
}

static grown last_of(const char *name, const void *copies, int64_t index, size_t size) {
    return (grown){name, (unsigned char *)copies + (index < 0 ? 0 : index) * wide(size) + size + GROWTH - 1,
                   index};
}

TEST(a_grown_step_works_until_a_new_field_is_set) {
    table *t = TABLE(full_recipe(ADAMW), ORDINARY, 40, 9, 70),
          *expected = TABLE(full_recipe(ADAMW), ORDINARY, 40, 9, 70);
    remove_tensor(t, GRADS, 1);
    remove_tensor(expected, GRADS, 1);
    fusestep_context *context = grow(prepared_context(t), 1, sizeof *context);
    fusestep_adamw_args *args = grow(&t->args.adamw, 1, sizeof *args);
    const fusestep_tensor **columns[] = {&args->params, &args->grads,   &args->m,       &args->v,
                                         &args->v_max,  &args->masters, &args->cast_out};
    for (int i = 0; i < COLUMNS; i++) *columns[i] = grow(*columns[i], t->count, sizeof(fusestep_tensor));
    args->rows = grow(t->rows, t->count, sizeof *t->rows);
    args->groups = grow(t->groups, GROUPS, sizeof *t->groups);
    args->result = grow(&t->result, 1, sizeof t->result);
    args->stride = wide(sizeof(fusestep_tensor));
    args->row_stride = wide(sizeof *t->rows);
    args->group_stride = wide(sizeof *t->groups);
    CHECK_EQUAL(fusestep_workspace_bytes(args->params, t->count, args->stride), context->workspace_bytes);

    const grown structs[] = {last_of("context", context, -1, sizeof *context),
                             last_of("args", args, -1, sizeof *args),
                             last_of("params", args->params, 2, sizeof(fusestep_tensor)),
                             last_of("v", args->v, 1, sizeof(fusestep_tensor)),
                             last_of("rows", args->rows, 2, sizeof *t->rows),
                             last_of("groups", args->groups, 5, sizeof *t->groups)};
    for (const grown *s = structs; s < structs + LENGTH_OF(structs); s++) {
        *s->last_new_byte = 1;
        CHECK_REFUSED(t, run_call(ADAMW, args, context), FUSESTEP_UNKNOWN_FIELD, s->name, s->index);
        *s->last_new_byte = 0;
    }

    CHECK_OK(run_call(ADAMW, args, context));
    CHECK_OK(run(expected));
    t->result = *args->result;
    CHECK_EQUAL(t->result.size, sizeof t->result + GROWTH);
    check_same(t, expected);

    for (int i = 0; i < COLUMNS; i++) free((void *)*columns[i]);
    const void *copies[] = {args->rows, args->groups, args->result, args, context};
    for (int i = 0; i < LENGTH_OF(copies); i++) free((void *)copies[i]);
    table_free(t);
    table_free(expected);
}

TEST(the_arguments_of_every_call_may_grow) {
    for (call c = 0; c < CALLS; c++) {
        table *t = TABLE(full_recipe(c), ORDINARY, 40), *expected = TABLE(full_recipe(c), ORDINARY, 40);
        unsigned char *args = grow(&t->args, 1, t->args.norm.size);
        args[t->args.norm.size] = 1;
        CHECK_REFUSED(t, run_call(c, args, prepared_context(t)), FUSESTEP_UNKNOWN_FIELD, "args", -1);
        args[t->args.norm.size] = 0;
        CHECK_OK(run_call(c, args, &t->context));
        CHECK_OK(run(expected));
        check_same(t, expected);
        free(args);
        table_free(t);
        table_free(expected);
    }
}

TEST(grown_outputs_keep_their_size_and_new_fields) {
    fusestep_info *info = grow(&(fusestep_info){.size = sizeof *info}, 1, sizeof *info);
    fusestep_fault *fault = grow(&(fusestep_fault){.size = sizeof *fault}, 1, sizeof *fault);
    CHECK_OK(fusestep_get_info(info, fault));
    CHECK_EQUAL(fusestep_get_info(NULL, fault), FUSESTEP_BAD_STRUCT);
    CHECK(same_name(fault->field, "info"));
    CHECK(info->size == sizeof *info + GROWTH && fault->size == sizeof *fault + GROWTH);
    const char zeros[GROWTH] = {0};
    CHECK(memcmp(info + 1, zeros, GROWTH) == 0 && memcmp(fault + 1, zeros, GROWTH) == 0);
    free(info);
    free(fault);
}

TEST(a_row_larger_than_its_stride_is_refused) {
    const recipe r = full_recipe(ADAMW);
    CHECK_MISTAKE(r, t->tensors[PARAMS][1].size += 8, FUSESTEP_BAD_STRUCT, "params", 1);
    CHECK_MISTAKE(r, t->tensors[V][2].size += 8, FUSESTEP_BAD_STRUCT, "v", 2);
    CHECK_MISTAKE(r, t->rows[2].size += 8, FUSESTEP_BAD_STRUCT, "rows", 2);
    CHECK_MISTAKE(r, t->groups[0].size += 8, FUSESTEP_BAD_STRUCT, "groups", 0);
}
