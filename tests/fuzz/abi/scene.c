#include "scene.h"

#include "spoil.h"
#include "tensors.h"

static double *real(scene *s, double value) {
    double *field = arena_record(&s->records, sizeof *field);
    *field = value;
    offer(REAL, field);
    return field;
}

static int64_t *integers(scene *s, input *in, int64_t count) {
    int64_t *fields = arena_record(&s->records, (size_t)count * sizeof *fields);
    for (int64_t i = 0; i < count; i++) {
        fields[i] = (1 + below(in, 4)) % 4;
        offer(INTEGER, &fields[i]);
    }
    return fields;
}

static double *measures(scene *s) {
    double *fields = arena_record(&s->records, (size_t)s->args->norm.count * sizeof *fields);
    for (int64_t row = 0; row < s->args->norm.count; row++) offer(REAL, &fields[row]);
    return fields;
}

/* build_tensors replaces the entries that are not NULL. */
static const int64_t *const *index_places(scene *s, input *in, bool every_row) {
    static const int64_t placeholder;
    const int64_t **arrays = arena_record(&s->records, (size_t)s->args->norm.count * sizeof *arrays);
    for (int64_t row = 0; row < s->args->norm.count; row++)
        if (every_row || !one_in(in, 3)) arrays[row] = &placeholder;
    return arrays;
}

#define SET(kind, field, value) ((field) = (value), offer(kind, &(field)))
#define MAYBE(field, value) (below(in, 2) ? SET(POINTER, field, value) : (void)0)

static void build_groups(scene *s, input *in, fusestep_adamw_args *args) {
    SET(COUNT, args->group_count, 1 + below(in, 3));
    SET(STRIDE, args->group_stride, sizeof(fusestep_group) + s->growth);
    SET(POINTER, args->groups, arena_record(&s->records, (size_t)args->group_count * args->group_stride));
    for (int64_t i = 0; i < args->group_count; i++) {
        fusestep_group *group = group_at(s, i);
        offer_struct(ROW_SIZE, group, sizeof *group, s->growth);
        SET(FLAGS, group->flags, (uint32_t)below(in, 16));
        SET(POINTER, group->lr, real(s, 0.01));
        SET(REAL, group->beta1, 0.9);
        SET(REAL, group->beta2, 0.999);
        SET(REAL, group->eps, 1e-8);
        SET(REAL, group->weight_decay, 0.1);
        SET(INTEGER, group->seed, 0);
    }
}

static void build_rows(scene *s, input *in, fusestep_adamw_args *args) {
    SET(STRIDE, args->row_stride, sizeof(fusestep_row) + s->growth);
    SET(POINTER, args->rows, arena_record(&s->records, (size_t)args->count * args->row_stride));
    void *steps = NULL;
    for (int64_t i = 0; i < args->count; i++) {
        fusestep_row *row = row_at(s, i);
        if (!steps || !one_in(in, 4)) {
            steps = arena_record(&s->records, sizeof(int64_t));
            offer(args->flags & FUSESTEP_FLOAT_STEPS ? SINGLE : INTEGER, steps);
        }
        offer_struct(ROW_SIZE, row, sizeof *row, s->growth);
        SET(ENUM, row->group, below(in, (int)args->group_count));
        SET(POINTER, row->steps, steps);
        SET(INTEGER, row->position, i);
        SET(INTEGER, row->offset, FUSESTEP_BLOCK * below(in, 2));
    }
}

static fusestep_result *new_result(scene *s) {
    fusestep_result *result = arena_record(&s->records, sizeof *result + s->growth);
    offer_struct(SIZE, result, sizeof *result, s->growth);
    offer(INTEGER, &result->steps);
    offer(INTEGER, &result->skipped_steps);
    offer(INTEGER, &result->skips_in_a_row);
    return result;
}

static void build_step(scene *s, input *in, fusestep_adamw_args *args) {
    args->flags = (uint32_t)below(in, 128);
    if (args->flags & FUSESTEP_CLIP_GLOBAL_NORM) args->flags &= ~(uint32_t)FUSESTEP_CLIP_TENSOR_NORM;
    build_groups(s, in, args);
    build_rows(s, in, args);
    SET(REAL, args->max_value, args->flags & FUSESTEP_CLIP_VALUE ? 1 : 0);
    SET(REAL, args->max_norm, args->flags & (FUSESTEP_CLIP_TENSOR_NORM | FUSESTEP_CLIP_GLOBAL_NORM) ? 1 : 0);
    MAYBE(args->grad_multiplier, real(s, 0.5));
    MAYBE(args->result, new_result(s));
    MAYBE(args->batches, integers(s, in, 1));
    if (one_in(in, 4)) SET(POINTER, args->terms, integers(s, in, args->count));
    if (one_in(in, 8)) args->skip = (const int32_t *)integers(s, in, 1);
    if (one_in(in, 2)) SET(POINTER, args->sum_squares, measures(s)), SET(POINTER, args->largest, measures(s));
    if (!(args->flags & FUSESTEP_ZERO_GRADS) && one_in(in, 3))
        args->grad_indices = index_places(s, in, false);
    s->known_norm = real(s, 2);
    if (one_in(in, 8)) args->known_norm = s->known_norm;
}

