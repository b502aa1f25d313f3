/* One call's arguments, with all that they point to. */
#pragma once

#include "arena.h"
#include "input.h"
#include "support/formats.h"

typedef enum { NORM, ACCUMULATE, CLIP, SCALE, CAST, GATHER, SCATTER, COALESCE, ADAMW, CALLS } call;

/* A call's columns, in an order in which each one's dtypes follow from those before it. */
enum { SOURCES, SOURCE_MASTERS, SOURCE_SCALES, TARGETS, TARGET_MASTERS, TARGET_SCALES };
enum { PARAMS, GRADS, M, V, V_MAX, MASTERS, CAST_OUT, M_SCALES, V_SCALES, V_MAX_SCALES, MAX_COLUMNS };

enum { MAX_ROWS = 4, MAX_NDIM = 64 };

typedef union {
    fusestep_norm_args norm; /* its first five fields are every call's */
    fusestep_accumulate_args accumulate;
    fusestep_clip_args clip;
    fusestep_scale_args scale;
    fusestep_cast_args cast;
    fusestep_gather_args gather;
    fusestep_scatter_args scatter;
    fusestep_coalesce_args coalesce;
    fusestep_adamw_args adamw;
} arguments;

typedef struct {
    const char *name;
    size_t args_size;
    uint32_t known_flags;
    size_t columns[MAX_COLUMNS + 1]; /* their offsets in the arguments, then 0 */
} signature;

extern const signature signatures[CALLS];

typedef struct {
    call call;
    arguments *args;
    fusestep_context *context;
    size_t growth; /* the bytes that a newer header would have added to each struct */
    size_t pitch;  /* the true distance between a column's tensors */
    bool large;    /* long enough for several chunks and threads */
    int64_t index_counts[MAX_ROWS];
    double *known_norm;  /* which a host may add or take away between phases */
    arena records, data; /* structs and scalars; the tensors' elements */
} scene;

static inline const fusestep_tensor **column_field(const scene *s, int column) {
    return (const fusestep_tensor **)((char *)s->args + signatures[s->call].columns[column]);
}

#define FOR_EACH_COLUMN(column, s) for (int column = 0; signatures[(s)->call].columns[column]; column++)

static inline void *nth(const void *first, size_t stride, int64_t index) {
    return (char *)first + (size_t)index * stride;
}

/* NULL if absent. */
static inline fusestep_tensor *tensor_at(const scene *s, int column, int64_t row) {
    const fusestep_tensor *first = *column_field(s, column);
    fusestep_tensor *tensor = first ? nth(first, s->pitch, row) : NULL;
    return tensor && (tensor->dtype || tensor->data) ? tensor : NULL;
}

static inline int32_t dtype_at(const scene *s, int column, int64_t row) {
    const fusestep_tensor *tensor = tensor_at(s, column, row);
    return tensor ? tensor->dtype : FUSESTEP_ABSENT;
}

static inline fusestep_row *row_at(const scene *s, int64_t row) {
    return nth(s->args->adamw.rows, s->args->adamw.row_stride, row);
}

static inline fusestep_group *group_at(const scene *s, int64_t group) {
    return nth(s->args->adamw.groups, s->args->adamw.group_stride, group);
}

/* The first release's arguments of fusestep_accumulate ended before `grad_indices`. */
static inline bool has_first_size(const scene *s) {
    return s->call == ACCUMULATE && s->args->norm.size == offsetof(fusestep_accumulate_args, grad_indices);
}

/* Whether the indices are `grad_indices`: sorted, optional, and one for each slice of the second column. */
static inline bool indexes_grads(const scene *s) { return s->call == ADAMW || s->call == ACCUMULATE; }

/* The call's `indices` or `grad_indices`, or NULL. */
static inline const int64_t *const *index_arrays(const scene *s) {
    switch (s->call) {
    case ACCUMULATE: return has_first_size(s) ? NULL : s->args->accumulate.grad_indices;
    case GATHER: return s->args->gather.indices;
    case SCATTER: return s->args->scatter.indices;
    case COALESCE: return s->args->coalesce.indices;
    case ADAMW: return s->args->adamw.grad_indices;
    default: return NULL;
    }
}

/* Makes a call that is valid, but for a rare overlap or read-only output, and offers its fields to spoil().
 */
void build_scene(scene *s, input *in);
