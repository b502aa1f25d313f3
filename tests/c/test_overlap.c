/* Outputs that share a byte with anything are refused, and no others. */
#include <stdlib.h>

#include "support/random.h"
#include "support/refusal.h"

enum { ARENA = 1 << 12, MAX_ROWS = 4, VIEWS = 2 * MAX_ROWS };

/* Casts between views of one arena. View 2 * row is a source, and the next its target. */
typedef struct {
    int64_t rows;
    fusestep_tensor views[VIEWS];
    int64_t shapes[MAX_ROWS][3], strides[VIEWS][3];
} scene;

static unsigned char arena[ARENA];

static int64_t elements_of(const fusestep_tensor *view) {
    int64_t elements = 1;
    for (int axis = 0; axis < view->ndim; axis++) elements *= view->shape[axis];
    return elements;
}

/* The oracle: visits every byte, and notes the views that share one with each view, itself included. */
static void find_sharers(const scene *s, unsigned sharers[VIEWS]) {
    unsigned char users[ARENA] = {0};
    memset(sharers, 0, VIEWS * sizeof *sharers);
    for (int v = 0; v < 2 * s->rows; v++) {
        const fusestep_tensor *view = &s->views[v];
        for (int64_t i = 0; i < elements_of(view); i++) {
            int64_t offset = (unsigned char *)view->data - arena;
            for (int64_t axis = 0, rest = i; axis < view->ndim; rest /= view->shape[axis++])
                offset += rest % view->shape[axis] * view->strides[axis];
            CHECK(offset >= 0 && offset + 8 <= ARENA);
            for (int byte = 0; byte < bytes_of(view->dtype); byte++) {
                sharers[v] |= users[offset + byte];
                users[offset + byte] |= 1u << v;
            }
        }
    }
    for (int v = 0; v < VIEWS; v++)
        for (int earlier = 0; earlier < v; earlier++) sharers[earlier] |= (sharers[v] >> earlier & 1) << v;
}

/* Half of the scenes draw on the strides of one array, as real views do, which makes them interleave. */
static void make_scene(scene *s, uint64_t *seed) {
    const bool related = random_below(seed, 2);
    const int64_t grain = 1 << random_below(seed, 3), pitch = 8 * (2 + random_below(seed, 6));
    const int64_t spread = 16 << random_below(seed, 5), common[] = {pitch, pitch, 2 * pitch, 3 * pitch, 8, 4};
    s->rows = 1 + random_below(seed, MAX_ROWS);
    for (int v = 0; v < 2 * s->rows; v++) {
        int32_t dtype = F32 + (int32_t)random_below(seed, 4);
        int32_t ndim = v % 2 ? s->views[v - 1].ndim : (int32_t)random_below(seed, 4);
        for (int axis = 0; axis < ndim; axis++) {
            if (v % 2 == 0) s->shapes[v / 2][axis] = random_below(seed, 30) ? 1 + random_below(seed, 4) : 0;
            int64_t stride = related ? common[random_below(seed, LENGTH_OF(common))]
                                     : random_below(seed, 120) / grain * grain;
            s->strides[v][axis] = random_below(seed, 4) ? stride : -stride;
        }
        unsigned char *data = arena + ARENA / 2 + random_below(seed, spread) / grain * grain;
        s->views[v] =
            (fusestep_tensor){sizeof *s->views, dtype, data, s->shapes[v / 2], s->strides[v], .ndim = ndim};
    }
}

/* `views` holds each row's source, then its target. */
static fusestep_status check_casts(const fusestep_tensor *views, int64_t rows, fusestep_fault *fault) {
    fusestep_cast_args args = {sizeof args, .count = rows, 2 * sizeof *views, views, views + 1};
    size_t bytes = fusestep_workspace_bytes(views, rows, args.stride);
    fusestep_context context = {sizeof context, .workspace = malloc(bytes), bytes, fault,
                                .flags = FUSESTEP_CHECK_ONLY};
    fusestep_status status = fusestep_cast(&args, &context);
    free(context.workspace);
    return status;
}

