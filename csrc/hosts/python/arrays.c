#include "hosts/python/arrays.h"

#include "math/dtypes.h"
#include "runtime/layout.h"

/* What follows the object header of a NumPy array, and of its dtype. NumPy 2's ABI fixes both layouts. */
typedef struct {
    void *data;
    int ndim;
    const int64_t *shape, *strides;
    const void *base, *dtype;
    unsigned flags;
} numpy_array;

typedef struct {
    const void *scalar_type; /* equal dtypes share this, though they need not be one object */
    char kind, letter, byte_order;
} numpy_dtype;

#define NUMPY_WRITEABLE 0x400u
#define NUMPY_WARNS_ON_WRITE 0x80000000u

static bool is_one_of(const fs_known_objects *known, const PyObject *object, void *const types[2]) {
    return fs_type_of(known, object) == types[0] || fs_type_of(known, object) == types[1];
}

static const void *body_of(const fs_known_objects *known, const void *object) {
    return (const char *)object + known->object_header;
}

static bool sight_numpy(const fs_known_objects *known, const PyObject *object, fs_sighting *found) {
    const numpy_array *array = body_of(known, object);
    const numpy_dtype *type = body_of(known, array->dtype);
    int32_t dtype = FUSESTEP_FLOAT32;
    while (dtype < FS_DTYPE_CODES && known->numpy_scalar_types[dtype] != type->scalar_type) dtype++;
    uint32_t flags = array->flags & NUMPY_WRITEABLE ? 0 : FUSESTEP_TENSOR_READ_ONLY;
    found->tensor =
        (fusestep_tensor){0, dtype, array->data, array->shape, array->strides, array->ndim, flags};
    found->stride_unit = 1;
    found->place = 0;
    return dtype < FS_DTYPE_CODES && type->byte_order != '>' && !(array->flags & NUMPY_WARNS_ON_WRITE);
}

static bool find_place(const fs_torch_api *torch, const void *handle, int64_t *place) {
    int32_t type, index;
    if (torch->device_type(handle, &type)) return false;
    *place = 0;
    if (type == torch->host_type) return true;
    if (type != torch->gpu_type || torch->device_index(handle, &index)) return false;
    *place = 1 + (index < 0 ? 0 : index);
    return true;
}

static bool sight_torch(const fs_torch_api *torch, const PyObject *object, fs_sighting *found) {
    const void *handle = (const char *)object + torch->handle_offset;
    fusestep_tensor *tensor = &found->tensor;
    int32_t layout, dtype;
    int64_t ndim, offset, storage_bytes;
    *tensor = (fusestep_tensor){.dtype = FUSESTEP_FLOAT32};
    if (torch->layout(handle, &layout) || layout != torch->strided) return false;
    if (!find_place(torch, handle, &found->place) || torch->is_neg(handle) || torch->dtype(handle, &dtype))
        return false;
    while (tensor->dtype < FS_DTYPE_CODES && torch->dtypes[tensor->dtype] != dtype) tensor->dtype++;
    if (tensor->dtype == FS_DTYPE_CODES || torch->dim(handle, &ndim) || ndim > FS_MAX_NDIM ||
        torch->sizes(handle, &tensor->shape) || torch->strides(handle, &tensor->strides) ||
        torch->data_ptr(handle, &tensor->data) || torch->storage_offset(handle, &offset) ||
        torch->storage_size(handle, &storage_bytes))
        return false;
    tensor->ndim = (int32_t)ndim;
    const int64_t item = found->stride_unit = fs_dtype_bytes(tensor->dtype);
    if (!fs_has_elements(tensor)) return true;

    /* A storage can be freed or shrunk under its tensors. */
    int64_t last = offset;
    for (int axis = 0; axis < ndim; axis++) last += (tensor->shape[axis] - 1) * tensor->strides[axis];
    return (uintptr_t)tensor->data != (uintptr_t)(offset * item) && (last + 1) * item <= storage_bytes;
}

bool fs_sight(const fs_known_objects *known, PyObject *object, fs_sighting *found) {
    if ((found->from_torch = is_one_of(known, object, known->tensor_types)))
        return sight_torch(&known->torch, object, found);
    return is_one_of(known, object, known->ndarray_types) && sight_numpy(known, object, found);
}

static const char *const *torch_body_of(const fs_known_objects *known, const PyObject *tensor) {
    return *(const char *const *const *)((const char *)tensor + known->torch.handle_offset);
}

/* The objects lie all over the heap, and the last step has pushed them out of the cache. Each stage fetches
 * what the objects of the one before point to. */
void fs_prefetch_ahead(const fs_known_objects *known, PyObject *objects, Py_ssize_t index, Py_ssize_t count) {
    if (index + 36 >= count) return;
    __builtin_prefetch(PyTuple_GetItem(objects, index + 36));
    const PyObject *sooner = PyTuple_GetItem(objects, index + 24),
                   *soonest = PyTuple_GetItem(objects, index + 12);
    if (is_one_of(known, sooner, known->ndarray_types))
        __builtin_prefetch(((const numpy_array *)body_of(known, sooner))->shape);
    else if (is_one_of(known, sooner, known->tensor_types))
        for (int line = 0; line < 4; line++) __builtin_prefetch(torch_body_of(known, sooner) + 8 * line);
    /* Among a tensor's first words are pointers to its storage and its gradient. A wrong guess is harmless.
     */
    if (is_one_of(known, soonest, known->tensor_types))
        for (int word = 2; word < 4; word++)
            for (int line = 0; line < 2; line++)
                __builtin_prefetch(torch_body_of(known, soonest)[word] + 64 * line);
}
