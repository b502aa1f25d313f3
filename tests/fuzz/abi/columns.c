#include "columns.h"

#define COLUMN(call, field) offsetof(fusestep_##call##_args, field)
#define CLIPS (FUSESTEP_CLIP_VALUE | FUSESTEP_CLIP_TENSOR_NORM | FUSESTEP_CLIP_GLOBAL_NORM)

const signature signatures[CALLS] = {
    {"norm", sizeof(fusestep_norm_args), 0, {COLUMN(norm, tensors)}},
    {"accumulate",
     sizeof(fusestep_accumulate_args),
     FUSESTEP_OVERWRITE,
     {COLUMN(accumulate, sums), COLUMN(accumulate, grads)}},
    {"clip", sizeof(fusestep_clip_args), CLIPS, {COLUMN(clip, tensors)}},
    {"scale", sizeof(fusestep_scale_args), 0, {COLUMN(scale, tensors)}},
    {"cast",
     sizeof(fusestep_cast_args),
     0,
     {COLUMN(cast, sources), COLUMN(cast, source_masters), COLUMN(cast, source_scales), COLUMN(cast, targets),
      COLUMN(cast, target_masters), COLUMN(cast, target_scales)}},
    {"gather", sizeof(fusestep_gather_args), 0, {COLUMN(gather, targets), COLUMN(gather, sources)}},
    {"scatter", sizeof(fusestep_scatter_args), 0, {COLUMN(scatter, updates), COLUMN(scatter, targets)}},
    {"coalesce",
     sizeof(fusestep_coalesce_args),
     FUSESTEP_KEEP_REPEATS,
     {COLUMN(coalesce, values), COLUMN(coalesce, sums)}},
    {"adamw",
     sizeof(fusestep_adamw_args),
     CLIPS | FUSESTEP_SKIP_NONFINITE | FUSESTEP_ZERO_GRADS | FUSESTEP_FLOAT_STEPS | FUSESTEP_COMPACT,
     {COLUMN(adamw, params), COLUMN(adamw, grads), COLUMN(adamw, m), COLUMN(adamw, v), COLUMN(adamw, v_max),
      COLUMN(adamw, masters), COLUMN(adamw, cast_out), COLUMN(adamw, m_scales), COLUMN(adamw, v_scales),
      COLUMN(adamw, v_max_scales)}}};

enum {
    NONE = BIT(FUSESTEP_ABSENT),
    WIDE = BIT(F32) | BIT(F64),
    NARROW = BIT(F16) | BIT(BF16),
    FLOATS = WIDE | NARROW,
    CODES = BIT(I8) | BIT(U8)
};

static bool is_code(int32_t dtype) { return dtype == I8 || dtype == U8; }

static uint32_t only(int32_t dtype) { return dtype >= F32 && dtype <= U8 ? BIT(dtype) : 0; }

static column_rule scales_of(const scene *s, int owner, int64_t row, bool written) {
    return (column_rule){is_code(dtype_at(s, owner, row)) ? BIT(U8) : NONE, written, ONE_FOR_EACH_BLOCK,
                         owner};
}

static column_rule cast_rule(const scene *s, int column, int64_t row) {
    const bool written = column >= TARGETS;
    const int owner = written ? TARGETS : SOURCES;
    if (column == SOURCE_SCALES || column == TARGET_SCALES) return scales_of(s, owner, row, written);
    if (column != owner) {
        int32_t dtype = dtype_at(s, owner, row);
        return (column_rule){NONE | (dtype == BF16  ? BIT(I16) | BIT(I8)
                                     : dtype == F16 ? BIT(F32)
                                                    : 0),
                             written};
    }
    bool from_8_bits =
        written && (is_code(dtype_at(s, SOURCES, row)) || dtype_at(s, SOURCE_MASTERS, row) == I8);
    return (column_rule){(FLOATS | CODES) & ~(from_8_bits ? BIT(F64) : 0), written};
}

bool has_group(const scene *s, int64_t row) {
    const fusestep_adamw_args *args = &s->args->adamw;
    return args->rows && stride_fits(args->row_stride, sizeof *args->rows, args->count) && args->groups &&
           row_at(s, row)->group >= 0 && row_at(s, row)->group < args->group_count &&
           stride_fits(args->group_stride, sizeof *args->groups, args->group_count);
}

static column_rule grad_rule(const scene *s, int64_t row, bool zeroed) {
    const bool sparse = index_arrays(s) && index_arrays(s)[row];
    return sparse ? (column_rule){FLOATS, false, SAME_SLICES} : (column_rule){FLOATS | NONE, zeroed};
}

static column_rule step_rule(const scene *s, int column, int64_t row) {
    const fusestep_adamw_args *args = &s->args->adamw;
    const int32_t param = dtype_at(s, PARAMS, row), m = dtype_at(s, M, row);
    const bool compact = args->flags & FUSESTEP_COMPACT && param != F64;
    const uint32_t full = BIT(arithmetic_of(param)), second = compact ? only(m == I8 ? U8 : m) : full;
    switch (column) {
    case PARAMS: return (column_rule){FLOATS, true};
    case GRADS: return grad_rule(s, row, args->flags & FUSESTEP_ZERO_GRADS);
    case M: return (column_rule){full | (compact ? BIT(BF16) | BIT(I8) : 0), true};
    case V: return (column_rule){second, true};
    case V_MAX: {
        bool amsgrad = has_group(s, row) && group_at(s, row_at(s, row)->group)->flags & FUSESTEP_AMSGRAD;
        return (column_rule){amsgrad ? second : NONE, true};
    }
    case MASTERS:
        return (column_rule){BIT(master_of(param)) | (compact && param == BF16 ? BIT(I8) | NONE : 0), true};
    case CAST_OUT: return (column_rule){NARROW | NONE, true};
    default: return scales_of(s, M + column - M_SCALES, row, true);
    }
}

column_rule rule_for(const scene *s, int column, int64_t row) {
    switch (s->call) {
    case ACCUMULATE: return column ? grad_rule(s, row, false) : (column_rule){WIDE, true};
    case CAST: return cast_rule(s, column, row);
    case GATHER: return column ? (column_rule){FLOATS, false, SAME_SLICES} : (column_rule){FLOATS, true};
    case SCATTER:
        return column ? (column_rule){FLOATS & only(dtype_at(s, 0, row)), true, SAME_SLICES}
                      : (column_rule){FLOATS};
    case COALESCE:
        return column ? (column_rule){BIT(arithmetic_of(dtype_at(s, 0, row))), true} : (column_rule){FLOATS};
    case ADAMW: return step_rule(s, column, row);
    default: return (column_rule){FLOATS, s->call != NORM};
    }
}
