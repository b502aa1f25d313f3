#include "rules.h"

#include <math.h>
#include <string.h>

#define VALUE(holds) require(v, holds, FUSESTEP_BAD_VALUE)

typedef __int128 wide;

/* From here on the library may take a size for one that is past the address space. */
static const wide VAST = (wide)1 << 56, IMPOSSIBLE = (wide)1 << 63;

static void judge_struct(const void *start, size_t known_size, size_t room, verdict *v) {
    const uint32_t size = *(const uint32_t *)start;
    require(v, size >= known_size && size <= room, FUSESTEP_BAD_STRUCT);
    for (size_t byte = known_size; size <= room && byte < size; byte++)
        require(v, !((const char *)start)[byte], FUSESTEP_UNKNOWN_FIELD);
}

static bool count_is_possible(int64_t count) { return count >= 0 && count < VAST; }

bool table_is_readable(const scene *s) {
    const fusestep_norm_args *table = &s->args->norm;
    return count_is_possible(table->count) &&
           stride_fits(table->stride, sizeof(fusestep_tensor), table->count);
}

verdict judge_entry(const scene *s, uint32_t supported_isas) {
    const fusestep_context *context = s->context;
    const fusestep_norm_args *table = &s->args->norm;
    verdict found = {0}, *v = &found;
    judge_struct(context, sizeof *context, SIZE_MAX, v);
    if (!has_first_size(s)) judge_struct(table, signatures[s->call].args_size, SIZE_MAX, v);
    require(v, !context->fault || context->fault->size >= sizeof *context->fault, FUSESTEP_BAD_STRUCT);
    require(v, !(table->flags & ~signatures[s->call].known_flags), FUSESTEP_UNKNOWN_FIELD);
    require(v, !(context->flags & ~(uint32_t)FUSESTEP_CHECK_ONLY), FUSESTEP_UNKNOWN_FIELD);
    require(v, !context->isa || (context->isa > 0 && context->isa < 32 && supported_isas & BIT(context->isa)),
            FUSESTEP_UNSUPPORTED_ISA);
    VALUE(context->num_threads >= 0 && context->num_threads <= 1024);
    VALUE(!context->device && (uintptr_t)context->workspace % 8 == 0);
    VALUE(count_is_possible(table->count));
    require(v, !count_is_possible(table->count) || table_is_readable(s), FUSESTEP_BAD_STRUCT);
    return found;
}

/* Negative if the shape is malformed. It stops growing at IMPOSSIBLE. */
static wide elements_of(const fusestep_tensor *tensor) {
    if (!tensor || tensor->ndim < 0 || tensor->ndim > MAX_NDIM || (tensor->ndim && !tensor->shape)) return -1;
    wide elements = 1;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        if (tensor->shape[axis] < 0) return -1;
        elements *= tensor->shape[axis];
        if (elements > IMPOSSIBLE) elements = IMPOSSIBLE;
    }
    return elements;
}

static void judge_shape(const scene *s, const fusestep_tensor *tensor, verdict *v) {
    const wide elements = elements_of(tensor);
    judge_struct(tensor, sizeof *tensor, s->args->norm.stride, v);
    require(v, elements >= 0 && elements < IMPOSSIBLE, FUSESTEP_BAD_LAYOUT);
    if (elements >= VAST) v->doubts |= BIT(FUSESTEP_BAD_LAYOUT);
}

verdict judge_first_column(const scene *s) {
    verdict v = {0};
    for (int64_t row = 0; row < s->args->norm.count; row++) {
        require(&v, tensor_at(s, 0, row), FUSESTEP_MISSING_TENSOR);
        if (tensor_at(s, 0, row)) judge_shape(s, tensor_at(s, 0, row), &v);
    }
    return v;
}

static void judge_fit(const fusestep_tensor *tensor, const fusestep_tensor *model, shape_rule rule,
                      verdict *v) {
    bool fits;
    if (rule == ONE_FOR_EACH_BLOCK) {
        fits = tensor->ndim == 1 &&
               tensor->shape[0] == (elements_of(model) + FUSESTEP_BLOCK - 1) / FUSESTEP_BLOCK;
        require(v, !fits || tensor->shape[0] < 2 || !tensor->strides || tensor->strides[0] == 1,
                FUSESTEP_BAD_LAYOUT);
    } else {
        const int first_axis = rule == SAME_SLICES;
        fits = tensor->ndim == model->ndim && tensor->ndim >= first_axis;
        for (int axis = first_axis; fits && axis < tensor->ndim; axis++)
            fits = tensor->shape[axis] == model->shape[axis];
    }
    require(v, fits, FUSESTEP_SHAPE_MISMATCH);
}

