/* Each mistake gets its status and its place, with nothing written. */
#include <math.h>

#include "support/refusal.h"

static const char *const column_names[CALLS][COLUMNS] = {
    [NORM] = {"tensors"},
    [ACCUMULATE] = {"sums", "grads"},
    [CLIP] = {"tensors"},
    [CAST] = {"sources", "targets", "source_masters", "target_masters"},
    [ADAMW] = {"params", "grads", "m", "v", "v_max", "masters", "cast_out"}};

static bool is_written(call c, int column) {
    return c == CAST ? column % 2 : c == ACCUMULATE ? column == SUMS : c != NORM;
}

static bool is_optional(call c, int column) {
    return c == CAST ? column >= SOURCE_MASTERS : column == GRADS || column == CAST_OUT;
}

/* The last row, so that a call which checked as it went would have written the others. */
#define LAST (t->tensors[column][2])

static void for_each_column(void (*check)(recipe r, int column, const char *name)) {
    for (call c = 0; c < CALLS; c++)
        for (int column = 0; column < COLUMNS && column_names[c][column]; column++) {
            describe_case("%s of %s", column_names[c][column], call_name(c));
            check(full_recipe(c), column, column_names[c][column]);
        }
}

static void check_malformed(recipe r, int column, const char *name) {
    const int64_t negative = -1, endless = INT64_MAX, far = INT64_C(1) << 56;
    CHECK_MISTAKE(r, LAST.size -= 8, FUSESTEP_BAD_STRUCT, name, 2);
    CHECK_MISTAKE(r, LAST.flags = 2, FUSESTEP_UNKNOWN_FIELD, name, 2);
    CHECK_MISTAKE(r, LAST.dtype = 99, FUSESTEP_BAD_DTYPE, name, 2);
    CHECK_MISTAKE(r, LAST.dtype = -1, FUSESTEP_BAD_DTYPE, name, 2);
    CHECK_MISTAKE(r, LAST.dtype = LAST.dtype == I16 ? F32 : I16, FUSESTEP_BAD_DTYPE, name, 2);
    CHECK_MISTAKE(r, LAST.data = NULL, FUSESTEP_BAD_LAYOUT, name, 2);
    CHECK_MISTAKE(r, LAST.data = (void *)(UINTPTR_MAX - 8), FUSESTEP_BAD_LAYOUT, name, 2);
    CHECK_MISTAKE(r, LAST.ndim = -1, FUSESTEP_BAD_LAYOUT, name, 2);
    CHECK_MISTAKE(r, LAST.ndim = 65, FUSESTEP_BAD_LAYOUT, name, 2);
    CHECK_MISTAKE(r, LAST.shape = NULL, FUSESTEP_BAD_LAYOUT, name, 2);
    CHECK_MISTAKE(r, LAST.shape = &negative, FUSESTEP_BAD_LAYOUT, name, 2);
    CHECK_MISTAKE(r, LAST.shape = &endless, FUSESTEP_BAD_LAYOUT, name, 2);
    CHECK_MISTAKE(r, LAST.strides = &endless, FUSESTEP_BAD_LAYOUT, name, 2);
    CHECK_MISTAKE(r, LAST.strides = &far, FUSESTEP_BAD_LAYOUT, name, 2);
}

TEST(a_malformed_tensor_is_refused_in_any_column) { for_each_column(check_malformed); }

