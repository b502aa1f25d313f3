#include "tensors.h"

#include <string.h>

#include "columns.h"
#include "spoil.h"

typedef struct {
    int ndim;
    int64_t lengths[MAX_NDIM];
} shape;

/* Where tensors lie interleaved, each taking one slot of every `SLOTS`. */
enum { SLOTS = 12, SLOT_BYTES = 8 };
typedef struct {
    unsigned char *start;
    int64_t capacity; /* in elements */
    int taken;
} shared_block;

static int64_t elements_in(const int64_t *lengths, int ndim) {
    int64_t elements = 1;
    for (int axis = 0; axis < ndim; axis++) elements *= lengths[axis];
    return elements;
}

static shape choose_shape(input *in, bool large, bool needs_an_axis) {
    static const int64_t lengths[] = {3, 1, 2, 0, 5, 7, 31, 32, 33, 64, 65, 100}, sides[] = {2, 3, 1, 4};
    if (large) return (shape){2, {4, 33000 + 8 * below(in, 9) + below(in, 2)}};
    if (seldom(in, 40)) return (shape){2, {1 + below(in, 2), 510 + below(in, 40)}};
    shape s = {one_in(in, 32) ? MAX_NDIM - below(in, 2) : (1 + below(in, 4)) % 4};
    if (s.ndim == 0) s.ndim = needs_an_axis;
    for (int axis = 0; axis < s.ndim; axis++) s.lengths[axis] = 1;
    for (int i = 0; i < s.ndim && i < 3; i++)
        s.lengths[s.ndim - 1 - i] =
            i ? PICK(in, sides) : lengths[below(in, s.ndim < 3 ? LENGTH_OF(lengths) : 6)];
    return s;
}

/* Returns the bytes below the first element, and sets `span` to those from the lowest to the highest. */
static int64_t choose_strides(input *in, const shape *sh, int item, bool plain, int64_t *strides,
                              int64_t *span) {
    const int style = plain ? 0 : below(in, 16), rotation = style >= 10 ? below(in, 4) : 0;
    int64_t before = 0;
    *span = item;
    for (int place = sh->ndim - 1; place >= 0; place--) {
        const int axis = (place + rotation) % sh->ndim;
        const int64_t steps = sh->lengths[axis] ? sh->lengths[axis] - 1 : 0;
        int64_t stride = *span;
        if (steps && style == 15) stride = below(in, 40);
        if (steps && style >= 11 && style < 15) stride += below(in, 3) * (style % 2 ? item : 1);
        *span += stride * steps;
        strides[axis] = steps && style >= 12 && one_in(in, 3) ? -stride : stride;
        if (strides[axis] < 0) before += stride * steps;
    }
    return before;
}

/* Random bits, zeros, or bytes that are an ordinary number in every dtype. */
static void fill(unsigned char *bytes, size_t length, int kind, uint64_t seed) {
    for (size_t at = 0; at < length && kind != 3; at += 8) {
        uint64_t word = random_bits(&seed);
        if (kind < 2) word = (word & UINT64_C(0x8303830383038303)) | UINT64_C(0x3C3C3C3C3C3C3C3C);
        memcpy(bytes + at, &word, 8);
    }
}

static void place(scene *s, input *in, fusestep_tensor *tensor, const shape *sh, bool dense,
                  shared_block *shared) {
    const size_t axes_bytes = (size_t)sh->ndim * sizeof(int64_t);
    int64_t *lengths = memcpy(arena_record(&s->records, axes_bytes), sh->lengths, axes_bytes);
    int64_t *strides = arena_record(&s->records, axes_bytes), span;
    tensor->ndim = sh->ndim;
    tensor->shape = lengths;
    tensor->strides = strides;
    if (!dense && shared->start && shared->taken < SLOTS &&
        elements_in(lengths, sh->ndim) <= shared->capacity) {
        choose_strides(in, sh, SLOTS * SLOT_BYTES, true, strides, &span);
        tensor->data = shared->start + SLOT_BYTES * shared->taken++;
    } else {
        const int item = bytes_of(tensor->dtype), offset = one_in(in, 4) ? below(in, 64) : 0;
        const int64_t before = choose_strides(in, sh, item, dense || s->large, strides, &span);
        unsigned char *block = arena_take(&s->data, (size_t)(offset + span));
        fill(block, (size_t)(offset + span), below(in, 4), s->data.used);
        tensor->data = block + offset + before;
        if (one_in(in, 4)) tensor->strides = NULL;
    }
    for (int i = 0; i < sh->ndim && i < 4; i++) {
        offer(INTEGER, &lengths[(sh->ndim - i) % sh->ndim]);
        offer(INTEGER, &strides[(sh->ndim - i) % sh->ndim]);
    }
}

