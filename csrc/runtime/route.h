/* Copies elements between a tensor of any layout and a dense buffer. */
#pragma once

#include <string.h>

#include "runtime/layout.h"

/* A tensor's axes in some order, innermost first, merged where they continue each other. */
typedef struct {
    int count;
    int64_t length[FS_MAX_NDIM], stride[FS_MAX_NDIM];
    /* Where an outer axis is the dense one, the route goes row by row through matrices that are stored column
     * by column. `rows` is the length of that axis, and 0 for any other route. */
    int64_t rows, columns;
} fs_route;

void fs_find_route(const fusestep_tensor *tensor, const int *order, int axes, fs_route *r);

static inline bool fs_route_is_dense(const fs_route *r, const fusestep_tensor *tensor) {
    return r->count == 1 && r->stride[0] == fs_dtype_bytes(tensor->dtype);
}

/* Reads elements [first, first + count) of the route into `buffer`, or writes them from it. */
void fs_transfer(char *data, int item, const fs_route *r, int64_t first, int64_t count, char *buffer,
                 fs_access access);

/* fs_transfer for `rows` rows of one of the route's matrices at once: the `columns` elements of each that lie
 * below element `first`. In the buffer, rows are `row_stride` bytes apart. */
void fs_transfer_rows(char *data, int item, const fs_route *r, int64_t first, int64_t rows, int64_t columns,
                      char *buffer, int64_t row_stride, fs_access access);

/* A tensor that is not empty, as slices along its first axis, each of `width` elements in C order. */
typedef struct {
    const fusestep_tensor *tensor;
    int64_t width, stride;
    bool dense;
    fs_route route; /* within a slice */
} fs_slices;

fs_slices fs_slices_of(const fusestep_tensor *tensor);

static inline char *fs_slice_data(const fs_slices *slices, int64_t index) {
    return (char *)slices->tensor->data + index * slices->stride;
}

/* fs_transfer within one slice. Slices may be single elements, so the dense case is inline. */
FS_INLINE void fs_transfer_slice(const fs_slices *slices, int64_t index, int64_t first, int64_t count,
                                 char *buffer, fs_access access) {
    const int item = fs_dtype_bytes(slices->tensor->dtype);
    char *data = fs_slice_data(slices, index);
    if (!slices->dense)
        fs_transfer(data, item, &slices->route, first, count, buffer, access);
    else if (access == FS_READ)
        memcpy(buffer, data + first * item, (size_t)(count * item));
    else
        memcpy(data + first * item, buffer, (size_t)(count * item));
}

/* How many slices take a memory latency to copy, or 0 if one slice takes longer and needs no prefetch. */
static inline int64_t fs_slices_ahead(const fs_slices *slices) {
    return 8192 / (256 + slices->width * fs_dtype_bytes(slices->tensor->dtype));
}

/* No processor can guess which slice comes next. This function must be inlined, and so must any caller that
 * does nothing else: GCC finds that a function of only prefetches has no effect, and drops its calls. */
FS_INLINE void fs_prefetch_slice(const fs_slices *slices, int64_t index, int64_t first, int64_t count) {
    if (!slices->dense) return;
    const int item = fs_dtype_bytes(slices->tensor->dtype);
    const uintptr_t start = (uintptr_t)(fs_slice_data(slices, index) + first * item);
    for (uintptr_t line = start & ~(uintptr_t)63; line < start + (uintptr_t)(count * item); line += 64)
        __builtin_prefetch((const void *)line);
}
