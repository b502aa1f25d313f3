/* fusestep: fused optimizer kernels over tables of tensors.
 *
 * Conventions
 *  - The caller owns all memory. All-zero bytes are a valid first state.
 *  - Every struct starts with `size`: set it to the struct's sizeof and zero what you do not use. Fields
 *    are only ever appended, and are off at zero. A field that this library does not know must be zero.
 *  - A table has `count` rows and one column per operand. A column points to its first tensor; the next
 *    lies `stride` bytes on. A NULL column, or an all-zero tensor, is absent.
 *  - A call checks everything before it writes anything, and returns a status.
 *    Tensors are checked for overlap with each other, not with the workspace or anything else pointed to.
 *  - Calls may run at once if each has its own workspace and outputs.
 */
#ifndef FUSESTEP_H
#define FUSESTEP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __GNUC__
#define FUSESTEP_API __attribute__((visibility("default")))
#else
#define FUSESTEP_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors ---- */

typedef enum fusestep_status {
    FUSESTEP_OK = 0,
    FUSESTEP_BAD_STRUCT = 1,       /* NULL, or its size or stride is impossible */
    FUSESTEP_UNKNOWN_FIELD = 2,    /* sets a field or flag of a newer library */
    FUSESTEP_BAD_VALUE = 3,        /* out of range, NaN, or in conflict with another field */
    FUSESTEP_MISSING_TENSOR = 4,   /* absent where one is needed */
    FUSESTEP_BAD_DTYPE = 5,        /* see fusestep_fault.dtypes */
    FUSESTEP_BAD_LAYOUT = 6,       /* no data, a negative length, or an extent past the address space */
    FUSESTEP_SHAPE_MISMATCH = 7,   /* differs from the row's first tensor */
    FUSESTEP_READ_ONLY = 8,        /* an output is FUSESTEP_TENSOR_READ_ONLY */
    FUSESTEP_OVERLAP = 9,          /* an output shares memory with another tensor or itself */
    FUSESTEP_MAY_OVERLAP = 10,     /* strides too intricate to rule that out */
    FUSESTEP_SMALL_WORKSPACE = 11, /* see fusestep_workspace_bytes */
    FUSESTEP_BAD_PHASE = 12,       /* a phase ran out of order */
    FUSESTEP_UNSUPPORTED_ISA = 13, /* not on this CPU */
    FUSESTEP_BAD_ENVIRONMENT = 14, /* the variable named by fusestep_fault.field is malformed */
    FUSESTEP_THREADS_FAILED = 15,  /* the system refused to start a thread */
    FUSESTEP_BAD_INDEX = 16,       /* out of range or order; fusestep_fault.other_index is its position */
    FUSESTEP_DEVICE_FAILED = 17,   /* the fault's `field` is the call; `other_field` and `index`, its error */
    FUSESTEP_NO_DEVICE = 18,       /* no driver, one too old, or no such device; the fault is as above */
    FUSESTEP_SMALL_STACK = 19      /* the calling thread has less than 64 KiB of stack left */
} fusestep_status;

/* Where the last call went wrong. Names are static strings; an index is -1 where none applies. */
typedef struct fusestep_fault {
    uint32_t size;
    uint32_t dtypes; /* BAD_DTYPE, MISSING_TENSOR: the bits 1 << dtype that would do */
    const char *field;
    int64_t index;
    const char *other_field; /* OVERLAP, MAY_OVERLAP, SHAPE_MISMATCH: the second tensor */
    int64_t other_index;
} fusestep_fault;

FUSESTEP_API const char *fusestep_status_message(fusestep_status status);

/* ---- Tensors ---- */

enum fusestep_dtype {
    FUSESTEP_ABSENT = 0,
    FUSESTEP_FLOAT32 = 1,
    FUSESTEP_FLOAT64 = 2,
    FUSESTEP_FLOAT16 = 3,
    FUSESTEP_BFLOAT16 = 4,
    FUSESTEP_INT16 = 5,
    FUSESTEP_INT8 = 6,
    FUSESTEP_UINT8 = 7
};

/* An 8-bit moment comes with scales: a dense uint8 vector, with one for each block of this many elements in
 * C order, and one for what remains. */
enum fusestep_block { FUSESTEP_BLOCK = 32 };

enum fusestep_tensor_flags { FUSESTEP_TENSOR_READ_ONLY = 1 };

