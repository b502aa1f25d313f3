/* The decide phase: from the measures to each row's scalars, the skip and the counts. */
#include "calls/adamw.h"

typedef struct {
    double norm;
    bool skips;
} verdict;

/* A clip by value has to be measured with the multiplier already in. */
static double scaled_norm(const fusestep_adamw_args *args, bool single, double norm) {
    return args->flags & FUSESTEP_CLIP_VALUE ? norm : fabs(fs_round_to(single, fs_multiplier(args))) * norm;
}

/* A row with no gradient counts too: it measures zero, unless the host added another rank's share. */
static verdict judge(const fs_job *job, const fusestep_adamw_args *args) {
    bool measured = fs_needs_measure(args), all_single = true, finite = true;
    double sum_squares = 0;
    for (int64_t row = 0; row < args->count; row++) {
        bool single = fs_row_is_single(args, row);
        all_single &= single;
        if (!measured) continue;
        finite &= fs_stays_finite(single, job->largest[row], fs_multiplier(args));
        sum_squares += job->sum_squares[row];
        /* A float64 gradient may be infinite in its row's float32, where no factor can bring it back. */
        if (!(args->flags & FUSESTEP_CLIP_VALUE) && !fs_stays_finite(single, job->largest[row], 1))
            sum_squares += INFINITY;
    }
    double norm = scaled_norm(args, all_single, args->known_norm ? *args->known_norm : sqrt(sum_squares));
    /* No element is larger than the norm, which is all that there is to go by. */
    if (args->known_norm) finite = fs_stays_finite(all_single, *args->known_norm, fs_multiplier(args));
    bool skips = (args->flags & FS_NORM_CLIPS && !isfinite(norm)) ||
                 (args->flags & FUSESTEP_SKIP_NONFINITE && !finite) || (args->skip && *args->skip);
    return (verdict){norm, skips};
}

static fs_scaling scaling_of(const fs_job *job, const fusestep_adamw_args *args, int64_t row, double norm) {
    bool single = fs_row_is_single(args, row);
    if (args->flags & FUSESTEP_CLIP_TENSOR_NORM)
        norm = scaled_norm(args, single, sqrt(job->sum_squares[row]));
    double factor = args->flags & FS_NORM_CLIPS ? fs_clip_factor(norm, args->max_norm) : 1;
    double sign = fs_group(args, fs_row(args, row)->group)->flags & FUSESTEP_MAXIMIZE ? -1 : 1;
    return fs_make_scaling(single, sign * fs_multiplier(args), fs_limit(args), norm, factor);
}

static void decide_rows(const fs_job *job, const fusestep_adamw_args *args, verdict v) {
    const fs_decision *last = NULL;
    int64_t last_row = 0;
    for (int64_t i = 0; i < args->count; i++) {
        fs_decision *decision = &job->decisions[i];
        const fusestep_row *row = fs_row(args, i);
        decision->updates = !v.skips && fs_active_grad(args, i);
        if (!decision->updates) continue;
        bool single = fs_row_is_single(args, i);
        decision->step = fs_steps_taken(args, i) + 1;
        decision->update.scaling = scaling_of(job, args, i, v.norm);
        decision->update.zeroes_grad = args->flags & FUSESTEP_ZERO_GRADS;
        bool repeats = last && last->step == decision->step && fs_row(args, last_row)->group == row->group &&
                       fs_row_is_single(args, last_row) == single;
        decision->update.coefficients =
            repeats ? last->update.coefficients
                    : fs_make_coefficients(single, fs_group(args, row->group), decision->step);
        last = decision;
        last_row = i;
    }
}

static void record(fusestep_result *result, const fusestep_adamw_args *args, verdict v) {
    result->skipped = v.skips;
    result->has_norm = (args->flags & FS_NORM_CLIPS) != 0;
    result->grad_norm = result->has_norm ? v.norm : 0;
    result->steps += !v.skips;
    result->skipped_steps += v.skips;
    result->skips_in_a_row = v.skips ? result->skips_in_a_row + 1 : 0;
}

void fs_decide(const fs_job *job) {
    const fusestep_adamw_args *args = job->args;
    verdict v = judge(job, args);
    decide_rows(job, args, v);
    /* Counts are written only once all are read, so that a shared one advances once. */
    for (int64_t row = 0; row < args->count; row++) {
        if (job->decisions[row].updates) fs_set_steps_taken(args, row, job->decisions[row].step);
        if (!args->terms) continue;
        args->terms[row] = 0;
        job->sum_squares[row] = job->largest[row] = 0;
    }
    if (args->batches) *args->batches = 0;
    if (args->result) record(args->result, args, v);
}
