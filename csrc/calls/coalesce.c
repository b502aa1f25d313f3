/* fusestep_coalesce. */
#include "calls/slice_sums.h"
#include "runtime/validate.h"

enum { VALUES, SUMS };

/* The three parts of a row's `sum_indices`, each with an entry for every slice. */
typedef struct {
    int64_t *indices; /* of the sums */
    int64_t *order;   /* the slices, sorted by their indices */
    int64_t *starts;  /* of each sum's run in `order` */
} grouping;

static int64_t slices_in(const fs_job *job, int64_t row) {
    return fs_tensor(job, job->table.first_column, row)->shape[0];
}

static grouping grouping_of(const fs_job *job, int64_t row) {
    int64_t *room = ((const fusestep_coalesce_args *)job->args)->sum_indices[row];
    return (grouping){room, room + slices_in(job, row), room + 2 * slices_in(job, row)};
}

/* The counts of a digit this wide stay in the L1 cache. */
enum { MAX_DIGIT_BITS = 11 };

/* One stable pass of a radix sort. A NULL `from` stands for the order in which the indices are listed. */
static void sort_by_digit(const int64_t *indices, int64_t count, int shift, int bits, const int64_t *from,
                          int64_t *to) {
    int64_t next[1 << MAX_DIGIT_BITS];
    const int64_t mask = (1 << bits) - 1;
    memset(next, 0, sizeof *next << bits);
    for (int64_t k = 0; k < count; k++) next[indices[k] >> shift & mask]++;
    for (int64_t digit = 0, total = 0; digit <= mask; digit++) {
        const int64_t size = next[digit];
        next[digit] = total;
        total += size;
    }
    for (int64_t k = 0; k < count; k++) {
        const int64_t slice = from ? from[k] : k;
        to[next[indices[slice] >> shift & mask]++] = slice;
    }
}

static void sort(const int64_t *indices, int64_t count, int64_t *order, int64_t *spare) {
    uint64_t used_bits = 1;
    for (int64_t k = 0; k < count; k++) used_bits |= (uint64_t)indices[k];
    const int bits = 64 - __builtin_clzll(used_bits), passes = (bits + MAX_DIGIT_BITS - 1) / MAX_DIGIT_BITS;
    const int digit_bits = (bits + passes - 1) / passes;
    const int64_t *from = NULL;
    for (int pass = 0; pass < passes; pass++) {
        int64_t *to = (passes - pass) % 2 ? order : spare; /* the last pass fills `order` */
        sort_by_digit(indices, count, pass * digit_bits, digit_bits, from, to);
        from = to;
    }
}

static void group_row(const void *work, int64_t row) {
    const fs_job *job = work;
    const fusestep_coalesce_args *args = job->args;
    const int64_t *indices = args->indices[row], count = slices_in(job, row);
    args->sum_counts[row] = 0;
    if (!count) return;
    const grouping g = grouping_of(job, row);
    sort(indices, count, g.order, g.starts);
    const bool keeps_repeats = args->flags & FUSESTEP_KEEP_REPEATS;
    int64_t runs = 0;
    /* No branch here depends on the indices, whose repeats cannot be predicted. */
    for (int64_t k = 0, last = -1; k < count; k++) {
        const int64_t index = indices[g.order[k]];
        g.indices[runs] = index;
        g.starts[runs] = k;
        runs += keeps_repeats | (index != last);
        last = index;
    }
    args->sum_counts[row] = runs;
}

static fs_pass pass_of(const fs_job *job, int64_t row) {
    const fusestep_tensor *values = fs_tensor(job, job->table.first_column, row);
    return fs_adding_pass(values, fs_is_single(values));
}

