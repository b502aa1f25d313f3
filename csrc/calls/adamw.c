/* fusestep_adamw: runs the phases of a step. */
#include "calls/adamw.h"

#include "math/noise_key.h"
#include "runtime/measure.h"
#include "runtime/validate.h"

static void measure_chunk(const fs_job *job, const fs_chunk *chunk) {
    const fusestep_adamw_args *args = job->args;
    const fusestep_tensor *grad = fs_active_grad(args, chunk->row);
    fs_chunk share;
    if (grad && fs_grad_indices(args, chunk->row)) {
        share = fs_share_of_sparse_grad(job, chunk, grad);
        chunk = &share;
    }
    if (!grad || chunk->first == chunk->end) {
        job->partials[chunk->index] = (fs_measure){0, 0};
    } else if (args->flags & FUSESTEP_CLIP_VALUE) {
        bool single = fs_row_is_single(args, chunk->row);
        fs_scaling scaling = fs_make_scaling(single, fs_multiplier(args), args->max_value, 0, 1);
        fs_measure_chunk(job, chunk, grad, &scaling, single);
    } else {
        fs_measure_chunk(job, chunk, grad, NULL, fs_is_single(grad));
    }
}

void fs_update(const fs_job *job, const fs_chunk *chunk, const fs_operand *operands, fs_update_args *update,
               fs_order order) {
    const fusestep_adamw_args *args = job->args;
    const int64_t row = chunk->row;
    const fs_kernels *kernels = fs_kernels_for(job, fs_row_is_single(args, row));
    if (!fs_row_is_compact(args, row)) {
        fs_walk_ordered(job, chunk, operands, FS_MAX_OPERANDS, kernels->update, update, order);
        return;
    }
    const fusestep_row *place = fs_row(args, row);
    uint32_t key =
        fs_noise_key(fs_group(args, place->group)->seed, place->position, job->decisions[row].step);
    fs_compact_args compact = {update,
                               key + (uint32_t)place->offset,
                               {[FS_M] = fs_scales(job, args->m_scales, row),
                                [FS_V] = fs_scales(job, args->v_scales, row),
                                [FS_V_MAX] = fs_scales(job, args->v_max_scales, row)}};
    fs_walk_ordered(job, chunk, operands, FS_MAX_OPERANDS, kernels->update_compact, &compact, FS_C_ORDER);
}

static void apply_chunk(const fs_job *job, const fs_chunk *chunk) {
    const fusestep_adamw_args *args = job->args;
    const int64_t row = chunk->row;
    const fs_kernels *kernels = fs_kernels_for(job, fs_row_is_single(args, row));
    const bool zeroes = args->flags & FUSESTEP_ZERO_GRADS;
    const fs_operand operands[] = {
        [FS_PARAM] = {fs_tensor(job, args->params, row), FS_READ_WRITE},
        [FS_GRAD] = {fs_tensor(job, args->grads, row), zeroes ? FS_READ_WRITE : FS_READ},
        [FS_M] = {fs_tensor(job, args->m, row), FS_READ_WRITE},
        [FS_V] = {fs_tensor(job, args->v, row), FS_READ_WRITE},
        [FS_V_MAX] = {fs_tensor(job, args->v_max, row), FS_READ_WRITE},
        [FS_MASTER] = {fs_tensor(job, args->masters, row), FS_READ_WRITE},
        [FS_CAST_OUT] = {fs_tensor(job, args->cast_out, row), FS_WRITE},
    };
    if (job->decisions[row].updates) {
        if (fs_grad_indices(args, row))
            fs_update_sparse(job, chunk, operands);
        else
            fs_update(job, chunk, operands, &job->decisions[row].update, FS_MEMORY_ORDER);
        return;
    }
    if (operands[FS_CAST_OUT].tensor) {
        const fs_operand copy[] = {[FS_SOURCE] = {operands[FS_PARAM].tensor, FS_READ},
                                   [FS_TARGET] = operands[FS_CAST_OUT]};
        fs_walk(job, chunk, copy, 2, kernels->cast, NULL);
    }
    if (zeroes && operands[FS_GRAD].tensor)
        fs_walk(job, chunk, &(fs_operand){operands[FS_GRAD].tensor, FS_WRITE}, 1, kernels->zero, NULL);
}

static int64_t chunks_through(const fs_job *job, uint32_t phase, int64_t first, int64_t end) {
    int64_t count = 0;
    for (int64_t chunk = first; chunk < end; chunk++) count += (job->chunk_phases[chunk] & phase) != 0;
    return count;
}

