/* The search for a prefetch distance, on mocked processors. */
#include "runtime/prefetch.h"
#include "support/harness.h"

/* Runs one period, in which every fifth chunk is interrupted, and counts the chunks at the best distance. */
static int run_period(fs_kernel_kind kind, int64_t best) {
    int at_best = 0;
    for (int chunk = 0; chunk < FS_CHUNKS_PER_CONTEST; chunk++) {
        const fs_trial trial = fs_start_trial(kind);
        const bool is_best = trial.ahead == best;
        at_best += is_best;
        if (trial.sample >= 0) fs_end_trial(kind, trial, is_best ? (chunk % 5 ? 1 : 100) : 1.1f);
    }
    return at_best;
}

TEST(the_fastest_distance_wins_and_is_found_again_when_it_changes) {
    static const int bests[] = {256, 4096, 1024, 2048};
    for (int i = 0; i < LENGTH_OF(bests); i++) {
        /* A lead of any age has shrunk to less than half after four contests: 0.8^4 is 0.41. */
        for (int period = 0; period < (i ? 4 : 1); period++) run_period(FS_UPDATE, bests[i]);
        CHECK_EQUAL(fs_best_ahead(FS_UPDATE), bests[i]);
        CHECK(run_period(FS_UPDATE, bests[i]) > FS_CHUNKS_PER_CONTEST - FS_CONTEST_CHUNKS);
    }
    CHECK_EQUAL(fs_best_ahead(FS_MEASURE), FS_USUAL_AHEAD);
}

TEST(one_misleading_contest_does_not_unseat_a_steady_winner) {
    for (int period = 0; period < 2; period++) run_period(FS_ACCUMULATE, 4096);
    run_period(FS_ACCUMULATE, 256);
    CHECK_EQUAL(fs_best_ahead(FS_ACCUMULATE), 4096);
}
