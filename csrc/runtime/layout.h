/* Small facts about a validated tensor's shape and strides. */
#pragma once

#include "math/kernel.h"

enum { FS_MAX_NDIM = 64 };
typedef enum { FS_READ = 1, FS_WRITE = 2, FS_READ_WRITE = 3 } fs_access;

static inline int64_t fs_magnitude(int64_t x) { return x < 0 ? -x : x; }

static inline int64_t fs_least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t fs_gcd(int64_t a, int64_t b) { return b ? fs_gcd(b, a % b) : a; }

static inline int64_t fs_elements(const fusestep_tensor *tensor) {
    uint64_t elements = 1; /* unsigned, as an empty tensor's other axes may overflow */
    for (int axis = 0; axis < tensor->ndim; axis++) elements *= (uint64_t)tensor->shape[axis];
    return (int64_t)elements;
}

/* The functions below are for tensors that are not empty. */
static inline int64_t fs_stride(const fusestep_tensor *tensor, int axis) {
    if (tensor->strides) return tensor->strides[axis];
    int64_t stride = fs_dtype_bytes(tensor->dtype);
    while (++axis < tensor->ndim) stride *= tensor->shape[axis];
    return stride;
}

/* Dense in C order. The stride of an axis of length one means nothing. */
static inline bool fs_is_contiguous(const fusestep_tensor *tensor) {
    int64_t expected = fs_dtype_bytes(tensor->dtype);
    for (int axis = tensor->ndim - 1; tensor->strides && axis >= 0; axis--) {
        if (tensor->shape[axis] != 1 && tensor->strides[axis] != expected) return false;
        expected *= tensor->shape[axis];
    }
    return true;
}

/* Lists the axes longer than one, from the shortest stride to the longest, and returns their number. */
static inline int fs_memory_order(const fusestep_tensor *tensor, int *order) {
    int count = 0;
    for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
        if (tensor->shape[axis] == 1) continue;
        int64_t stride = fs_magnitude(fs_stride(tensor, axis));
        int place = count++;
        for (; place > 0 && fs_magnitude(fs_stride(tensor, order[place - 1])) > stride; place--)
            order[place] = order[place - 1];
        order[place] = axis;
    }
    return count;
}

/* Lists the axes longer than one, from the last back to `first_axis`, and returns their number. */
static inline int fs_c_order(const fusestep_tensor *tensor, int first_axis, int *order) {
    int count = 0;
    for (int axis = tensor->ndim - 1; axis >= first_axis; axis--)
        if (tensor->shape[axis] != 1) order[count++] = axis;
    return count;
}
