/* The three handlers, for the CPU and for CUDA: each turns its call into one call of the C ABI. They read
 * no buffer but FS_XLA_SETTINGS, so the rest may be on a device. A private library, apart from the ABI. */
#include <stdlib.h>

#include "hosts/xla/call.h"

/* What a step takes by value: an attribute, unless some of it is traced. Each row's offset follows. */
typedef struct {
    double max_value, max_norm, seed_low, seed_high;
    struct {
        double beta1, beta2, eps, weight_decay;
    } groups[];
} step_settings;

/* The attribute "options". The flags of each group follow, then the group of each row, and then each row's
 * position. */
typedef struct {
    int64_t flags, phases, group_count;
    int64_t rest[];
} step_options;

static const fusestep_tensor *column(const fs_xla_call *call, int index) { return &call->table[0][index]; }

static double *largest(const fs_xla_call *call) {
    double *measures = call->pointers[FS_XLA_MEASURES];
    return measures ? measures + call->count : NULL;
}

static const step_options *options_of(const fs_xla_call *call) {
    const XLA_FFI_Array *array = fs_xla_attribute(call, "options", XLA_FFI_DataType_S64);
    const int64_t fixed = sizeof(step_options) / sizeof(int64_t);
    if (!array || (int64_t)array->size <= fixed + 2 * call->count) return NULL;
    const step_options *options = array->data;
    return (int64_t)array->size - fixed - 2 * call->count == options->group_count ? options : NULL;
}

static const step_settings *settings_of(const fs_xla_call *call) {
    const XLA_FFI_Array *array = fs_xla_attribute(call, "settings", XLA_FFI_DataType_F64);
    return array ? array->data : call->pointers[FS_XLA_SETTINGS];
}

static fusestep_status step(fs_xla_call *call, const step_options *options, const step_settings *settings,
                            fusestep_group *groups, fusestep_row *rows) {
    const uint64_t seed = (uint64_t)settings->seed_high << 32 | (uint64_t)settings->seed_low;
    const double *offsets = (const double *)&settings->groups[options->group_count];
    for (int64_t i = 0; i < options->group_count; i++)
        groups[i] = (fusestep_group){.size = sizeof *groups,
                                     .flags = (uint32_t)options->rest[i],
                                     .lr = (const double *)call->pointers[FS_XLA_RATES] + i,
                                     .beta1 = settings->groups[i].beta1,
                                     .beta2 = settings->groups[i].beta2,
                                     .eps = settings->groups[i].eps,
                                     .weight_decay = settings->groups[i].weight_decay,
                                     .seed = seed};
    for (int64_t i = 0; i < call->count; i++)
        rows[i] = (fusestep_row){.size = sizeof *rows,
                                 .group = (int32_t)options->rest[options->group_count + i],
                                 .steps = call->pointers[FS_XLA_COUNTS],
                                 .position = options->rest[options->group_count + call->count + i],
                                 .offset = (int64_t)offsets[i]};
    const fusestep_adamw_args args = {.size = sizeof args,
                                      .flags = (uint32_t)options->flags,
                                      .count = call->count,
                                      .stride = sizeof *call->table,
                                      .params = column(call, FS_XLA_FIRST),
                                      .grads = column(call, FS_XLA_GRAD),
                                      .m = column(call, FS_XLA_M),
                                      .v = column(call, FS_XLA_V),
                                      .v_max = column(call, FS_XLA_V_MAX),
                                      .masters = column(call, FS_XLA_MASTER),
                                      .m_scales = column(call, FS_XLA_M_SCALES),
                                      .v_scales = column(call, FS_XLA_V_SCALES),
                                      .v_max_scales = column(call, FS_XLA_V_MAX_SCALES),
                                      .rows = rows,
                                      .row_stride = sizeof *rows,
                                      .groups = groups,
                                      .group_count = options->group_count,
                                      .group_stride = sizeof *groups,
                                      .max_value = settings->max_value,
                                      .max_norm = settings->max_norm,
                                      .grad_multiplier = call->pointers[FS_XLA_MULTIPLIER],
                                      .skip = call->pointers[FS_XLA_SKIP],
                                      .sum_squares = call->pointers[FS_XLA_MEASURES],
                                      .largest = largest(call),
                                      .result = call->pointers[FS_XLA_RESULT]};
    return fusestep_adamw(&args, (uint32_t)options->phases, &call->context);
}

static fusestep_status update(fs_xla_call *call) {
    const step_options *options = options_of(call);
    const step_settings *settings = settings_of(call);
    if (!options || !settings) return fs_xla_refuse(call, FUSESTEP_BAD_STRUCT, "attributes");
    fusestep_group *groups = calloc((size_t)options->group_count, sizeof *groups);
    fusestep_row *rows = calloc((size_t)call->count, sizeof *rows);
    fusestep_status status = groups && rows ? step(call, options, settings, groups, rows)
                                            : fs_xla_refuse(call, FUSESTEP_SMALL_WORKSPACE, "malloc");
    free(groups);
    free(rows);
    return status;
}

static fusestep_status norm(fs_xla_call *call) {
    const fusestep_norm_args args = {.size = sizeof args,
                                     .count = call->count,
                                     .stride = sizeof *call->table,
                                     .tensors = column(call, FS_XLA_FIRST),
                                     .sum_squares = call->pointers[FS_XLA_MEASURES],
                                     .largest = largest(call)};
    return fusestep_norm(&args, &call->context);
}

static fusestep_status accumulate(fs_xla_call *call) {
    const fusestep_accumulate_args args = {.size = sizeof args,
                                           .count = call->count,
                                           .stride = sizeof *call->table,
                                           .sums = column(call, FS_XLA_FIRST),
                                           .grads = column(call, FS_XLA_GRAD),
                                           .scale = call->pointers[FS_XLA_MULTIPLIER],
                                           .sum_squares = call->pointers[FS_XLA_MEASURES],
                                           .largest = largest(call),
                                           .terms = call->pointers[FS_XLA_COUNTS]};
    return fusestep_accumulate(&args, &call->context);
}

FUSESTEP_API XLA_FFI_Error *fusestep_xla_update(XLA_FFI_CallFrame *frame) {
    return fs_xla_handle(frame, update);
}

FUSESTEP_API XLA_FFI_Error *fusestep_xla_norm(XLA_FFI_CallFrame *frame) { return fs_xla_handle(frame, norm); }

FUSESTEP_API XLA_FFI_Error *fusestep_xla_accumulate(XLA_FFI_CallFrame *frame) {
    return fs_xla_handle(frame, accumulate);
}
