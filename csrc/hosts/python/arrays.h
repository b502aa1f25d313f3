/* Describes one Python array. Reading its attributes from Python takes longer than updating a small one. */
#pragma once

#include "hosts/python/reader.h"
#include "hosts/python/stable_abi.h"

/* An array as it is now. Its shape and strides are valid only until Python code runs. */
typedef struct {
    fusestep_tensor tensor;
    int64_t stride_unit; /* in bytes */
    int64_t place;       /* 0 on the host, or 1 more than the ordinal of PyTorch's GPU */
    bool from_torch;
} fs_sighting;

static inline PyObject *fs_type_of(const fs_known_objects *known, const PyObject *object) {
    return ((PyObject *const *)((const char *)object + known->object_header))[-1];
}

static inline bool fs_has_elements(const fusestep_tensor *tensor) {
    for (int axis = 0; axis < tensor->ndim; axis++)
        if (tensor->shape[axis] == 0) return false;
    return true;
}

/* Returns false for anything but an ordinary NumPy array or PyTorch tensor. It raises nothing. */
bool fs_sight(const fs_known_objects *known, PyObject *object, fs_sighting *found);

/* Prefetches for the entries of a tuple that follow `index`. */
void fs_prefetch_ahead(const fs_known_objects *known, PyObject *objects, Py_ssize_t index, Py_ssize_t count);
