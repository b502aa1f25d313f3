/* The vocabulary that kernels are written in. The build picks an instruction set (FS_ISA_HEADER) and the
 * precision of the arithmetic (FS_BITS). Arithmetic and bit operators work on all the types.
 *
 * An instruction set's header gives:
 *   vf32, vu32, vu16   FS_LANES lanes each
 *   vf64, vu64         FS_F64_PARTS of them match one vf32
 *   *_sqrt, *_max      IEEE root; a maximum that may do anything with NaN
 *   f32_flush          +0 in place of a subnormal or a zero
 *   f64_add_square     sum + x*x, fused or not
 *   comparisons        which give masks, and the selects that take them
 *   conversions        16 to 32 bits, the high half of 32 bits, half and f32, f32 and f64
 *   stream_store       a store to a 16-byte boundary that may bypass the cache, and stream_fence after it
 *   bits and splats, which vector.h supplies for all vector targets
 *
 * And for split masters and the compact formats:
 *   vw16               16-bit lanes, as many as FS_WIDE_PARTS vf32 have
 *   w16_join, w16_high, w16_low   between a vw16 and the halves of those parts
 *   f32_reorder        between those parts' order of lanes and memory's, either way
 *   f32_any_nan        in any of those parts
 *   f32_at_most        a < b ? a : b, and so b if a is NaN
 *   u32_min, w16_max, w16_abs; w16_largest of all lanes; w16_minus, which stops at zero
 *   w16_sign_fill      all ones where negative
 *   w16_if_less        x where a < b as signed numbers, and else zero
 *   w16_times_sign     -x where s is negative, and else x; x is zero where s is
 *   w16_unless_zero    x, or zero where s is; s is not negative
 *   bytes              loads that widen them, and a store of 32 lanes whose values fit
 */
#pragma once

#include <float.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "math/inline.h"

#include FS_ISA_HEADER

#if FS_BITS == 32
typedef float real;
typedef vf32 vreal;
#define FS_PARTS 1
#define vsplat(x) f32_splat(x)
#define vsqrt(x) f32_sqrt(x)
#define vmax(a, b) f32_max(a, b)
#define vflush(x) f32_flush(x)
#define vless(a, b) f32_less(a, b)
#define visnan(x) f32_is_nan(x)
#define vabs(x) f32_from_bits(f32_bits(x) & 0x7FFFFFFFu)
#define vselect(mask, a, b) f32_from_bits(u32_select(mask, f32_bits(a), f32_bits(b)))
#else
typedef double real;
typedef vf64 vreal;
#define FS_PARTS FS_F64_PARTS
#define vsplat(x) f64_splat(x)
#define vsqrt(x) f64_sqrt(x)
#define vmax(a, b) f64_max(a, b)
#define vflush(x) vselect(vless(vabs(x), vsplat(DBL_MIN)), vsplat(0), x)
#define vless(a, b) f64_less(a, b)
#define visnan(x) f64_is_nan(x)
#define vabs(x) f64_from_bits(f64_bits(x) & (UINT64_MAX >> 1))
#define vselect(mask, a, b) f64_from_bits(u64_select(mask, f64_bits(a), f64_bits(b)))
#endif
