/* The step with a rule that is not AdamW, and with that rule's kernels in a host's table. */
#include <string.h>

#include "calls/step.h"
#include "runtime/kernel_table.h"
#include "runtime/validate.h"
#include "support/harness.h"

enum { LENGTH = 70, BLOCKS = 3, TRACKS_WEIGHT = 256 /* the group flag of the last slot */ };
enum { SUM, COUNT, SQUARES, LAST_WEIGHT };

typedef struct {
    fusestep_group group;
    double gain;
} toy_group;

static fusestep_status check_group(const fs_job *job, const fusestep_group *group, int64_t index) {
    return fs_require(job, ((const toy_group *)group)->gain > 0, "gain", index);
}

static fusestep_status any_precision(const fs_job *job, const fusestep_group *group, int64_t index,
                                     bool single, bool has_codes) {
    (void)job, (void)group, (void)index, (void)single, (void)has_codes;
    return FUSESTEP_OK;
}

static void set_coefficients(double c[FS_MAX_COEFFICIENTS], bool single, const fusestep_group *group,
                             int64_t step) {
    (void)single;
    c[0] = *group->lr * ((const toy_group *)group)->gain;
    c[FS_MAX_COEFFICIENTS - 1] = (double)step;
}

static const fs_rule toy = {
    .slot_count = 4,
    .coefficient_count = FS_MAX_COEFFICIENTS,
    .slots = {{"sum", "sum_scales", FS_SIGNED},
              {"count", "count_scales", FS_EXACT},
              {"squares", "squares_scales", FS_POSITIVE},
              {"last_weight", "last_weight_scales", FS_SIGNED, TRACKS_WEIGHT}},
    .group_flags = TRACKS_WEIGHT,
    .check_group = check_group,
    .check_precision = any_precision,
    .set_coefficients = set_coefficients,
};

static void toy_update(const fs_span *span, void *untyped) {
    const fs_update_args *args = untyped;
#define AT(operand) ((float *)span->arrays[operand].data)[i]
    for (int64_t i = 0; i < span->length; i++) {
        const float g = AT(FS_GRAD) * (float)(args->scaling.multiplier * args->scaling.factor);
        AT(FS_SLOT + SUM) += g;
        AT(FS_SLOT + COUNT) = (float)args->coefficients[FS_MAX_COEFFICIENTS - 1];
        AT(FS_SLOT + SQUARES) += g * g;
        AT(FS_SLOT + LAST_WEIGHT) = AT(FS_PARAM);
        AT(FS_PARAM) -= (float)args->coefficients[0] * g;
    }
}

/* Marks each scale that it is given with its slot's number. */
static void mark_scales(const fs_span *span, void *untyped) {
    const fs_compact_args *args = untyped;
    for (int slot = 0; slot < FS_MAX_SLOTS; slot++)
        if (args->scales[FS_SLOT + slot])
            memset(args->scales[FS_SLOT + slot] + span->first / FS_BLOCK, 1 + slot, span->length / FS_BLOCK);
}

/* One row. Its last slot lies at every second float, and so goes through the walk's buffers. */
static struct {
    float param[LENGTH], grad[LENGTH], slots[FS_MAX_SLOTS][2 * LENGTH];
    uint8_t scales[FS_MAX_SLOTS][BLOCKS];
    int64_t steps;
    fusestep_result result;
} memory;
static fusestep_tensor param, grad, slots[FS_MAX_SLOTS], scales[FS_MAX_SLOTS];
static toy_group group;
static fusestep_fault fault = {.size = sizeof fault};
static fs_kernel_entry entry;
static fs_kernel_table kernels = {1u << FS_UPDATE | 1u << FS_UPDATE_COMPACT, 0, &entry};

static fusestep_tensor vector(int32_t dtype, void *data) {
    static const int64_t length = LENGTH;
    return (fusestep_tensor){sizeof(fusestep_tensor), dtype, data, &length, NULL, 1};
}

static void set_up(void) {
    static const int64_t every_second = 2 * sizeof(float);
    static const double lr = 0.25;
    /* The gradient's norm is 16. */
    for (int i = 0; i < LENGTH; i++) memory.param[i] = (float)i, memory.grad[i] = i >= LENGTH - 64 ? 2 : 0;
    param = vector(FUSESTEP_FLOAT32, memory.param);
    grad = vector(FUSESTEP_FLOAT32, memory.grad);
    for (int slot = 0; slot < FS_MAX_SLOTS; slot++)
        slots[slot] = vector(FUSESTEP_FLOAT32, memory.slots[slot]);
    slots[LAST_WEIGHT].strides = &every_second;
    group = (toy_group){{sizeof group.group, TRACKS_WEIGHT, &lr}, .gain = 2};
}

static fusestep_status run_toy(fs_job *job) {
    fs_bind_step(job, (fs_rule_state){&toy,
                                      {slots, slots + 1, slots + 2, slots + 3},
                                      {scales, scales + 1, scales + 2, scales + 3}});
    return fs_run_step(job, FUSESTEP_STEP);
}

