/* The launch planner alone. It never follows a data pointer, so its tensors need no memory. */
#include <stdlib.h>

#include "cuda/planner.h"
#include "support/harness.h"

#define STEP_KERNELS (FS_KERNEL(MEASURE) | FS_KERNEL(COLLECT) | FS_KERNEL(DECIDE) | FS_KERNEL(UPDATE))

typedef struct {
    fs_device_layout layout;
    fs_schedule schedule;
    char *image, *workspace;
} plan;

/* The image's copy of what a device pointer leads to. */
#define IN_IMAGE(p, pointer)                                                                                 \
    ((__typeof__(pointer))((p).image + ((const char *)(pointer) - (p).schedule.table)))

static plan plan_for(const fusestep_tensor *first, const fusestep_tensor *second, int64_t count) {
    plan p;
    CHECK(fs_lay_out_device(first, count, sizeof *first, &p.layout));
    p.image = allocate(1, fs_image_bytes(&p.layout));
    p.workspace = allocate(1, p.layout.end);
    const fusestep_device device = {.workspace = p.workspace};
    const fusestep_context context = {.device = &device};
    const fs_job job = {.table = {.count = count, .stride = sizeof *first, .first_column = first},
                        .context = &context,
                        .columns = {{"first", first}, {"second", second}}};
    fs_plan_launches(&job, &(fs_request){.kernels = STEP_KERNELS}, &p.layout, p.image, &p.schedule);
    CHECK(p.schedule.table_bytes <= fs_image_bytes(&p.layout));
    return p;
}

static void plan_free(plan p) {
    free(p.image);
    free(p.workspace);
}

static fusestep_tensor vector(int32_t dtype, uintptr_t address, const int64_t *length) {
    return (fusestep_tensor){sizeof(fusestep_tensor), dtype, (void *)address, length, .ndim = 1};
}

TEST(launches_do_not_grow_with_the_number_of_tensors) {
    enum { MANY = 100000 };
    const int64_t length = 64;
    fusestep_tensor *tensors = allocate(MANY, sizeof *tensors);
    for (int i = 0; i < MANY; i++) tensors[i] = vector(i ? FUSESTEP_FLOAT32 : FUSESTEP_FLOAT64, 256, &length);
    const struct {
        int first, count, launches;
    } cases[] = {{0, 0, 1}, {1, 1, 4}, {1, MANY - 1, 4}, {0, 2, 6}, {0, MANY, 6}};
    for (int i = 0; i < LENGTH_OF(cases); i++) {
        plan p = plan_for(tensors + cases[i].first, NULL, cases[i].count);
        CHECK_EQUAL(p.schedule.launch_count, cases[i].launches);
        plan_free(p);
    }
    free(tensors);
}

TEST(chunks_cover_empty_tensors_and_those_past_four_billion_elements) {
    const int64_t lengths[] = {0, (INT64_C(1) << 32) + 1, 0, FS_DEVICE_CHUNK, 1, 0};
    fusestep_tensor tensors[LENGTH_OF(lengths)];
    for (int i = 0; i < LENGTH_OF(lengths); i++) tensors[i] = vector(FUSESTEP_BFLOAT16, 256, &lengths[i]);
    plan p = plan_for(tensors, NULL, LENGTH_OF(lengths));
    const int64_t *first_chunk = IN_IMAGE(p, p.schedule.work.first_chunk);
    for (int i = 0; i < LENGTH_OF(lengths); i++) {
        int64_t covered = (first_chunk[i + 1] - first_chunk[i]) * FS_DEVICE_CHUNK;
        CHECK(covered >= lengths[i] && covered < lengths[i] + FS_DEVICE_CHUNK);
        CHECK_EQUAL(IN_IMAGE(p, p.schedule.work.rows)[i].elements, lengths[i]);
    }
    const fs_launch *last = &p.schedule.launches[p.schedule.launch_count - 1];
    CHECK(last->kernel == FS_UPDATE_KERNEL && last->blocks == first_chunk[LENGTH_OF(lengths)]);
    plan_free(p);
}

TEST(a_table_too_large_for_a_grid_is_refused) {
    const int64_t length = (INT64_C(1) << 31) * FS_DEVICE_CHUNK;
    const fusestep_tensor tensor = vector(FUSESTEP_FLOAT32, 256, &length);
    CHECK(!fs_lay_out_device(&tensor, 1, sizeof tensor, &(fs_device_layout){0}));
}

TEST(only_dense_and_aligned_tensors_move_by_packets) {
    const int64_t length = 8;
    const fusestep_tensor tensors[] = {
        vector(FUSESTEP_FLOAT32, 272, &length),  vector(FUSESTEP_FLOAT32, 264, &length),
        vector(FUSESTEP_BFLOAT16, 264, &length), vector(FUSESTEP_BFLOAT16, 260, &length),
        vector(FUSESTEP_FLOAT64, 272, &length),  vector(FUSESTEP_FLOAT64, 264, &length),
    };
    plan p = plan_for(tensors, NULL, LENGTH_OF(tensors));
    for (int i = 0; i < LENGTH_OF(tensors); i++)
        CHECK_EQUAL(IN_IMAGE(p, p.schedule.work.rows)[i].packed, i % 2 == 0);
    plan_free(p);
}

TEST(the_walk_follows_the_first_tensor_s_memory) {
    const int64_t shape[] = {3, 5};
    const fusestep_tensor transposed = {sizeof transposed,  FUSESTEP_FLOAT32, (void *)256, shape,
                                        (int64_t[]){4, 12}, .ndim = 2};
    const fusestep_tensor dense = {sizeof dense, FUSESTEP_FLOAT32, (void *)512, shape, .ndim = 2};
    plan p = plan_for(&transposed, &dense, 1);
    const fs_device_tensor *tensors = IN_IMAGE(p, p.schedule.work.rows)->tensors;
    CHECK(tensors[0].packed && !tensors[1].packed && tensors[1].axes == 2);
    const fs_axis *route = IN_IMAGE(p, tensors[1].route);
    CHECK(route[0].length == 3 && route[0].stride == 20 && route[1].length == 5 && route[1].stride == 4);
    plan_free(p);
}