static void check_misfit(recipe r, int column, const char *name) {
    const int64_t shorter = 39, same_elements[] = {40, 1}, no_stride = 0;
    if (!is_optional(r.call, column))
        CHECK_MISTAKE(r, remove_tensor(t, column, 2), FUSESTEP_MISSING_TENSOR, name, 2);
    if (column > 0) {
        CHECK_MISTAKE(r, LAST.shape = &shorter, FUSESTEP_SHAPE_MISMATCH, name, 2);
        CHECK_MISTAKE(r, (LAST.shape = same_elements, LAST.ndim = 2, LAST.strides = NULL),
                      FUSESTEP_SHAPE_MISMATCH, name, 2);
    }
    if (is_written(r.call, column)) {
        CHECK_MISTAKE(r, LAST.flags = FUSESTEP_TENSOR_READ_ONLY, FUSESTEP_READ_ONLY, name, 2);
        CHECK_MISTAKE(r, LAST.strides = &no_stride, FUSESTEP_OVERLAP, name, 2);
    } else {
        table *t = TABLE(r, ORDINARY, 40, 40, 40);
        LAST.flags = FUSESTEP_TENSOR_READ_ONLY;
        LAST.strides = &no_stride;
        CHECK_OK(run(t));
        table_free(t);
    }
}

TEST(a_tensor_that_does_not_fit_its_column_is_refused) { for_each_column(check_misfit); }

TEST(a_tensor_with_data_but_no_dtype_is_refused) {
    CHECK_MISTAKE(full_recipe(ADAMW), t->tensors[GRADS][2].dtype = 0, FUSESTEP_BAD_DTYPE, "grads", 2);
}

TEST(a_fault_says_what_would_have_fitted) {
    table *t = TABLE(adamw_recipe(F64, F32, 0, 0, 0), ORDINARY, 4, 4);
    t->tensors[V][1].dtype = F32;
    CHECK_REFUSED(t, run(t), FUSESTEP_BAD_DTYPE, "v", 1);
    CHECK(t->fault.dtypes == 1u << F64 && !t->fault.other_field && t->fault.other_index == -1);
    t->args.adamw.m = NULL;
    CHECK_REFUSED(t, run(t), FUSESTEP_MISSING_TENSOR, "m", 0);
    CHECK_EQUAL(t->fault.dtypes, 1u << F64);
    t->tensors[GRADS][1].ndim = 0;
    CHECK_REFUSED(t, run(t), FUSESTEP_SHAPE_MISMATCH, "grads", 1);
    CHECK(same_name(t->fault.other_field, "params") && t->fault.other_index == 1);
    t->context.fault = NULL;
    CHECK_EQUAL(run(t), FUSESTEP_SHAPE_MISMATCH);
    table_free(t);
}

TEST(every_call_checks_its_arguments_and_context) {
    for (call c = 0; c < CALLS; c++) {
        const recipe r = full_recipe(c);
        describe_case("%s", call_name(c));
        CHECK_MISTAKE(r, t->args.norm.size -= 4, FUSESTEP_BAD_STRUCT, "args", -1);
        CHECK_MISTAKE(r, t->args.norm.flags |= 1u << 31, FUSESTEP_UNKNOWN_FIELD, "flags", -1);
        CHECK_MISTAKE(r, t->args.norm.count = -1, FUSESTEP_BAD_VALUE, "count", -1);
        CHECK_MISTAKE(r, t->args.norm.count = INT64_MAX, FUSESTEP_BAD_VALUE, "count", -1);
        CHECK_MISTAKE(r, t->args.norm.stride -= 8, FUSESTEP_BAD_STRUCT, "stride", -1);
        CHECK_MISTAKE(r, t->args.norm.stride += 1, FUSESTEP_BAD_STRUCT, "stride", -1);
        CHECK_MISTAKE(r, t->args.norm.tensors = NULL, FUSESTEP_MISSING_TENSOR, column_names[c][0], 0);
        CHECK_MISTAKE(r, t->context.flags = 1u << 31, FUSESTEP_UNKNOWN_FIELD, "context", -1);
        CHECK_MISTAKE(r, t->context.workspace = (char *)t->workspace + 4, FUSESTEP_BAD_VALUE, "workspace",
                      -1);
        CHECK_MISTAKE(r, t->context.workspace = NULL, FUSESTEP_SMALL_WORKSPACE, "workspace_bytes", -1);
        CHECK_MISTAKE(r, t->context.workspace_bytes--, FUSESTEP_SMALL_WORKSPACE, "workspace_bytes", -1);
        CHECK_MISTAKE(r, t->context.num_threads = -1, FUSESTEP_BAD_VALUE, "num_threads", -1);
        CHECK_MISTAKE(r, t->context.num_threads = INT32_MAX, FUSESTEP_BAD_VALUE, "num_threads", -1);
        CHECK_MISTAKE(r, t->context.isa = 99, FUSESTEP_UNSUPPORTED_ISA, "isa", -1);
        CHECK_MISTAKE(r, t->context.isa = -1, FUSESTEP_UNSUPPORTED_ISA, "isa", -1);

        table *t = TABLE(r, ORDINARY, 3);
        CHECK_REFUSED(t, run_call(c, NULL, prepared_context(t)), FUSESTEP_BAD_STRUCT, "args", -1);
        CHECK_EQUAL(run_call(c, &t->args, NULL), FUSESTEP_BAD_STRUCT);
        t->fault.size -= 8;
        CHECK_EQUAL(run(t), FUSESTEP_BAD_STRUCT);
        t->fault.size += 8;
        t->context.size -= 8;
        CHECK_EQUAL(run(t), FUSESTEP_BAD_STRUCT);
        table_free(t);
    }
}

