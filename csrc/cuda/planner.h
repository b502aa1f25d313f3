/* The launch planner: turns a checked job into a table for the device and a list of launches.
 * It makes no CUDA call. */
#pragma once

#include "cuda/work.h"

/* Fills in what a call knows of a row beyond its tensors. */
typedef void fs_row_fn(const fs_job *job, int64_t index, fs_device_row *row);

typedef struct {
    fs_work work;
    uint32_t kernels;                                     /* FS_KERNEL bits */
    fs_row_fn *describe_row;                              /* optional */
    bool (*is_compact)(const fs_job *job, int64_t index); /* optional: such a row is walked in C order */
} fs_request;

/* The device's workspace: scratch, then the table. Routes and lists of first thread blocks follow each other
 * from `routes` on, as far as they are needed. */
typedef struct {
    size_t sum_squares, largest, norm, decisions, partials, rows, first_chunk, routes, end; /* offsets */
} fs_device_layout;

/* A step's: two to measure, collect, decide, and each variant of the update. */
enum { FS_MAX_LAUNCHES = 4 + FS_VARIANTS };

typedef struct {
    fs_kernel_id kernel;
    int variant;
    uint32_t blocks;
    const int64_t *first_block;
} fs_launch;

typedef struct {
    fs_work work;
    char *table; /* where on the device the image goes */
    size_t table_bytes;
    int launch_count;
    fs_launch launches[FS_MAX_LAUNCHES];
} fs_schedule;

/* From the shapes of a checked first column. False if a grid would be too large. */
bool fs_lay_out_device(const fusestep_tensor *tensors, int64_t count, size_t stride,
                       fs_device_layout *layout);

static inline size_t fs_image_bytes(const fs_device_layout *layout) { return layout->end - layout->rows; }

/* Writes the table of job->columns into `image`, in host memory. */
void fs_plan_launches(const fs_job *job, const fs_request *request, const fs_device_layout *layout,
                      char *image, fs_schedule *schedule);
