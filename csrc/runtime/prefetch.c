#include "runtime/prefetch.h"

#include <stdatomic.h>

/* A distance gets several chunks in a row, so that threads which share the memory bus use the same one. */
enum { DISTANCES = 4, TURN = 8, SAMPLES = FS_CONTEST_CHUNKS / DISTANCES };

static const int distances[DISTANCES] = {256, FS_USUAL_AHEAD, 2048, 4096};

/* Threads may be late with their samples, or race to judge. Either only changes which distance wins. */
static struct {
    _Atomic int best; /* 0 before the first contest */
    _Atomic unsigned chunks;
    _Atomic float costs[DISTANCES][SAMPLES];
    _Atomic float records[DISTANCES];
} contests[FS_KERNEL_KINDS];

static int entrant_of(int sample) { return sample / TURN % DISTANCES; }

int64_t fs_best_ahead(fs_kernel_kind kind) {
    const int best = contests[kind].best;
    return best ? best : FS_USUAL_AHEAD;
}

fs_trial fs_start_trial(fs_kernel_kind kind) {
    /* Half a period goes by first, since the first step of all is slowed by page faults. */
    const int sample = (int)((contests[kind].chunks++ + FS_CHUNKS_PER_CONTEST / 2) % FS_CHUNKS_PER_CONTEST);
    if (sample >= FS_CONTEST_CHUNKS) return (fs_trial){fs_best_ahead(kind), -1};
    return (fs_trial){distances[entrant_of(sample)], sample};
}

static float median(const _Atomic float *costs) {
    float sorted[SAMPLES];
    for (int count = 0; count < SAMPLES; count++) {
        const float cost = costs[count];
        int place = count;
        for (; place > 0 && sorted[place - 1] > cost; place--) sorted[place] = sorted[place - 1];
        sorted[place] = cost;
    }
    return sorted[SAMPLES / 2];
}

void fs_end_trial(fs_kernel_kind kind, fs_trial trial, float cost) {
    const int round = trial.sample / (TURN * DISTANCES);
    contests[kind].costs[entrant_of(trial.sample)][round * TURN + trial.sample % TURN] = cost;
    if (trial.sample != FS_CONTEST_CHUNKS - 1) return;
    float costs[DISTANCES], total = 0;
    for (int entrant = 0; entrant < DISTANCES; entrant++)
        total += costs[entrant] = median(contests[kind].costs[entrant]);
    if (!(total > 0)) return; /* the clock is too coarse */
    /* Noise decides about half of all single contests, so the earlier ones count too, less and less. */
    _Atomic float *records = contests[kind].records;
    int winner = 0;
    for (int entrant = 0; entrant < DISTANCES; entrant++) {
        records[entrant] = 0.8f * records[entrant] + costs[entrant] / total;
        if (records[entrant] < records[winner]) winner = entrant;
    }
    contests[kind].best = distances[winner];
}