TEST(a_step_checks_its_numbers) {
    const recipe r =
        adamw_recipe(F32, F32, 0, FUSESTEP_CLIP_VALUE | FUSESTEP_CLIP_GLOBAL_NORM, FUSESTEP_MAXIMIZE);
    const int group = FUSESTEP_MAXIMIZE;
    const double bad[] = {-1e-3, NAN, INFINITY};
    for (const double *x = bad; x < bad + LENGTH_OF(bad); x++) {
        describe_case("%g", *x);
        CHECK_MISTAKE(r, t->lr = *x, FUSESTEP_BAD_VALUE, "lr", group);
        CHECK_MISTAKE(r, t->groups[group].beta1 = *x, FUSESTEP_BAD_VALUE, "beta1", group);
        CHECK_MISTAKE(r, t->groups[group].beta2 = *x, FUSESTEP_BAD_VALUE, "beta2", group);
        CHECK_MISTAKE(r, t->groups[group].eps = *x, FUSESTEP_BAD_VALUE, "eps", group);
        CHECK_MISTAKE(r, t->groups[group].weight_decay = *x, FUSESTEP_BAD_VALUE, "weight_decay", group);
        CHECK_MISTAKE(r, t->args.adamw.max_value = -fabs(*x), FUSESTEP_BAD_VALUE, "max_value", -1);
        CHECK_MISTAKE(r, t->args.adamw.max_norm = -fabs(*x), FUSESTEP_BAD_VALUE, "max_norm", -1);
        CHECK_MISTAKE(r, t->multiplier = *x * 1e50, FUSESTEP_BAD_VALUE, "grad_multiplier", -1);
    }
    CHECK_MISTAKE(r, t->lr = 1e50, FUSESTEP_BAD_VALUE, "lr", group);
    CHECK_MISTAKE(r, t->groups[group].beta1 = 1, FUSESTEP_BAD_VALUE, "beta1", group);
    CHECK_MISTAKE(r, t->groups[group].beta2 = 1, FUSESTEP_BAD_VALUE, "beta2", group);
    CHECK_MISTAKE(r, t->steps[2] = -1, FUSESTEP_BAD_VALUE, "steps", 2);
    CHECK_MISTAKE(r, t->steps[2] = INT64_MAX, FUSESTEP_BAD_VALUE, "steps", 2);
    CHECK_MISTAKE(r, t->args.adamw.known_norm = &t->lr, FUSESTEP_BAD_VALUE, "known_norm", -1);
    CHECK_MISTAKE(full_recipe(ADAMW), t->args.adamw.known_norm = bad, FUSESTEP_BAD_VALUE, "known_norm", -1);
}

