/* The update for packed rows of the common dtypes, with no extras. Each is a kernel of its own, so that it
 * needs few registers. */
#include "cuda/update.cuh"

#define WITH_DTYPES template <int32_t PARAM, int32_t MASTER, int32_t GRAD, int32_t M>

/* Out of line, or what it needs would be held in registers all through the main loop. */
WITH_DTYPES static __device__ __noinline__ void update_tail(walk w, const fs_device_decision *decision) {
    w.the_rest<true>([&](place at) {
        update_packet(tensors_for_update(*w.row, PARAM, MASTER, GRAD, M, false), at, decision->update,
                      first_counter(*w.row, *decision), false);
    });
}

WITH_DTYPES FS_KERNEL_OF(4) update_common(const fs_work work) {
    walk w(work);
    const fs_device_decision &decision = work.decisions[w.index];
    if (!decision.updates) return;
    const fs_device_update args = decision.update;
    const update_tensors t = tensors_for_update(*w.row, PARAM, MASTER, GRAD, M, false);
    const uint32_t counter = first_counter(*w.row, decision);
    w.whole_packets<1>([&](place at) { update_packet(t, at, args, counter, false); });
    if (w.length % walk::WARP_SPAN) update_tail<PARAM, MASTER, GRAD, M>(w, &decision);
}

const void *fs_common_update_kernel(int variant) {
#define LISTED(param, master, grad, m)                                                                       \
    update_common<FUSESTEP_##param, FUSESTEP_##master, FUSESTEP_##grad, FUSESTEP_##m>,
    void (*const kernels[])(fs_work) = {FS_COMMON_DTYPES(LISTED)};
    return (const void *)kernels[variant - FS_FIRST_COMMON];
}
