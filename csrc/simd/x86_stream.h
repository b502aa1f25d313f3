/* Non-temporal stores for the x86 vector targets. Sixteen bytes at a time is as fast as more, since the
 * processor combines them, and is all the alignment that malloc promises. */
#pragma once

FS_INLINE void stream_store(void *to, const void *from, size_t bytes) {
    for (size_t piece = 0; piece < bytes / 16; piece++)
        _mm_stream_si128((__m128i *)to + piece, _mm_loadu_si128((const __m128i *)from + piece));
}

FS_INLINE void stream_fence(void) { _mm_sfence(); }
