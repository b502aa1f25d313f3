/* What fusestep/_arrays/reader.py tells the native reader. Private to the Python package. */
#pragma once

#include <stdbool.h>

#include "fusestep.h"

enum {
    FS_DTYPE_CODES = 8,
    /* A column's descriptors are followed by room for each one's shape and strides, up to this many axes. */
    FS_ROOM_FOR_AXES = 5
};

/* What a visit to some columns found. */
enum { FS_GAVE_UP, FS_CHANGED, FS_UNCHANGED };

/* PyTorch's stable C accessors, which return 0 on success. A handle is the address of an at::Tensor. */
typedef struct {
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
    bool (*is_neg)(const void *handle); /* a C++ function: no stable one reaches the negative bit */
    size_t handle_offset;               /* within the Python object */
    int32_t strided, host_type, gpu_type, dtypes[FS_DTYPE_CODES];
} fs_torch_api;

/* The Python objects that the reader compares with. A type that is NULL is left to the readers in Python. */
typedef struct {
    size_t object_header; /* in bytes; it ends in the pointer to the object's type */
    void *none, *list_type, *tuple_type, *dict_type, *bool_type, *float_type, *int_type, *str_type;
    void *memory_name, *arrays_name, *dtypes_name, *from_torch_name; /* of a Column's attributes */
    void *ndarray_types[2], *numpy_scalar_types[FS_DTYPE_CODES];
    void *tensor_types[2];
    fs_torch_api torch;
} fs_known_objects;