typedef struct fusestep_tensor {
    uint32_t size;
    int32_t dtype;
    void *data; /* at any alignment */
    const int64_t *shape;
    const int64_t *strides; /* in bytes; NULL for dense C order */
    int32_t ndim;           /* 0 to 64 */
    uint32_t flags;
} fusestep_tensor;

/* ---- Where a call runs ---- */

enum fusestep_isa {
    FUSESTEP_ISA_DEFAULT = 0,
    FUSESTEP_ISA_SCALAR = 1,
    FUSESTEP_ISA_AVX2 = 2,
    FUSESTEP_ISA_AVX512 = 3,
    FUSESTEP_ISA_NEON = 4
};

/* Calls run(work, task) once for each task in [0, tasks), on any threads, and returns when all have. */
typedef void (*fusestep_parallel_for)(void *pool, int64_t tasks, void (*run)(void *work, int64_t task),
                                      void *work);

enum fusestep_context_flags { FUSESTEP_CHECK_ONLY = 1 /* return after the checks, having written nothing */ };

typedef struct fusestep_context {
    uint32_t size;
    int32_t isa;
    void *workspace; /* aligned to 8 bytes; its contents matter only between the phases of one step */
    size_t workspace_bytes;
    fusestep_fault *fault;              /* optional */
    fusestep_parallel_for parallel_for; /* optional: lends the host's threads in place of ours */
    void *pool;                         /* passed to parallel_for */
    int32_t num_threads;                /* to use, or that the host has; 0 for the process's setting */
    uint32_t flags;
    const struct fusestep_device *device; /* for the CUDA library only: see fusestep_cuda.h */
} fusestep_context;

/* The workspace for any call whose first column is `tensors`, or 0 if the column is malformed. The size grows
 * with the number of rows, but is bounded however long they are. */
FUSESTEP_API size_t fusestep_workspace_bytes(const fusestep_tensor *tensors, int64_t count, size_t stride);

typedef struct fusestep_info {
    uint32_t size;
    int32_t isa;             /* FUSESTEP_ISA, or else the best supported */
    uint32_t supported_isas; /* the bits 1 << isa */
    int32_t num_threads;     /* fusestep_set_num_threads, FUSESTEP_NUM_THREADS, or from the next three */
    int32_t affinity;        /* CPUs that the process may run on */
    int32_t quota;           /* the cgroup's limit in CPUs, rounded up; 0 for none */
    int32_t local_ranks;     /* LOCAL_WORLD_SIZE, or else LOCAL_SIZE */
    int32_t max_threads;     /* the largest count that can be set */
} fusestep_info;

/* Fills `info`, as far as it can even when the environment is malformed. `fault` is optional. */
FUSESTEP_API fusestep_status fusestep_get_info(fusestep_info *info, fusestep_fault *fault);
/* Sets the process's thread count. 0 works out the default again. */
FUSESTEP_API fusestep_status fusestep_set_num_threads(int32_t count);
FUSESTEP_API const char *fusestep_isa_name(int32_t isa);
FUSESTEP_API const char *fusestep_version(void);

/* ---- Norms, accumulation, clips and casts ---- */

/* Measuring gives two numbers a tensor: the float64 sum of its squares, and its largest magnitude, which
 * is the non-finite flag too: it is infinite if any element is infinite or NaN. */
typedef struct fusestep_norm_args {
    uint32_t size;
    uint32_t flags; /* none yet */
    int64_t count;
    size_t stride;
    const fusestep_tensor *tensors;
    double *sum_squares; /* optional, `count` long */
    double *largest;     /* optional, `count` long */
    double *norm;        /* optional: of all tensors together */
} fusestep_norm_args;

FUSESTEP_API fusestep_status fusestep_norm(const fusestep_norm_args *args, const fusestep_context *context);

enum fusestep_accumulate_flags { FUSESTEP_OVERWRITE = 1 };

/* sums += scale * grads, measuring the sums in the same pass. An absent gradient counts as zero.
 *
 * `terms` clears sums without touching them: it counts the gradients in each, and a sum of none is empty
 * whatever it holds. It needs `sum_squares` and `largest`, kept from call to call, since a row with no
 * gradient is then not read again. It excludes FUSESTEP_OVERWRITE. */
