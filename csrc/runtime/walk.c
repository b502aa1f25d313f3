#include "runtime/walk.h"

#include <string.h>

#include "runtime/clock.h"
#include "runtime/layout.h"
#include "runtime/prefetch.h"
#include "runtime/route.h"
#include "runtime/tiles.h"

enum { BUFFER_BYTES = FS_MAX_OPERANDS * FS_STAGE_BYTES };

typedef struct {
    const fs_operand *operands;
    int count;
    bool large, in_c_order;
    int tile_width;                   /* or 0, where the elements must be taken in order */
    unsigned strided;                 /* the operands that are not dense in the order of the walk */
    unsigned staged;                  /* the operands that now go through buffers */
    char *buffers[FS_MAX_OPERANDS];   /* of the staged operands */
    fs_route routes[FS_MAX_OPERANDS]; /* of the strided operands */
    int64_t ahead;
    fs_kernel *kernel;
    void *args;
} walk;

static int item_of(const walk *w, int operand) { return fs_dtype_bytes(w->operands[operand].tensor->dtype); }

static bool is_staged_for(const walk *w, int operand, fs_access access) {
    return w->staged & 1u << operand && w->operands[operand].access & access;
}

/* Gives each operand in `staged` a buffer of `elements`, and a block to spare. */
static void share_out(walk *w, char *memory, unsigned staged, int64_t elements) {
    w->staged = 0;
    for (int i = 0; i < w->count; i++) {
        if (!(staged & 1u << i) || !w->operands[i].tensor) continue;
        w->staged |= 1u << i;
        w->buffers[i] = memory;
        memory += (elements + FS_BLOCK) * item_of(w, i);
    }
}

/* The span is elements [first, first + length) of the tensors, and starts at element `place` of the buffers.
 */
static void run_kernel(const walk *w, int64_t first, int64_t length, int64_t place) {
    fs_span span = {.length = length, .first = first, .ahead = w->ahead};
    for (int i = 0; i < w->count; i++) {
        const fusestep_tensor *tensor = w->operands[i].tensor;
        if (!tensor) continue;
        const int item = item_of(w, i);
        char *data = w->staged & 1u << i ? w->buffers[i] + place * item : (char *)tensor->data + first * item;
        const bool streams =
            w->large && !w->staged && w->operands[i].access == FS_WRITE && (uintptr_t)data % 16 == 0;
        span.arrays[i] = (fs_array){data, tensor->dtype, streams};
    }
    w->kernel(&span, w->args);
}

static void run_dense(walk *w, fs_kernel_kind kind, int64_t first, int64_t length) {
    const fs_trial trial = length < FS_MIN_CHUNK ? (fs_trial){w->ahead, -1} : fs_start_trial(kind);
    const int64_t start = trial.sample < 0 ? 0 : fs_nanoseconds();
    w->ahead = trial.ahead;
    run_kernel(w, first, length, 0);
    if (trial.sample >= 0) fs_end_trial(kind, trial, (float)(fs_nanoseconds() - start) / (float)length);
}

static void move_stage(const walk *w, int64_t first, int64_t length, fs_access access) {
    for (int i = 0; w->staged >> i; i++) {
        if (!is_staged_for(w, i, access)) continue;
        const fs_producer *producer = w->operands[i].producer;
        char *data = w->operands[i].tensor->data, *buffer = w->buffers[i];
        const int item = item_of(w, i);
        if (producer)
            producer->fill(producer, first, length, buffer);
        else if (w->strided & 1u << i)
            fs_transfer(data, item, &w->routes[i], first, length, buffer, access);
        else if (access == FS_READ)
            memcpy(buffer, data + first * item, length * item);
        else
            memcpy(data + first * item, buffer, length * item);
    }
}

static void run_stage(const walk *w, int64_t first, int64_t length) {
    move_stage(w, first, length, FS_READ);
    run_kernel(w, first, fs_block_start(length + FS_BLOCK - 1), 0);
    move_stage(w, first, length, FS_WRITE);
}

static void move_tile(const walk *w, const fs_tiling *tiling, fs_tile tile, fs_access access) {
    for (int i = 0; i < w->count; i++)
        if (is_staged_for(w, i, access))
            fs_transfer_tile(w->operands[i].tensor->data, item_of(w, i), &w->routes[i], tiling, tile,
                             w->buffers[i], access);
}

