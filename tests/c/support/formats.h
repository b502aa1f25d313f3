/* The dtypes by their definitions, in plain arithmetic: an oracle that shares no trick with the library. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "fusestep.h"

enum {
    F32 = FUSESTEP_FLOAT32,
    F64 = FUSESTEP_FLOAT64,
    F16 = FUSESTEP_FLOAT16,
    BF16 = FUSESTEP_BFLOAT16,
    I16 = FUSESTEP_INT16,
    I8 = FUSESTEP_INT8,
    U8 = FUSESTEP_UINT8
};

static inline int bytes_of(int32_t dtype) {
    return dtype == F64 ? 8 : dtype == F32 ? 4 : dtype >= I8 ? 1 : 2;
}
static inline int fraction_bits(int32_t dtype) {
    return dtype == F64 ? 52 : dtype == F32 ? 23 : dtype == F16 ? 10 : 7;
}
static inline uint64_t sign_bit(int32_t dtype) { return UINT64_C(1) << (8 * bytes_of(dtype) - 1); }
static inline uint64_t infinity_bits(int32_t dtype) {
    return sign_bit(dtype) - (UINT64_C(1) << fraction_bits(dtype));
}

/* The largest relative error of one rounding. */
static inline double roundoff(int32_t dtype) { return 0.5 / (double)(UINT64_C(1) << fraction_bits(dtype)); }

/* Makes all NaNs equal. */
static inline uint64_t canonical(int32_t dtype, uint64_t bits) {
    return dtype < I16 && (bits & ~sign_bit(dtype)) > infinity_bits(dtype) ? sign_bit(dtype) - 1 : bits;
}

static inline int32_t master_of(int32_t dtype) { return dtype == BF16 ? I16 : dtype == F16 ? F32 : 0; }
static inline int32_t arithmetic_of(int32_t dtype) { return dtype == F64 ? F64 : F32; }

double decode(int32_t dtype, uint64_t bits);

/* Rounds to nearest even. */
uint64_t encode(int32_t dtype, double x);

static inline double rounded(int32_t dtype, double x) { return decode(dtype, encode(dtype, x)); }
