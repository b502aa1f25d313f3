/* What a step's measure and apply phases do to one chunk. */
#include "calls/step.h"
#include "calls/step_sparse.h"
#include "math/noise_key.h"
#include "runtime/kernel_table.h"
#include "runtime/measure.h"
#include "runtime/validate.h"

static fs_pass measure_pass(const fs_job *job, int64_t row) {
    const fs_step_args *args = job->args;
    const fusestep_tensor *grad = fs_active_grad(args, row);
    if (!grad) return (fs_pass){0};
    /* A clip by value works at the row's precision. Without one, a gradient is measured at its own. */
    const bool clamps = args->flags & FUSESTEP_CLIP_VALUE;
    return fs_measure_pass(grad, clamps ? fs_row_is_single(args, row) : fs_is_single(grad), clamps);
}

void fs_measure_grad(const fs_job *job, const fs_chunk *chunk) {
    const fs_step_args *args = job->args;
    const fs_pass pass = measure_pass(job, chunk->row);
    const fs_chunk share = pass.count && fs_grad_indices(args, chunk->row)
                               ? fs_share_of_sparse_grad(job, chunk, pass.operands[0].tensor)
                               : *chunk;
    if (!pass.count || share.first == share.end) {
        job->partials[chunk->index] = (fs_measure){0, 0};
    } else if (args->flags & FUSESTEP_CLIP_VALUE) {
        const fs_scaling scaling = fs_make_scaling(pass.single, fs_multiplier(args), args->max_value, 0, 1);
        fs_measure_chunk(job, &share, &pass, &scaling);
    } else {
        fs_measure_chunk(job, &share, &pass, NULL);
    }
}

/* Adds a sparse gradient's clipped slices to the buffer that the update then reads. */
static fs_pass adding_pass(const fs_job *job, int64_t row) {
    if (!fs_grad_indices(job->args, row)) return (fs_pass){0};
    return fs_adding_pass(fs_operand_of(job, FS_GRAD, row), fs_row_is_single(job->args, row));
}

static fs_pass update_pass(const fs_job *job, int64_t row) {
    const fs_step_args *args = job->args;
    const bool compact = fs_row_is_compact(job, row), sparse = fs_grad_indices(args, row);
    fs_pass pass = {.kind = compact ? FS_UPDATE_COMPACT : FS_UPDATE,
                    .single = fs_row_is_single(args, row),
                    .in_c_order = compact || sparse,
                    .count = fs_operand_of(job, FS_GRAD, row) ? FS_MAX_OPERANDS : 0};
    for (int i = 0; i < FS_MAX_OPERANDS; i++)
        pass.operands[i] = (fs_operand){fs_operand_of(job, i, row), FS_READ_WRITE};
    if (!(args->flags & FUSESTEP_ZERO_GRADS)) pass.operands[FS_GRAD].access = FS_READ;
    if (sparse) pass.operands[FS_GRAD].tensor = adding_pass(job, row).operands[FS_SUM].tensor;
    pass.operands[FS_CAST_OUT].access = FS_WRITE;
    if (fs_row_is_lazy(args, row)) pass.operands[FS_CAST_OUT].tensor = NULL;
    if (job->rule->program_of) pass.program = job->rule->program_of(fs_group(args, fs_row(args, row)->group));
    return pass;
}

/* Copies out a row that is not updated, or is updated only in part. */
static fs_pass copy_pass(const fs_job *job, int64_t row) {
    const fusestep_tensor *param = fs_operand_of(job, FS_PARAM, row),
                          *copy = fs_operand_of(job, FS_CAST_OUT, row);
    return (fs_pass){FS_CAST, fs_is_single(param), .in_c_order = fs_row_is_lazy(job->args, row),
                     .count = copy ? 2 : 0,
                     .operands = {[FS_SOURCE] = {param, FS_READ}, [FS_TARGET] = {copy, FS_WRITE}}};
}

static void walk(const fs_job *job, const fs_chunk *chunk, const fs_pass *pass, void *args) {
    if (fs_row_is_lazy(job->args, chunk->row))
        fs_walk_listed_slices(job, chunk, pass, args);
    else
        fs_walk_in_tiles(job, chunk, pass, args);
}

static void update(const fs_job *job, const fs_chunk *chunk, const fs_pass *pass, fs_update_args *args) {
    if (pass->kind == FS_UPDATE) {
        walk(job, chunk, pass, args);
        return;
    }
    const fusestep_row *row = fs_row(job->args, chunk->row);
    const uint32_t key =
        fs_noise_key(fs_group(job->args, row->group)->seed, row->position, job->decisions[chunk->row].step);
    fs_compact_args compact = {args, key + (uint32_t)row->offset,
                               .elements = fs_elements(pass->operands[FS_PARAM].tensor)};
    for (int slot = 0; slot < job->rule->slot_count; slot++)
        compact.scales[FS_SLOT + slot] = fs_scales(job, job->columns[FS_SCALES + slot].rows, chunk->row);
    walk(job, chunk, pass, &compact);
}

static void update_with_sparse_grad(const fs_job *job, const fs_chunk *chunk, fs_pass *pass) {
    fs_update_args args = job->decisions[chunk->row].update;
    fs_dense_grad grad;
    fs_init_dense_grad(&grad, job, fs_operand_of(job, FS_GRAD, chunk->row),
                       fs_grad_indices(job->args, chunk->row), pass->single, args.scaling);
    pass->operands[FS_GRAD].producer = &grad.producer;
    /* The slices are clipped as they are summed, and so the update must not clip them again. */
    args.scaling = FS_UNSCALED;
    update(job, chunk, pass, &args);
}

void fs_apply_step(const fs_job *job, const fs_chunk *chunk) {
    const int64_t row = chunk->row;
    const bool lazy = fs_row_is_lazy(job->args, row);
    fs_chunk share;
    if (lazy) {
        share = fs_lazy_share(job, chunk);
        chunk = &share;
    }
    if (job->decisions[row].updates) {
        fs_pass pass = update_pass(job, row);
        if (fs_grad_indices(job->args, row))
            update_with_sparse_grad(job, chunk, &pass);
        else
            update(job, chunk, &pass, &job->decisions[row].update);
        if (!lazy) return;
    }
    const fs_pass copy = copy_pass(job, row);
    fs_walk(job, chunk, &copy, NULL);
    const fusestep_tensor *grad = fs_operand_of(job, FS_GRAD, row);
    if (grad && job->table.flags & FUSESTEP_ZERO_GRADS) fs_zero_chunk(job, chunk, grad);
}

fusestep_status fs_require_step_kernels(const fs_job *job, uint32_t phases) {
    const uint32_t updates = 1u << FS_UPDATE | 1u << FS_UPDATE_COMPACT;
    const bool host_updates = job->host_kernels && (job->host_kernels->kinds & updates) == updates;
    FS_TRY(fs_require(job, job->rule->has_c_kernels || host_updates, "kernels", -1));
    if (phases & FUSESTEP_MEASURE && fs_needs_measure(job->args))
        FS_TRY(fs_require_kernels(job, measure_pass));
    if (!(phases & (FUSESTEP_DECIDE | FUSESTEP_APPLY))) return FUSESTEP_OK;
    FS_TRY(fs_require_kernels(job, adding_pass));
    FS_TRY(fs_require_kernels(job, update_pass));
    return fs_require_kernels(job, copy_pass);
}
