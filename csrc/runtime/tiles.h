/* Cuts a route's matrices into tiles, so that a transposed operand uses each of its cache lines at once.
 *
 * A kernel takes a tile row by row. It needs whole blocks, so each row of a tile starts and ends at the
 * nearest block boundary before the tile's edge. All tiles together thus cover each whole block of the tensor
 * once. */
#pragma once

#include "runtime/route.h"

/* A column of the lowest tile fills a cache line with float32s. Tiles above the highest are no faster. */
enum { FS_LOWEST_TILE = 16, FS_HIGHEST_TILE = 64 };

typedef struct {
    int64_t rows, columns; /* of a matrix */
    int64_t height, width; /* of a whole tile */
    int64_t lift;          /* rows that each matrix's top tiles lack, so that the others start cache lines */
    int64_t
        margin; /* the most by which a row starts before its tile: a block, or 0 if rows are whole blocks */
    int64_t down, across; /* tiles of a matrix */
    int64_t count;
} fs_tiling;

typedef struct {
    int64_t corner; /* in the walk */
    int64_t height, width;
} fs_tile;

static inline int64_t fs_divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }

static inline int64_t fs_block_start(int64_t element) { return element / FS_BLOCK * FS_BLOCK; }

/* A tile takes up to `capacity` elements of a buffer, and is about `width` wide. `capacity` holds at least
 * FS_LOWEST_TILE such rows, and `width` at least two blocks. */
static inline fs_tiling fs_tiling_of(const fusestep_tensor *tensor, const fs_route *route, int64_t capacity,
                                     int64_t width) {
    fs_tiling t = {route->rows, route->columns, .margin = route->columns % FS_BLOCK ? FS_BLOCK : 0};
    t.height =
        fs_least(fs_least(capacity / width / FS_LOWEST_TILE * FS_LOWEST_TILE, FS_HIGHEST_TILE), t.rows);
    t.across = fs_divide_up(t.columns, fs_block_start(capacity / t.height) - t.margin);
    t.width = fs_divide_up(t.columns, t.across * FS_BLOCK) * FS_BLOCK;
    if (t.rows > t.height)
        t.lift = (int64_t)((uintptr_t)tensor->data % 64) / fs_dtype_bytes(tensor->dtype) % t.height;
    t.down = fs_divide_up(t.lift + t.rows, t.height);
    t.count = fs_elements(tensor) / (t.rows * t.columns) * t.down * t.across;
    return t;
}

/* Tiles are numbered along the rows, in which the dense operands and their prefetches run on. */
static inline fs_tile fs_tile_at(const fs_tiling *t, int64_t number) {
    const int64_t band = number / t->across, column = number % t->across * t->width;
    const int64_t top = band % t->down * t->height - t->lift, row = top < 0 ? 0 : top;
    return (fs_tile){(band / t->down * t->rows + row) * t->columns + column,
                     fs_least(top + t->height, t->rows) - row, fs_least(t->width, t->columns - column)};
}

/* Elements [first, end) of the walk, which start at element `place` of a buffer. */
typedef struct {
    int64_t first, end, place;
} fs_tile_row;

/* In a buffer, each row has the margin before the tile's edge. */
static inline fs_tile_row fs_row_of_tile(const fs_tiling *t, fs_tile tile, int64_t row) {
    const int64_t edge = tile.corner + row * t->columns, first = fs_block_start(edge);
    return (fs_tile_row){first, fs_block_start(edge + tile.width),
                         row * (t->margin + t->width) + t->margin - (edge - first)};
}

/* fs_transfer for a tile. The columns that all its rows have are transposed together. */
static inline void fs_transfer_tile(char *data, int item, const fs_route *route, const fs_tiling *t,
                                    fs_tile tile, char *buffer, fs_access access) {
    const bool crosses_alike = route->rows == t->rows && route->columns == t->columns;
    const int64_t shared = crosses_alike && tile.width > t->margin ? tile.width - t->margin : 0;
    fs_transfer_rows(data, item, route, tile.corner, tile.height, shared, buffer + t->margin * item,
                     (t->margin + t->width) * item, access);
    for (int64_t n = 0; shared < tile.width && n < tile.height; n++) {
        const fs_tile_row row = fs_row_of_tile(t, tile, n);
        const int64_t edge = tile.corner + n * t->columns, rest = edge + shared;
        fs_transfer(data, item, route, row.first, fs_least(edge, row.end) - row.first,
                    buffer + row.place * item, access);
        fs_transfer(data, item, route, rest, row.end - rest, buffer + (row.place + rest - row.first) * item,
                    access);
    }
}
