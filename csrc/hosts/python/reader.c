/* Describes many Python arrays in one call: their attributes take longer to read than small ones to update.
 *
 * A private library, apart from the ABI. It is called with the GIL held, and needs no Python header: NumPy
 * arrays have a layout that NumPy's own ABI fixes, and PyTorch's accessors arrive as function pointers.
 * Whatever is out of the ordinary is left unread for the readers in fusestep/_arrays, which word the errors.
 */
#include <stdbool.h>
#include <string.h>

#include "math/dtypes.h"

enum { UNREAD = -1, DTYPE_COUNT = FUSESTEP_UINT8 + 1 };

/* PyTorch's stable C accessors return 0 on success. A handle is the address of an at::Tensor. */
typedef struct {
    const void *types[2];
    size_t handle_offset; /* within the Python object */
    int32_t (*layout)(const void *handle, int32_t *layout);
    int32_t (*device_type)(const void *handle, int32_t *device_type);
    int32_t (*device_index)(const void *handle, int32_t *device_index);
    int32_t (*dtype)(const void *handle, int32_t *dtype);
    int32_t (*dim)(const void *handle, int64_t *ndim);
    int32_t (*sizes)(const void *handle, const int64_t **shape);
    int32_t (*strides)(const void *handle, const int64_t **strides);
    int32_t (*data_ptr)(const void *handle, void **data);
    int32_t (*storage_offset)(const void *handle, int64_t *elements);
    int32_t (*storage_size)(const void *handle, int64_t *bytes);
    bool (*is_neg)(const void *handle);
    const void *const *(*version_counter)(const void *handle); /* holds NULL if there is none */
    void (*bump_version)(const void *handle);
    int32_t strided, dtypes[DTYPE_COUNT];
    int32_t wanted_type, wanted_index; /* the one device whose tensors are read; the CPU's index is -1 */
} torch_api;

/* Filled in by Python. */
typedef struct {
    size_t object_header; /* bytes, ending in the pointer to the object's type */
    const void *none;
    const void *ndarray_types[2];
    const void *numpy_scalar_types[DTYPE_COUNT];
    torch_api torch;
} known_objects;

/* What follows the object header of a NumPy array. */
typedef struct {
    void *data;
    int ndim;
    const int64_t *shape, *strides;
    const void *base, *dtype;
    unsigned flags;
} numpy_array;

/* Likewise of its dtype, of which equal ones need not be one object. */
typedef struct {
    const void *scalar_type;
    char kind, letter, byte_order;
} numpy_dtype;

#define NUMPY_WRITEABLE 0x400u
#define NUMPY_WARNS_ON_WRITE 0x80000000u

static const void *pointer_at(const char *address) {
    const void *pointer;
    memcpy(&pointer, address, sizeof pointer);
    return pointer;
}

static const void *type_of(const known_objects *known, const char *object) {
    return pointer_at(object + known->object_header - sizeof(void *));
}

static bool is_tensor(const known_objects *known, const char *object) {
    return type_of(known, object) == known->torch.types[0] || type_of(known, object) == known->torch.types[1];
}

static bool is_ndarray(const known_objects *known, const char *object) {
    return type_of(known, object) == known->ndarray_types[0] ||
           type_of(known, object) == known->ndarray_types[1];
}

/* The two readers return the bytes in a unit of the row's strides, or 0 to leave it unread. */
static int64_t read_numpy(const known_objects *known, const char *object, fusestep_tensor *row) {
    if (!is_ndarray(known, object)) return 0;
    const numpy_array *array = (const numpy_array *)(object + known->object_header);
    const numpy_dtype *type = (const numpy_dtype *)((const char *)array->dtype + known->object_header);
    int32_t dtype = type->byte_order == '>' ? FUSESTEP_ABSENT : DTYPE_COUNT - 1;
    while (dtype > FUSESTEP_ABSENT && known->numpy_scalar_types[dtype] != type->scalar_type) dtype--;
    uint32_t flags = array->flags & NUMPY_WRITEABLE ? 0 : FUSESTEP_TENSOR_READ_ONLY;
    *row =
        (fusestep_tensor){sizeof *row, dtype, array->data, array->shape, array->strides, array->ndim, flags};
    return dtype != FUSESTEP_ABSENT && !(array->flags & NUMPY_WARNS_ON_WRITE);
}

static int64_t read_torch(const torch_api *torch, const char *object, fusestep_tensor *row) {
    const void *handle = object + torch->handle_offset;
    int32_t layout, device_type, index, torch_dtype;
    int64_t ndim, offset, storage_bytes;
    *row = (fusestep_tensor){.size = sizeof *row, .dtype = DTYPE_COUNT - 1};
    if (torch->layout(handle, &layout) || layout != torch->strided) return 0;
    if (torch->device_type(handle, &device_type) || device_type != torch->wanted_type) return 0;
    if (torch->wanted_index >= 0 && (torch->device_index(handle, &index) || index != torch->wanted_index))
        return 0;
    if (torch->is_neg(handle) || torch->dtype(handle, &torch_dtype)) return 0;
    while (row->dtype > FUSESTEP_ABSENT && torch->dtypes[row->dtype] != torch_dtype) row->dtype--;
    if (row->dtype == FUSESTEP_ABSENT || torch->dim(handle, &ndim) || torch->sizes(handle, &row->shape) ||
        torch->strides(handle, &row->strides) || torch->data_ptr(handle, &row->data) ||
        torch->storage_offset(handle, &offset) || torch->storage_size(handle, &storage_bytes))
        return 0;
    row->ndim = (int32_t)ndim;

    /* A storage can be freed or shrunk under its tensors. */
    int64_t item = fs_dtype_bytes(row->dtype), last = offset;
    for (int axis = 0; axis < ndim; axis++) {
        if (row->shape[axis] == 0) return item;
        last += (row->shape[axis] - 1) * row->strides[axis];
    }
    return (uintptr_t)row->data != (uintptr_t)(offset * item) && last < storage_bytes / item ? item : 0;
}

