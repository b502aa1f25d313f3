/* The random bits of stochastic rounding: one word for each element and step, from 32-bit arithmetic. */
#pragma once

#include "math/inline.h"

/* In place of a random word, this rounds to nearest, with ties away from zero. */
#define FS_NO_NOISE 0x80000000u

/* `counter` is fs_noise_key plus the element's C-order index in the whole tensor. Only the top bits are good.
 *
 * An even multiplier makes this a bijection, so an element's words are as uniform and independent as the
 * keys, which is what keeps rounding unbiased. One near 2^32 over the golden ratio leaves elements
 * uncorrelated. And being quadratic, it can be advanced along a tensor with two additions. */
FS_INLINE vu32 fs_noise(vu32 counter) { return counter * (counter * 0x9E3779BAu + 1u); }
