/* The native reader: Python functions that compare a call's arrays with its columns, and write what differs.
 * fusestep/_arrays/reader.py loads them, and documents their arguments.
 *
 * Whatever is out of the ordinary is left to the readers in Python, which also word the errors. */
#include "hosts/python/arrays.h"

typedef struct {
    const fs_known_objects *known;
    bool writes;
    PyObject *left_over; /* a list for the rows that Python must see to, or None to give up at the first */
    bool changed;
} visitor;

/* From Column.memory. */
typedef struct {
    fusestep_tensor *rows;
    int64_t count, place;
    bool single, none_is_empty;
} column_memory;

static bool is_sequence(const fs_known_objects *known, const PyObject *value) {
    return fs_type_of(known, value) == known->list_type || fs_type_of(known, value) == known->tuple_type;
}

static bool set_number(PyObject *object, PyObject *name, long long value) {
    PyObject *number = PyLong_FromLongLong(value);
    const bool done = number && PyObject_SetAttr(object, name, number) == 0;
    Py_DecRef(number);
    return done;
}

static bool leave_over(const visitor *v, Py_ssize_t row) {
    if (v->left_over == v->known->none) return false;
    PyObject *number = PyLong_FromLongLong(row);
    const bool done = number && PyList_Append(v->left_over, number) == 0;
    Py_DecRef(number);
    return done;
}

static bool find_memory(const fs_known_objects *known, PyObject *column, column_memory *memory) {
    PyObject *fields = PyObject_GetAttr(column, known->memory_name);
    if (!fields) return false;
    *memory = (column_memory){
        PyLong_AsVoidPtr(PyTuple_GetItem(fields, 0)), PyLong_AsLongLong(PyTuple_GetItem(fields, 1)),
        PyLong_AsLongLong(PyTuple_GetItem(fields, 2)), PyObject_IsTrue(PyTuple_GetItem(fields, 3)),
        PyObject_IsTrue(PyTuple_GetItem(fields, 4))};
    Py_DecRef(fields);
    return true;
}

/* An axis of length one has no stride to speak of, and an empty array has no address. */
static bool is_as_bound(const fs_sighting *found, const fusestep_tensor *bound) {
    const fusestep_tensor *now = &found->tensor;
    if (now->dtype != bound->dtype || now->ndim != bound->ndim || now->flags != bound->flags) return false;
    bool lies_there = now->data == bound->data;
    for (int axis = 0; axis < now->ndim; axis++) {
        if (now->shape[axis] != bound->shape[axis]) return false;
        lies_there &=
            now->shape[axis] == 1 || now->strides[axis] * found->stride_unit == bound->strides[axis];
    }
    return lies_there || !fs_has_elements(now);
}

static void write_row(const column_memory *memory, Py_ssize_t row, const fs_sighting *found) {
    fusestep_tensor *tensor = &memory->rows[row];
    int64_t *shape = (int64_t *)(memory->rows + memory->count) + 2 * FS_ROOM_FOR_AXES * row;
    int64_t *strides = shape + found->tensor.ndim;
    for (int axis = 0; axis < found->tensor.ndim; axis++) {
        shape[axis] = found->tensor.shape[axis];
        strides[axis] = found->tensor.strides[axis] * found->stride_unit;
    }
    *tensor = found->tensor;
    tensor->size = sizeof *tensor, tensor->shape = shape, tensor->strides = strides;
}

/* Returns whether the row now describes `array`. */
static bool visit_row(visitor *v, const column_memory *memory, Py_ssize_t row, PyObject *array,
                      fs_sighting *found) {
    static const int64_t zero = 0;
    if (array == v->known->none) {
        *found = (fs_sighting){.place = memory->place};
        if (memory->none_is_empty)
            found->tensor = (fusestep_tensor){0, FUSESTEP_FLOAT32, NULL, &zero, &zero, .ndim = 1};
    } else if (!fs_sight(v->known, array, found)) {
        return false;
    }
    if (found->place != memory->place && fs_has_elements(&found->tensor)) return false;
    if (is_as_bound(found, &memory->rows[row])) return true;
    if (!v->writes || found->tensor.ndim > FS_ROOM_FOR_AXES) return false;
    write_row(memory, row, found);
    return v->changed = true;
}

static bool visit_rows(visitor *v, PyObject *column, const column_memory *memory, PyObject *arrays) {
    long long dtypes = 0, from_torch = 0;
    bool whole = true;
    for (Py_ssize_t row = 0; row < memory->count; row++) {
        fs_prefetch_ahead(v->known, arrays, row, memory->count);
        fs_sighting found;
        if (visit_row(v, memory, row, PyTuple_GetItem(arrays, row), &found)) {
            dtypes |= 1 << found.tensor.dtype;
            from_torch += found.from_torch;
        } else {
            if (!leave_over(v, row)) return false;
            whole = false;
        }
    }
    return !whole || (PyObject_SetAttr(column, v->known->arrays_name, arrays) == 0 &&
                      set_number(column, v->known->dtypes_name, dtypes) &&
                      set_number(column, v->known->from_torch_name, from_torch));
}

