/* Which elements a thread takes. */
#pragma once

#include "cuda/reduce.cuh"

/* Up to FS_PACKET elements of a row's walk. `packed` is a constant: the tensors are known to be so. */
struct place {
    int64_t first;
    int count;
    bool packed;
};

/* One thread's way through its block's chunk. It takes the same elements in the same order whichever loop
 * it is in, so a norm does not depend on alignment. A warp stays together, with a count of 0 for threads past
 * the end, so that a loop's body may shuffle. */
struct walk {
    static constexpr int WARP_SPAN = WARP * FS_PACKET, BLOCK_SPAN = FS_THREADS * FS_PACKET;

    int64_t index; /* of the row */
    const fs_device_row *row;
    int64_t chunk;    /* in the row */
    int next, length; /* within the chunk */

    /* The last row that starts at or before this block: one without blocks starts where the next does. */
    __device__ __forceinline__ explicit walk(const fs_work &work)
        : index(0), next((int)threadIdx.x * FS_PACKET) {
        for (int64_t end = work.count; end - index > 1;) {
            const int64_t middle = index + (end - index) / 2;
            if (work.first_block[middle] <= blockIdx.x)
                index = middle;
            else
                end = middle;
        }
        row = &work.rows[index];
        chunk = blockIdx.x - work.first_block[index];
        const int64_t left = row->elements - chunk * FS_BLOCK_CHUNK;
        length = left < FS_BLOCK_CHUNK ? (int)left : FS_BLOCK_CHUNK;
    }

    /* For tensors that are packed. It leaves the last warp's share, if that is short. */
    template <int UNROLL, typename Body> __device__ __forceinline__ void whole_packets(Body body) {
#pragma unroll UNROLL
        for (const int end = length / WARP_SPAN * WARP_SPAN; next < end; next += BLOCK_SPAN)
            body(place{chunk * FS_BLOCK_CHUNK + next, FS_PACKET, true});
    }

    template <bool PACKED = false, typename Body> __device__ __forceinline__ void the_rest(Body body) {
#pragma unroll 1
        for (; next / WARP_SPAN * WARP_SPAN < length; next += BLOCK_SPAN) {
            const int left = length - next;
            body(place{chunk * FS_BLOCK_CHUNK + next,
                       left < 0           ? 0
                       : left < FS_PACKET ? left
                                          : FS_PACKET,
                       PACKED});
        }
    }
};