/* A step that is refused must leave all memory as it was. */
static fusestep_status step(uint32_t flags) {
    static int64_t workspace[1024];
    const fusestep_row row = {sizeof row, 0, &memory.steps};
    const fs_step_args args = {sizeof args,
                               flags | FUSESTEP_CLIP_GLOBAL_NORM,
                               1,
                               sizeof param,
                               &param,
                               &grad,
                               .rows = &row,
                               .row_stride = sizeof row,
                               .groups = &group.group,
                               .group_count = 1,
                               .group_stride = sizeof group,
                               .max_norm = 4,
                               .result = &memory.result};
    const fs_hosted_context hosted = {
        {sizeof hosted.context, FS_HOSTED_ISA, workspace, sizeof workspace, &fault}, &kernels};
    char before[sizeof memory];
    memcpy(before, &memory, sizeof memory);
    const fusestep_status status =
        fs_enter(&args, sizeof args, FS_STEP_FLAGS, &hosted.context, run_toy, NULL);
    CHECK(status == FUSESTEP_OK || memcmp(before, &memory, sizeof memory) == 0);
    return status;
}

static void supply_missing(uint32_t flags, int64_t key, fs_kernel *kernel) {
    CHECK_EQUAL(step(flags), FS_MISSING_KERNEL);
    CHECK_EQUAL(fault.index, key);
    entry = (fs_kernel_entry){key, kernel};
    kernels.count = 1;
}

#define CHECK_FAULT(flags, status, name)                                                                     \
    (CHECK(step(flags) == (status)), CHECK(strcmp(fault.field, name) == 0))

TEST(a_rule_with_four_slots_is_clipped_counted_and_walked) {
    set_up();
    supply_missing(0, 0x111111010, toy_update);
    CHECK_OK(step(0));
    CHECK_OK(step(0));
    CHECK(memory.steps == 2 && memory.result.grad_norm == 16);
    for (int i = 0; i < LENGTH; i++) {
        const float g = memory.grad[i] / 4, move = g / 2;
        CHECK(memory.param[i] == i - 2 * move && memory.slots[LAST_WEIGHT][2 * i] == i - move);
        CHECK(memory.slots[SUM][i] == 2 * g && memory.slots[SQUARES][i] == 2 * g * g);
        CHECK(memory.slots[COUNT][i] == 2 && memory.slots[LAST_WEIGHT][2 * i + 1] == 0);
    }
}

TEST(a_rule_s_refusals_use_its_own_names) {
    set_up();
    group.gain = 0;
    CHECK_FAULT(0, FUSESTEP_BAD_VALUE, "gain");
    set_up();
    group.group.flags |= FUSESTEP_AMSGRAD;
    CHECK_FAULT(0, FUSESTEP_UNKNOWN_FIELD, "groups");
    group.group.flags = 0;
    CHECK_FAULT(0, FUSESTEP_BAD_DTYPE, "last_weight");
    set_up();
    slots[LAST_WEIGHT] = (fusestep_tensor){0};
    CHECK_FAULT(0, FUSESTEP_MISSING_TENSOR, "last_weight");
    slots[LAST_WEIGHT] = slots[COUNT];
    CHECK_EQUAL(step(0), FUSESTEP_OVERLAP);
}

TEST(adamw_s_kernels_never_stand_in_for_another_rule_s) {
    set_up();
    kernels.kinds = 1u << FS_UPDATE_COMPACT;
    CHECK_FAULT(0, FUSESTEP_BAD_VALUE, "kernels");
}

TEST(compact_slots_are_narrowed_by_their_kind_and_all_to_one_width) {
    static const int64_t blocks = BLOCKS;
    set_up();
    const int32_t codes[] = {FUSESTEP_INT8, FUSESTEP_FLOAT32, FUSESTEP_UINT8, FUSESTEP_INT8};
    for (int slot = 0; slot < FS_MAX_SLOTS; slot++) {
        slots[slot].dtype = codes[slot];
        if (slot != COUNT)
            scales[slot] = vector(FUSESTEP_UINT8, memory.scales[slot]), scales[slot].shape = &blocks;
    }
    CHECK_FAULT(0, FUSESTEP_BAD_DTYPE, "sum");
    const int32_t wrong[] = {FUSESTEP_UINT8, FUSESTEP_BFLOAT16, FUSESTEP_INT8, FUSESTEP_BFLOAT16};
    for (int slot = 0; slot < FS_MAX_SLOTS; slot++) {
        slots[slot].dtype = wrong[slot];
        CHECK_FAULT(FUSESTEP_COMPACT, FUSESTEP_BAD_DTYPE, toy.slots[slot].name);
        slots[slot].dtype = codes[slot];
    }
    supply_missing(FUSESTEP_COMPACT, 0x671611011, mark_scales);
    CHECK_OK(step(FUSESTEP_COMPACT));
    for (int slot = 0; slot < FS_MAX_SLOTS; slot++)
        for (int block = 0; block < BLOCKS; block++)
            CHECK_EQUAL(memory.scales[slot][block], slot == COUNT ? 0 : 1 + slot);
}
