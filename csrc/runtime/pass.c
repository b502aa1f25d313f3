#include "runtime/pass.h"

#include "cpu/kernels.h"
#include "runtime/kernel_table.h"
#include "runtime/validate.h"

static int64_t key_of(const fs_pass *pass) {
    int64_t key = 0;
    for (int i = pass->count - 1; i >= 0; i--)
        key = key << FS_KEY_DIGIT_BITS | (pass->operands[i].tensor ? pass->operands[i].tensor->dtype : 0);
    key = key << FS_KEY_DIGIT_BITS | pass->mode;
    key = key << FS_KEY_DIGIT_BITS | pass->single;
    return (int64_t)pass->program << FS_KEY_PROGRAM_SHIFT | key << FS_KEY_DIGIT_BITS | pass->kind;
}

static fs_kernel *look_up(const fs_kernel_table *table, int64_t key) {
    for (int64_t low = 0, high = table->count; low < high;) {
        const int64_t middle = low + (high - low) / 2;
        if (table->entries[middle].key == key) return table->entries[middle].kernel;
        if (table->entries[middle].key < key)
            low = middle + 1;
        else
            high = middle;
    }
    return NULL;
}

fs_kernel *fs_kernel_of(const fs_job *job, const fs_pass *pass) {
    if (job->host_kernels && job->host_kernels->kinds & 1u << pass->kind)
        return look_up(job->host_kernels, key_of(pass));
    return (pass->single ? job->kernels_f32 : job->kernels_f64)->of_kind[pass->kind];
}

fusestep_status fs_require_kernels(const fs_job *job, fs_pass_fn *pass_of) {
    for (int64_t row = 0; job->host_kernels && row < job->table.count; row++) {
        const fs_pass pass = pass_of(job, row);
        if (pass.count && !fs_kernel_of(job, &pass))
            return fs_fail(job, (fusestep_status)FS_MISSING_KERNEL, "kernels", key_of(&pass));
    }
    return FUSESTEP_OK;
}
