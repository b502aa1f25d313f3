#include "runtime/route.h"

#include "runtime/transpose.h"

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
    const int item = fs_dtype_bytes(tensor->dtype);
    int dense = 0;
    for (r->columns = 1; dense < r->count && r->stride[dense] != item; dense++)
        r->columns *= r->length[dense];
    r->rows = dense > 0 && dense < r->count ? r->length[dense] : 0;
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

/* Returns the element's offset in bytes, and fills in its index along each axis. */
static int64_t locate(const fs_route *r, int64_t element, int64_t *index) {
    int64_t offset = 0;
    index[0] = 0;
    for (int axis = 0; axis < r->count; axis++) {
        index[axis] = element % r->length[axis];
        element /= r->length[axis];
        offset += index[axis] * r->stride[axis];
    }
    return offset;
}

static void transfer_runs(char *data, int item, const fs_route *r, int64_t first, int64_t count, char *buffer,
                          fs_access access) {
    int64_t index[FS_MAX_NDIM], offset = locate(r, first, index);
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

FS_INLINE void transpose_items(fs_rectangle rectangle, int item, fs_access access) {
    if (access == FS_READ)
        fs_transpose(rectangle, item, true);
    else
        fs_transpose(rectangle, item, false);
}

void fs_transfer_rows(char *data, int item, const fs_route *r, int64_t first, int64_t rows, int64_t columns,
                      char *buffer, int64_t row_stride, fs_access access) {
    /* Columns are evenly spaced only along the innermost axis. */
    for (int64_t done = 0, index[FS_MAX_NDIM]; done < columns;) {
        char *memory = data + locate(r, first + done, index);
        const int64_t run = fs_least(r->length[0] - index[0], columns - done);
        const fs_rectangle rectangle = {memory, buffer + done * item, r->stride[0], row_stride, rows, run};
        switch (item) {
        case 1: transpose_items(rectangle, 1, access); break;
        case 2: transpose_items(rectangle, 2, access); break;
        case 4: transpose_items(rectangle, 4, access); break;
        default: transpose_items(rectangle, 8, access);
        }
        done += run;
    }
}

void fs_transfer(char *data, int item, const fs_route *r, int64_t first, int64_t count, char *buffer,
                 fs_access access) {
    for (int64_t length; count > 0; first += length, count -= length, buffer += length * item) {
        const bool has_rows = r->rows && count >= 2 * r->columns;
        if (has_rows && first % r->columns == 0) {
            const int64_t rows = fs_least(count / r->columns, r->rows - first / r->columns % r->rows);
            length = rows * r->columns;
            fs_transfer_rows(data, item, r, first, rows, r->columns, buffer, r->columns * item, access);
        } else {
            length = has_rows ? r->columns - first % r->columns : count;
            transfer_runs(data, item, r, first, length, buffer, access);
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
