/* A GPU thread: one lane of float32, and two of 16 bits in one register, which halves the integer work that
 * bounds the compact formats. This header is C++. */
#pragma once

#include <cuda_runtime.h>

#include "simd/one_lane.h"

#define FS_WIDE_PARTS 2

struct vw16 {
    uint32_t bits;
};

/* Each digit of SELECTOR picks a byte of `a` (0 to 3) or `b` (4 to 7). Adding 8 spreads that byte's sign. */
template <uint32_t SELECTOR> FS_INLINE uint32_t pick_bytes(uint32_t a, uint32_t b) {
    uint32_t picked = 0;
#ifdef __CUDA_ARCH__
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(a), "r"(b), "n"(SELECTOR));
#else
    for (int i = 0; i < 4; i++) {
        const uint32_t digit = SELECTOR >> 4 * i, byte = (digit & 4 ? b : a) >> 8 * (digit & 3) & 0xFF;
        picked |= (digit & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
    }
#endif
    return picked;
}

FS_INLINE vw16 w16_splat(uint16_t x) { return {x * 0x10001u}; }

/* Each of these is one instruction on sm_90. */
#ifdef __CUDA_ARCH__
FS_INLINE vw16 operator+(vw16 a, vw16 b) { return {__vadd2(a.bits, b.bits)}; }
FS_INLINE vw16 w16_max(vw16 a, vw16 b) { return {__vmaxu2(a.bits, b.bits)}; }
#else
FS_INLINE vw16 operator+(vw16 a, vw16 b) {
    return {((a.bits & 0xFFFF0000) + (b.bits & 0xFFFF0000)) | (uint16_t)(a.bits + b.bits)};
}
FS_INLINE vw16 w16_max(vw16 a, vw16 b) {
    return {pick_bytes<0x7610>((uint16_t)a.bits > (uint16_t)b.bits ? a.bits : b.bits,
                               a.bits > b.bits ? a.bits : b.bits)};
}
#endif

FS_INLINE vw16 operator+(vw16 a, uint16_t b) { return a + w16_splat(b); }
FS_INLINE vw16 operator&(vw16 a, uint16_t b) { return {a.bits & w16_splat(b).bits}; }
FS_INLINE vw16 operator|(vw16 a, vw16 b) { return {a.bits | b.bits}; }
FS_INLINE vw16 operator<<(vw16 x, int count) { return vw16{x.bits << count} & (uint16_t)(0xFFFF << count); }
FS_INLINE vw16 operator>>(vw16 x, int count) { return vw16{x.bits >> count} & (uint16_t)(0xFFFF >> count); }

FS_INLINE void w16_join(vf32 parts[2], vw16 high, vw16 low) {
    parts[0] = f32_from_bits(pick_bytes<0x5410>(low.bits, high.bits));
    parts[1] = f32_from_bits(pick_bytes<0x7632>(low.bits, high.bits));
}
FS_INLINE vw16 w16_high(const vu32 parts[2]) { return {pick_bytes<0x7632>(parts[0], parts[1])}; }
FS_INLINE vw16 w16_low(const vu32 parts[2]) { return {pick_bytes<0x5410>(parts[0], parts[1])}; }
FS_INLINE void f32_reorder(vf32[2]) {}

/* A branch would cost more than the two selects that it saves. */
FS_INLINE bool f32_any_nan(const vf32[2]) { return true; }

/* No lane borrows from its neighbour here, so a subtraction of the whole register serves. */
FS_INLINE vw16 w16_minus(vw16 a, vw16 b) { return {w16_max(a, b).bits - b.bits}; }

FS_INLINE vw16 w16_sign_fill(vw16 x) { return {pick_bytes<0xBB99>(x.bits, 0)}; }

/* Where the signs differ, the negative one is less. Where they agree, the difference cannot overflow. */
FS_INLINE vw16 w16_if_less(vw16 a, vw16 b, vw16 x) {
    const uint32_t difference = (a + vw16{~b.bits} + 1).bits;
    const uint32_t less = (a.bits & ~b.bits) | (~(a.bits ^ b.bits) & difference);
    return {x.bits & w16_sign_fill({less}).bits};
}

FS_INLINE vw16 w16_times_sign(vw16 x, vw16 s) {
    const vw16 fill = w16_sign_fill(s);
    return {(x + fill).bits ^ fill.bits};
}
FS_INLINE vw16 w16_abs(vw16 x) { return w16_times_sign(x, x); }
FS_INLINE vw16 w16_unless_zero(vw16 x, vw16 s) {
    return {x.bits & w16_sign_fill({s.bits + 0x7FFF7FFFu}).bits};
}
FS_INLINE uint16_t w16_largest(vw16 x) { return (uint16_t)w16_max(x, {x.bits >> 16}).bits; }
