/* The decide phase: from the measures to each row's clip and coefficients, the skip and the counts. */
#include "calls/step.h"

#include <string.h>

static fs_policy policy_of(const fs_step_args *args) {
    return (fs_policy){
        .flags = args->flags,
        .multiplier = fs_multiplier(args),
        .limit = fs_limit(args),
        .max_norm = args->max_norm,
        .host_skips = args->skip && *args->skip,
        .knows_norm = args->known_norm,
        .known_norm = args->known_norm ? *args->known_norm : 0,
    };
}

static void decide_rows(const fs_job *job, const fs_policy *policy, fs_verdict verdict) {
    const fs_step_args *args = job->args;
    const fs_decision *last = NULL;
    int64_t last_row = 0;
    for (int64_t i = 0; i < args->count; i++) {
        fs_decision *decision = &job->decisions[i];
        const fusestep_row *row = fs_row(args, i);
        decision->updates = !verdict.skips && fs_active_grad(args, i);
        if (!decision->updates) continue;
        bool single = fs_row_is_single(args, i);
        decision->step = fs_steps_taken(args, i) + 1;
        decision->update.scaling = fs_row_scaling(policy, verdict, fs_group(args, row->group), single,
                                                  fs_needs_measure(args) ? job->sum_squares[i] : 0);
        decision->update.zeroes_grad = args->flags & FUSESTEP_ZERO_GRADS;
        bool repeats = last && last->step == decision->step && fs_row(args, last_row)->group == row->group &&
                       fs_row_is_single(args, last_row) == single;
        if (repeats)
            memcpy(decision->update.coefficients, last->update.coefficients,
                   (size_t)job->rule->coefficient_count * sizeof(double));
        else
            job->rule->set_coefficients(decision->update.coefficients, single, fs_group(args, row->group),
                                        decision->step);
        last = decision;
        last_row = i;
    }
}

void fs_decide(const fs_job *job) {
    const fs_step_args *args = job->args;
    const fs_policy policy = policy_of(args);
    const bool measured = fs_needs_measure(args);
    fs_evidence evidence = {0};
    for (int64_t row = 0; row < args->count; row++)
        fs_weigh_row(&evidence, &policy, fs_row_is_single(args, row), measured ? job->sum_squares[row] : 0,
                     measured ? job->largest[row] : 0);
    fs_verdict verdict = fs_judge(&policy, &evidence);
    decide_rows(job, &policy, verdict);

    /* Counts are written only once all are read, so that a shared one advances once. */
    for (int64_t row = 0; row < args->count; row++) {
        if (job->decisions[row].updates) fs_set_steps_taken(args, row, job->decisions[row].step);
        if (!args->terms) continue;
        args->terms[row] = 0;
        job->sum_squares[row] = job->largest[row] = 0;
    }
    if (args->batches) *args->batches = 0;
    if (args->result) fs_record(args->result, &policy, verdict);
}
