#include "cuda/planner.h"

#include "runtime/layout.h"
#include "runtime/route.h"

static int64_t chunks_in(int64_t elements) { return (elements + FS_BLOCK_CHUNK - 1) / FS_BLOCK_CHUNK; }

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
    CARVE(decisions, count, fs_decision);
    CARVE(partials, chunks, fs_measure);
    CARVE(rows, count, fs_device_row);
    CARVE(first_chunk, count + 1, int64_t);
    CARVE(routes, FS_MAX_OPERANDS * axes, fs_axis);
#undef CARVE
    layout->end = used;
    layout->chunks = chunks;
    return chunks <= INT32_MAX && count <= INT32_MAX;
}

/* The next free route, in the image and on the device. */
typedef struct {
    fs_axis *host;
    const fs_axis *device;
} route_cursor;

static fs_device_tensor describe_tensor(const fusestep_tensor *tensor, const int *order, int axes,
                                        route_cursor *cursor) {
    fs_device_tensor described = {.data = tensor->data, .dtype = tensor->dtype};
    fs_route route;
    fs_find_route(tensor, order, axes, &route);
    if (fs_route_is_dense(&route, tensor)) {
        described.packed =
            (uintptr_t)tensor->data % fs_least(16, FS_PACKET * fs_dtype_bytes(tensor->dtype)) == 0;
        return described;
    }
    described.route = cursor->device;
    described.axes = (uint8_t)route.count;
    for (int axis = 0; axis < route.count; axis++)
        *cursor->host++ = (fs_axis){route.length[axis], route.stride[axis]};
    cursor->device += route.count;
    return described;
}

/* As on the CPU, the walk follows the first column's memory. */
static void describe_tensors(const fs_job *job, int64_t index, fs_device_row *row, route_cursor *cursor) {
    const fusestep_tensor *first = fs_tensor(job, job->table.first_column, index);
    *row = (fs_device_row){.elements = fs_elements(first), .packed = true};
    row->single = row->measures_single = fs_is_single(first);
    int order[FS_MAX_NDIM], axes = row->elements ? fs_memory_order(first, order) : 0;
    for (int column = 0; column < FS_MAX_OPERANDS; column++) {
        const fusestep_tensor *tensor = fs_tensor(job, job->columns[column].rows, index);
        if (!tensor) continue;
        row->tensors[column] = describe_tensor(tensor, order, axes, cursor);
        row->packed &= row->tensors[column].packed;
    }
}

static void add_launch(fs_schedule *schedule, fs_kernel_id kernel, bool single, int64_t blocks) {
    if (blocks > 0)
        schedule->launches[schedule->launch_count++] = (fs_launch){kernel, single, (uint32_t)blocks};
}

static void point_into_workspace(fs_work *work, char *workspace, const fs_device_layout *layout) {
    if (!work->sum_squares) work->sum_squares = (double *)(workspace + layout->sum_squares);
    if (!work->largest) work->largest = (double *)(workspace + layout->largest);
    if (!work->norm) work->norm = (double *)(workspace + layout->norm);
    work->decisions = (fs_decision *)(workspace + layout->decisions);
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
    route_cursor cursor = {(fs_axis *)(image + (layout->routes - layout->rows)),
                           (const fs_axis *)(workspace + layout->routes)};
    bool measured[2] = {0}, written[2] = {0}; /* whether any chunk is, by `single` */
    first_chunk[0] = 0;
    for (int64_t index = 0; index < count; index++) {
        fs_device_row *row = &rows[index];
        describe_tensors(job, index, row, &cursor);
        if (request->describe_row) request->describe_row(job, index, row);
        first_chunk[index + 1] = first_chunk[index] + chunks_in(row->elements);
        if (row->elements) measured[row->measures_single] = written[row->single] = true;
    }
    schedule->table_bytes = (size_t)((char *)cursor.host - image);

    for (fs_kernel_id kernel = 0; kernel < FS_KERNEL_COUNT; kernel++) {
        if (!(request->kernels >> kernel & 1)) continue;
        if (!fs_takes_chunks(kernel)) {
            add_launch(schedule, kernel, false, kernel == FS_COLLECT_KERNEL ? count : 1);
            continue;
        }
        for (int single = 1; single >= 0; single--)
            if ((kernel == FS_MEASURE_KERNEL ? measured : written)[single])
                add_launch(schedule, kernel, single, layout->chunks);
    }
}
