/* Passes that move the same bytes as the benchmark's workloads and compute next to nothing.
 * Integer additions stand in for the arithmetic, so that no value can slow them down. */

#include <stddef.h>
#include <stdint.h>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

/* The CPU's own width: a wider vector would go through the stack. */
#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define STORE_PAST_CACHE(target, value) _mm512_stream_si512((__m512i *)(target), (__m512i)(value))
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define STORE_PAST_CACHE(target, value) _mm256_stream_si256((__m256i *)(target), (__m256i)(value))
#elif defined(__SSE2__)
#define VECTOR_BYTES 16
#define STORE_PAST_CACHE(target, value) _mm_stream_si128((__m128i *)(target), (__m128i)(value))
#else
#define VECTOR_BYTES 16
#define STORE_PAST_CACHE(target, value) (*(target) = (value))
#endif

enum { VECTORS_PER_LINE = 64 / VECTOR_BYTES };

typedef uint32_t vector __attribute__((vector_size(VECTOR_BYTES)));

typedef struct {
    vector part[VECTORS_PER_LINE];
} line; /* one cache line */

/* A unit is 32 parameters: one line of a 16-bit array, or two of a 32-bit one. */
enum { UNITS_PER_CHUNK = 4096 };

/* How to walk memory. The best choice depends on the CPU and the pass, so the caller tries several. */
typedef struct {
    size_t units; /* a multiple of UNITS_PER_CHUNK */
    size_t threads;
    size_t ways;           /* parts of a chunk that advance together; a power of two */
    size_t prefetch_bytes; /* 0 leaves it to the hardware */
    size_t
        prefetch_hint;   /* the locality of __builtin_prefetch: 3 for the first cache, 2 the second, 0 none */
    size_t bypass_cache; /* non-temporal stores for write-only arrays */
} walk;

const size_t stream_units_per_chunk = UNITS_PER_CHUNK;

#define FOR_EACH_CHUNK(chunk, how)                                                                           \
    _Pragma("omp for schedule(dynamic) nowait") for (size_t chunk = 0; chunk < (how).units;                  \
                                                     chunk += UNITS_PER_CHUNK)

#define FOR_EACH_UNIT(unit, chunk, how)                                                                      \
    for (size_t part = UNITS_PER_CHUNK / (how).ways, first = (chunk); first < (chunk) + part; first++)       \
        for (size_t unit = first; unit < (chunk) + UNITS_PER_CHUNK; unit += part)

static inline const line *fetched(const line *source, walk how) {
    const void *ahead = (const void *)((uintptr_t)source + how.prefetch_bytes);
    if (!how.prefetch_bytes) return source;
    if (how.prefetch_hint == 3)
        __builtin_prefetch(ahead, 0, 3);
    else if (how.prefetch_hint == 2)
        __builtin_prefetch(ahead, 0, 2);
    else
        __builtin_prefetch(ahead, 0, 0);
    return source;
}

static inline void add_to(line *target, const line *source, walk how) {
    fetched(target, how);
    for (int i = 0; i < VECTORS_PER_LINE; i++) target->part[i] += source->part[i];
}

static inline void overwrite(line *target, const line *source, walk how) {
    for (int i = 0; i < VECTORS_PER_LINE; i++) {
        if (how.bypass_cache) {
            STORE_PAST_CACHE(&target->part[i], source->part[i]);
        } else {
            target->part[i] = source->part[i];
        }
    }
}

static inline vector folded(const line *source) {
    vector sum = {0};
    for (int i = 0; i < VECTORS_PER_LINE; i++) sum += source->part[i];
    return sum;
}

/* The norm pass. The sum is returned so that the reads cannot be dropped. */
uint32_t stream_read(walk how, const line *grads, size_t lines_per_unit) {
    uint32_t total = 0;
#pragma omp parallel num_threads(how.threads) firstprivate(how) reduction(+ : total)
    FOR_EACH_CHUNK(chunk, how) {
        vector sum = {0};
        FOR_EACH_UNIT(unit, chunk, how) {
            sum += folded(fetched(grads + lines_per_unit * unit, how));
            if (lines_per_unit == 2) sum += folded(fetched(grads + 2 * unit + 1, how));
        }
        for (size_t lane = 0; lane < sizeof sum / sizeof sum[0]; lane++) total += sum[lane];
    }
    return total;
}

/* The update. A bfloat16 parameter and its residual weigh the same as one float32 parameter.
 * `v` is NULL for a rule with one state. */
void stream_update(walk how, const line *grads, size_t lines_per_unit, line *params, line *m, line *v) {
#pragma omp parallel num_threads(how.threads) firstprivate(how)
    FOR_EACH_CHUNK(chunk, how) {
        FOR_EACH_UNIT(unit, chunk, how) {
            const line *grad = fetched(grads + lines_per_unit * unit, how);
            for (size_t i = 2 * unit; i < 2 * unit + 2; i++) {
                if (i % 2 == 1 && lines_per_unit == 2) grad = fetched(grads + i, how);
                add_to(params + i, grad, how);
                add_to(m + i, grad, how);
                if (v) add_to(v + i, grad, how);
            }
        }
    }
}

/* The first micro-batch: 16-bit gradients replace the 32-bit sums. */
void stream_overwrite(walk how, const line *grads, line *sums) {
#pragma omp parallel num_threads(how.threads) firstprivate(how)
    {
        FOR_EACH_CHUNK(chunk, how) {
            FOR_EACH_UNIT(unit, chunk, how) {
                const line *grad = fetched(grads + unit, how);
                overwrite(sums + 2 * unit, grad, how);
                overwrite(sums + 2 * unit + 1, grad, how);
            }
        }
        __atomic_thread_fence(__ATOMIC_SEQ_CST); /* drains the non-temporal stores */
    }
}

/* A later micro-batch. */
void stream_accumulate(walk how, const line *grads, line *sums) {
#pragma omp parallel num_threads(how.threads) firstprivate(how)
    FOR_EACH_CHUNK(chunk, how) {
        FOR_EACH_UNIT(unit, chunk, how) {
            const line *grad = fetched(grads + unit, how);
            add_to(sums + 2 * unit, grad, how);
            add_to(sums + 2 * unit + 1, grad, how);
        }
    }
}