/* A chunk sums the runs that start among its slices, counted in sorted order. */
static void sum_chunk(const fs_job *job, const fs_chunk *chunk) {
    const fusestep_coalesce_args *args = job->args;
    const fusestep_tensor *values = fs_tensor(job, args->values, chunk->row);
    const fs_slices sums = fs_slices_of(fs_tensor(job, args->sums, chunk->row));
    const grouping g = grouping_of(job, chunk->row);
    fs_adder adder;
    fs_init_adder(&adder, job, values, fs_is_single(values), FS_UNSCALED);
    adder.order = g.order;

    const int64_t width = sums.width, count = values->shape[0], all_runs = args->sum_counts[chunk->row];
    const int64_t end = fs_first_at_least(g.starts, all_runs, (chunk->end + width - 1) / width);
    const int64_t most_runs = fs_runs_in_a_stage(width), ahead = fs_slices_ahead(&adder.values);
    const int item = fs_dtype_bytes(adder.dtype);
    const bool in_place = width % FS_BLOCK == 0 && fs_is_contiguous(sums.tensor);
    _Alignas(64) char stage[FS_STAGE_BYTES];
    int64_t starts[FS_MAX_RUNS + 1];
    for (int64_t run = fs_first_at_least(g.starts, all_runs, (chunk->first + width - 1) / width); run < end;
         run += most_runs) {
        const int64_t runs = fs_least(most_runs, end - run);
        for (int64_t r = 0; r <= runs; r++) starts[r] = run + r < all_runs ? g.starts[run + r] : count;
        for (int64_t k = starts[0] + ahead; ahead && k < fs_least(starts[runs] + ahead, count); k++)
            fs_prefetch_slice(&adder.values, g.order[k], 0, width);
        for (int64_t at = 0; at < width; at += FS_STAGE) {
            const int64_t length = fs_least(width - at, FS_STAGE);
            if (in_place) {
                fs_sum_runs(&adder, starts, runs, at, length, fs_slice_data(&sums, run) + at * item);
                continue;
            }
            fs_sum_runs(&adder, starts, runs, at, length, stage);
            for (int64_t r = 0; r < runs; r++)
                fs_transfer_slice(&sums, run + r, at, length, stage + r * length * item, FS_WRITE);
        }
    }
}

static fusestep_status check(fs_job *job, const fusestep_coalesce_args *args) {
    job->columns[VALUES] = (fs_column){"values", args->values};
    job->columns[SUMS] = (fs_column){"sums", args->sums};
    FS_TRY(fs_make_plan(job, "values"));
    for (int64_t row = 0; row < args->count; row++) {
        const fusestep_tensor *values = fs_tensor(job, args->values, row);
        FS_TRY(fs_admit(job, VALUES, row, FS_FLOATS, FS_READ));
        FS_TRY(
            fs_admit(job, SUMS, row, fs_is_single(values) ? FS_DTYPE(FLOAT32) : FS_DTYPE(FLOAT64), FS_WRITE));
        FS_TRY(fs_require(job, values->ndim > 0, "values", row));
        FS_TRY(fs_require(job, args->indices, "indices", -1));
        FS_TRY(fs_require(job, args->sum_counts, "sum_counts", -1));
        FS_TRY(fs_require(job, args->sum_indices && (args->sum_indices[row] || !values->shape[0]),
                          "sum_indices", row));
        FS_TRY(fs_check_indices(job, args->indices[row], values->shape[0], INT64_MAX, false, "indices", row));
    }
    return fs_check_overlap(job);
}

static fusestep_status run(fs_job *job) {
    FS_TRY(check(job, job->args));
    if (fs_checks_only(job)) return FUSESTEP_OK;
    FS_TRY(fs_require_kernels(job, pass_of));
    FS_TRY(fs_reserve_threads(job));
    if (job->table.count == 1)
        group_row(job, 0);
    else
        fs_run_tasks(job, job->table.count, group_row, job);
    fs_run_all_chunks(job, sum_chunk);
    return FUSESTEP_OK;
}

fusestep_status fusestep_coalesce(const fusestep_coalesce_args *args, const fusestep_context *context) {
    return fs_enter(args, sizeof *args, FUSESTEP_KEEP_REPEATS, context, run, NULL);
}
