#include "formats.h"

#include <math.h>

/* Of the smallest subnormal. */
static int lowest_exponent(int32_t dtype) {
    int exponent_bits = 8 * bytes_of(dtype) - 1 - fraction_bits(dtype);
    return 2 - (1 << (exponent_bits - 1)) - fraction_bits(dtype);
}

double decode(int32_t dtype, uint64_t bits) {
    uint64_t magnitude = bits & ~sign_bit(dtype), one = UINT64_C(1) << fraction_bits(dtype);
    if (magnitude > infinity_bits(dtype)) return NAN;
    uint64_t doublings = magnitude < one ? 0 : magnitude / one - 1;
    double x = magnitude == infinity_bits(dtype)
                   ? INFINITY
                   : ldexp((double)(magnitude - doublings * one), lowest_exponent(dtype) + (int)doublings);
    return bits & sign_bit(dtype) ? -x : x;
}

uint64_t encode(int32_t dtype, double x) {
    uint64_t sign = signbit(x) ? sign_bit(dtype) : 0, infinity = infinity_bits(dtype);
    if (isnan(x)) return sign_bit(dtype) - 1;
    if (isinf(x)) return sign | infinity;
    if (x == 0) return sign;
    int spacing = ilogb(x) - fraction_bits(dtype);
    if (spacing < lowest_exponent(dtype)) spacing = lowest_exponent(dtype);
    uint64_t units = (uint64_t)rint(ldexp(fabs(x), -spacing));
    uint64_t magnitude = ((uint64_t)(spacing - lowest_exponent(dtype)) << fraction_bits(dtype)) + units;
    return sign | (magnitude < infinity ? magnitude : infinity);
}
