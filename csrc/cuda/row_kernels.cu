/* The small kernels between the passes over tensors: from chunks to rows to the table, and the decision. */
#include "cuda/reduce.cuh"

#define EACH_ROW(i) for (int64_t i = threadIdx.x; i < work.count; i += FS_THREADS)

FS_KERNEL_OF(1) collect(const fs_work work) {
    const int64_t row = blockIdx.x;
    double sum_squares = 0, largest = 0;
    for (int64_t chunk = work.first_chunk[row] + threadIdx.x; chunk < work.first_chunk[row + 1];
         chunk += FS_THREADS) {
        sum_squares += work.partials[chunk].sum_squares;
        largest = fmax(largest, work.partials[chunk].largest);
    }
    sum_squares = block_sum(sum_squares);
    largest = block_max(largest);
    if (threadIdx.x != 0) return;
    if (work.accumulates && work.terms) {
        const bool has_term = work.rows[row].tensors[FS_TERM].dtype != FUSESTEP_ABSENT;
        if (!has_term && work.terms[row] != 0) return; /* its measures still hold */
        work.terms[row] += has_term;
    }
    work.sum_squares[row] = sum_squares;
    work.largest[row] = largest;
}

FS_KERNEL_OF(1) total(const fs_work work) {
    double sum_squares = 0;
    EACH_ROW(i) sum_squares += work.sum_squares[i];
    sum_squares = block_sum(sum_squares);
    if (threadIdx.x != 0) return;
    *work.norm = sqrt(sum_squares);
    if (work.batches) ++*work.batches;
}

/* Negative if it is not a count. */
FS_DEVICE int64_t steps_taken(const fs_work &work, const fs_device_row &row) {
    if (!row.steps) return row.steps_taken;
    if (!(work.flags & FUSESTEP_FLOAT_STEPS)) return *(const int64_t *)row.steps;
    const float steps = *(const float *)row.steps;
    return steps >= 0 && steps < 0x1p63f && steps == truncf(steps) ? (int64_t)steps : -1;
}

FS_DEVICE double rate_of(const fs_device_row &row) { return fs_value_of(fs_scalar{row.group.lr, row.lr}); }

/* A fusestep_late_fault, or 0. */
FS_DEVICE int late_fault(const fs_work &work, const fs_policy &policy, const fs_device_row &row) {
    const int64_t steps = steps_taken(work, row);
    if (steps < 0 || steps == INT64_MAX) return FUSESTEP_BAD_STEPS;
    if (!fs_is_multiplier(row.single, policy.multiplier)) return FUSESTEP_BAD_MULTIPLIER;
    return work.takes_any_rate || fs_is_rate(row.single, rate_of(row)) ? 0 : FUSESTEP_BAD_LR;
}

FS_DEVICE fs_policy policy_of(const fs_work &work) {
    fs_policy policy = {};
    policy.flags = work.flags;
    policy.multiplier = fs_value_of(work.multiplier);
    policy.limit = work.limit;
    policy.max_norm = work.max_norm;
    policy.host_skips = work.skip ? *work.skip != 0 : work.host_skips;
    policy.knows_norm = work.knows_norm;
    policy.known_norm = fs_value_of(work.known_norm);
    return policy;
}

FS_DEVICE fs_device_decision decide_row(const fs_work &work, const fs_policy &policy, fs_verdict verdict,
                                        int64_t index, double sum_squares) {
    const fs_device_row &row = work.rows[index];
    fs_device_decision decision = {};
    decision.updates = !verdict.skips && row.tensors[FS_GRAD].dtype != FUSESTEP_ABSENT &&
                       !(work.terms && work.terms[index] == 0);
    if (!decision.updates) return decision;
    const double lr = rate_of(row);
    fusestep_group group = row.group;
    group.lr = &lr;
    decision.step = steps_taken(work, row) + 1;
    decision.update.scaling = fs_row_scaling(&policy, verdict, &group, row.single, sum_squares);
    decision.update.coefficients = fs_make_coefficients(row.single, &group, decision.step);
    return decision;
}

FS_KERNEL_OF(1) decide(const fs_work work) {
    const fs_policy policy = policy_of(work);
    const bool measured = work.flags & (FS_NORM_CLIPS | FUSESTEP_SKIP_NONFINITE) && !work.knows_norm;
    fs_evidence evidence = {};
    int fault = policy.known_norm < 0 ? FUSESTEP_BAD_KNOWN_NORM : 0;
    EACH_ROW(i) {
        fs_weigh_row(&evidence, &policy, work.rows[i].single, measured ? work.sum_squares[i] : 0,
                     measured ? work.largest[i] : 0);
        if (!fault) fault = late_fault(work, policy, work.rows[i]);
    }
    evidence.sum_squares = block_sum(evidence.sum_squares);
    evidence.any_double = block_max<int>(evidence.any_double);
    evidence.any_nonfinite = block_max<int>(evidence.any_nonfinite);
    fault = block_max(fault);
    fs_verdict verdict = fs_judge(&policy, &evidence);
    verdict.skips |= fault != 0;
    EACH_ROW(i) work.decisions[i] = decide_row(work, policy, verdict, i, measured ? work.sum_squares[i] : 0);

    /* Counts are written only once all are read. Rows that share one all write the same value. */
    __syncthreads();
    EACH_ROW(i) {
        const fs_device_decision &decision = work.decisions[i];
        const bool advances = decision.updates && work.rows[i].steps;
        if (advances && work.flags & FUSESTEP_FLOAT_STEPS)
            *(float *)work.rows[i].steps = fs_float_count(decision.step, work.flags & FUSESTEP_COMPACT);
        else if (advances)
            *(int64_t *)work.rows[i].steps = decision.step;
        if (!work.terms) continue;
        work.terms[i] = 0;
        work.sum_squares[i] = work.largest[i] = 0;
    }
    if (threadIdx.x != 0) return;
    if (work.batches) *work.batches = 0;
    if (!work.result) return;
    fs_record(work.result, &policy, verdict);
    if (fault) work.result->skipped = (uint16_t)fault;
}

const void *fs_row_kernel(fs_kernel_id id) {
    return (const void *)(id == FS_COLLECT_KERNEL ? collect : id == FS_TOTAL_KERNEL ? total : decide);
}
