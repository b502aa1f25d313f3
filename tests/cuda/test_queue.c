/* How work reaches the device: streams, graphs, phases and errors. */
#include <math.h>
#include <stdlib.h>

#include "device.h"
#include "support/refusal.h"

#define STREAM ((void *)7)

static table *small_step(void) {
    return TABLE(adamw_recipe(F32, F32, 0, FUSESTEP_CLIP_GLOBAL_NORM, 0), DYADIC, 40, 9);
}

enum { BUFFERS_AT_ONCE = 16 };

static int64_t pinnings(void) { return EMULATED(emulator_calls)("cudaHostAlloc"); }

static void finish(table *actual, table *expected, fusestep_device device) {
    EMULATED(emulator_wait)(device.stream);
    check_same(actual, expected);
    free(device.workspace);
    table_free(actual);
    table_free(expected);
}

TEST(queued_steps_keep_their_own_tables_and_rates_and_seldom_pin_memory) {
    table *actual = small_step(), *expected = small_step();
    fusestep_device device = device_for(actual);
    device.stream = STREAM, device.flags = FUSESTEP_HOST_RATES;
    for (int round = 0; round < 2; round++) {
        const uint64_t before = table_hash(actual);
        for (int step = 1; step <= BUFFERS_AT_ONCE + 1; step++) {
            actual->lr = expected->lr = 0.01 * step;
            CHECK_OK(queue(actual, &device, FUSESTEP_STEP));
            CHECK_OK(run(expected));
            CHECK_EQUAL(pinnings(), round == 0 && step <= BUFFERS_AT_ONCE ? 1 : 2);
        }
        EMULATED(emulator_wait)(NULL);
        CHECK_THAT(table_hash(actual) == before, "a step ran before its stream did");
        EMULATED(emulator_wait)(STREAM);
    }
    finish(actual, expected, device);
}

TEST(a_graph_replays_with_a_changing_rate_and_owns_its_table) {
    table *actual = small_step(), *expected = small_step(), *other = TABLE(full_recipe(NORM), ORDINARY, 5);
    fusestep_device device = device_for(actual);
    device.stream = STREAM;
    EMULATED(emulator_begin_capture)(STREAM);
    CHECK_OK(queue(actual, &device, FUSESTEP_STEP));
    CHECK_OK(run_on_device(other, 0));
    void *graph = EMULATED(emulator_end_capture)(STREAM);
    const double rates[] = {1e-3, 0, 5e-4};
    for (int i = 0; i < LENGTH_OF(rates); i++) {
        CHECK_OK(run_on_device(other, 0));
        actual->lr = expected->lr = rates[i];
        EMULATED(emulator_replay)(graph, STREAM);
        EMULATED(emulator_wait)(STREAM);
        CHECK_OK(run(expected));
    }
    CHECK_EQUAL(actual->steps[0], 3);

    EMULATED(emulator_destroy_graph)(graph);
    for (int i = 0; i < BUFFERS_AT_ONCE; i++) CHECK(!queue(actual, &device, FUSESTEP_STEP) && !run(expected));
    CHECK_THAT(pinnings() == 1, "the graph kept its buffer");
    finish(actual, expected, device);
    table_free(other);
}

TEST(phases_run_one_call_at_a_time_and_in_order) {
    table *actual = small_step(), *expected = small_step();
    fusestep_device device = device_for(actual);
    CHECK_OK(queue(actual, &device, FUSESTEP_PLAN));
    CHECK_REFUSED(actual, queue(actual, &device, FUSESTEP_DECIDE), FUSESTEP_BAD_PHASE, "phases", -1);
    CHECK_REFUSED(actual, queue(actual, &device, FUSESTEP_COLLECT), FUSESTEP_BAD_PHASE, "phases", -1);
    CHECK_OK(queue(actual, &device, FUSESTEP_MEASURE));
    CHECK_OK(queue(actual, &device, FUSESTEP_DECIDE));
    CHECK_OK(queue(actual, &device, FUSESTEP_APPLY));
    CHECK_REFUSED(actual, queue(actual, &device, FUSESTEP_APPLY), FUSESTEP_BAD_PHASE, "phases", -1);
    CHECK_OK(run(expected));
    finish(actual, expected, device);
}

