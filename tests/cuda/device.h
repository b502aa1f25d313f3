/* Runs the C tests' tables through the emulated CUDA library, which is loaded beside the CPU's. */
#pragma once

#include "emulator/controls.h"
#include "support/table.h"

void *emulated_symbol(const char *name);

/* EMULATED(fusestep_norm)(...) calls that library's function. */
#define EMULATED(name) ((__typeof__(name) *)emulated_symbol(#name))

/* Of exactly the size that the library asks for, and dirty. Free `workspace` when the stream is done. */
fusestep_device device_for(const table *t);

/* Queues the table's call. `phases` matters only to a step. */
fusestep_status queue(table *t, const fusestep_device *device, uint32_t phases);

/* Queues it, and waits. */
fusestep_status run_on_device(table *t, uint32_t device_flags);
