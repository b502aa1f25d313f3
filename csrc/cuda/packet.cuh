/* Moves FS_PACKET elements between a tensor of any layout and a thread's registers, as they are stored.
 * There the CPU's loads and stores (cpu/pack.h, with one lane) convert them. Fetching all operands before
 * converting any keeps several reads in flight. */
#pragma once

#include "cpu/pack.h"
#include "cuda/reduce.cuh"

#define FS_EACH_ITEM(k) _Pragma("unroll") for (int k = 0; k < FS_PACKET; k++)

/* Four blocks of float32 on a multiprocessor keep more bytes in flight than its share of the bus needs. */
#define KERNEL static __global__ __launch_bounds__(FS_THREADS, FS_BITS == 32 ? 4 : 2) void

constexpr bool SINGLE = FS_BITS == 32;

struct packet {
    uint4 low, high; /* only float64 reaches the second */
};

/* Which elements of the walk. With `packed`, a constant, they are a whole packet of a packed row. */
struct place {
    int64_t first;
    int count;
    bool packed;
};

FS_DEVICE fs_array items_of(packet &p, const fs_device_tensor &tensor) {
    return fs_array{(char *)&p, tensor.dtype, false};
}

FS_DEVICE real item(packet &p, const fs_device_tensor &tensor, int k) {
    return load(items_of(p, tensor), k).part[0];
}

FS_DEVICE void set_item(packet &p, const fs_device_tensor &tensor, int k, real x) {
    store(items_of(p, tensor), k, pack{{x}});
}

/* Fixes the dtype, so that the branches on it compile away. */
FS_DEVICE fs_device_tensor typed(int32_t dtype, fs_device_tensor tensor) {
    tensor.dtype = dtype;
    return tensor;
}

FS_DEVICE char *address_of(const fs_device_tensor &tensor, int64_t index) {
    if (!tensor.route) return tensor.data + index * fs_dtype_bytes(tensor.dtype);
    int64_t offset = 0;
    for (int axis = 0; axis < tensor.axes - 1; axis++) {
        offset += index % tensor.route[axis].length * tensor.route[axis].stride;
        index /= tensor.route[axis].length;
    }
    return tensor.data + offset + index * tensor.route[tensor.axes - 1].stride;
}

/* Elements past `count` are zeros. */
template <typename Item> FS_DEVICE packet gather(const fs_device_tensor &tensor, int64_t first, int count) {
    Item items[FS_PACKET] = {};
    FS_EACH_ITEM(k) {
        if (k >= count) continue;
        const char *from = address_of(tensor, first + k);
        if ((uintptr_t)from % sizeof(Item) == 0)
            items[k] = *(const Item *)from;
        else
            for (unsigned byte = 0; byte < sizeof(Item); byte++)
                items[k] |= (Item)(uint8_t)from[byte] << 8 * byte;
    }
    packet p = {};
    memcpy(&p, items, sizeof items);
    return p;
}

template <typename Item>
FS_DEVICE void scatter(const fs_device_tensor &tensor, int64_t first, int count, packet p) {
    Item items[FS_PACKET];
    memcpy(items, &p, sizeof items);
    FS_EACH_ITEM(k) {
        if (k >= count) continue;
        char *to = address_of(tensor, first + k);
        if ((uintptr_t)to % sizeof(Item) == 0)
            *(Item *)to = items[k];
        else
            for (unsigned byte = 0; byte < sizeof(Item); byte++) to[byte] = (char)(items[k] >> 8 * byte);
    }
}

/* These two are for strides, misalignment and tails, and are kept out of line for the build's sake. */
static __device__ __noinline__ packet fetch_one_by_one(fs_device_tensor tensor, int64_t first, int count) {
    switch (fs_dtype_bytes(tensor.dtype)) {
    case 2: return gather<uint16_t>(tensor, first, count);
    case 4: return gather<uint32_t>(tensor, first, count);
    default: return gather<uint64_t>(tensor, first, count);
    }
}

static __device__ __noinline__ void deposit_one_by_one(fs_device_tensor tensor, int64_t first, int count,
                                                       packet p) {
    switch (fs_dtype_bytes(tensor.dtype)) {
    case 2: return scatter<uint16_t>(tensor, first, count, p);
    case 4: return scatter<uint32_t>(tensor, first, count, p);
    default: return scatter<uint64_t>(tensor, first, count, p);
    }
}

FS_DEVICE bool moves_at_once(const fs_device_tensor &tensor, place at) {
    return at.packed || (tensor.packed && at.count == FS_PACKET);
}

FS_DEVICE char *packet_address(const fs_device_tensor &tensor, place at) {
    char *address = tensor.data + at.first * fs_dtype_bytes(tensor.dtype);
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(address));
#endif
    return address;
}

/* Zeros if the tensor is absent. */
FS_DEVICE packet fetch(const fs_device_tensor &tensor, place at) {
    packet p = {};
    if (tensor.dtype == FUSESTEP_ABSENT) return p;
    if (!moves_at_once(tensor, at)) return fetch_one_by_one(tensor, at.first, at.count);
    const char *from = packet_address(tensor, at);
    if (fs_dtype_bytes(tensor.dtype) == 2) {
        const uint2 words = *(const uint2 *)from;
        p.low.x = words.x, p.low.y = words.y;
    } else {
        p.low = *(const uint4 *)from;
        if (tensor.dtype == FUSESTEP_FLOAT64) p.high = ((const uint4 *)from)[1];
    }
    return p;
}

FS_DEVICE void deposit(const fs_device_tensor &tensor, place at, const packet &p) {
    if (tensor.dtype == FUSESTEP_ABSENT) return;
    if (!moves_at_once(tensor, at)) return deposit_one_by_one(tensor, at.first, at.count, p);
    char *to = packet_address(tensor, at);
    if (fs_dtype_bytes(tensor.dtype) == 2) {
        *(uint2 *)to = uint2{p.low.x, p.low.y};
    } else {
        *(uint4 *)to = p.low;
        if (tensor.dtype == FUSESTEP_FLOAT64) ((uint4 *)to)[1] = p.high;
    }
}

/* One thread's way through its block's chunk. It takes the same elements in the same order whichever loop
 * it is in, so a norm does not depend on alignment. */
struct walk {
    int64_t index; /* of the row */
    const fs_device_row *row;
    int64_t first;    /* the chunk's first element */
    int next, length; /* within the chunk */

    /* The last row that starts at or before this block: empty rows start where the next does. */
    __device__ explicit walk(const fs_work &work) : index(0), next((int)threadIdx.x * FS_PACKET) {
        for (int64_t end = work.count; end - index > 1;) {
            int64_t middle = index + (end - index) / 2;
            if (work.first_chunk[middle] <= blockIdx.x)
                index = middle;
            else
                end = middle;
        }
        row = &work.rows[index];
        first = (blockIdx.x - work.first_chunk[index]) * FS_BLOCK_CHUNK;
        length = row->elements - first < FS_BLOCK_CHUNK ? (int)(row->elements - first) : FS_BLOCK_CHUNK;
    }

    /* For tensors that are packed. It leaves the tail. */
    template <int UNROLL, typename Body> __device__ __forceinline__ void whole_packets(Body body) {
#pragma unroll UNROLL
        for (; next <= length - FS_PACKET; next += FS_THREADS * FS_PACKET)
            body(place{first + next, FS_PACKET, true});
    }

    template <typename Body> __device__ __forceinline__ void the_rest(Body body) {
#pragma unroll 1
        for (; next < length; next += FS_THREADS * FS_PACKET)
            body(place{first + next, length - next < FS_PACKET ? length - next : FS_PACKET, false});
    }
};