/* Whether every element has an address. */
static bool judge_extent(const fusestep_tensor *tensor, verdict *v) {
    const wide item = bytes_of(tensor->dtype), start = (uintptr_t)tensor->data;
    wide low = start, high = start + (tensor->strides ? item : item * elements_of(tensor));
    for (int axis = 0; tensor->strides && axis < tensor->ndim; axis++) {
        const wide reach = (wide)tensor->strides[axis] * (tensor->shape[axis] - 1);
        *(reach < 0 ? &low : &high) += reach;
    }
    const bool possible = low > 0 && high <= UINTPTR_MAX && high - low < IMPOSSIBLE;
    require(v, possible, FUSESTEP_BAD_LAYOUT);
    if (high - low >= VAST) v->doubts |= BIT(FUSESTEP_BAD_LAYOUT);
    return possible;
}

static void judge_tensor(const scene *s, int column, int row, footprint *f, verdict *v) {
    const column_rule rule = rule_for(s, column, row);
    const fusestep_tensor *tensor = tensor_at(s, column, row), *model = tensor_at(s, rule.model, row);
    const bool is_dtype = tensor && tensor->dtype >= F32 && tensor->dtype <= U8;
    if (tensor ? !is_dtype || !(rule.dtypes & BIT(tensor->dtype)) : !(rule.dtypes & BIT(FUSESTEP_ABSENT))) {
        v->faults |= BIT(tensor ? FUSESTEP_BAD_DTYPE : FUSESTEP_MISSING_TENSOR);
        /* Codes without their scales may be blamed instead. */
        if (rule.shape == ONE_FOR_EACH_BLOCK) v->faults |= BIT(FUSESTEP_BAD_DTYPE);
    }
    if (!tensor) return;
    judge_shape(s, tensor, v);
    require(v, !(tensor->flags & ~(uint32_t)FUSESTEP_TENSOR_READ_ONLY), FUSESTEP_UNKNOWN_FIELD);
    require(v, !(rule.written && tensor->flags & FUSESTEP_TENSOR_READ_ONLY), FUSESTEP_READ_ONLY);
    const wide elements = elements_of(tensor);
    if (elements >= 0 && elements_of(model) >= 0) judge_fit(tensor, model, rule.shape, v);
    if (!is_dtype || elements <= 0 || elements == IMPOSSIBLE || !judge_extent(tensor, v)) return;
    if (elements < VAST)
        footprint_add(f, tensor, column, row, rule.written);
    else
        f->complete = false;
}

static bool judge_indices(const scene *s, int64_t row, verdict *v) {
    const bool sorted = indexes_grads(s);
    const int64_t *indices = index_arrays(s)[row];
    const fusestep_tensor *counted = tensor_at(s, sorted, row),
                          *indexed = s->call == COALESCE ? counted : tensor_at(s, !sorted, row);
    if (elements_of(counted) < 0 || elements_of(indexed) < 0 || !counted->ndim || !indexed->ndim) return true;
    VALUE(indices || sorted || counted->shape[0] == 0);
    if (indices && counted->shape[0] > s->index_counts[row]) return false;
    const int64_t limit = s->call == COALESCE ? INT64_MAX : indexed->shape[0];
    for (int64_t k = 0; indices && k < counted->shape[0]; k++) {
        require(v, indices[k] >= 0 && indices[k] < limit, FUSESTEP_BAD_INDEX);
        require(v, !sorted || k == 0 || indices[k] >= indices[k - 1], FUSESTEP_BAD_INDEX);
    }
    return true;
}

