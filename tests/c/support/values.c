#include "values.h"

#include <float.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "harness.h"
#include "random.h"

enum { PERIOD = 2039 }; /* a prime, so that no two chunks or vectors line up */

static double awkward_magnitude(uint64_t *seed) {
    static const double edges[] = {0,       0,       0x1p-1074, DBL_MIN, 0x1p-149,    0x1p-133,
                                   FLT_MIN, 0x1p-25, 3e19,      0x1p-14, 1 + 0x1p-11, 1 + 0x1p-8,
                                   65504,   65520,   0x1p-150,  1e-20,   0x1.FFp127,  FLT_MAX};
    if (random_below(seed, 2)) return edges[random_below(seed, LENGTH_OF(edges))];
    double significand = 1 + random_fraction(seed);
    return ldexp(significand, (int)random_below(seed, 280) - 154);
}

static double magnitude(value_kind kind, uint64_t *seed) {
    static const double beyond[] = {INFINITY, NAN, 1e200, DBL_MAX};
    if (kind == DYADIC) return (double)random_below(seed, 64) / 16;
    if (kind == NONFINITE && random_below(seed, 16) == 0)
        return beyond[random_below(seed, LENGTH_OF(beyond))];
    if (kind >= AWKWARD && random_below(seed, 3) == 0) return awkward_magnitude(seed);
    double significand = 1 + random_fraction(seed);
    return ldexp(significand, (int)random_below(seed, 6) - 4);
}

static uint64_t bits_at(int position, int32_t dtype, value_kind kind, bool nonnegative) {
    uint64_t seed = scramble(position * VALUE_KINDS + kind);
    if (dtype == I16) return random_bits(&seed);
    uint64_t bits = encode(dtype, magnitude(kind, &seed));
    if (kind == AWKWARD && bits == infinity_bits(dtype)) bits--;
    return nonnegative || random_below(&seed, 2) ? bits : bits | sign_bit(dtype);
}

/* Made on first use, as the oracle is slow. */
static const array *sequence(int32_t dtype, value_kind kind, bool nonnegative) {
    static array sequences[I16 + 1][VALUE_KINDS][2];
    array *s = &sequences[dtype][kind][nonnegative];
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!s->block) {
        array_init(s, dtype, flat(PERIOD), (layout){0});
        for (int i = 0; i < PERIOD; i++) set_bits(s, i, bits_at(i, dtype, kind, nonnegative));
    }
    pthread_mutex_unlock(&lock);
    return s;
}

void fill(array *a, value_kind kind, bool nonnegative, int64_t start) {
    const array *s = sequence(a->dtype, kind, nonnegative);
    int item = bytes_of(a->dtype);
    for (int64_t i = 0, run = 1; i < a->elements; i += run) {
        int64_t position = (start + i) % PERIOD;
        if (a->dense) {
            run = PERIOD - position < a->elements - i ? PERIOD - position : a->elements - i;
            memcpy(a->data + i * item, s->data + position * item, run * item);
        } else {
            set_bits(a, i, get_bits(s, position));
        }
    }
}
