#include "runtime/thread_count.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/cgroup.h"
#include "runtime/cpus.h"
#include "runtime/fault.h"

static _Atomic int chosen;     /* by fusestep_set_num_threads, or 0 */
static _Atomic int worked_out; /* from the environment, or 0 */

/* A child often narrows its affinity or learns its rank before it does any work. */
static void forget_default(void) { worked_out = 0; }

__attribute__((constructor)) static void watch_for_fork(void) { pthread_atfork(NULL, NULL, forget_default); }

/* Leaves `count` alone if the variable is unset or empty. */
static fusestep_status read_count(const char *variable, int32_t *count, fusestep_fault *fault) {
    const char *text = getenv(variable);
    if (!text || !*text) return FUSESTEP_OK;
    char *end;
    long value = strtol(text, &end, 10);
    if (*end || value < 1 || value > FS_MAX_THREADS)
        return fs_report(fault, FUSESTEP_BAD_ENVIRONMENT, variable, -1);
    *count = (int32_t)value;
    return FUSESTEP_OK;
}

/* torchrun sets the first variable, and DeepSpeed's launcher the second. */
static fusestep_status read_local_ranks(int32_t *ranks, fusestep_fault *fault) {
    const char *from_torchrun = getenv("LOCAL_WORLD_SIZE");
    *ranks = 1;
    return read_count(from_torchrun && *from_torchrun ? "LOCAL_WORLD_SIZE" : "LOCAL_SIZE", ranks, fault);
}

int fs_default_threads(int own_cpus, int shared_cpus, int quota, int local_ranks) {
    int share = (quota > 0 && quota < shared_cpus ? quota : shared_cpus) / local_ranks;
    if (share > own_cpus) share = own_cpus;
    return share < 1 ? 1 : share > FS_MAX_THREADS ? FS_MAX_THREADS : share;
}

fusestep_status fs_describe_threads(fusestep_info *info, fusestep_fault *fault) {
    fs_cpus cpus = {0};
    fs_add_affinity(&cpus, 0);
    fs_widen_if_pinned(&cpus);
    info->affinity = fs_count_cpus(&cpus);
    info->quota = fs_cgroup_quota("/proc/self/cgroup", "/sys/fs/cgroup");
    info->max_threads = FS_MAX_THREADS;
    fusestep_status ranks_status = read_local_ranks(&info->local_ranks, fault);

    int32_t count = chosen;
    if (count == 0) count = worked_out;
    info->num_threads = count;
    if (count > 0) return FUSESTEP_OK;
    FS_TRY(read_count("FUSESTEP_NUM_THREADS", &count, fault));
    if (count == 0) {
        FS_TRY(ranks_status);
        /* The ranks share their launcher's CPUs. If the launcher binds each rank to a part of those,
         * dividing the rank's own mask would divide twice. */
        fs_add_affinity(&cpus, getppid());
        count = fs_default_threads(info->affinity, fs_count_cpus(&cpus), info->quota, info->local_ranks);
    }
    worked_out = info->num_threads = count;
    return FUSESTEP_OK;
}

fusestep_status fs_thread_count(int *count, fusestep_fault *fault) {
    if ((*count = chosen) > 0 || (*count = worked_out) > 0) return FUSESTEP_OK;
    fusestep_info info;
    FS_TRY(fs_describe_threads(&info, fault));
    *count = info.num_threads;
    return FUSESTEP_OK;
}

fusestep_status fusestep_set_num_threads(int32_t count) {
    if (count < 0 || count > FS_MAX_THREADS) return FUSESTEP_BAD_VALUE;
    chosen = count;
    forget_default();
    return FUSESTEP_OK;
}
