/* What each call refuses, on any device. These make the plan, and read no scalar through a pointer. */
#pragma once

#include "runtime/job.h"

/* fs_enter for fusestep_accumulate, whose arguments had fewer fields in the first release. */
fusestep_status fs_enter_accumulate(const fusestep_accumulate_args *args, const fusestep_context *context,
                                    fs_body *body);

/* Admits a gradient whose slices belong, by sorted `indices`, to those of its row's first tensor. */
fusestep_status fs_admit_sparse_grad(fs_job *job, int column, int64_t row, const int64_t *indices);

fusestep_status fs_check_norm(fs_job *job);
fusestep_status fs_check_accumulate(fs_job *job);
fusestep_status fs_check_accumulate_scale(const fs_job *job, double scale);
fusestep_status fs_check_clip(fs_job *job);
fusestep_status fs_check_scale(fs_job *job);
fusestep_status fs_check_cast(fs_job *job);

/* After fs_check_cast: whether the row reads or writes an 8-bit moment or master. */
bool fs_cast_is_compact(const fs_job *job, int64_t row);