TEST(a_clip_needs_both_its_flag_and_a_threshold_above_zero) {
    const recipe by_value = adamw_recipe(F32, F32, 0, FUSESTEP_CLIP_VALUE, 0);
    CHECK_MISTAKE(by_value, t->args.adamw.max_value = 0, FUSESTEP_BAD_VALUE, "max_value", -1);
    CHECK_MISTAKE(by_value, t->args.adamw.max_norm = 1, FUSESTEP_BAD_VALUE, "max_norm", -1);
    for (uint32_t flag = FUSESTEP_CLIP_TENSOR_NORM; flag <= FUSESTEP_CLIP_GLOBAL_NORM; flag *= 2) {
        const recipe by_norm = adamw_recipe(F32, F32, 0, flag, 0);
        CHECK_MISTAKE(by_norm, t->args.adamw.max_norm = 0, FUSESTEP_BAD_VALUE, "max_norm", -1);
        CHECK_MISTAKE(by_norm, t->args.adamw.max_value = 1, FUSESTEP_BAD_VALUE, "max_value", -1);
    }
    CHECK_MISTAKE(full_recipe(CLIP), t->args.clip.threshold = 0, FUSESTEP_BAD_VALUE, "threshold", -1);

    table *unclipped = TABLE(adamw_recipe(F32, F32, 0, 0, 0), ORDINARY, 3);
    unclipped->args.adamw.max_value = unclipped->args.adamw.max_norm = INFINITY;
    CHECK_OK(run(unclipped));
    table_free(unclipped);
}

TEST(eps_and_the_decay_must_suit_the_precision) {
    const recipe singles = adamw_recipe(F32, F32, 0, 0, 0), doubles = adamw_recipe(F64, F64, 0, 0, 0);
    CHECK_MISTAKE(singles, t->groups->eps = 9e-16, FUSESTEP_BAD_VALUE, "eps", 0);
    CHECK_MISTAKE(singles, t->groups->eps = 1e-60, FUSESTEP_BAD_VALUE, "eps", 0);
    CHECK_MISTAKE(singles, t->groups->eps = 1e39, FUSESTEP_BAD_VALUE, "eps", 0);
    CHECK_MISTAKE(singles, t->groups->weight_decay = 1e39, FUSESTEP_BAD_VALUE, "weight_decay", 0);
    CHECK_MISTAKE(doubles, t->groups->eps = 9e-151, FUSESTEP_BAD_VALUE, "eps", 0);
}

TEST(a_rate_and_a_decay_just_below_zero_are_zero) {
    for (int32_t dtype = F32; dtype <= F64; dtype++) {
        const recipe r = adamw_recipe(dtype, dtype, 0, 0, 0);
        table *below = TABLE(r, ORDINARY, 33), *zero = TABLE(r, ORDINARY, 33);
        below->groups->weight_decay = -0x1p-22, zero->groups->weight_decay = 0;
        CHECK(run(below) == FUSESTEP_OK && run(zero) == FUSESTEP_OK);
        below->lr = -4.7e-11, zero->lr = 0;
        CHECK(run(below) == FUSESTEP_OK && run(zero) == FUSESTEP_OK);
        check_same_and_free(below, zero);
        CHECK_MISTAKE(r, t->lr = -1e-9, FUSESTEP_BAD_VALUE, "lr", 0);
        CHECK_MISTAKE(r, t->groups->weight_decay = -0x1p-21, FUSESTEP_BAD_VALUE, "weight_decay", 0);
    }
}

