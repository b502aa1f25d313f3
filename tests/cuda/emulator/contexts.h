/* What the emulated runtime needs to know of contexts. */
#pragma once

#include "cuda.h"

struct emulated_context {
    int ordinal;
    unsigned long long id; /* 0 until it is started */
};

/* The calling thread's context. As in CUDA's runtime, a thread that has none starts device 0's. */
CUcontext current_context();

CUcontext context_of(cudaStream_t stream);

/* Whether the context with this id has not been reset since. */
bool is_alive(unsigned long long id);
