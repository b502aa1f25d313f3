/* fusestep_scatter. */
#include "runtime/layout.h"
#include "runtime/route.h"
#include "runtime/validate.h"
#include "runtime/walk.h"

enum { UPDATES, TARGETS };

/* Each task reads all the indices, and takes the slices that it owns, so that duplicates stay in order.
 * Owners go by stretches of the target, which keeps them off each other's cache lines. */
enum { MAX_OWNERS = 16, STRETCH_BITS = 9 };

static int64_t owners(const fs_job *job) {
    int64_t count = 1;
    while (2 * count <= fs_least(job->threads, MAX_OWNERS)) count *= 2;
    return count;
}

/* An update that replaces its target is only copied, and needs no kernel. */
static fs_pass pass_of(const fs_job *job, int64_t row) {
    const fusestep_scatter_args *args = job->args;
    const fusestep_tensor *target = fs_tensor(job, args->targets, row);
    return (fs_pass){FS_COMBINE, fs_is_single(target), (int)args->op,
                     .count = args->op == FUSESTEP_SCATTER_UPDATE ? 0 : 2,
                     .operands = {[FS_SUM] = {target}, [FS_TERM] = {fs_tensor(job, args->updates, row)}}};
}

static void scatter_row(const fs_job *job, int64_t row, int64_t owner) {
    const fusestep_scatter_args *args = job->args;
    const fs_slices updates = fs_slices_of(fs_tensor(job, args->updates, row));
    const fs_slices target = fs_slices_of(fs_tensor(job, args->targets, row));
    const int64_t *indices = args->indices[row], count = updates.tensor->shape[0];
    const int64_t owner_mask = owners(job) - 1, stretch = 1 + (1 << STRETCH_BITS) / target.width;
    const fs_pass pass = pass_of(job, row);
    fs_kernel *combine = fs_kernel_of(job, &pass);
    fs_combine_args how = {.op = args->op};
    _Alignas(64) char stored[FS_STAGE_BYTES] = {0}, update[FS_STAGE_BYTES] = {0};
    fs_span span = {
        .arrays = {[FS_SUM] = {stored, target.tensor->dtype}, [FS_TERM] = {update, target.tensor->dtype}}};
    const bool replaces = args->op == FUSESTEP_SCATTER_UPDATE;
    for (int64_t k = 0; k < count; k++) {
        if (owner_mask && (indices[k] / stretch & owner_mask) != owner) continue;
        for (int64_t at = 0; at < target.width; at += FS_STAGE) {
            span.length = fs_least(target.width - at, FS_STAGE);
            fs_transfer_slice(&updates, k, at, span.length, update, FS_READ);
            if (!replaces) {
                fs_transfer_slice(&target, indices[k], at, span.length, stored, FS_READ);
                combine(&span, &how);
            }
            fs_transfer_slice(&target, indices[k], at, span.length, replaces ? update : stored, FS_WRITE);
        }
    }
}

static void scatter_share(const void *work, int64_t owner) {
    const fs_job *job = work;
    for (int64_t row = 0; row < job->table.count; row++)
        if (fs_elements(fs_tensor(job, job->table.first_column, row))) scatter_row(job, row, owner);
}

static bool holds_zero(const fusestep_tensor *tensor) {
    const int64_t elements = fs_elements(tensor);
    if (!elements) return false;
    const int item = fs_dtype_bytes(tensor->dtype);
    int order[FS_MAX_NDIM] = {0};
    fs_route route;
    fs_find_route(tensor, order, fs_memory_order(tensor, order), &route);
    union {
        uint16_t half[FS_STAGE];
        uint32_t single[FS_STAGE];
        uint64_t wide[FS_STAGE];
    } bits;
    bool found = false;
    for (int64_t first = 0; first < elements && !found; first += FS_STAGE) {
        int64_t length = fs_least(elements - first, FS_STAGE);
        fs_transfer(tensor->data, item, &route, first, length, (char *)&bits, FS_READ);
        for (int64_t i = 0; i < length; i++) /* the shift drops the sign */
            found |= !(item == 2   ? (uint16_t)(bits.half[i] << 1)
                       : item == 4 ? bits.single[i] << 1
                                   : bits.wide[i] << 1);
    }
    return found;
}

static fusestep_status run(fs_job *job) {
    const fusestep_scatter_args *args = job->args;
    job->columns[UPDATES] = (fs_column){"updates", args->updates};
    job->columns[TARGETS] = (fs_column){"targets", args->targets};
    FS_TRY(fs_make_plan(job, "updates"));
    FS_TRY(fs_require(job, args->op >= 0 && args->op <= FUSESTEP_SCATTER_MAX, "op", -1));
    FS_TRY(fs_require(job, args->indices || args->count == 0, "indices", -1));
    for (int64_t row = 0; row < args->count; row++) {
        FS_TRY(fs_admit_from_axis(job, TARGETS, row, FS_FLOATS, FS_READ_WRITE, 1));
        const fusestep_tensor *updates = fs_tensor(job, args->updates, row),
                              *target = fs_tensor(job, args->targets, row);
        FS_TRY(fs_admit(job, UPDATES, row, 1u << target->dtype, FS_READ));
        FS_TRY(fs_check_indices(job, args->indices[row], updates->shape[0], target->shape[0], false,
                                "indices", row));
        FS_TRY(fs_require(job, args->op != FUSESTEP_SCATTER_DIV || !holds_zero(updates), "updates", row));
    }
    FS_TRY(fs_check_overlap(job));
    if (fs_checks_only(job)) return FUSESTEP_OK;
    FS_TRY(fs_require_kernels(job, pass_of));
    FS_TRY(fs_reserve_threads(job));
    fs_run_tasks(job, owners(job), scatter_share, job);
    return FUSESTEP_OK;
}

fusestep_status fusestep_scatter(const fusestep_scatter_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, 0, context, run, NULL);
}