typedef struct fusestep_accumulate_args {
    uint32_t size;
    uint32_t flags;
    int64_t count;
    size_t stride;
    const fusestep_tensor *sums; /* float32 or float64 */
    const fusestep_tensor *grads;
    const double *scale; /* NULL for 1 */
    double *sum_squares; /* these three as in fusestep_norm_args */
    double *largest;
    double *norm;
    int64_t *terms;   /* optional, `count` long */
    int64_t *batches; /* optional: counts the calls */
    /* Optional, as in fusestep_adamw_args. The sums stay dense, so the whole of each is read and written. */
    const int64_t *const *grad_indices;
} fusestep_accumulate_args;

FUSESTEP_API fusestep_status fusestep_accumulate(const fusestep_accumulate_args *args,
                                                 const fusestep_context *context);

enum fusestep_clip_flags {
    FUSESTEP_CLIP_VALUE = 1,
    FUSESTEP_CLIP_TENSOR_NORM = 2,
    FUSESTEP_CLIP_GLOBAL_NORM = 4
};

/* Clips in place. Under a finite threshold, a norm that is not finite leaves NaN in the tensors it covers. */
typedef struct fusestep_clip_args {
    uint32_t size;
    uint32_t flags; /* exactly one fusestep_clip_flags */
    int64_t count;
    size_t stride;
    const fusestep_tensor *tensors;
    double threshold; /* above zero; infinity clips nothing */
    double *norm;     /* optional: the global norm before a clip by norm; a clip by value leaves it alone */
} fusestep_clip_args;

FUSESTEP_API fusestep_status fusestep_clip(const fusestep_clip_args *args, const fusestep_context *context);

/* Multiplies in place: the second half of a clip, for a host that works out the factor itself. */
typedef struct fusestep_scale_args {
    uint32_t size;
    uint32_t flags; /* none yet */
    int64_t count;
    size_t stride;
    const fusestep_tensor *tensors;
    const double *factor;
} fusestep_scale_args;

FUSESTEP_API fusestep_status fusestep_scale(const fusestep_scale_args *args, const fusestep_context *context);

/* Rounds each source to its target's dtype, once and to nearest even. With its master (see
 * fusestep_adamw_args), a 16-bit tensor is read or written as the float32 that the two hold together.
 *
 * An 8-bit moment with its scales is read or written as a float32 too. 8-bit moments and int8 masters round
 * ties away from zero, and are not cast to float64. */
typedef struct fusestep_cast_args {
    uint32_t size;
    uint32_t flags; /* none yet */
    int64_t count;
    size_t stride;
    const fusestep_tensor *sources;
    const fusestep_tensor *targets;
    const fusestep_tensor *source_masters; /* optional */
    const fusestep_tensor *target_masters; /* optional */
    const fusestep_tensor *source_scales;  /* optional */
    const fusestep_tensor *target_scales;  /* optional */
} fusestep_cast_args;

FUSESTEP_API fusestep_status fusestep_cast(const fusestep_cast_args *args, const fusestep_context *context);

/* ---- Gathers, scatters and sums of slices ---- */

/* These work on slices along a tensor's first axis. Each row of the table has its own array of indices, one
 * for each slice of its first column. */

/* targets[k] = sources[indices[k]], rounded as by fusestep_cast. */
typedef struct fusestep_gather_args {
    uint32_t size;
    uint32_t flags; /* none yet */
    int64_t count;
    size_t stride;
    const fusestep_tensor *targets;
    const fusestep_tensor *sources;
    const int64_t *const *indices; /* `count` long */
} fusestep_gather_args;

FUSESTEP_API fusestep_status fusestep_gather(const fusestep_gather_args *args,
                                             const fusestep_context *context);

enum fusestep_scatter_op {
    FUSESTEP_SCATTER_UPDATE = 0,
    FUSESTEP_SCATTER_ADD = 1,
    FUSESTEP_SCATTER_SUB = 2,
    FUSESTEP_SCATTER_MUL = 3,
    FUSESTEP_SCATTER_DIV = 4, /* a zero divisor is FUSESTEP_BAD_VALUE */
    FUSESTEP_SCATTER_MIN = 5, /* these two keep a target's NaN, and ignore an update's */
    FUSESTEP_SCATTER_MAX = 6
};

