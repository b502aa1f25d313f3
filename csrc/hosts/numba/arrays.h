/* Private to the Python package: what the functions of `fusestep.numba` call from a user's compiled code.
 * They take whole dense arrays and run on the calling thread, which spares them a table, a plan and a
 * workspace. Those would take several times as long as the update of a short array.
 *
 * Numba caches a user's function across upgrades of fusestep. So if a signature or a refusal's number
 * changes, raise VERSION in python/fusestep/numba/_calls.py. */
#pragma once

#include "fusestep.h"

typedef enum {
    FS_NUMBA_OK,
    FS_NUMBA_BAD_ISA,
    FS_NUMBA_BAD_STEP,
    FS_NUMBA_BAD_LR,
    FS_NUMBA_BAD_BETAS,
    FS_NUMBA_BAD_EPS,
    FS_NUMBA_BAD_WEIGHT_DECAY,
    FS_NUMBA_BAD_GRAD_MULTIPLIER,
    FS_NUMBA_BAD_SCALE,
    FS_NUMBA_GRAD_OVERLAPS,
    FS_NUMBA_M_OVERLAPS,
    FS_NUMBA_V_OVERLAPS,
    FS_NUMBA_V_MAX_OVERLAPS
} fs_numba_refusal;

/* Every argument has 64 bits. `v_max` is NULL without AMSGrad. */
FUSESTEP_API fs_numba_refusal fs_numba_adamw_update(int64_t elements, int64_t dtype, int64_t grad_dtype,
                                                    void *param, void *grad, void *m, void *v, void *v_max,
                                                    int64_t step, int64_t keras_eps, double lr, double beta1,
                                                    double beta2, double eps, double weight_decay,
                                                    double grad_multiplier);

FUSESTEP_API fs_numba_refusal fs_numba_sum_squares(int64_t elements, int64_t dtype, void *x,
                                                   double *sum_squares);

FUSESTEP_API fs_numba_refusal fs_numba_accumulate(int64_t elements, int64_t dtype, int64_t grad_dtype,
                                                  void *total, void *grad, int64_t overwrite, double scale,
                                                  double *sum_squares);
