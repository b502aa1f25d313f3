#include "footprint.h"

#include <stdlib.h>

enum { MAX_PIECES = 1 << 11 /* of one tensor */, MAX_ELEMENTS = 1 << 18 };

void footprint_clear(footprint *f) {
    if (!f->pieces) f->pieces = allocate(MAX_ROWS * MAX_COLUMNS * MAX_PIECES, sizeof(piece));
    f->count = 0;
    f->complete = true;
}

void footprint_add(footprint *f, const fusestep_tensor *tensor, int column, int row, bool written) {
    /* The last axes make one piece for as long as they are dense. */
    int64_t bytes = bytes_of(tensor->dtype), pieces = 1;
    int outer = tensor->ndim;
    while (outer > 0 &&
           (!tensor->strides || tensor->shape[outer - 1] == 1 || tensor->strides[outer - 1] == bytes))
        bytes *= tensor->shape[--outer];
    for (int axis = 0; axis < outer; axis++) pieces *= tensor->shape[axis];
    if (pieces > MAX_PIECES || pieces * (bytes / bytes_of(tensor->dtype)) > MAX_ELEMENTS) {
        f->complete = false;
        return;
    }
    for (int64_t i = 0; i < pieces; i++) {
        uintptr_t low = (uintptr_t)tensor->data;
        for (int64_t axis = outer - 1, rest = i; rest > 0; rest /= tensor->shape[axis--])
            low += (uintptr_t)(rest % tensor->shape[axis] * tensor->strides[axis]);
        f->pieces[f->count++] = (piece){{low, low + (uintptr_t)bytes}, column, row, written};
    }
}

static int by_address(const void *a, const void *b) {
    const uintptr_t first = ((const piece *)a)->bytes.low, second = ((const piece *)b)->bytes.low;
    return (first > second) - (first < second);
}

bool footprint_overlaps(footprint *f) {
    qsort(f->pieces, (size_t)f->count, sizeof(piece), by_address);
    uintptr_t used_to = 0, written_to = 0;
    for (const piece *p = f->pieces; p < f->pieces + f->count; p++) {
        if (p->bytes.low < (p->written ? used_to : written_to)) return true;
        if (p->bytes.high > used_to) used_to = p->bytes.high;
        if (p->written && p->bytes.high > written_to) written_to = p->bytes.high;
    }
    return false;
}
