/* What tests can do to the emulated device, beyond fusestep.h. It has two ordinals. */
#pragma once

#include <stdbool.h>

#include "fusestep_cuda.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Runs all that is queued on the stream. */
FUSESTEP_API void emulator_wait(void *stream);

/* Queues a framework's own work. */
FUSESTEP_API void emulator_queue(void (*operation)(void), void *stream);

FUSESTEP_API void emulator_begin_capture(void *stream);
FUSESTEP_API void *emulator_end_capture(void *stream);
FUSESTEP_API void emulator_replay(void *graph, void *stream);
FUSESTEP_API void emulator_destroy_graph(void *graph);

/* How often the runtime's function of this name has been called. */
FUSESTEP_API int64_t emulator_calls(const char *function);

/* Makes its next call fail. */
FUSESTEP_API void emulator_fail(const char *function);

/* Loading any more than this fails for lack of memory. */
FUSESTEP_API void emulator_set_room_for_kernels(size_t count);

/* A device's compute capability, as 75 for sm_75. */
FUSESTEP_API void emulator_set_capability(int ordinal, int capability);

/* Streams belong to device 0's primary context until this moves them. */
FUSESTEP_API void emulator_place_stream(void *stream, int ordinal, bool in_a_new_context);

/* What cudaDeviceReset and then an allocation do: the events and pinned memory of the old context are gone.
 */
FUSESTEP_API void emulator_reset_device(int ordinal);

/* Whether the device's primary context exists. */
FUSESTEP_API bool emulator_has_started(int ordinal);

/* The device of the last launch, and that of the thread's current context, or -1 if it has none. */
FUSESTEP_API int emulator_launch_ordinal(void);
FUSESTEP_API int emulator_current_ordinal(void);

#ifdef __cplusplus
}
#endif