TEST(a_step_checks_its_rows_and_groups) {
    const recipe r = full_recipe(ADAMW);
    CHECK_MISTAKE(r, t->args.adamw.flags |= FUSESTEP_CLIP_TENSOR_NORM, FUSESTEP_BAD_VALUE, "flags", -1);
    CHECK_MISTAKE(r, t->args.adamw.sum_squares = t->sum_squares, FUSESTEP_BAD_VALUE, "largest", -1);
    CHECK_MISTAKE(r, t->args.adamw.rows = NULL, FUSESTEP_BAD_VALUE, "rows", -1);
    CHECK_MISTAKE(r, t->args.adamw.groups = NULL, FUSESTEP_BAD_VALUE, "groups", -1);
    CHECK_MISTAKE(r, t->args.adamw.row_stride = 0, FUSESTEP_BAD_STRUCT, "row_stride", -1);
    CHECK_MISTAKE(r, t->args.adamw.group_stride = 8, FUSESTEP_BAD_STRUCT, "group_stride", -1);
    CHECK_MISTAKE(r, t->rows[2].size = 0, FUSESTEP_BAD_STRUCT, "rows", 2);
    CHECK_MISTAKE(r, t->rows[2].group = GROUPS, FUSESTEP_BAD_VALUE, "group", 2);
    CHECK_MISTAKE(r, t->rows[2].group = -1, FUSESTEP_BAD_VALUE, "group", 2);
    CHECK_MISTAKE(r, t->rows[2].group = 0, FUSESTEP_BAD_DTYPE, "v_max", 2);
    CHECK_MISTAKE(r, t->rows[2].steps = NULL, FUSESTEP_BAD_VALUE, "steps", 2);
    CHECK_MISTAKE(r, t->groups[3].size = 0, FUSESTEP_BAD_STRUCT, "groups", 3);
    CHECK_MISTAKE(r, t->groups[3].flags = 1u << 31, FUSESTEP_UNKNOWN_FIELD, "groups", 3);
    CHECK_MISTAKE(r, t->groups[3].lr = NULL, FUSESTEP_BAD_VALUE, "lr", 3);
    CHECK_MISTAKE(r, t->result.size = 8, FUSESTEP_BAD_STRUCT, "result", -1);
    table *t = TABLE(r, ORDINARY, 3);
    CHECK_REFUSED(t, run_phases(t, FUSESTEP_STEP | 1u << 31), FUSESTEP_UNKNOWN_FIELD, "phases", -1);
    table_free(t);
}

TEST(clip_and_accumulate_check_their_options) {
    const recipe clip = full_recipe(CLIP), add = full_recipe(ACCUMULATE);
    CHECK_MISTAKE(clip, t->args.clip.flags = 0, FUSESTEP_BAD_VALUE, "flags", -1);
    CHECK_MISTAKE(clip, t->args.clip.flags |= FUSESTEP_CLIP_VALUE, FUSESTEP_BAD_VALUE, "flags", -1);
    CHECK_MISTAKE(clip, t->args.clip.threshold = -1, FUSESTEP_BAD_VALUE, "threshold", -1);
    CHECK_MISTAKE(clip, t->args.clip.threshold = NAN, FUSESTEP_BAD_VALUE, "threshold", -1);
    CHECK_MISTAKE(add, t->multiplier = NAN, FUSESTEP_BAD_VALUE, "scale", -1);
    CHECK_MISTAKE(add, t->multiplier = 1e50, FUSESTEP_BAD_VALUE, "scale", -1);
    CHECK_MISTAKE(add, t->tensors[SUMS][2].dtype = F16, FUSESTEP_BAD_DTYPE, "sums", 2);
    CHECK_MISTAKE(add, (t->args.accumulate.terms = t->terms, t->args.accumulate.largest = NULL),
                  FUSESTEP_BAD_VALUE, "terms", -1);
    CHECK_MISTAKE(add, (t->args.accumulate.terms = t->terms, t->args.accumulate.flags = FUSESTEP_OVERWRITE),
                  FUSESTEP_BAD_VALUE, "terms", -1);
}