/* targets[indices[k]] op= updates[k], in the order of k, rounding each time. */
typedef struct fusestep_scatter_args {
    uint32_t size;
    uint32_t flags; /* none yet */
    int64_t count;
    size_t stride;
    const fusestep_tensor *updates;
    const fusestep_tensor *targets; /* of the same dtypes */
    const int64_t *const *indices;  /* `count` long */
    int64_t op;
} fusestep_scatter_args;

FUSESTEP_API fusestep_status fusestep_scatter(const fusestep_scatter_args *args,
                                              const fusestep_context *context);

enum fusestep_coalesce_flags { FUSESTEP_KEEP_REPEATS = 1 /* only sorts: each slice is a sum of its own */ };

/* Makes a sparse gradient ready for `grad_indices` or for fusestep_norm. It sorts the slices by their
 * indices, and sums those that share an index, in the order in which they are listed. */
typedef struct fusestep_coalesce_args {
    uint32_t size;
    uint32_t flags;
    int64_t count;
    size_t stride;
    const fusestep_tensor *values; /* with at least one axis */
    /* Of the values' shapes; float32, or float64 for float64. The first `sum_counts[row]` slices are written.
     */
    const fusestep_tensor *sums;
    const int64_t *const *indices; /* `count` long: from 0 to INT64_MAX - 1, in any order */
    /* `count` long. Each has room for three numbers a slice, and overlaps nothing. The first
     * `sum_counts[row]` receive the indices of the sums, and the sort uses the rest. */
    int64_t *const *sum_indices;
    int64_t *sum_counts; /* `count` long */
} fusestep_coalesce_args;

FUSESTEP_API fusestep_status fusestep_coalesce(const fusestep_coalesce_args *args,
                                               const fusestep_context *context);

/* ---- The AdamW step ---- */

enum fusestep_group_flags {
    FUSESTEP_AMSGRAD = 1,
    FUSESTEP_MAXIMIZE = 2,
    FUSESTEP_KERAS_EPS = 4, /* eps joins the root before its bias correction */
    /* A sparse gradient steps only the slices that it lists. No other slice of the parameter or its state is
     * touched, except that `cast_out` still receives them all. With 8-bit moments a slice must be whole
     * blocks. */
    FUSESTEP_LAZY_ROWS = 8
};

typedef struct fusestep_group {
    uint32_t size;
    uint32_t flags;
    const double *lr; /* not negative; a schedule's rounding error counts as zero: see docs/numerics.md */
    double beta1;
    double beta2;
    double eps; /* at least 1e-15, or 1e-150 for float64 parameters; or 0, except with 8-bit moments */
    double weight_decay; /* in the same range as `lr` */
    uint64_t seed;       /* for FUSESTEP_COMPACT */
} fusestep_group;

/* What a row of the table has besides tensors. */
typedef struct fusestep_row {
    uint32_t size;
    int32_t group;
    void *steps; /* taken so far, as an int64_t or with FUSESTEP_FLOAT_STEPS a float; rows may share one */
    /* For FUSESTEP_COMPACT. Give each tensor a position of its own, and the same one on every replica. */
    int64_t position;
    int64_t offset; /* of a shard in its tensor's C order; whole blocks if the moments have 8 bits */
} fusestep_row;

/* What the decide phase reports. Keep the struct from step to step for its totals. Like all state it may
 * start as all zeros: a size of 0 stands for the fields below. */
typedef struct fusestep_result {
    uint32_t size;
    uint16_t skipped;
    uint16_t has_norm; /* whether a clip by norm was asked for */
    double grad_norm;  /* after the multiplier and the clip by value */
    int64_t steps;     /* unskipped */
    int64_t skipped_steps;
    int64_t skips_in_a_row;
} fusestep_result;

/* These go with fusestep_clip_flags, of which the two clips by norm exclude each other. */
enum fusestep_adamw_flags {
    FUSESTEP_SKIP_NONFINITE = 8,
    FUSESTEP_ZERO_GRADS = 16,
    /* Step counts are floats, as PyTorch keeps them, and stop at 2^24. With FUSESTEP_COMPACT, whose random
     * bits need a new count at every step, they go on through the floats below 2^25, round and round. */
    FUSESTEP_FLOAT_STEPS = 32,
    /* Allows state that is rounded at random, row by row, except for float64 parameters: all moments as
     * bfloat16; `m` as int8 and the others as uint8, with their scales; an int8 master for a bfloat16
     * parameter, or none. docs/compact.md gives the formats. */
    FUSESTEP_COMPACT = 64
};

