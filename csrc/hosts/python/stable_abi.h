/* The part of CPython's stable ABI that the reader uses.
 *
 * Python.h is left out on purpose. Its macros compile in the layout of an object, which differs in a
 * free-threaded Python, while these functions are the same in every Python from 3.11 on. So one build serves
 * them all, and needs no headers. */
#pragma once

#include <stdint.h>

typedef struct _object PyObject;
typedef intptr_t Py_ssize_t;

enum { METH_FASTCALL = 0x80 };

typedef struct {
    const char *ml_name;
    PyObject *(*ml_meth)(PyObject *self, PyObject *const *args, Py_ssize_t count);
    int ml_flags;
    const char *ml_doc;
} PyMethodDef;

void Py_IncRef(PyObject *);
void Py_DecRef(PyObject *);
PyObject *PyBool_FromLong(long);
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *self, PyObject *module);
PyObject *PyDict_GetItemWithError(PyObject *, PyObject *key);
PyObject *PyErr_Occurred(void);
int PyList_Append(PyObject *, PyObject *);
PyObject *PyList_GetItem(PyObject *, Py_ssize_t);
Py_ssize_t PyList_Size(PyObject *);
long long PyLong_AsLongLong(PyObject *);
void *PyLong_AsVoidPtr(PyObject *);
PyObject *PyLong_FromLongLong(long long);
PyObject *PyObject_GetAttr(PyObject *, PyObject *name);
int PyObject_IsTrue(PyObject *);
int PyObject_RichCompareBool(PyObject *, PyObject *, int comparison);
int PyObject_SetAttr(PyObject *, PyObject *name, PyObject *value);
PyObject *PySequence_Tuple(PyObject *);
PyObject *PyTuple_GetItem(PyObject *, Py_ssize_t);
PyObject *PyTuple_New(Py_ssize_t);
PyObject *PyTuple_Pack(Py_ssize_t, ...);
int PyTuple_SetItem(PyObject *, Py_ssize_t, PyObject *stolen);
Py_ssize_t PyTuple_Size(PyObject *);
int PyType_IsSubtype(PyObject *type, PyObject *base);

enum { Py_EQ = 2 };
