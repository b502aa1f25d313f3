/* The bytes of a scene's tensors, found by visiting every element. */
#pragma once

#include "scene.h"

typedef struct {
    range bytes;
    int column, row;
    bool written;
} piece;

typedef struct {
    piece *pieces;
    int count;
    bool complete; /* no tensor had too many elements to visit */
} footprint;

void footprint_clear(footprint *f);

/* For a tensor with elements, all of which have addresses. */
void footprint_add(footprint *f, const fusestep_tensor *tensor, int column, int row, bool written);

/* Whether a byte that is written is in two pieces. */
bool footprint_overlaps(footprint *f);