/* Whether its elements overlap is then a subset sum, which the library has to give up on. */
static void make_intricate(scene *s, input *in, shape *sh, fusestep_tensor *tensor) {
    *sh = (shape){36};
    int64_t *lengths = arena_record(&s->records, sizeof sh->lengths);
    int64_t *strides = arena_record(&s->records, sizeof sh->lengths);
    for (int axis = 0; axis < sh->ndim; axis++) {
        lengths[axis] = 2;
        strides[axis] = (INT64_C(1) << 52) + random_below(&in->hash, INT64_C(1) << 52);
    }
    *tensor = (fusestep_tensor){tensor->size, tensor->dtype, tensor->data, lengths, strides, sh->ndim};
}

static int32_t choose_dtype(input *in, uint32_t dtypes) {
    int32_t choices[8], count = 0;
    for (int32_t dtype = F32; dtype <= U8 + 1; dtype++)
        if (dtypes & BIT(dtype % 8)) choices[count++] = dtype % 8;
    return choices[below(in, count)];
}

static void build_indices(scene *s, input *in, int64_t row) {
    const int64_t **arrays = (const int64_t **)index_arrays(s);
    if (!arrays || !arrays[row]) return;
    const bool sorted = indexes_grads(s);
    fusestep_tensor *counted = tensor_at(s, sorted, row);
    const int64_t count = counted->shape[0], limit = tensor_at(s, !sorted, row)->shape[0];
    int64_t *indices = arena_record(&s->records, (size_t)count * sizeof *indices);
    for (int64_t k = 0, least = 0; k < count && limit; k++) {
        indices[k] = least + (k < 6 ? below(in, 256) : random_below(&in->hash, 256)) % (limit - least);
        if (sorted) least = indices[k];
        if (k < 2 || k == count - 1) offer(INTEGER, &indices[k]);
    }
    arrays[row] = indices;
    s->index_counts[row] = count;
    offer(POINTER, &arrays[row]);
    if (s->call != COALESCE) return;
    int64_t **outputs = (int64_t **)s->args->coalesce.sum_indices;
    outputs[row] = arena_record(&s->records, 3 * (size_t)count * sizeof *indices);
    offer(POINTER, &outputs[row]);
}

static void build_row(scene *s, input *in, int64_t row) {
    const bool large = s->large && row == 0;
    const shape first = choose_shape(in, large, index_arrays(s) && index_arrays(s)[row]);
    shared_block shared = {0};
    if (!large && one_in(in, 6)) {
        shared.capacity = elements_in(first.lengths, first.ndim);
        shared.start = arena_take(&s->data, (size_t)shared.capacity * SLOTS * SLOT_BYTES);
        fill(shared.start, (size_t)shared.capacity * SLOTS * SLOT_BYTES, below(in, 4), s->data.used);
    }
    FOR_EACH_COLUMN (column, s) {
        const column_rule rule = rule_for(s, column, row);
        fusestep_tensor *tensor = nth(*column_field(s, column), s->pitch, row);
        offer(TENSOR, tensor);
        if (!(tensor->dtype = choose_dtype(in, rule.dtypes))) continue;
        shape sh = first;
        if (rule.shape == SAME_SLICES) sh.lengths[0] = (1 + below(in, 6)) % 6;
        if (rule.shape == ONE_FOR_EACH_BLOCK)
            sh = (shape){1, {(elements_in(first.lengths, first.ndim) + FUSESTEP_BLOCK - 1) / FUSESTEP_BLOCK}};
        place(s, in, tensor, &sh, rule.shape == ONE_FOR_EACH_BLOCK, &shared);
        if (rule.written ? seldom(in, 400) : one_in(in, 2)) tensor->flags = FUSESTEP_TENSOR_READ_ONLY;
        offer_struct(ROW_SIZE, tensor, sizeof *tensor, s->growth);
        if (s->call == SCALE && seldom(in, 600)) make_intricate(s, in, &sh, tensor);
        offer(ENUM, &tensor->dtype);
        offer(NDIM, &tensor->ndim);
        offer(FLAGS, &tensor->flags);
        offer(ADDRESS, &tensor->data);
        offer(POINTER, &tensor->shape);
        offer(POINTER, &tensor->strides);
    }
    build_indices(s, in, row);
}

void build_tensors(scene *s, input *in) {
    const int64_t count = s->args->norm.count;
    FOR_EACH_COLUMN (column, s) {
        *column_field(s, column) = arena_record(&s->records, (size_t)count * s->pitch);
        offer(POINTER, column_field(s, column));
    }
    for (int64_t row = 0; row < count; row++) build_row(s, in, row);
    FOR_EACH_COLUMN (column, s) {
        bool empty = true;
        for (int64_t row = 0; row < count; row++) empty &= !tensor_at(s, column, row);
        if (empty && !one_in(in, 4)) *column_field(s, column) = NULL;
    }
}
