/* Puts a call's work on its stream. */
#pragma once

#include "cuda/planner.h"

/* After the checks of the table: checks the device's workspace and then, unless that is all the context asks
 * for, queues one copy and the request's kernels. */
fusestep_status fs_submit(const fs_job *job, const fs_request *request);

/* A scalar argument, which is `absent` if NULL, and is read now if the device's flags have `on_host`. */
static inline fs_scalar fs_scalar_at(const fs_job *job, const double *address, uint32_t on_host,
                                     double absent) {
    if (!address) return (fs_scalar){NULL, absent};
    return job->context->device->flags & on_host ? (fs_scalar){NULL, *address} : (fs_scalar){address, absent};
}
