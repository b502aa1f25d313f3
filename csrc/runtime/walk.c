#include "runtime/walk.h"

#include <string.h>

#include "runtime/dispatch.h"
#include "runtime/layout.h"
#include "runtime/route.h"

typedef struct {
    const fs_operand *operands;
    int count;
    bool large, in_c_order;
    unsigned strided;                 /* the operands that are not dense in the order of the walk */
    fs_route routes[FS_MAX_OPERANDS]; /* of the strided operands */
    fs_kernel *kernel;
    void *args;
} walk;

static void move(const walk *w, int operand, int64_t first, int64_t length, char *buffer, fs_access access) {
    const fusestep_tensor *tensor = w->operands[operand].tensor;
    int item = fs_dtype_bytes(tensor->dtype);
    const fs_producer *producer = w->operands[operand].producer;
    if (producer)
        producer->fill(producer, first, length, buffer);
    else if (w->strided & 1u << operand)
        fs_transfer(tensor->data, item, &w->routes[operand], first, length, buffer, access);
    else if (access == FS_READ)
        memcpy(buffer, (char *)tensor->data + first * item, length * item);
    else
        memcpy((char *)tensor->data + first * item, buffer, length * item);
}

/* Strided operands go through a buffer, and so do all of them when the length needs padding. */
static void run_span(const walk *w, int64_t first, int64_t length) {
    _Alignas(64) char buffers[FS_MAX_OPERANDS][FS_STAGE_BYTES];
    fs_span span = {.length = (length + FS_BLOCK - 1) / FS_BLOCK * FS_BLOCK,
                    .first = first,
                    .reads_past_cache = w->large && fs_gains_by_reading_past_cache()};
    unsigned staged = span.length == length ? w->strided : ~0u;
    for (int i = 0; i < w->count; i++) {
        const fusestep_tensor *tensor = w->operands[i].tensor;
        if (!tensor) continue;
        if (staged & 1u << i) {
            span.arrays[i] = (fs_array){buffers[i], tensor->dtype, false};
            if (span.length != length) memset(buffers[i], 0, FS_BLOCK * sizeof(double));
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
    unsigned strided = 0;
    for (int i = 0; i < w->count; i++) {
        if (w->operands[i].producer)
            strided |= 1u << i;
        else
            contiguous &= !w->operands[i].tensor || fs_is_contiguous(w->operands[i].tensor);
    }
    if (contiguous) return strided;

    int order[FS_MAX_NDIM];
    /* The first operand that is in memory. */
    const fusestep_tensor *leader = w->operands[w->operands[0].producer ? 1 : 0].tensor;
    int axes = w->in_c_order ? fs_c_order(leader, 0, order) : fs_memory_order(leader, order);
    for (int i = 0; i < w->count; i++) {
        const fusestep_tensor *tensor = w->operands[i].tensor;
        if (!tensor || w->operands[i].producer) continue;
        fs_find_route(tensor, order, axes, &w->routes[i]);
        if (!fs_route_is_dense(&w->routes[i], tensor)) strided |= 1u << i;
    }
    return strided;
}

void fs_walk(const fs_job *job, const fs_chunk *chunk, const fs_pass *pass, void *args) {
    if (!pass->count) return;
    walk w; /* not zeroed: the routes are large and seldom needed */
    w.operands = pass->operands;
    w.count = pass->count;
    w.large = job->plan->elements >= FS_STREAM_ELEMENTS;
    w.in_c_order = pass->in_c_order;
    w.kernel = fs_kernel_of(job, pass);
    w.args = args;
    w.strided = find_routes(&w);

    int64_t tail = (chunk->end - chunk->first) % FS_BLOCK, end = chunk->end - tail;
    int64_t length = w.strided ? FS_STAGE : end - chunk->first;
    for (int64_t first = chunk->first; first < end; first += length)
        run_span(&w, first, fs_least(length, end - first));
    if (tail) run_span(&w, end, tail);
}
