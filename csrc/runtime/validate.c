#include "runtime/validate.h"

#include <string.h>

#include "runtime/layout.h"
#include "runtime/overlap.h"

/* Far past any address space, and small enough that sums of a few extents cannot overflow. */
#define MAX_BYTES (INT64_C(1) << 59)

/* A struct that has grown since a release is copied into its present size before this check, as
 * fs_enter_accumulate does. */
fusestep_status fs_check_struct(const fs_job *job, const void *sized, size_t known_size, const char *field,
                                int64_t index) {
    uint32_t size = 0;
    if (sized) memcpy(&size, sized, sizeof size);
    if (size < known_size) return fs_fail(job, FUSESTEP_BAD_STRUCT, field, index);
    for (size_t byte = known_size; byte < size; byte++)
        if (((const char *)sized)[byte]) return fs_fail(job, FUSESTEP_UNKNOWN_FIELD, field, index);
    return FUSESTEP_OK;
}

fusestep_status fs_check_row(const fs_job *job, const void *sized, size_t known_size, size_t stride,
                             const char *field, int64_t row) {
    uint32_t size;
    memcpy(&size, sized, sizeof size);
    if (size == known_size) return FUSESTEP_OK;
    return size > stride ? fs_fail(job, FUSESTEP_BAD_STRUCT, field, row)
                         : fs_check_struct(job, sized, known_size, field, row);
}

fusestep_status fs_check_stride(const fs_job *job, size_t stride, size_t row_size, int64_t count,
                                const char *field) {
    int64_t last_offset;
    bool reachable = !__builtin_mul_overflow(count - 1, stride, &last_offset) && last_offset <= MAX_BYTES;
    bool fits = count == 0 || (stride >= row_size && stride % 8 == 0 && reachable);
    return fits ? FUSESTEP_OK : fs_fail(job, FUSESTEP_BAD_STRUCT, field, -1);
}

fusestep_status fs_check_shape(const fs_job *job, const fusestep_tensor *tensor, const char *field,
                               int64_t row, int64_t *elements) {
    FS_TRY(fs_check_row(job, tensor, sizeof *tensor, job->table.stride, field, row));
    bool valid = tensor->ndim >= 0 && tensor->ndim <= FS_MAX_NDIM && (tensor->shape || tensor->ndim == 0);
    bool empty = false, huge = false;
    *elements = 1;
    for (int axis = 0; valid && axis < tensor->ndim; axis++) {
        valid = tensor->shape[axis] >= 0;
        empty |= tensor->shape[axis] == 0;
        huge |= __builtin_mul_overflow(*elements, tensor->shape[axis], elements) || *elements > MAX_BYTES / 8;
    }
    return valid && (empty || !huge) ? FUSESTEP_OK : fs_fail(job, FUSESTEP_BAD_LAYOUT, field, row);
}

enum { ANY_SHAPE = -1 };

static bool same_shape(const fusestep_tensor *a, const fusestep_tensor *b, int first_axis) {
    if (first_axis == ANY_SHAPE) return true;
    if (a->ndim != b->ndim || a->ndim < first_axis) return false;
    for (int axis = first_axis; axis < a->ndim; axis++)
        if (a->shape[axis] != b->shape[axis]) return false;
    return true;
}

static bool find_extent(const fusestep_tensor *tensor, int64_t elements, fs_extent *extent) {
    int64_t item = fs_dtype_bytes(tensor->dtype), below = 0, above = tensor->strides ? item : item * elements;
    for (int axis = 0; tensor->strides && axis < tensor->ndim; axis++) {
        int64_t reach;
        if (__builtin_mul_overflow(tensor->strides[axis], tensor->shape[axis] - 1, &reach)) return false;
        if (reach > MAX_BYTES - above || reach < below - MAX_BYTES) return false;
        if (reach < 0)
            below -= reach;
        else
            above += reach;
    }
    uintptr_t start = (uintptr_t)tensor->data;
    extent->low = start - (uintptr_t)below;
    extent->high = start + (uintptr_t)above;
    return start > (uintptr_t)below && extent->high > start;
}

static fusestep_status fail_with_other(const fs_job *job, fusestep_status status, int column, int64_t row,
                                       int other_column, int64_t other_row) {
    fusestep_fault *fault = job->context->fault;
    fs_fail(job, status, job->columns[column].name, row);
    if (fault) {
        fault->other_field = job->columns[other_column].name;
        fault->other_index = other_row;
    }
    return status;
}

