/* Which elements a thread takes. */
#pragma once

#include "cuda/reduce.cuh"

/* Up to FS_PACKET elements of a row's walk. `packed` is a constant: the tensors are known to be so. */
struct place {
    int64_t first;
    int count;
    bool packed;
};

/* The last row that starts at or before this thread block: a row without thread blocks starts where the next
 * does. Each lane of a warp probes one row, so 1,024 rows cost two trips to memory where bisection takes ten.
 */
FS_DEVICE int row_of_thread_block(const fs_work &work) {
    int first = 0;
    for (uint32_t span = (uint32_t)work.count; span > 1;) {
        span = (span + WARP - 1) / WARP;
        const int64_t probe = first + (int64_t)(threadIdx.x % WARP) * span;
        const bool starts_before = probe < work.count && work.first_block[probe] <= blockIdx.x;
        first += (__popc(__ballot_sync(~0u, starts_before)) - 1) * span;
    }
    return first;
}

/* One thread's way through its thread block's chunk. The thread takes the same elements in the same order in
 * either loop, so a norm does not depend on alignment. */
struct walk {
    static constexpr int WARP_SPAN = WARP * FS_PACKET, SWEEP = FS_THREADS * FS_PACKET;

    int index; /* of the row */
    const fs_device_row *row;
    int64_t chunk; /* in the row */
    int length;    /* of the chunk */

    __device__ __forceinline__ explicit walk(const fs_work &work) : index(row_of_thread_block(work)) {
        row = &work.rows[index];
        chunk = blockIdx.x - work.first_block[index];
        const int64_t left = row->elements - chunk * FS_DEVICE_CHUNK;
        length = left < FS_DEVICE_CHUNK ? (int)left : FS_DEVICE_CHUNK;
    }

    __device__ __forceinline__ bool is_whole() const { return length == FS_DEVICE_CHUNK; }

    /* The fast loop, for a whole chunk of packed tensors. It calls use(place, fetch(place)), with DEPTH
     * fetches in flight. The compiler cannot arrange that by itself, since a store might overlap the next
     * load. */
    template <int DEPTH, typename Fetch, typename Use>
    __device__ __forceinline__ void whole_chunk(Fetch fetch, Use use) const {
        static_assert(FS_DEVICE_CHUNK % (DEPTH * SWEEP) == 0);
        int64_t first = chunk * FS_DEVICE_CHUNK + threadIdx.x * FS_PACKET;
#pragma unroll 1
        for (int round = 0; round < FS_DEVICE_CHUNK / (DEPTH * SWEEP); round++, first += DEPTH * SWEEP) {
            decltype(fetch(place{})) fetched[DEPTH];
#pragma unroll
            for (int k = 0; k < DEPTH; k++) fetched[k] = fetch(place{first + k * SWEEP, FS_PACKET, true});
#pragma unroll
            for (int k = 0; k < DEPTH; k++) use(place{first + k * SWEEP, FS_PACKET, true}, fetched[k]);
        }
    }

    /* The loop for any chunk. A warp stays together, with a count of 0 for threads past the end, so that
     * `body` may shuffle. */
    template <bool PACKED = false, typename Body> __device__ __forceinline__ void any_chunk(Body body) const {
#pragma unroll 1
        for (int next = threadIdx.x * FS_PACKET; next / WARP_SPAN * WARP_SPAN < length; next += SWEEP) {
            const int left = length - next;
            const int count = left < 0 ? 0 : left < FS_PACKET ? left : FS_PACKET;
            body(place{chunk * FS_DEVICE_CHUNK + next, count, PACKED});
        }
    }
};