TEST(rows_that_would_lie_past_the_address_space_are_refused) {
    const size_t strides[] = {(size_t)1 << 60, (size_t)1 << 63, SIZE_MAX - 7};
    const recipe r = full_recipe(ADAMW);
    for (const size_t *stride = strides; stride < strides + LENGTH_OF(strides); stride++) {
        describe_case("%zu", *stride);
        CHECK_MISTAKE(r, t->args.adamw.stride = *stride, FUSESTEP_BAD_STRUCT, "stride", -1);
        CHECK_MISTAKE(r, t->args.adamw.row_stride = *stride, FUSESTEP_BAD_STRUCT, "row_stride", -1);
        CHECK_MISTAKE(r, t->args.adamw.group_stride = *stride, FUSESTEP_BAD_STRUCT, "group_stride", -1);
    }
    CHECK_MISTAKE(r, t->args.adamw.group_count = INT64_MAX, FUSESTEP_BAD_STRUCT, "group_stride", -1);
}

TEST(no_workspace_is_sized_for_a_table_that_cannot_exist) {
    const fusestep_tensor scalar = {sizeof scalar, F32};
    const fusestep_tensor *unreadable = (const fusestep_tensor *)64;
    CHECK(fusestep_workspace_bytes(&scalar, 1, (size_t)1 << 63) > 0);
    CHECK_EQUAL(fusestep_workspace_bytes(&scalar, 2, (size_t)1 << 63), 0);
    CHECK_EQUAL(fusestep_workspace_bytes(unreadable, INT64_C(1) << 41, sizeof scalar), 0);
}

TEST(a_count_that_would_overflow_is_refused) {
    const recipe step = full_recipe(ADAMW), add = full_recipe(ACCUMULATE);
    CHECK_MISTAKE(step, t->result.steps = INT64_MAX, FUSESTEP_BAD_VALUE, "result", -1);
    CHECK_MISTAKE(step, t->result.skipped_steps = INT64_MAX, FUSESTEP_BAD_VALUE, "result", -1);
    CHECK_MISTAKE(step, t->result.skips_in_a_row = INT64_MAX, FUSESTEP_BAD_VALUE, "result", -1);
    CHECK_MISTAKE(add, (t->args.accumulate.batches = &t->batches, t->batches = INT64_MAX), FUSESTEP_BAD_VALUE,
                  "batches", -1);
    CHECK_MISTAKE(add, (t->args.accumulate.terms = t->terms, t->terms[2] = INT64_MAX), FUSESTEP_BAD_VALUE,
                  "terms", 2);
}

TEST(check_only_writes_nothing) {
    FOR_EACH_RECIPE (r) {
        table *t = TABLE(*r, ORDINARY, 40, 3), *untouched = TABLE(*r, ORDINARY, 40, 3);
        t->context.flags = FUSESTEP_CHECK_ONLY;
        CHECK_OK(run(t));
        check_same_and_free(t, untouched);
    }
}

TEST(check_only_refuses_what_the_call_would) {
#define CHECKING(mistake) (t->context.flags = FUSESTEP_CHECK_ONLY, mistake)
    CHECK_MISTAKE(full_recipe(ADAMW), CHECKING(t->steps[1] = -1), FUSESTEP_BAD_VALUE, "steps", 1);
    for (call c = 0; c < CALLS; c++) {
        CHECK_MISTAKE(full_recipe(c), CHECKING(t->tensors[0][1].data = NULL), FUSESTEP_BAD_LAYOUT,
                      column_names[c][0], 1);
        CHECK_MISTAKE(full_recipe(c), CHECKING(t->context.num_threads = -1), FUSESTEP_BAD_VALUE,
                      "num_threads", -1);
    }
}

TEST(each_status_has_its_own_message) {
    const fusestep_status unknown = (fusestep_status)(FUSESTEP_SMALL_STACK + 1);
    for (fusestep_status a = FUSESTEP_OK; a <= unknown; a++)
        for (fusestep_status b = FUSESTEP_OK; b < a; b++)
            CHECK(!same_name(fusestep_status_message(a), fusestep_status_message(b)));
}