/* False if the library would have to read divisors that do not exist. */
static bool judge_divisors(const scene *s, const footprint *f, verdict *v) {
    for (const piece *p = f->pieces; p < f->pieces + f->count; p++) {
        if (p->column != 0) continue;
        if (!arena_holds(&s->data, p->bytes)) return false;
        const int32_t dtype = dtype_at(s, 0, p->row);
        for (uintptr_t at = p->bytes.low; at < p->bytes.high; at += (uintptr_t)bytes_of(dtype)) {
            uint64_t bits = 0;
            memcpy(&bits, (void *)at, (size_t)bytes_of(dtype));
            VALUE(bits & ~sign_bit(dtype));
        }
    }
    return f->complete;
}

static bool is_finite_in(int32_t dtype, double x) { return isfinite(dtype == F64 ? x : (float)x); }

static bool is_rate_in(int32_t dtype, double x) {
    return is_finite_in(dtype, x) && (x >= -0x1p-30 || (x >= -0x1p-22 && x == (float)x));
}

static bool asks_for_no_clip(double threshold) { return threshold == 0 || threshold == INFINITY; }

static void judge_accumulate(const scene *s, const fusestep_accumulate_args *args, verdict *v) {
    VALUE(!args->terms || (args->sum_squares && args->largest && !(args->flags & FUSESTEP_OVERWRITE)));
    VALUE(!args->batches || *args->batches < INT64_MAX);
    for (int64_t row = 0; row < args->count; row++) {
        VALUE(!args->scale || is_finite_in(dtype_at(s, 0, row), *args->scale));
        VALUE(!args->terms || args->terms[row] < INT64_MAX);
    }
}

static void judge_coalesce(const scene *s, const fusestep_coalesce_args *args, verdict *v) {
    for (int64_t row = 0; row < args->count; row++) {
        const fusestep_tensor *values = tensor_at(s, 0, row);
        VALUE(args->indices && args->sum_indices && args->sum_counts);
        if (elements_of(values) < 0) continue;
        VALUE(values->ndim > 0 && (!args->sum_indices || args->sum_indices[row] || values->shape[0] == 0));
    }
}

static void judge_groups(const scene *s, const fusestep_adamw_args *args, verdict *v) {
    VALUE(args->group_count >= 0 && (args->groups || args->group_count == 0));
    if (args->group_count < 0) return;
    const bool fits = stride_fits(args->group_stride, sizeof(fusestep_group), args->group_count);
    require(v, fits, FUSESTEP_BAD_STRUCT);
    for (int64_t i = 0; fits && args->groups && i < args->group_count; i++) {
        const fusestep_group *group = group_at(s, i);
        judge_struct(group, sizeof *group, args->group_stride, v);
        require(v, group->flags < 2 * FUSESTEP_LAZY_ROWS, FUSESTEP_UNKNOWN_FIELD);
        VALUE(group->lr && group->beta1 >= 0 && group->beta1 < 1 && group->beta2 >= 0 && group->beta2 < 1);
        VALUE(group->eps >= 0 && isfinite(group->eps) && is_rate_in(F64, group->weight_decay));
    }
}

static void judge_precision(const scene *s, const fusestep_group *group, int64_t row, verdict *v) {
    const int32_t dtype = dtype_at(s, PARAMS, row);
    const bool is_enough = dtype == F64 ? group->eps >= 1e-150 : (float)group->eps >= 1e-15f;
    VALUE(group->eps == 0 ? dtype_at(s, M, row) != I8 : is_enough && is_finite_in(dtype, group->eps));
    VALUE(is_rate_in(dtype, group->weight_decay));
}

static void judge_lazy_rows(const scene *s, int64_t row, verdict *v) {
    const fusestep_tensor *param = tensor_at(s, PARAMS, row);
    const bool lazy = index_arrays(s) && index_arrays(s)[row] &&
                      group_at(s, row_at(s, row)->group)->flags & FUSESTEP_LAZY_ROWS;
    if (lazy && dtype_at(s, M, row) == I8 && elements_of(param) > 0 && param->ndim > 0)
        VALUE(elements_of(param) / param->shape[0] % FUSESTEP_BLOCK == 0);
}