fusestep_status fs_admit_from_axis(fs_job *job, int column, int64_t row, uint32_t dtypes, fs_access access,
                                   int first_axis) {
    const char *name = job->columns[column].name;
    const fusestep_tensor *tensor = fs_tensor(job, job->columns[column].rows, row);
    uint32_t dtype = tensor ? (uint32_t)tensor->dtype : FUSESTEP_ABSENT;
    if (dtype >= 32 || !(dtypes & 1u << dtype) || (tensor && dtype == FUSESTEP_ABSENT)) {
        fusestep_status status =
            fs_fail(job, tensor ? FUSESTEP_BAD_DTYPE : FUSESTEP_MISSING_TENSOR, name, row);
        if (job->context->fault) job->context->fault->dtypes = dtypes;
        return status;
    }
    if (!tensor) return FUSESTEP_OK;

    int64_t elements;
    FS_TRY(fs_check_shape(job, tensor, name, row, &elements));
    if (tensor->flags & ~(uint32_t)FUSESTEP_TENSOR_READ_ONLY)
        return fs_fail(job, FUSESTEP_UNKNOWN_FIELD, name, row);
    if (column > 0 && !same_shape(tensor, fs_tensor(job, job->table.first_column, row), first_axis))
        return fail_with_other(job, FUSESTEP_SHAPE_MISMATCH, column, row, 0, row);
    if (access & FS_WRITE && tensor->flags & FUSESTEP_TENSOR_READ_ONLY)
        return fs_fail(job, FUSESTEP_READ_ONLY, name, row);
    if (elements == 0) return FUSESTEP_OK;

    fs_extent *extent = &job->extents[job->extent_count++];
    *extent = (fs_extent){.tensor = tensor, .written = access & FS_WRITE, .column = (uint8_t)column};
    if (!find_extent(tensor, elements, extent)) return fs_fail(job, FUSESTEP_BAD_LAYOUT, name, row);
    fusestep_status status = extent->written ? fs_overlaps_itself(tensor) : FUSESTEP_OK;
    return status ? fail_with_other(job, status, column, row, column, row) : FUSESTEP_OK;
}

fusestep_status fs_admit_scales(fs_job *job, int column, int owner_column, int64_t row, fs_access access) {
    const fusestep_tensor *owner = fs_tensor(job, job->columns[owner_column].rows, row);
    const fusestep_tensor *scales = fs_tensor(job, job->columns[column].rows, row);
    const bool needed = owner && fs_is_8_bits(owner->dtype);
    if (!needed && !scales) return FUSESTEP_OK;
    FS_TRY(fs_admit_from_axis(job, column, row, needed ? FS_DTYPE(UINT8) : FS_OPTIONAL, access, ANY_SHAPE));
    if (scales->ndim != 1 || scales->shape[0] != (fs_elements(owner) + FUSESTEP_BLOCK - 1) / FUSESTEP_BLOCK)
        return fail_with_other(job, FUSESTEP_SHAPE_MISMATCH, column, row, owner_column, row);
    if (scales->shape[0] && !fs_is_contiguous(scales))
        return fs_fail(job, FUSESTEP_BAD_LAYOUT, job->columns[column].name, row);
    return FUSESTEP_OK;
}

fusestep_status fs_check_indices(const fs_job *job, const int64_t *indices, int64_t count, int64_t limit,
                                 bool sorted, const char *field, int64_t row) {
    FS_TRY(fs_require(job, indices || count == 0, field, row));
    for (int64_t k = 0; k < count; k++) {
        if (indices[k] >= (sorted && k ? indices[k - 1] : 0) && indices[k] < limit) continue;
        fs_fail(job, FUSESTEP_BAD_INDEX, field, row);
        if (job->context->fault) job->context->fault->other_index = k;
        return FUSESTEP_BAD_INDEX;
    }
    return FUSESTEP_OK;
}

static int64_t row_of(const fs_job *job, const fs_extent *extent) {
    return ((const char *)extent->tensor - (const char *)job->columns[extent->column].rows) /
           (int64_t)job->table.stride;
}

fusestep_status fs_check_overlap(fs_job *job) {
    fs_extent culprits[2];
    fusestep_status status = fs_find_overlap(job->extents, job->extent_count, culprits);
    if (status == FUSESTEP_OK) return status;
    return fail_with_other(job, status, culprits[0].column, row_of(job, &culprits[0]), culprits[1].column,
                           row_of(job, &culprits[1]));
}