/* A chunk stands here for its share of the tiles, not for its own elements. */
static void run_tiles(const walk *w, const fs_chunk *chunk, int crossing, int64_t capacity) {
    const fusestep_tensor *tensor = w->operands[crossing].tensor;
    const fs_tiling tiling = fs_tiling_of(tensor, &w->routes[crossing], capacity, w->tile_width);
    const int64_t share = fs_elements(tensor) / tiling.count;
    const int64_t end = fs_least(chunk->end / share, tiling.count);
    for (int64_t number = chunk->first / share; number < end; number++) {
        const fs_tile tile = fs_tile_at(&tiling, number);
        move_tile(w, &tiling, tile, FS_READ);
        for (int64_t n = 0; n < tile.height; n++) {
            const fs_tile_row row = fs_row_of_tile(&tiling, tile, n);
            if (row.first < row.end) run_kernel(w, row.first, row.end - row.first, row.place);
        }
        move_tile(w, &tiling, tile, FS_WRITE);
    }
}

/* The first operand whose route crosses its memory, or -1. A producer needs the usual stages, and gives -1.
 */
static int find_crossing(const walk *w) {
    int crossing = -1;
    for (int i = w->count - 1; i >= 0; i--) {
        if (w->operands[i].producer) return -1;
        if (w->strided & 1u << i && w->routes[i].rows) crossing = i;
    }
    return crossing;
}

/* The elements that each buffer holds when the strided operands share all the memory. */
static int64_t largest_stage(const walk *w) {
    int bytes = 0;
    for (int i = 0; i < w->count; i++) bytes += w->strided & 1u << i ? item_of(w, i) : 0;
    return fs_block_start(BUFFER_BYTES / bytes) - FS_BLOCK;
}

/* Runs the chunk's whole blocks, which stop at `end`, and says whether it ran tiles in their place. */
static bool run_strided(walk *w, char *memory, const fs_chunk *chunk, int64_t end) {
    const int crossing = find_crossing(w);
    const int64_t stage = crossing < 0 ? FS_STAGE : largest_stage(w);
    share_out(w, memory, w->strided, stage);
    /* Where rows are short, a stage is a tile already. */
    if (crossing >= 0 && w->tile_width && stage >= FS_LOWEST_TILE * w->tile_width &&
        w->routes[crossing].columns > w->tile_width) {
        w->ahead = FS_USUAL_AHEAD; /* a longer one would skip several tiles */
        run_tiles(w, chunk, crossing, stage);
        return true;
    }
    for (int64_t first = chunk->first; first < end; first += stage)
        run_stage(w, first, fs_least(stage, end - first));
    return false;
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

static bool walk_chunk(const fs_job *job, const fs_chunk *chunk, const fs_pass *pass, void *args,
                       int tile_width) {
    if (!pass->count) return false;
    _Alignas(64) char memory[BUFFER_BYTES];
    walk w; /* not zeroed: the routes are large and seldom needed */
    w.operands = pass->operands;
    w.count = pass->count;
    w.large = job->plan->elements >= FS_STREAM_ELEMENTS;
    w.in_c_order = pass->in_c_order;
    w.tile_width = tile_width;
    w.kernel = fs_kernel_of(job, pass);
    w.args = args;
    w.strided = find_routes(&w);
    w.staged = 0;
    w.ahead = fs_best_ahead(pass->kind);

    const int64_t tail = (chunk->end - chunk->first) % FS_BLOCK, end = chunk->end - tail;
    const bool tiled = w.strided && run_strided(&w, memory, chunk, end);
    if (!w.strided && chunk->first < end) run_dense(&w, pass->kind, chunk->first, end - chunk->first);
    if (!tail) return tiled;
    share_out(&w, memory, ~0u, FS_BLOCK);
    for (int i = 0; i < w.count; i++)
        if (w.staged & 1u << i) memset(w.buffers[i], 0, FS_BLOCK * (size_t)item_of(&w, i));
    run_stage(&w, end, tail);
    return tiled;
}

void fs_walk(const fs_job *job, const fs_chunk *chunk, const fs_pass *pass, void *args) {
    walk_chunk(job, chunk, pass, args, 0);
}

bool fs_walk_in_tiles(const fs_job *job, const fs_chunk *chunk, const fs_pass *pass, void *args) {
    /* The compact update takes longer to start than the other kernels, and so gets longer rows. */
    return walk_chunk(job, chunk, pass, args, pass->kind == FS_UPDATE_COMPACT ? 256 : 128);
}