TEST(overlap_is_judged_as_by_visiting_every_byte) {
    enum { SCENES = 100000 };
    int refusals = 0;
    for (uint64_t trial = 0, seed = 1; trial < SCENES; trial++) {
        scene s;
        unsigned sharers[VIEWS], shared_outputs = 0;
        make_scene(&s, &seed);
        find_sharers(&s, sharers);
        for (int target = 1; target < VIEWS; target += 2) shared_outputs |= sharers[target];
        fusestep_fault fault = {.size = sizeof fault};
        fusestep_status status = check_casts(s.views, s.rows, &fault);
        CHECK_THAT(status == (shared_outputs ? FUSESTEP_OVERLAP : FUSESTEP_OK), "scene %lu gets status %d",
                   trial, status);
        if (status == FUSESTEP_OK) continue;
        int64_t other = 2 * fault.other_index + same_name(fault.other_field, "targets");
        CHECK_THAT(same_name(fault.field, "targets") && sharers[2 * fault.index + 1] >> other & 1,
                   "scene %lu blames the wrong pair", trial);
        refusals++;
    }
    CHECK_THAT(refusals > SCENES / 10 && refusals < SCENES - SCENES / 10, "the scenes are one-sided: %d",
               refusals);
}

/* Comparing these in pairs would take 10^10 steps. */
TEST(the_columns_of_one_matrix_do_not_overlap) {
    const int64_t columns = 100000, height = 3, pitch = 2 * columns * sizeof(float);
    float *matrix = allocate(height, pitch);
    fusestep_tensor *views = allocate(2 * columns, sizeof *views);
    for (int64_t i = 0; i < 2 * columns; i++) {
        int64_t shuffled = i * 7919 % (2 * columns);
        views[i] = (fusestep_tensor){sizeof *views, F32, matrix + shuffled, &height, &pitch, .ndim = 1};
    }
    fusestep_fault fault = {.size = sizeof fault};
    CHECK_OK(check_casts(views, columns, &fault));
    views[2 * 777].data = views[2 * 54321 + 1].data;
    CHECK_EQUAL(check_casts(views, columns, &fault), FUSESTEP_OVERLAP);
    CHECK(fault.index == 54321 && fault.other_index == 777 && same_name(fault.other_field, "sources"));
    free(views);
    free(matrix);
}

TEST(no_two_operands_of_a_step_may_share_memory) {
    for (int a = 0; a < COLUMNS; a++)
        for (int b = 0; b < COLUMNS; b++) {
            table *t = TABLE(full_recipe(ADAMW), ORDINARY, 8, 8);
            t->tensors[a][1].data = t->tensors[b][0].data;
            uint64_t before = table_hash(t);
            CHECK_EQUAL(run(t), FUSESTEP_OVERLAP);
            CHECK(t->fault.index + t->fault.other_index == 1 && table_hash(t) == before);
            table_free(t);
        }
}

/* With many axes of unrelated strides the question is a subset sum. No memory is touched. */
TEST(strides_too_intricate_to_judge_are_refused) {
    enum { AXES = 36 };
    int64_t lengths[AXES], none[AXES] = {0}, strides[AXES];
    uint64_t seed = 1;
    for (int axis = 0; axis < AXES; axis++) {
        lengths[axis] = 2;
        strides[axis] = (INT64_C(1) << 52) + random_below(&seed, INT64_C(1) << 52);
    }
    const fusestep_tensor views[] = {{sizeof *views, F16, arena, lengths, none, .ndim = AXES},
                                     {sizeof *views, F16, arena + 2, lengths, strides, .ndim = AXES}};
    fusestep_fault fault = {.size = sizeof fault};
    CHECK_EQUAL(check_casts(views, 1, &fault), FUSESTEP_MAY_OVERLAP);
    CHECK(same_name(fault.field, "targets") && same_name(fault.other_field, "targets") && fault.index == 0);
}
