/* Transposes a rectangle between memory and a buffer, in squares of 16-byte vectors. Every x86-64 and AArch64
 * processor has those, so this needs no copy for each instruction set. */
#pragma once

#include <string.h>

#include "runtime/layout.h"

enum {
    FS_SQUARE_BYTES = 16,
    FS_COLUMNS_AHEAD = 32 /* no processor's own prefetcher follows a column's stride for long */
};

/* fs_zip interleaves the items of the low halves of `a` and `b`, or of their high halves. */
#ifdef __x86_64__
#include <emmintrin.h>

typedef __m128i fs_square_line;

#define FS_ZIP(bits) (high ? _mm_unpackhi_epi##bits(a, b) : _mm_unpacklo_epi##bits(a, b))
#else
#include <arm_neon.h>

typedef uint8x16_t fs_square_line;
typedef uint8x16_t fs_items8;
typedef uint16x8_t fs_items16;
typedef uint32x4_t fs_items32;
typedef uint64x2_t fs_items64;

#define FS_ZIP(bits)                                                                                         \
    (fs_square_line)(high ? vzip2q_u##bits((fs_items##bits)a, (fs_items##bits)b)                             \
                          : vzip1q_u##bits((fs_items##bits)a, (fs_items##bits)b))
#endif

FS_INLINE fs_square_line fs_zip(fs_square_line a, fs_square_line b, bool high, int item) {
    return item == 1 ? FS_ZIP(8) : item == 2 ? FS_ZIP(16) : item == 4 ? FS_ZIP(32) : FS_ZIP(64);
}

/* A perfect shuffle of the lines rotates the bits of each item's index by one. So as many shuffles as a side
 * has bits exchange the row with the column. */
FS_INLINE void fs_transpose_square(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                                   int item) {
    const int side = FS_SQUARE_BYTES / item;
    fs_square_line lines[FS_SQUARE_BYTES], zipped[FS_SQUARE_BYTES];
#pragma GCC unroll 16
    for (int i = 0; i < side; i++) memcpy(&lines[i], from + i * from_stride, FS_SQUARE_BYTES);
#pragma GCC unroll 4
    for (int bit = 0; bit < __builtin_ctz(side); bit++) {
#pragma GCC unroll 16
        for (int i = 0; i < side; i++) zipped[i] = fs_zip(lines[i / 2], lines[(side + i) / 2], i % 2, item);
#pragma GCC unroll 16
        for (int i = 0; i < side; i++) lines[i] = zipped[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < side; i++) memcpy(to + i * to_stride, &lines[i], FS_SQUARE_BYTES);
}

/* In memory each column is dense, and in the buffer each row. The strides are in bytes. */
typedef struct {
    char *memory, *buffer;
    int64_t column_stride, row_stride;
    int64_t rows, columns;
} fs_rectangle;

/* Moves one square if `whole`, and else one item. */
FS_INLINE void fs_move_at(fs_rectangle r, int64_t row, int64_t column, bool whole, int item, bool reads) {
    char *memory = r.memory + column * r.column_stride + row * item;
    char *buffer = r.buffer + row * r.row_stride + column * item;
    if (!whole)
        memcpy(reads ? buffer : memory, reads ? memory : buffer, (size_t)item);
    else if (reads)
        fs_transpose_square(buffer, r.row_stride, memory, r.column_stride, item);
    else
        fs_transpose_square(memory, r.column_stride, buffer, r.row_stride, item);
}

FS_INLINE void fs_prefetch_column(fs_rectangle r, int64_t column, int item) {
    const uintptr_t start = (uintptr_t)r.memory + (uintptr_t)column * (uintptr_t)r.column_stride;
    for (uintptr_t line = start / 64 * 64; line < start + (uintptr_t)(r.rows * item); line += 64)
        __builtin_prefetch((const void *)line);
}

FS_INLINE void fs_transpose(fs_rectangle r, int item, bool reads) {
    const int side = FS_SQUARE_BYTES / item;
    const int64_t square_rows = r.rows / side * side;
    int64_t column = 0;
    for (; column + side <= r.columns; column += side) {
        for (int i = 0; reads && i < side; i++) fs_prefetch_column(r, column + i + FS_COLUMNS_AHEAD, item);
        for (int64_t row = 0; row < square_rows; row += side) fs_move_at(r, row, column, true, item, reads);
        for (int64_t row = square_rows; row < r.rows; row++)
            for (int i = 0; i < side; i++) fs_move_at(r, row, column + i, false, item, reads);
    }
    for (; column < r.columns; column++) {
        if (reads) fs_prefetch_column(r, column + FS_COLUMNS_AHEAD, item);
#pragma GCC unroll 4
        for (int64_t row = 0; row < r.rows; row++) fs_move_at(r, row, column, false, item, reads);
    }
}
