/* What tests can do to the emulated device, beyond fusestep.h. It has two ordinals. */
#pragma once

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

/* Of a device's compute capability. */
FUSESTEP_API void emulator_set_major(int ordinal, int major);

/* The one that was current at the last launch, and the one that is now. */
FUSESTEP_API int emulator_launch_ordinal(void);
FUSESTEP_API int emulator_current_ordinal(void);

#ifdef __cplusplus
}
#endif
