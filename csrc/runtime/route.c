#include "runtime/route.h"

void fs_find_route(const fusestep_tensor *tensor, const int *order, int axes, fs_route *r) {
    r->count = 1;
    r->length[0] = 1;
    r->stride[0] = axes ? fs_stride(tensor, order[0]) : fs_dtype_bytes(tensor->dtype);
    for (int i = 0; i < axes; i++) {
        int64_t length = tensor->shape[order[i]], stride = fs_stride(tensor, order[i]);
        int last = r->count - 1;
        if (stride == r->stride[last] * r->length[last]) {
            r->length[last] *= length;
        } else {
            r->length[r->count] = length;
            r->stride[r->count++] = stride;
        }
    }
}

FS_INLINE void copy_items(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t count,
                          int item) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * to_stride, from + i * from_stride, item);
}

static void copy_run(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t count,
                     int item) {
    if (to_stride == from_stride)
        memcpy(to, from, count * item);
    else if (item == 1)
        copy_items(to, to_stride, from, from_stride, count, 1);
    else if (item == 2)
        copy_items(to, to_stride, from, from_stride, count, 2);
    else if (item == 4)
        copy_items(to, to_stride, from, from_stride, count, 4);
    else
        copy_items(to, to_stride, from, from_stride, count, 8);
}

void fs_transfer(char *data, int item, const fs_route *r, int64_t first, int64_t count, char *buffer,
                 fs_access access) {
    int64_t index[FS_MAX_NDIM], offset = 0;
    index[0] = 0;
    for (int axis = 0; axis < r->count; axis++) {
        index[axis] = first % r->length[axis];
        first /= r->length[axis];
        offset += index[axis] * r->stride[axis];
    }
    while (count > 0) {
        int64_t run = fs_least(r->length[0] - index[0], count);
        char *memory = data + offset;
        if (access == FS_READ)
            copy_run(buffer, item, memory, r->stride[0], run, item);
        else
            copy_run(memory, r->stride[0], buffer, item, run, item);
        buffer += run * item;
        count -= run;
        offset -= index[0] * r->stride[0];
        index[0] = 0;
        for (int axis = 1; axis < r->count; axis++) {
            offset += r->stride[axis];
            if (++index[axis] < r->length[axis]) break;
            offset -= r->length[axis] * r->stride[axis];
            index[axis] = 0;
        }
    }
}

fs_slices fs_slices_of(const fusestep_tensor *tensor) {
    fs_slices slices = {.tensor = tensor, .width = fs_elements(tensor) / tensor->shape[0]};
    slices.stride = fs_stride(tensor, 0);
    int order[FS_MAX_NDIM];
    fs_find_route(tensor, order, fs_c_order(tensor, 1, order), &slices.route);
    slices.dense = fs_route_is_dense(&slices.route, tensor);
    return slices;
}