/* The objects lie all over the heap, and have left the cache since they were last used. Each stage
 * fetches what the last one's memory points to. */
static void prefetch_ahead(const known_objects *known, const char *const *objects, int64_t remaining) {
    if (remaining <= 32) return;
    __builtin_prefetch(objects[32]);
    if (is_tensor(known, objects[20])) {
        const char *body = pointer_at(objects[20] + known->torch.handle_offset);
        for (int line = 0; line < 4; line++) __builtin_prefetch(body + 64 * line);
    } else if (is_ndarray(known, objects[20])) {
        __builtin_prefetch(((const numpy_array *)(objects[20] + known->object_header))->shape);
    }
    /* Where the storage, the version counter and the link to `.grad` are known to be. The body is several
     * times longer than these offsets, so if they move this is only slower. */
    if (!is_tensor(known, objects[8])) return;
    const char *body = pointer_at(objects[8] + known->torch.handle_offset);
    __builtin_prefetch(pointer_at(body + 16));
    __builtin_prefetch((const char *)pointer_at(body + 16) + 64);
    __builtin_prefetch(pointer_at(body + 40));
    if (pointer_at(body + 24)) __builtin_prefetch((const char *)pointer_at(body + 24) + 40);
}

static int64_t read_array(const known_objects *known, const char *object, fusestep_tensor *row) {
    return is_tensor(known, object) ? read_torch(&known->torch, object, row) : read_numpy(known, object, row);
}

/* Fills `rows`, copying each one's shape and strides to `dims`. counts[0] is the number of rows left UNREAD,
 * and counts[1] of the PyTorch tensors read. */
FUSESTEP_API void fusestep_read_arrays(const known_objects *known, const char *const *objects, int64_t count,
                                       fusestep_tensor *rows, int64_t *dims, int64_t dims_length,
                                       int64_t counts[2]) {
    int64_t used = 0, unread = 0, tensors = 0;
    for (int64_t i = 0; i < count; i++) {
        prefetch_ahead(known, objects + i, count - i);
        fusestep_tensor *row = &rows[i];
        int64_t stride_unit = read_array(known, objects[i], row);
        if (!stride_unit || 2 * row->ndim > dims_length - used) {
            *row = (fusestep_tensor){.dtype = objects[i] == known->none ? FUSESTEP_ABSENT : UNREAD};
            unread += row->dtype == UNREAD;
            continue;
        }
        int64_t *shape = dims + used, *strides = shape + row->ndim;
        for (int axis = 0; axis < row->ndim; axis++) {
            shape[axis] = row->shape[axis];
            strides[axis] = row->strides[axis] * stride_unit;
        }
        row->shape = shape;
        row->strides = strides;
        used += 2 * row->ndim;
        tensors += is_tensor(known, objects[i]);
    }
    counts[0] = unread;
    counts[1] = tensors;
}

static bool same_descriptor(const fusestep_tensor *now, int64_t stride_unit, const fusestep_tensor *before) {
    if (now->data != before->data || now->dtype != before->dtype || now->ndim != before->ndim ||
        now->flags != before->flags)
        return false;
    for (int axis = 0; axis < now->ndim; axis++)
        if (now->shape[axis] != before->shape[axis] ||
            now->strides[axis] * stride_unit != before->strides[axis])
            return false;
    return true;
}

/* Returns -1 if any object is not as `rows` describes it, or else the number of those that it could not
 * read, whose indices go to `unread`. */
FUSESTEP_API int64_t fusestep_recheck_arrays(const known_objects *known, const char *const *objects,
                                             int64_t count, const fusestep_tensor *rows, int64_t *unread) {
    int64_t unread_count = 0;
    for (int64_t i = 0; i < count; i++) {
        prefetch_ahead(known, objects + i, count - i);
        if ((objects[i] == known->none) != (rows[i].dtype == FUSESTEP_ABSENT)) return -1;
        if (objects[i] == known->none) continue;
        fusestep_tensor now;
        int64_t stride_unit = read_array(known, objects[i], &now);
        if (!stride_unit)
            unread[unread_count++] = i;
        else if (!same_descriptor(&now, stride_unit, &rows[i]))
            return -1;
    }
    return unread_count;
}

/* Returns how many of the objects were ordinary PyTorch tensors, and so have been dealt with. */
FUSESTEP_API int64_t fusestep_advance_versions(const known_objects *known, const char *const *objects,
                                               int64_t count) {
    int64_t tensors = 0;
    for (int64_t i = 0; i < count; i++) {
        prefetch_ahead(known, objects + i, count - i);
        if (!is_tensor(known, objects[i])) continue;
        const void *handle = objects[i] + known->torch.handle_offset;
        /* An inference tensor has no counter, and bumping it would throw. */
        if (*known->torch.version_counter(handle)) known->torch.bump_version(handle);
        tensors++;
    }
    return tensors;
}
