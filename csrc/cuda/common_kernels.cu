/* The update for packed rows of the common dtypes, with no extras. Each is a kernel of its own, so that it
 * needs few registers. */
#include "cuda/update.cuh"

#define WITH_DTYPES template <int32_t PARAM, int32_t MASTER, int32_t M>

WITH_DTYPES FS_KERNEL_OF(3) update_common(const fs_work work) {
    const walk w(work);
    const fs_device_decision &decision = work.decisions[w.index];
    if (!decision.updates) return;
    const fs_device_update args = decision.update;
    /* Choosing the gradient's dtype at run time costs a few instructions, and halves the kernels to build. */
    const int32_t grad = w.row->tensors[FS_GRAD].dtype == FUSESTEP_FLOAT32 ? FUSESTEP_FLOAT32 : PARAM;
    const update_tensors t = tensors_for_update(*w.row, PARAM, MASTER, grad, M, false);
    const uint32_t counter = first_counter(*w.row, decision);
    const auto fetch = [&](place at) { return fetch_operands(t, at); };
    const auto update = [&](place at, const update_operands &old) {
        update_packet(t, at, old, args, counter, false);
    };
    if (w.is_whole())
        w.whole_chunk<1>(fetch, update);
    else
        w.any_chunk<true>([&](place at) { update(at, fetch(at)); });
}

const void *fs_common_update_kernel(int variant) {
#define LISTED(param, master, m) update_common<FUSESTEP_##param, FUSESTEP_##master, FUSESTEP_##m>,
    void (*const kernels[])(fs_work) = {FS_COMMON_DTYPES(LISTED)};
    return (const void *)kernels[variant - FS_FIRST_COMMON];
}