/* Whether these phases may follow what the host has run chunk by chunk. */
static bool follows_chunks(const fs_job *job, uint32_t phases) {
    const int64_t chunks = job->plan->chunks;
    if (phases & FUSESTEP_PLAN) return phases & FUSESTEP_MEASURE || !(phases & FUSESTEP_COLLECT);
    if (phases & FUSESTEP_APPLY && chunks_through(job, FUSESTEP_APPLY, 0, chunks) > 0) return false;
    bool measured_whole = (job->plan->phases | phases) & FUSESTEP_MEASURE;
    if (measured_whole || !fs_needs_measure(job->args)) return true;
    int64_t measured = chunks_through(job, FUSESTEP_MEASURE, 0, chunks);
    return phases & FUSESTEP_COLLECT ? measured == chunks
                                     : measured == 0 || job->plan->phases & FUSESTEP_COLLECT;
}

static fusestep_status run_phases(fs_job *job, const void *detail) {
    const fusestep_adamw_args *args = job->args;
    const uint32_t phases = *(const uint32_t *)detail;
    if (phases & ~(uint32_t)(FUSESTEP_STEP | FUSESTEP_COLLECT))
        return fs_fail(job, FUSESTEP_UNKNOWN_FIELD, "phases", -1);
    FS_TRY(phases & FUSESTEP_PLAN ? fs_check_step(job) : fs_resume_plan(job));
    if (!phases || !fs_phases_in_order(args, job->plan->phases, phases) || !follows_chunks(job, phases))
        return fs_fail(job, FUSESTEP_BAD_PHASE, "phases", -1);
    if (phases & FUSESTEP_DECIDE) FS_TRY(fs_check_step_scalars(job));
    if (fs_checks_only(job)) return FUSESTEP_OK;
    if (phases & (FUSESTEP_MEASURE | FUSESTEP_APPLY)) FS_TRY(fs_reserve_threads(job));

    fs_measure_into(job, args->sum_squares, args->largest);
    uint32_t done = phases & ~(uint32_t)(FUSESTEP_MEASURE | FUSESTEP_COLLECT);
    if (fs_needs_measure(args) && done != phases) {
        if (phases & FUSESTEP_MEASURE) fs_run_all_chunks(job, measure_chunk);
        fs_collect_all(job);
        done = phases;
    }
    if (phases & FUSESTEP_DECIDE) fs_decide(job);
    if (phases & FUSESTEP_APPLY) fs_run_all_chunks(job, apply_chunk);
    job->plan->phases |= done;
    return FUSESTEP_OK;
}

fusestep_status fusestep_adamw(const fusestep_adamw_args *args, uint32_t phases,
                               const fusestep_context *context) {
    return fs_enter(args, sizeof *args, FS_STEP_FLAGS, context, run_phases, &phases);
}

typedef struct {
    uint32_t phase;
    int64_t first, end;
} chunk_range;

static fusestep_status run_range(fs_job *job, const void *detail) {
    const chunk_range *range = detail;
    FS_TRY(fs_resume_plan(job));
    bool measures = range->phase == FUSESTEP_MEASURE;
    if (!(measures || range->phase == FUSESTEP_APPLY) ||
        !fs_phases_in_order(job->args, job->plan->phases, range->phase))
        return fs_fail(job, FUSESTEP_BAD_PHASE, "phase", -1);
    FS_TRY(fs_require(job, range->first >= 0 && range->first <= range->end, "first", -1));
    FS_TRY(fs_require(job, range->end <= job->plan->chunks, "end", -1));
    if (!measures && chunks_through(job, FUSESTEP_APPLY, range->first, range->end) > 0)
        return fs_fail(job, FUSESTEP_BAD_PHASE, "phase", -1);
    if (fs_checks_only(job) || (measures && !fs_needs_measure(job->args))) return FUSESTEP_OK;
    fs_run_chunks(job, range->first, range->end, measures ? measure_chunk : apply_chunk);
    for (int64_t chunk = range->first; chunk < range->end; chunk++) job->chunk_phases[chunk] |= range->phase;
    return FUSESTEP_OK;
}

fusestep_status fusestep_adamw_chunks(const fusestep_adamw_args *args, uint32_t phase, int64_t first,
                                      int64_t end, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, FS_STEP_FLAGS, context, run_range, &(chunk_range){phase, first, end});
}