typedef struct fusestep_adamw_args {
    uint32_t size;
    uint32_t flags;
    int64_t count;
    size_t stride;
    const fusestep_tensor *params;
    const fusestep_tensor *grads;    /* a row with no gradient keeps its weights, moments and count */
    const fusestep_tensor *m;        /* float32, or float64 for float64 parameters */
    const fusestep_tensor *v;        /* of the same dtype as `m` */
    const fusestep_tensor *v_max;    /* of the same dtype as `v`, in AMSGrad groups only */
    const fusestep_tensor *masters;  /* int16 low halves for bfloat16 parameters, float32 for float16 */
    const fusestep_tensor *cast_out; /* optional, 16-bit: receives the parameter, skipped or not */
    const fusestep_row *rows;        /* `count` of them */
    size_t row_stride;
    const fusestep_group *groups;
    int64_t group_count;
    size_t group_stride;
    /* A threshold must be above zero if its clip's flag is set, and zero or infinite if it is not. */
    double max_value; /* for FUSESTEP_CLIP_VALUE */
    double max_norm;  /* for either clip by norm */
    /* The rest is optional. */
    const double *grad_multiplier;
    const double *known_norm; /* global, as stored; replaces measuring, and skips if not finite */
    const int32_t *skip;      /* the host's own verdict: skips the step if not zero */
    double *sum_squares;      /* `count` long: filled by measure, if that has work; 0 without a gradient */
    double *largest;          /* filled together with `sum_squares`: give both or neither */
    int64_t *terms;           /* when `grads` are sums: an empty one is absent, and decide empties all */
    int64_t *batches;         /* set to zero with `terms` */
    fusestep_result *result;
    /* `count` long. Where not NULL, the gradient is sparse: its slice k belongs to the parameter's slice
     * grad_indices[row][k]. Indices may repeat, but not fall. Slices are measured and clipped as stored and
     * then summed, and the rest of the parameter steps with zeros, unless its group has FUSESTEP_LAZY_ROWS.
     * After fusestep_coalesce, the norm and the clips see the sums. Excludes FUSESTEP_ZERO_GRADS. */
    const int64_t *const *grad_indices;
    const fusestep_tensor *m_scales; /* these three beside 8-bit moments only */
    const fusestep_tensor *v_scales;
    const fusestep_tensor *v_max_scales;
} fusestep_adamw_args;

/* Phases run in this order, in one call or several, on one workspace. Only the first checks the
 * table, which must not change afterwards.
 *
 * Between measure and decide a host may all-reduce `sum_squares` and `largest`, or set `known_norm` or
 * `skip`. It may leave measure out if it fills the two arrays itself, as fusestep_accumulate does. */
enum fusestep_phases {
    FUSESTEP_PLAN = 1,    /* checks the table and cuts it into chunks; writes only the workspace */
    FUSESTEP_MEASURE = 2, /* reads the gradients, if a clip or the skip needs that */
    FUSESTEP_COLLECT = 4, /* ends a measure that ran by chunks; FUSESTEP_MEASURE includes it */
    FUSESTEP_DECIDE = 8,  /* works out the clip factors and the skip; writes the counts and the result */
    FUSESTEP_APPLY = 16,  /* writes the tensors */
    FUSESTEP_STEP = 27    /* plan, measure, decide and apply */
};

FUSESTEP_API fusestep_status fusestep_adamw(const fusestep_adamw_args *args, uint32_t phases,
                                            const fusestep_context *context);

/* For hosts that schedule the work themselves: the number of chunks after FUSESTEP_PLAN, or -1. */
FUSESTEP_API int64_t fusestep_chunk_count(const fusestep_context *context);

/* Runs FUSESTEP_MEASURE or FUSESTEP_APPLY on chunks [first, end), on the calling thread. Calls for one
 * phase may run at once, and take the place of that phase. FUSESTEP_COLLECT is refused until every chunk
 * is measured, and so is a second apply of any chunk. The calls write `fault` only on failure. */
FUSESTEP_API fusestep_status fusestep_adamw_chunks(const fusestep_adamw_args *args, uint32_t phase,
                                                   int64_t first, int64_t end,
                                                   const fusestep_context *context);

#ifdef __cplusplus
}
#endif

#endif
