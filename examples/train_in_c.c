/* Learns to predict ratings, as the product of a user's and an item's embedding, with steps that run on the
 * program's own threads.
 *
 *     cc -O2 -pthread train_in_c.c $(pkg-config --cflags --libs fusestep) -lm
 *     ./a.out [THREADS]
 *
 * With 0 threads it leaves the work to fusestep's pool, and ends with the same weights. It is C++20 too.
 */
#include <fusestep.h>
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

/* ---- The host's thread pool ---- */

enum { MAX_THREADS = 64 };

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t posted, finished;
    void (*run)(void *work, int64_t task);
    void *work;
    int64_t tasks, next_task, unfinished;
    int64_t passes;
    bool closing;
    int count;
    pthread_t threads[MAX_THREADS];
} thread_pool;

static void *serve(void *argument) {
    thread_pool *pool = (thread_pool *)argument;
    pthread_mutex_lock(&pool->lock);
    while (!pool->closing) {
        if (pool->next_task == pool->tasks) {
            pthread_cond_wait(&pool->posted, &pool->lock);
            continue;
        }
        int64_t task = pool->next_task++;
        pthread_mutex_unlock(&pool->lock);
        pool->run(pool->work, task);
        pthread_mutex_lock(&pool->lock);
        if (--pool->unfinished == 0) pthread_cond_signal(&pool->finished);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

/* The hook: runs each task once, in any order, and returns when all are done. */
static void parallel_for(void *argument, int64_t tasks, void (*run)(void *work, int64_t task), void *work) {
    thread_pool *pool = (thread_pool *)argument;
    pthread_mutex_lock(&pool->lock);
    pool->run = run;
    pool->work = work;
    pool->tasks = pool->unfinished = tasks;
    pool->next_task = 0;
    pool->passes++;
    pthread_cond_broadcast(&pool->posted);
    while (pool->unfinished > 0) pthread_cond_wait(&pool->finished, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

static bool open_pool(thread_pool *pool, int threads) {
    for (; pool->count < threads; pool->count++)
        if (pthread_create(&pool->threads[pool->count], NULL, serve, pool) != 0) return false;
    return true;
}

static void close_pool(thread_pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->closing = true;
    pthread_cond_broadcast(&pool->posted);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->count; i++) pthread_join(pool->threads[i], NULL);
}

/* ---- The model ---- */

enum { USERS, ITEMS, TABLES };
enum { ROWS = 2048, WIDTH = 32, TASTES = 4, BATCH = 8192, STEPS = 300 };

static struct {
    float weights[ROWS][WIDTH], grad[ROWS][WIDTH], m[ROWS][WIDTH], v[ROWS][WIDTH];
    float tastes[ROWS][TASTES]; /* what the ratings come from, which the model never sees */
} tables[TABLES];

/* From 0 up to 1. */
static float uniform(void) {
    static uint64_t state;
    state = state * UINT64_C(6364136223846793005) + 1;
    return (float)(state >> 40) / (1 << 24);
}

static float dot(const float *a, const float *b, int count) {
    float sum = 0;
    for (int i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static void randomize(void) {
    for (int table = 0; table < TABLES; table++)
        for (int row = 0; row < ROWS; row++) {
            for (int i = 0; i < TASTES; i++) tables[table].tastes[row][i] = 2 * uniform() - 1;
            for (int i = 0; i < WIDTH; i++)
                tables[table].weights[row][i] = (2 * uniform() - 1) / (float)WIDTH;
        }
}

static bool is_held_out(int user, int item) { return user % 61 == item % 61; }

static float error_of(int user, int item) {
    float rating = dot(tables[USERS].tastes[user], tables[ITEMS].tastes[item], TASTES);
    return dot(tables[USERS].weights[user], tables[ITEMS].weights[item], WIDTH) - rating;
}

/* Adds the gradient of a random batch's squared errors, halved. */
static void backward(void) {
    for (int sample = 0; sample < BATCH;) {
        int user = (int)((float)ROWS * uniform()), item = (int)((float)ROWS * uniform());
        if (is_held_out(user, item)) continue;
        float error = error_of(user, item);
        for (int i = 0; i < WIDTH; i++) {
            tables[USERS].grad[user][i] += error * tables[ITEMS].weights[item][i];
            tables[ITEMS].grad[item][i] += error * tables[USERS].weights[user][i];
        }
        sample++;
    }
}

static double held_out_error(void) {
    double squares = 0, count = 0;
    for (int user = 0; user < ROWS; user++)
        for (int item = 0; item < ROWS; item++)
            if (is_held_out(user, item)) {
                squares += pow(error_of(user, item), 2);
                count++;
            }
    return sqrt(squares / count);
}

/* FNV-1a. */
static uint64_t hash_of_weights(void) {
    uint64_t hash = UINT64_C(0xcbf29ce484222325);
    for (int table = 0; table < TABLES; table++)
        for (size_t i = 0; i < sizeof tables[table].weights; i++)
            hash = (hash ^ ((const unsigned char *)tables[table].weights)[i]) * UINT64_C(0x100000001b3);
    return hash;
}

/* ---- Training ---- */

static fusestep_tensor describe(float (*matrix)[WIDTH]) {
    static const int64_t shape[] = {ROWS, WIDTH};
    fusestep_tensor tensor = {
        .size = sizeof tensor, .dtype = FUSESTEP_FLOAT32, .data = matrix, .shape = shape, .ndim = 2};
    return tensor;
}

static bool train(thread_pool *pool) {
    fusestep_tensor params[TABLES], grads[TABLES], m[TABLES], v[TABLES];
    fusestep_row rows[TABLES];
    int64_t steps = 0;
    for (int table = 0; table < TABLES; table++) {
        params[table] = describe(tables[table].weights);
        grads[table] = describe(tables[table].grad);
        m[table] = describe(tables[table].m);
        v[table] = describe(tables[table].v);
        fusestep_row row = {.size = sizeof row, .steps = &steps};
        rows[table] = row;
    }

    /* One call averages the gradients, clips them, updates, and clears them for the next batch. */
    double lr, average = 1.0 / (double)BATCH;
    fusestep_group group = {
        .size = sizeof group, .lr = &lr, .beta1 = 0.9, .beta2 = 0.99, .eps = 1e-8, .weight_decay = 0.01};
    fusestep_result result = {.size = sizeof result};
    fusestep_adamw_args args = {
        .size = sizeof args,
        .flags = (uint32_t)FUSESTEP_CLIP_GLOBAL_NORM | FUSESTEP_ZERO_GRADS,
        .count = TABLES,
        .stride = sizeof params[0],
        .params = params,
        .grads = grads,
        .m = m,
        .v = v,
        .rows = rows,
        .row_stride = sizeof rows[0],
        .groups = &group,
        .group_count = 1,
        .group_stride = sizeof group,
        .max_norm = 0.01,
        .grad_multiplier = &average,
        .result = &result,
    };

    size_t bytes = fusestep_workspace_bytes(params, args.count, args.stride);
    fusestep_fault fault = {.size = sizeof fault};
    fusestep_context context = {
        .size = sizeof context,
        .workspace = malloc(bytes),
        .workspace_bytes = bytes,
        .fault = &fault,
        .parallel_for = pool->count > 0 ? parallel_for : NULL,
        .pool = pool,
        .num_threads = pool->count,
    };

    fusestep_status status = FUSESTEP_OK;
    while (steps < STEPS && result.skipped_steps == 0 && status == FUSESTEP_OK) {
        if (steps % 100 == 0) printf("step %3" PRId64 ": held-out error %.4f\n", steps, held_out_error());
        backward();
        lr = 0.03 * (double)(STEPS - steps) / (double)STEPS;
        status = fusestep_adamw(&args, FUSESTEP_STEP, &context);
    }
    free(context.workspace);
    if (status != FUSESTEP_OK) fprintf(stderr, "%s: %s\n", fault.field, fusestep_status_message(status));
    if (result.skipped_steps > 0) fprintf(stderr, "the gradient is not finite\n");
    return steps == STEPS;
}

int main(int argc, char **argv) {
    char *end = NULL;
    long threads = argc > 1 ? strtol(argv[1], &end, 10) : 2;
    if (argc > 2 || (end && (end == argv[1] || *end)) || threads < 0 || threads > MAX_THREADS) {
        fprintf(stderr, "usage: %s [THREADS], from 0 to %d\n", argv[0], MAX_THREADS);
        return 2;
    }
    static thread_pool pool = {.lock = PTHREAD_MUTEX_INITIALIZER,
                               .posted = PTHREAD_COND_INITIALIZER,
                               .finished = PTHREAD_COND_INITIALIZER};
    if (!open_pool(&pool, (int)threads)) {
        fprintf(stderr, "could not start %ld threads\n", threads);
        return 1;
    }
    randomize();
    bool trained = train(&pool);
    close_pool(&pool);
    if (!trained) return 1;
    printf("step %3d: held-out error %.4f\n", STEPS, held_out_error());
    printf("weights %016" PRIx64 "\n", hash_of_weights());
    printf("%" PRId64 " passes ran on the program's %d threads\n", pool.passes, pool.count);
}