static bool visit_column(visitor *v, PyObject *column, PyObject *value) {
    const fs_known_objects *known = v->known;
    column_memory memory;
    if (column == known->none || value == known->none) return column == value;
    if (!find_memory(known, column, &memory)) return false;
    const bool single = memory.single && v->left_over == known->none;
    if (single == is_sequence(known, value)) return false;
    /* The column keeps this tuple, so that no other thread can free an array while a call works on it. */
    PyObject *arrays = single ? PyTuple_Pack(1, value) : PySequence_Tuple(value);
    const bool done =
        arrays && PyTuple_Size(arrays) == memory.count && visit_rows(v, column, &memory, arrays);
    Py_DecRef(arrays);
    return done;
}

static PyObject *visit(PyObject *self, PyObject *const *args, Py_ssize_t unused) {
    (void)unused;
    visitor v = {PyLong_AsVoidPtr(self), PyObject_IsTrue(args[2]), args[3]};
    for (Py_ssize_t i = 0, count = PyTuple_Size(args[0]); i < count; i++)
        if (!visit_column(&v, PyTuple_GetItem(args[0], i), PyTuple_GetItem(args[1], i)))
            return PyErr_Occurred() ? NULL : PyLong_FromLongLong(FS_GAVE_UP);
    return PyLong_FromLongLong(v.changed ? FS_CHANGED : FS_UNCHANGED);
}

static PyObject *pick_row(const fs_known_objects *known, PyObject *entry, PyObject *key) {
    const bool is_dict = key != known->none && PyType_IsSubtype(fs_type_of(known, entry), known->dict_type);
    PyObject *found = is_dict ? PyDict_GetItemWithError(entry, key) : NULL;
    Py_IncRef(found = found ? found : known->none);
    return found;
}

static PyObject *pick(PyObject *self, PyObject *const *args, Py_ssize_t unused) {
    (void)unused;
    const fs_known_objects *known = PyLong_AsVoidPtr(self);
    const Py_ssize_t width = PyTuple_Size(args[1]), count = PyList_Size(args[0]);
    PyObject *columns = PyErr_Occurred() ? NULL : PyTuple_New(width);
    for (Py_ssize_t i = 0; columns && i < width && !PyErr_Occurred(); i++)
        PyTuple_SetItem(columns, i, PyTuple_New(count));
    /* Row by row, so that each dict is fetched from memory once. */
    for (Py_ssize_t row = 0; row < count && !PyErr_Occurred(); row++)
        for (Py_ssize_t i = 0; i < width; i++) {
            PyObject *key = PyTuple_GetItem(PyTuple_GetItem(args[1], i), row);
            PyTuple_SetItem(PyTuple_GetItem(columns, i), row,
                            pick_row(known, PyList_GetItem(args[0], row), key));
        }
    if (!PyErr_Occurred()) return columns;
    Py_DecRef(columns);
    return NULL;
}

static bool is_same(const fs_known_objects *known, PyObject *now, PyObject *before) {
    const PyObject *type = fs_type_of(known, now);
    if (now == known->none || type == known->bool_type) return now == before;
    if (type == known->float_type || type == known->int_type || type == known->str_type)
        return type == fs_type_of(known, before) && PyObject_RichCompareBool(now, before, Py_EQ) == 1;
    if (!is_sequence(known, now) || fs_type_of(known, before) != known->tuple_type) return false;
    PyObject *entries = PySequence_Tuple(now);
    const Py_ssize_t count = PyTuple_Size(before);
    bool same = entries && PyTuple_Size(entries) == count;
    for (Py_ssize_t i = 0; same && i < count; i++)
        same = is_same(known, PyTuple_GetItem(entries, i), PyTuple_GetItem(before, i));
    Py_DecRef(entries);
    return same;
}

static PyObject *same(PyObject *self, PyObject *const *args, Py_ssize_t unused) {
    (void)unused;
    const bool verdict = is_same(PyLong_AsVoidPtr(self), args[0], args[1]);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(verdict);
}

static PyObject *identical(PyObject *self, PyObject *const *args, Py_ssize_t unused) {
    (void)self, (void)unused;
    PyObject *now = PySequence_Tuple(args[0]);
    const Py_ssize_t count = PyTuple_Size(args[1]);
    bool same = now && PyTuple_Size(now) == count;
    for (Py_ssize_t i = 0; same && i < count; i++)
        same = PyTuple_GetItem(now, i) == PyTuple_GetItem(args[1], i);
    Py_DecRef(now);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(same);
}

/* Returns the Python function of that number. `known` is the address of an fs_known_objects, as an int. */
FUSESTEP_API PyObject *fusestep_reader_function(int number, PyObject *known) {
    static PyMethodDef functions[] = {{"visit", visit, METH_FASTCALL},
                                      {"same", same, METH_FASTCALL},
                                      {"pick", pick, METH_FASTCALL},
                                      {"identical", identical, METH_FASTCALL}};
    return PyCFunction_NewEx(&functions[number], known, NULL);
}
