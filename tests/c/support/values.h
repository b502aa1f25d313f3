/* Endless seeded sequences of test values. */
#pragma once

#include "array.h"

typedef enum {
    ORDINARY,  /* magnitudes from 1/16 to 4 */
    DYADIC,    /* small multiples of 1/16, whose squares add up exactly in any order */
    AWKWARD,   /* also zeros, subnormals, ties and the largest numbers, all finite in float32 */
    NONFINITE, /* also infinities and NaN */
    VALUE_KINDS
} value_kind;

/* Fills `a` from position `start` on. One position holds one number, rounded to each dtype. */
void fill(array *a, value_kind kind, bool nonnegative, int64_t start);