static void judge_step(const scene *s, const fusestep_adamw_args *args, verdict *v) {
    const bool by_tensor = args->flags & FUSESTEP_CLIP_TENSOR_NORM,
               globally = args->flags & FUSESTEP_CLIP_GLOBAL_NORM;
    VALUE(!(by_tensor && globally));
    VALUE(by_tensor || globally ? args->max_norm > 0 : asks_for_no_clip(args->max_norm));
    VALUE(args->flags & FUSESTEP_CLIP_VALUE ? args->max_value > 0 : asks_for_no_clip(args->max_value));
    VALUE(!(args->grad_indices && args->flags & FUSESTEP_ZERO_GRADS) && !args->sum_squares == !args->largest);
    VALUE(args->rows || args->count == 0);
    judge_groups(s, args, v);
    const bool fits = stride_fits(args->row_stride, sizeof(fusestep_row), args->count);
    require(v, fits, FUSESTEP_BAD_STRUCT);
    for (int64_t i = 0; fits && args->rows && i < args->count; i++) {
        const fusestep_row *row = row_at(s, i);
        judge_struct(row, sizeof *row, args->row_stride, v);
        VALUE(row->group >= 0 && row->group < args->group_count && row->steps);
        VALUE(row->position >= 0 && row->offset >= 0);
        VALUE(dtype_at(s, M, i) != I8 || row->offset % FUSESTEP_BLOCK == 0);
        if (!has_group(s, i)) continue;
        judge_precision(s, group_at(s, row->group), i, v);
        judge_lazy_rows(s, i, v);
    }
}

static void judge_options(const scene *s, const arguments *args, verdict *v) {
    if (s->call == ACCUMULATE) judge_accumulate(s, &args->accumulate, v);
    if (s->call == CLIP) VALUE(__builtin_popcount(args->clip.flags) == 1 && args->clip.threshold > 0);
    if (s->call == SCALE) VALUE(args->scale.factor);
    if (s->call == GATHER || s->call == SCATTER) VALUE(index_arrays(s) || args->norm.count == 0);
    if (s->call == SCATTER) VALUE(args->scatter.op >= 0 && args->scatter.op <= FUSESTEP_SCATTER_MAX);
    if (s->call == COALESCE) judge_coalesce(s, &args->coalesce, v);
    if (s->call == ADAMW) judge_step(s, &args->adamw, v);
}

bool judge_table(const scene *s, footprint *f, verdict *v) {
    judge_options(s, s->args, v);
    for (int row = 0; row < s->args->norm.count; row++) {
        FOR_EACH_COLUMN (column, s) judge_tensor(s, column, row, f, v);
        if (index_arrays(s) && !judge_indices(s, row, v)) return false;
    }
    require(v, !footprint_overlaps(f), FUSESTEP_OVERLAP);
    if (!f->complete) v->doubts |= BIT(FUSESTEP_OVERLAP) | BIT(FUSESTEP_MAY_OVERLAP);
    return s->call != SCATTER || s->args->scatter.op != FUSESTEP_SCATTER_DIV || judge_divisors(s, f, v);
}

void judge_step_scalars(const scene *s, verdict *v) {
    const fusestep_adamw_args *args = &s->args->adamw;
    const fusestep_result *result = args->result;
    if (result) {
        require(v, result->size == 0 || result->size >= sizeof *result, FUSESTEP_BAD_STRUCT);
        VALUE(result->steps < INT64_MAX && result->skipped_steps < INT64_MAX &&
              result->skips_in_a_row < INT64_MAX);
    }
    if (args->known_norm)
        VALUE(!(*args->known_norm < 0) && !(args->flags & (FUSESTEP_CLIP_VALUE | FUSESTEP_CLIP_TENSOR_NORM)));
    for (int64_t row = 0; row < args->count; row++) {
        const int32_t dtype = dtype_at(s, PARAMS, row);
        const double lr = *group_at(s, row_at(s, row)->group)->lr;
        const void *steps = row_at(s, row)->steps;
        VALUE(!args->grad_multiplier || is_finite_in(dtype, *args->grad_multiplier));
        VALUE(is_rate_in(dtype, lr));
        if (args->flags & FUSESTEP_FLOAT_STEPS) {
            const float count = *(const float *)steps;
            VALUE(count >= 0 && count < 0x1p63f && count == floorf(count));
        } else {
            VALUE(*(const int64_t *)steps >= 0 && *(const int64_t *)steps < INT64_MAX);
        }
    }
}
