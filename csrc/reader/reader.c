/* Describes many Python arrays in one call: their attributes take longer to read than small ones to update.
 *
 * A private library, apart from the ABI. It is called with the GIL held, and needs no Python header: NumPy
 * arrays have a layout that NumPy's own ABI fixes, and PyTorch offers DLPack's C exchange function.
 * Whatever is out of the ordinary is left unread for fusestep/_arrays, which is the authority.
 */
#include <stdbool.h>
#include <string.h>

#include "fusestep.h"

enum { UNREAD = -1, DTYPE_COUNT = FUSESTEP_INT16 + 1 };

/* Filled in by Python. */
typedef struct {
    size_t object_header; /* bytes, ending in the pointer to the object's type */
    const void *none;
    const void *ndarray_type;
    const void *numpy_dtypes[DTYPE_COUNT];
    const void *exchange_types[2];
    int (*exchange)(const void *object, void *dl_tensor);
    void (*clear_error)(void);
} known_objects;

/* What follows the object header of a NumPy 1 or 2 array. */
typedef struct {
    void *data;
    int ndim;
    const int64_t *shape, *strides;
    const void *base, *dtype;
    int flags;
} numpy_array;

enum { NUMPY_WRITEABLE = 0x400 };
#define NUMPY_WARNS_ON_WRITE 0x80000000u

/* DLPack's DLTensor. */
typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

enum { DL_CPU = 1, DL_INT = 0, DL_FLOAT = 2, DL_BFLOAT = 4 };

static bool read_numpy(const known_objects *known, const char *object, fusestep_tensor *row,
                       int64_t *stride_unit) {
    const numpy_array *array = (const numpy_array *)(object + known->object_header);
    int32_t dtype = DTYPE_COUNT - 1;
    while (dtype > FUSESTEP_ABSENT && known->numpy_dtypes[dtype] != array->dtype) dtype--;
    uint32_t flags = array->flags & NUMPY_WRITEABLE ? 0 : FUSESTEP_TENSOR_READ_ONLY;
    *row =
        (fusestep_tensor){sizeof *row, dtype, array->data, array->shape, array->strides, array->ndim, flags};
    *stride_unit = 1;
    return dtype != FUSESTEP_ABSENT && !((unsigned)array->flags & NUMPY_WARNS_ON_WRITE);
}

static int32_t dtype_of(const dl_tensor *t) {
    if (t->lanes != 1) return FUSESTEP_ABSENT;
    if (t->code == DL_FLOAT && t->bits == 32) return FUSESTEP_FLOAT32;
    if (t->code == DL_FLOAT && t->bits == 64) return FUSESTEP_FLOAT64;
    if (t->bits != 16) return FUSESTEP_ABSENT;
    return t->code == DL_FLOAT    ? FUSESTEP_FLOAT16
           : t->code == DL_BFLOAT ? FUSESTEP_BFLOAT16
           : t->code == DL_INT    ? FUSESTEP_INT16
                                  : FUSESTEP_ABSENT;
}

static bool read_exchanged(const known_objects *known, const void *object, fusestep_tensor *row,
                           int64_t *stride_unit) {
    dl_tensor t;
    if (known->exchange(object, &t) != 0) {
        known->clear_error();
        return false;
    }
    uintptr_t address = (uintptr_t)t.data + t.byte_offset;
    *row = (fusestep_tensor){sizeof *row, dtype_of(&t), (void *)address, t.shape, t.strides, t.ndim, 0};
    *stride_unit = t.bits / 8;
    return t.device_type == DL_CPU && row->dtype != FUSESTEP_ABSENT && (t.strides || t.ndim == 0);
}

/* Fills `rows`, copying each one's shape and strides to `dims`, whose used length goes to counts[0].
 * counts[1] is the number of rows left UNREAD, and counts[2] of those read by exchange. */
FUSESTEP_API void fusestep_read_arrays(const known_objects *known, const char *const *objects, int64_t count,
                                       fusestep_tensor *rows, int64_t *dims, int64_t dims_length,
                                       int64_t counts[3]) {
    int64_t used = 0, unread = 0, exchanged = 0;
    for (int64_t i = 0; i < count; i++) {
        /* The objects lie all over the heap, and have left the cache since they were made. */
        if (i + 8 < count) __builtin_prefetch(objects[i + 8]);
        fusestep_tensor *row = &rows[i];
        const void *type;
        memcpy(&type, objects[i] + known->object_header - sizeof type, sizeof type);
        bool by_exchange = type == known->exchange_types[0] || type == known->exchange_types[1];
        int64_t stride_unit;
        bool read = by_exchange
                        ? read_exchanged(known, objects[i], row, &stride_unit)
                        : type == known->ndarray_type && read_numpy(known, objects[i], row, &stride_unit);
        if (!read || 2 * row->ndim > dims_length - used) {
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
        exchanged += by_exchange;
    }
    counts[0] = used;
    counts[1] = unread;
    counts[2] = exchanged;
}