static void build_accumulate(scene *s, input *in, fusestep_accumulate_args *args) {
    MAYBE(args->scale, real(s, 0.5));
    MAYBE(args->norm, real(s, 0));
    MAYBE(args->batches, integers(s, in, 1));
    MAYBE(args->terms, integers(s, in, args->count));
    if (args->terms || below(in, 2)) SET(POINTER, args->sum_squares, measures(s));
    if (args->terms || below(in, 2)) SET(POINTER, args->largest, measures(s));
    if (!args->terms) args->flags = (uint32_t)below(in, 2);
    if (one_in(in, 3)) args->grad_indices = index_places(s, in, false);
}

static void build_options(scene *s, input *in, arguments *args) {
    switch (s->call) {
    case NORM:
        MAYBE(args->norm.sum_squares, measures(s));
        MAYBE(args->norm.largest, measures(s));
        MAYBE(args->norm.norm, real(s, 0));
        break;
    case ACCUMULATE: build_accumulate(s, in, &args->accumulate); break;
    case CLIP:
        args->clip.flags = 1u << below(in, 3);
        SET(REAL, args->clip.threshold, 0.001);
        MAYBE(args->clip.norm, real(s, 0));
        break;
    case SCALE: SET(POINTER, args->scale.factor, real(s, 0.5)); break;
    case GATHER: SET(POINTER, args->gather.indices, index_places(s, in, true)); break;
    case SCATTER:
        SET(POINTER, args->scatter.indices, index_places(s, in, true));
        SET(INTEGER, args->scatter.op, below(in, FUSESTEP_SCATTER_MAX + 1));
        break;
    case COALESCE:
        args->coalesce.flags = (uint32_t)below(in, 2);
        SET(POINTER, args->coalesce.indices, index_places(s, in, true));
        SET(POINTER, args->coalesce.sum_indices, (int64_t *const *)index_places(s, in, true));
        SET(POINTER, args->coalesce.sum_counts, integers(s, in, args->coalesce.count));
        break;
    case ADAMW: build_step(s, in, &args->adamw); break;
    default: break;
    }
}

/* One thread, so that a run repeats, in the order least like the usual. */
static void run_backwards(void *pool, int64_t tasks, void (*run)(void *work, int64_t task), void *work) {
    (void)pool;
    while (tasks > 0) run(work, --tasks);
}

static void build_context(scene *s, input *in) {
    fusestep_context *context = s->context = arena_record(&s->records, sizeof *context + s->growth);
    offer_struct(SIZE, context, sizeof *context, s->growth);
    SET(ENUM, context->isa, below(in, 2));
    SET(ENUM, context->num_threads, below(in, 5));
    SET(FLAGS, context->flags, one_in(in, 16) ? FUSESTEP_CHECK_ONLY : 0);
    SET(POINTER, context->fault, arena_record(&s->records, sizeof *context->fault + s->growth));
    offer_struct(SIZE, context->fault, sizeof *context->fault, s->growth);
    if (!one_in(in, 3)) context->parallel_for = run_backwards;
    if (one_in(in, 128)) context->device = (const void *)context;
}

void build_scene(scene *s, input *in) {
    static const call calls[] = {NORM,  ACCUMULATE, CLIP,  SCALE, CAST, GATHER,  SCATTER,
                                 ADAMW, ADAMW,      ADAMW, ADAMW, CAST, COALESCE};
    *s = (scene){.records = s->records, .data = s->data};
    arena_clear(&s->records, "records");
    arena_clear(&s->data, "tensors");
    forget_fields();
    s->call = PICK(in, calls);
    s->large = seldom(in, 300);
    s->growth = one_in(in, 4) ? 16 : 0;
    s->pitch = sizeof(fusestep_tensor) + s->growth + 8 * one_in(in, 4);
    build_context(s, in);

    /* All of the union, so that its members may be formed. What lies past this call's own is not exposed. */
    const size_t size = signatures[s->call].args_size;
    s->args = arena_take(&s->records, sizeof *s->args + s->growth);
    arena_expose(&s->records, (range){(uintptr_t)s->args, (uintptr_t)s->args + size + s->growth});
    offer_struct(SIZE, s->args, size, s->growth);
    offer(FLAGS, &s->args->norm.flags);
    SET(COUNT, s->args->norm.count, (1 + below(in, MAX_ROWS + 1)) % (MAX_ROWS + 1));
    SET(STRIDE, s->args->norm.stride, s->pitch);
    build_options(s, in, s->args);
    build_tensors(s, in);
}
