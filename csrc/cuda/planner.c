#include "cuda/planner.h"

#include "runtime/layout.h"
#include "runtime/route.h"

static int64_t chunks_in(int64_t elements) { return (elements + FS_DEVICE_CHUNK - 1) / FS_DEVICE_CHUNK; }

bool fs_lay_out_device(const fusestep_tensor *tensors, int64_t count, size_t stride,
                       fs_device_layout *layout) {
    int64_t chunks = 0, axes = 0;
    for (int64_t row = 0; row < count; row++) {
        const fusestep_tensor *tensor = fs_tensor_at(tensors, stride, row);
        chunks += chunks_in(fs_elements(tensor));
        axes += tensor->ndim;
    }
    size_t used = 0;
#define CARVE(field, length, type)                                                                           \
    layout->field = used, used += ((size_t)(length) * sizeof(type) + 15) / 16 * 16
    CARVE(sum_squares, count, double);
    CARVE(largest, count, double);
    CARVE(norm, 1, double);
    CARVE(decisions, count, fs_device_decision);
    CARVE(partials, chunks, fs_measure);
    CARVE(rows, count, fs_device_row);
    CARVE(first_chunk, count + 1, int64_t);
    CARVE(routes, FS_MAX_OPERANDS * axes, fs_axis);
#undef CARVE
    layout->end = used + FS_MAX_LAUNCHES * (size_t)(count + 1) * sizeof(int64_t);
    return chunks <= INT32_MAX && count <= INT32_MAX;
}

/* The next free byte of the table, in the image and on the device. */
typedef struct {
    char *host;
    const char *device;
} table_cursor;

/* Returns where the bytes will lie on the device. */
static const void *append(table_cursor *cursor, const void *bytes, size_t size) {
    memcpy(cursor->host, bytes, size);
    cursor->host += size, cursor->device += size;
    return cursor->device - size;
}

static fs_device_tensor describe_tensor(const fusestep_tensor *tensor, const int *order, int axes,
                                        table_cursor *cursor) {
    fs_device_tensor described = {.data = tensor->data, .dtype = tensor->dtype};
    fs_route route;
    fs_find_route(tensor, order, axes, &route);
    if (fs_route_is_dense(&route, tensor)) {
        described.packed =
            (uintptr_t)tensor->data % fs_least(16, FS_PACKET * fs_dtype_bytes(tensor->dtype)) == 0;
        return described;
    }
    fs_axis steps[FS_MAX_NDIM];
    for (int axis = 0; axis < route.count; axis++)
        steps[axis] = (fs_axis){route.length[axis], route.stride[axis]};
    described.route = append(cursor, steps, (size_t)route.count * sizeof *steps);
    described.axes = (uint8_t)route.count;
    return described;
}

/* As on the CPU, the walk follows the first column's memory where it may. */
static void describe_row(const fs_job *job, const fs_request *request, int64_t index, fs_device_row *row,
                         table_cursor *cursor) {
    const fusestep_tensor *first = fs_tensor(job, job->table.first_column, index);
    *row = (fs_device_row){.elements = fs_elements(first), .packed = true, .single = fs_is_single(first)};
    row->variant = row->measure_variant = row->single ? FS_SINGLE : FS_DOUBLE;
    int order[FS_MAX_NDIM], axes = 0;
    if (row->elements) {
        bool compact = request->is_compact && request->is_compact(job, index);
        axes = compact ? fs_c_order(first, 0, order) : fs_memory_order(first, order);
    }
    for (int column = 0; column < FS_MAX_OPERANDS; column++) {
        const fusestep_tensor *tensor = fs_tensor(job, job->columns[column].rows, index);
        if (!tensor) continue;
        row->tensors[column] = describe_tensor(tensor, order, axes, cursor);
        row->packed &= row->tensors[column].packed;
    }
    if (request->describe_row) request->describe_row(job, index, row);
}

static void add_launch(fs_schedule *schedule, fs_launch launch) {
    if (launch.blocks > 0) schedule->launches[schedule->launch_count++] = launch;
}

static int variant_of(const fs_device_row *row, fs_kernel_id kernel) {
    return kernel == FS_MEASURE_KERNEL ? row->measure_variant : row->variant;
}

/* One for each variant that has work. */
static void add_chunk_launches(fs_schedule *schedule, fs_kernel_id kernel, const fs_device_row *rows,
                               table_cursor *cursor) {
    const int64_t count = schedule->work.count;
    bool needed[FS_VARIANTS] = {0};
    for (int64_t index = 0; index < count; index++)
        needed[variant_of(&rows[index], kernel)] |= rows[index].elements > 0;
    for (int variant = 0; variant < FS_VARIANTS; variant++) {
        if (!needed[variant]) continue;
        const int64_t *first_block = (const int64_t *)cursor->device;
        int64_t blocks = 0;
        for (int64_t index = 0; index < count; index++) {
            append(cursor, &blocks, sizeof blocks);
            if (variant_of(&rows[index], kernel) == variant) blocks += chunks_in(rows[index].elements);
        }
        add_launch(schedule, (fs_launch){kernel, variant, (uint32_t)blocks, first_block});
    }
}

static void point_into_workspace(fs_work *work, char *workspace, const fs_device_layout *layout) {
    if (!work->sum_squares) work->sum_squares = (double *)(workspace + layout->sum_squares);
    if (!work->largest) work->largest = (double *)(workspace + layout->largest);
    if (!work->norm) work->norm = (double *)(workspace + layout->norm);
    work->decisions = (fs_device_decision *)(workspace + layout->decisions);
    work->partials = (fs_measure *)(workspace + layout->partials);
    work->rows = (const fs_device_row *)(workspace + layout->rows);
    work->first_chunk = (const int64_t *)(workspace + layout->first_chunk);
}

void fs_plan_launches(const fs_job *job, const fs_request *request, const fs_device_layout *layout,
                      char *image, fs_schedule *schedule) {
    char *workspace = job->context->device->workspace;
    const int64_t count = job->table.count;
    *schedule = (fs_schedule){.work = request->work, .table = workspace + layout->rows};
    schedule->work.count = count;
    point_into_workspace(&schedule->work, workspace, layout);

    fs_device_row *rows = (fs_device_row *)image;
    int64_t *first_chunk = (int64_t *)(image + (layout->first_chunk - layout->rows));
    table_cursor cursor = {image + (layout->routes - layout->rows), workspace + layout->routes};
    first_chunk[0] = 0;
    for (int64_t index = 0; index < count; index++) {
        describe_row(job, request, index, &rows[index], &cursor);
        first_chunk[index + 1] = first_chunk[index] + chunks_in(rows[index].elements);
    }
    for (fs_kernel_id kernel = 0; kernel < FS_KERNEL_COUNT; kernel++) {
        if (!(request->kernels >> kernel & 1)) continue;
        if (fs_takes_chunks(kernel))
            add_chunk_launches(schedule, kernel, rows, &cursor);
        else
            add_launch(schedule,
                       (fs_launch){kernel, .blocks = kernel == FS_COLLECT_KERNEL ? (uint32_t)count : 1});
    }
    schedule->table_bytes = (size_t)(cursor.host - image);
}