TEST(a_call_runs_on_its_device_and_starts_no_context_on_another) {
    table *actual = small_step(), *expected = small_step();
    fusestep_device device = device_for(actual);
    device.ordinal = 2;
    CHECK_EQUAL(queue(actual, &device, FUSESTEP_STEP), FUSESTEP_NO_DEVICE);
    device.ordinal = 1;
    CHECK(!queue(actual, &device, FUSESTEP_STEP) && !run(expected));
    CHECK(EMULATED(emulator_launch_ordinal)() == 1 && EMULATED(emulator_current_ordinal)() == -1);
    CHECK(!EMULATED(emulator_has_started)(0));
    finish(actual, expected, device);
}

TEST(a_call_runs_in_its_stream_s_context_and_with_that_context_s_events) {
    table *actual = small_step(), *expected = small_step();
    fusestep_device device = device_for(actual);
    EMULATED(emulator_place_stream)(STREAM, 0, true);
    for (int step = 0; step < 4; step++) {
        device.stream = step % 2 ? STREAM : NULL;
        CHECK(!queue(actual, &device, FUSESTEP_STEP) && !run(expected));
        EMULATED(emulator_wait)(device.stream);
    }
    EMULATED(emulator_place_stream)(STREAM, 1, false);
    CHECK_REFUSED(actual, queue(actual, &device, FUSESTEP_STEP), FUSESTEP_BAD_VALUE, "device.stream", -1);
    CHECK_EQUAL(EMULATED(emulator_current_ordinal)(), -1);
    finish(actual, expected, device);
}

TEST(buffers_and_events_are_not_used_after_their_device_was_reset) {
    table *actual = small_step(), *expected = small_step();
    CHECK(!run_on_device(actual, 0) && !run(expected));
    EMULATED(emulator_reset_device)(0);
    fusestep_device device = device_for(actual);
    CHECK(!queue(actual, &device, FUSESTEP_STEP) && !run(expected));
    CHECK_EQUAL(pinnings(), 2);
    finish(actual, expected, device);
}

TEST(a_failed_cuda_call_is_named_and_the_next_call_works) {
    const char *const calls[] = {"cudaStreamGetCaptureInfo", "cudaHostAlloc",   "cudaEventCreateWithFlags",
                                 "cudaMemcpyAsync",          "cudaEventRecord", "cudaLaunchKernel"};
    table *actual = small_step(), *expected = small_step();
    for (int i = 0; i < LENGTH_OF(calls); i++) {
        EMULATED(emulator_fail)(calls[i]);
        CHECK_EQUAL(run_on_device(actual, 0), FUSESTEP_DEVICE_FAILED);
        CHECK(same_name(actual->fault.field, calls[i]) && actual->fault.other_field);
    }
    fusestep_device device = device_for(actual);
    CHECK(!queue(actual, &device, FUSESTEP_STEP) && !run(expected));
    finish(actual, expected, device);
}

TEST(a_step_whose_last_kernel_does_not_load_counts_nothing) {
    table *t = small_step();
    const uint64_t before = table_hash(t);
    EMULATED(emulator_set_room_for_kernels)(3);
    CHECK_EQUAL(run_on_device(t, 0), FUSESTEP_DEVICE_FAILED);
    CHECK(table_hash(t) == before && t->steps[0] == 0 && t->result.steps == 0);
    EMULATED(emulator_set_room_for_kernels)(4);
    CHECK(!run_on_device(t, 0) && t->steps[0] == 1);
    table_free(t);
}

