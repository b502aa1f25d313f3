/* Moves FS_PACKET elements between a tensor of any layout and a thread's registers, as they are stored.
 * There the CPU's loads and stores (cpu/pack.h, with one lane) convert them. Fetching all operands before
 * converting any keeps several reads in flight. */
#pragma once

#include "cpu/pack.h"
#include "cuda/walk.cuh"

#define FS_EACH_ITEM(k) _Pragma("unroll") for (int k = 0; k < FS_PACKET; k++)

constexpr bool SINGLE = FS_BITS == 32;

struct packet {
    uint4 low, high; /* only float64 reaches the second */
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

/* Lets the compiler use the instructions for global memory, where it cannot see a pointer's origin. */
template <typename T> FS_DEVICE T *in_global(void *address) {
#ifdef __CUDA_ARCH__
    __builtin_assume(__isGlobal(address));
#endif
    return (T *)address;
}

/* ---- One element at a time: strides, misalignment and tails ---- */

FS_DEVICE char *address_of(const fs_device_tensor &tensor, place at, int k) {
    int64_t index = at.first + k, offset = 0;
    if (at.packed || !tensor.route) return tensor.data + index * fs_dtype_bytes(tensor.dtype);
#pragma unroll 1
    for (int axis = 0; axis < tensor.axes - 1; axis++) {
        offset += index % tensor.route[axis].length * tensor.route[axis].stride;
        index /= tensor.route[axis].length;
    }
    return tensor.data + offset + index * tensor.route[tensor.axes - 1].stride;
}

/* Elements past `at.count` are zeros. */
template <typename Item> FS_DEVICE packet gather_items(const fs_device_tensor &tensor, place at) {
    Item items[FS_PACKET] = {};
    FS_EACH_ITEM(k) {
        if (k >= at.count) continue;
        char *from = address_of(tensor, at, k);
        if (at.packed || (uintptr_t)from % sizeof(Item) == 0)
            items[k] = *in_global<Item>(from);
        else
            for (unsigned byte = 0; byte < sizeof(Item); byte++)
                items[k] |= (Item)(uint8_t)from[byte] << 8 * byte;
    }
    packet p = {};
    memcpy(&p, items, sizeof items);
    return p;
}

template <typename Item> FS_DEVICE void scatter_items(const fs_device_tensor &tensor, place at, packet p) {
    Item items[FS_PACKET];
    memcpy(items, &p, sizeof items);
    FS_EACH_ITEM(k) {
        if (k >= at.count) continue;
        char *to = address_of(tensor, at, k);
        if (at.packed || (uintptr_t)to % sizeof(Item) == 0)
            *in_global<Item>(to) = items[k];
        else
            for (unsigned byte = 0; byte < sizeof(Item); byte++) to[byte] = (char)(items[k] >> 8 * byte);
    }
}

FS_DEVICE packet gather(const fs_device_tensor &tensor, place at) {
    switch (fs_dtype_bytes(tensor.dtype)) {
    case 1: return gather_items<uint8_t>(tensor, at);
    case 2: return gather_items<uint16_t>(tensor, at);
    case 4: return gather_items<uint32_t>(tensor, at);
    default: return gather_items<uint64_t>(tensor, at);
    }
}

FS_DEVICE void scatter(const fs_device_tensor &tensor, place at, const packet &p) {
    switch (fs_dtype_bytes(tensor.dtype)) {
    case 1: return scatter_items<uint8_t>(tensor, at, p);
    case 2: return scatter_items<uint16_t>(tensor, at, p);
    case 4: return scatter_items<uint32_t>(tensor, at, p);
    default: return scatter_items<uint64_t>(tensor, at, p);
    }
}

/* Out of line, for the build's sake. */
[[maybe_unused]] static __device__ __noinline__ packet gather_anywhere(const fs_device_tensor tensor,
                                                                       int64_t first, int count) {
    return gather(tensor, place{first, count, false});
}

[[maybe_unused]] static __device__ __noinline__ void scatter_anywhere(const fs_device_tensor tensor,
                                                                      int64_t first, int count, packet p) {
    scatter(tensor, place{first, count, false}, p);
}

/* ---- A packet at once, where that can be done ---- */

FS_DEVICE bool moves_at_once(const fs_device_tensor &tensor, place at) {
    return (at.packed || tensor.packed) && at.count == FS_PACKET;
}

/* Zeros if the tensor is absent. */
FS_DEVICE packet fetch(const fs_device_tensor &tensor, place at) {
    packet p = {};
    if (tensor.dtype == FUSESTEP_ABSENT) return p;
    if (!moves_at_once(tensor, at))
        return at.packed ? gather(tensor, at) : gather_anywhere(tensor, at.first, at.count);
    const int bytes = fs_dtype_bytes(tensor.dtype);
    char *from = tensor.data + at.first * bytes;
    if (bytes == 1) {
        p.low.x = *in_global<uint32_t>(from);
    } else if (bytes == 2) {
        const uint2 words = *in_global<uint2>(from);
        p.low.x = words.x, p.low.y = words.y;
    } else {
        p.low = *in_global<uint4>(from);
        if (bytes == 8) p.high = in_global<uint4>(from)[1];
    }
    return p;
}

FS_DEVICE void deposit(const fs_device_tensor &tensor, place at, const packet &p) {
    if (tensor.dtype == FUSESTEP_ABSENT) return;
    if (!moves_at_once(tensor, at))
        return at.packed ? scatter(tensor, at, p) : scatter_anywhere(tensor, at.first, at.count, p);
    const int bytes = fs_dtype_bytes(tensor.dtype);
    char *to = tensor.data + at.first * bytes;
    if (bytes == 1) {
        *in_global<uint32_t>(to) = p.low.x;
    } else if (bytes == 2) {
        *in_global<uint2>(to) = uint2{p.low.x, p.low.y};
    } else {
        *in_global<uint4>(to) = p.low;
        if (bytes == 8) in_global<uint4>(to)[1] = p.high;
    }
}
