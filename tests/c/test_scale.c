/* fusestep_scale, which shares its checks and kernel with fusestep_clip. */
#include <stdlib.h>

#include "fusestep.h"
#include "support/harness.h"

static fusestep_status scale(const fusestep_tensor *tensors, int64_t count, const double *factor) {
    fusestep_scale_args args = {
        .size = sizeof args, .count = count, .stride = sizeof *tensors, .tensors = tensors, .factor = factor};
    fusestep_context context = {.size = sizeof context};
    context.workspace_bytes = fusestep_workspace_bytes(tensors, count, sizeof *tensors);
    context.workspace = malloc(context.workspace_bytes);
    fusestep_status status = fusestep_scale(&args, &context);
    free(context.workspace);
    return status;
}

TEST(scaling_keeps_a_factor_that_float32_would_lose) {
    float singles[] = {0x1p100f, -0x1.8p120f};
    double doubles[] = {1, -3};
    const int64_t shape[] = {2};
    const double factor = 0x1.4p-160;
    const fusestep_tensor tensors[] = {{sizeof *tensors, FUSESTEP_FLOAT32, singles, shape, NULL, 1, 0},
                                       {sizeof *tensors, FUSESTEP_FLOAT64, doubles, shape, NULL, 1, 0}};
    CHECK_OK(scale(tensors, 2, &factor));
    CHECK(singles[0] == 0x1p100 * factor && singles[1] == -0x1.8p120 * factor);
    CHECK(doubles[0] == factor && doubles[1] == -3 * factor);
}

TEST(scaling_refuses_a_missing_factor_and_a_tensor_listed_twice) {
    float x = 3;
    const double factor = 2;
    const fusestep_tensor tensor = {.size = sizeof tensor, .dtype = FUSESTEP_FLOAT32, .data = &x},
                          twice[] = {tensor, tensor};
    CHECK_EQUAL(scale(twice, 1, NULL), FUSESTEP_BAD_VALUE);
    CHECK_EQUAL(scale(twice, 2, &factor), FUSESTEP_OVERLAP);
    CHECK(x == 3);
}
