/* Refuses a call whose thread has too little stack for the kernels' staging buffers. */
#pragma once

#include "runtime/job.h"

fusestep_status fs_check_stack(const fs_job *job);
