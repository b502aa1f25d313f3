/* The fuzzer's bytes, read as choices. Past their end every choice is 0, which is always the plainest. */
#pragma once

#include <stddef.h>

#include "support/harness.h"
#include "support/random.h"

typedef struct {
    const uint8_t *next, *end;
    uint64_t hash; /* of all the bytes */
} input;

static inline input input_of(const uint8_t *bytes, size_t length) {
    input in = {bytes, bytes + length};
    for (size_t i = 0; i < length; i++) in.hash = hash_in(in.hash, bytes[i]);
    return in;
}

/* In [0, end), where `end` is at most 256. */
static inline int below(input *in, int end) { return in->next < in->end ? *in->next++ % end : 0; }

static inline bool one_in(input *in, int odds) { return below(in, odds) == odds - 1; }

/* For what is slow to run. It goes by the hash, which a mutant does not inherit, and so stays rare. */
static inline bool seldom(input *in, int odds) { return random_below(&in->hash, odds) == odds - 1; }

#define PICK(in, choices) ((choices)[below(in, LENGTH_OF(choices))])