TEST(there_is_no_device_unless_one_is_new_enough) {
    int32_t count;
    EMULATED(emulator_set_capability)(0, 70);
    EMULATED(emulator_set_capability)(1, 75);
    CHECK(!EMULATED(fusestep_device_count)(&count, NULL) && count == 2);
    EMULATED(emulator_set_capability)(1, 72);
    CHECK_EQUAL(EMULATED(fusestep_device_count)(&count, NULL), FUSESTEP_NO_DEVICE);
}

/* On the host the mistake is refused. On the device it skips the step, and the result says why. */
#define CHECK_BAD_SCALAR(mistake, on_host, field, index, late_fault)                                         \
    do {                                                                                                     \
        table *t = small_step(), *untouched = small_step();                                                  \
        mistake;                                                                                             \
        if (on_host) CHECK_REFUSED(t, run_on_device(t, on_host), FUSESTEP_BAD_VALUE, field, index);          \
        CHECK_OK(run_on_device(t, 0));                                                                       \
        CHECK(t->result.skipped == late_fault && t->result.skipped_steps == 1 && t->steps[0] == 0);          \
        for (int row = 0; row < t->count; row++) check_same_row(t, untouched, row);                          \
        table_free(t);                                                                                       \
        table_free(untouched);                                                                               \
    } while (0)

TEST(a_bad_scalar_never_reaches_the_weights) {
    const double negative = -1;
    CHECK_BAD_SCALAR(t->lr = NAN, FUSESTEP_HOST_RATES, "lr", 0, FUSESTEP_BAD_LR);
    CHECK_BAD_SCALAR(t->lr = -1, FUSESTEP_HOST_RATES, "lr", 0, FUSESTEP_BAD_LR);
    CHECK_BAD_SCALAR(t->multiplier = 1e39, FUSESTEP_HOST_MULTIPLIER, "grad_multiplier", -1,
                     FUSESTEP_BAD_MULTIPLIER);
    CHECK_BAD_SCALAR(t->args.adamw.known_norm = &negative, FUSESTEP_HOST_KNOWN_NORM, "known_norm", -1,
                     FUSESTEP_BAD_KNOWN_NORM);
    CHECK_BAD_SCALAR(t->steps[1] = -1, FUSESTEP_HOST_STEPS, "steps", 1, FUSESTEP_BAD_STEPS);
}

TEST(mistakes_are_refused_before_anything_is_queued) {
    table *t = small_step();
    fusestep_device device = device_for(t), small = device;
    small.workspace_bytes--;
    CHECK_REFUSED(t, queue(t, NULL, FUSESTEP_STEP), FUSESTEP_BAD_STRUCT, "device", -1);
    CHECK_REFUSED(t, queue(t, &small, FUSESTEP_STEP), FUSESTEP_SMALL_WORKSPACE, "device.workspace_bytes", -1);
    t->context.device = &device;
    CHECK_REFUSED(t, run(t), FUSESTEP_BAD_VALUE, "device", -1);
    CHECK_REFUSED(t, EMULATED(fusestep_adamw_chunks)(&t->args.adamw, FUSESTEP_APPLY, 0, 1, &t->context),
                  FUSESTEP_BAD_VALUE, "device", -1);
    t->context.flags = FUSESTEP_CHECK_ONLY;
    CHECK_OK(queue(t, &device, FUSESTEP_STEP));
    t->context.flags = 0;
    t->tensors[V][1] = t->tensors[M][1];
    CHECK_EQUAL(queue(t, &device, FUSESTEP_STEP), FUSESTEP_OVERLAP);
    t->args.adamw.grad_indices = (const int64_t *[]){NULL, NULL};
    CHECK_REFUSED(t, queue(t, &device, FUSESTEP_STEP), FUSESTEP_BAD_VALUE, "grad_indices", -1);
    CHECK_EQUAL(EMULATED(emulator_calls)("cudaMemcpyAsync") + EMULATED(emulator_calls)("cudaLaunchKernel"),
                0);
    free(device.workspace);
    table_free(t);
}
