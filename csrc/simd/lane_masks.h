/* Comparisons for targets whose masks are vectors of all-one or all-zero lanes. */
#pragma once

FS_INLINE vu32 f32_less(vf32 a, vf32 b) { return (vu32)(a < b); }
FS_INLINE vu64 f64_less(vf64 a, vf64 b) { return (vu64)(a < b); }
FS_INLINE vu32 f32_is_nan(vf32 x) { return (vu32)(x != x); }
FS_INLINE vu64 f64_is_nan(vf64 x) { return (vu64)(x != x); }
FS_INLINE vu32 u32_equal(vu32 a, vu32 b) { return (vu32)(a == b); }

FS_INLINE vu32 u32_select(vu32 mask, vu32 a, vu32 b) { return (mask & a) | (~mask & b); }
FS_INLINE vu64 u64_select(vu64 mask, vu64 a, vu64 b) { return (mask & a) | (~mask & b); }
