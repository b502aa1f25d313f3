#include "runtime/walk.h"

#include <string.h>

#include "runtime/dispatch.h"
#include "runtime/layout.h"

/* Elements staged at once: all operands together stay in the L1 cache. */
enum { BLOCK = 512 };

/* One operand's axes in the order of the walk, innermost first, merged where they continue each other. */
typedef struct {
    int count;
    int64_t length[FS_MAX_NDIM], stride[FS_MAX_NDIM];
} route;

static void find_route(const fusestep_tensor *tensor, const int *order, int axes, route *r) {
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
    else if (item == 2)
        copy_items(to, to_stride, from, from_stride, count, 2);
    else if (item == 4)
        copy_items(to, to_stride, from, from_stride, count, 4);
    else
        copy_items(to, to_stride, from, from_stride, count, 8);
}

/* Copies elements [first, first + count) of the walk from a tensor to a buffer, or back. */
static void transfer(const fusestep_tensor *tensor, const route *r, int64_t first, int64_t count,
                     char *buffer, fs_access access) {
    int item = fs_dtype_bytes(tensor->dtype);
    int64_t index[FS_MAX_NDIM], offset = 0;
    index[0] = 0;
    for (int axis = 0; axis < r->count; axis++) {
        index[axis] = first % r->length[axis];
        first /= r->length[axis];
        offset += index[axis] * r->stride[axis];
    }
    while (count > 0) {
        int64_t run = r->length[0] - index[0] < count ? r->length[0] - index[0] : count;
        char *memory = (char *)tensor->data + offset;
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

typedef struct {
    const fs_operand *operands;
    int count;
    bool large;
    unsigned strided;              /* the operands that are not dense in the order of the walk */
    route routes[FS_MAX_OPERANDS]; /* of those */
    fs_kernel *kernel;
    void *args;
} walk;

static void move(const walk *w, int operand, int64_t first, int64_t length, char *buffer, fs_access access) {
    const fusestep_tensor *tensor = w->operands[operand].tensor;
    int item = fs_dtype_bytes(tensor->dtype);
    if (w->strided & 1u << operand)
        transfer(tensor, &w->routes[operand], first, length, buffer, access);
    else if (access == FS_READ)
        memcpy(buffer, (char *)tensor->data + first * item, length * item);
    else
        memcpy((char *)tensor->data + first * item, buffer, length * item);
}

/* Strided operands go through a buffer, and so do all of them when the length needs padding. */
static void run_block(const walk *w, int64_t first, int64_t length) {
    _Alignas(64) char buffers[FS_MAX_OPERANDS][BLOCK * sizeof(double)];
    fs_span span = {.length = (length + FS_GROUP - 1) / FS_GROUP * FS_GROUP,
                    .reads_past_cache = w->large && fs_gains_by_reading_past_cache()};
    unsigned staged = span.length == length ? w->strided : ~0u;
    for (int i = 0; i < w->count; i++) {
        const fusestep_tensor *tensor = w->operands[i].tensor;
        if (!tensor) continue;
        if (staged & 1u << i) {
            span.arrays[i] = (fs_array){buffers[i], tensor->dtype, false};
            if (span.length != length) memset(buffers[i], 0, FS_GROUP * sizeof(double));
            if (w->operands[i].access & FS_READ) move(w, i, first, length, buffers[i], FS_READ);
        } else {
            char *data = (char *)tensor->data + first * fs_dtype_bytes(tensor->dtype);
            bool streams =
                w->large && !staged && w->operands[i].access == FS_WRITE && (uintptr_t)data % 16 == 0;
            span.arrays[i] = (fs_array){data, tensor->dtype, streams};
        }
    }
    w->kernel(&span, w->args);
    for (int i = 0; i < w->count; i++)
        if (staged & 1u << i && w->operands[i].tensor && w->operands[i].access & FS_WRITE)
            move(w, i, first, length, buffers[i], FS_WRITE);
}

static unsigned find_routes(walk *w) {
    bool contiguous = true;
    for (int i = 0; i < w->count; i++)
        contiguous &= !w->operands[i].tensor || fs_is_contiguous(w->operands[i].tensor);
    if (contiguous) return 0;

    int order[FS_MAX_NDIM], axes = fs_memory_order(w->operands[0].tensor, order);
    unsigned strided = 0;
    for (int i = 0; i < w->count; i++) {
        const fusestep_tensor *tensor = w->operands[i].tensor;
        if (!tensor) continue;
        find_route(tensor, order, axes, &w->routes[i]);
        if (w->routes[i].count > 1 || w->routes[i].stride[0] != fs_dtype_bytes(tensor->dtype))
            strided |= 1u << i;
    }
    return strided;
}

void fs_walk(const fs_job *job, const fs_chunk *chunk, const fs_operand *operands, int count,
             fs_kernel *kernel, void *args) {
    walk w; /* not zeroed: the routes are large and seldom needed */
    w.operands = operands;
    w.count = count;
    w.large = job->plan->elements >= FS_STREAM_ELEMENTS;
    w.kernel = kernel;
    w.args = args;
    w.strided = find_routes(&w);

    int64_t tail = (chunk->end - chunk->first) % FS_GROUP, end = chunk->end - tail;
    int64_t block = w.strided ? BLOCK : end - chunk->first;
    for (int64_t first = chunk->first; first < end; first += block)
        run_block(&w, first, end - first < block ? end - first : block);
    if (tail) run_block(&w, end, tail);
}
