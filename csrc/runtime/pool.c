#include "runtime/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#include "runtime/clock.h"
#include "runtime/cpus.h"
#include "runtime/thread_count.h"

/* Long enough to stay awake from a step's measure to its apply, too short to matter to anything else. */
enum { SPIN_NANOSECONDS = 100000 };

/* The default stack follows `ulimit -s`, and may be too small for the kernels' staging buffers. */
enum { MIN_WORKER_STACK_BYTES = 1 << 20 };

typedef struct region {
    void (*run)(void *work, int64_t task);
    void *work;
    int64_t tasks;
    _Atomic int64_t next_task;
    _Atomic int helpers; /* workers inside */
    int seats;           /* for more workers */
    struct region *next;
} region;

static struct {
    pthread_mutex_t lock;
    pthread_cond_t posted, helper_left;
    region *open; /* one for each caller at work */
    _Atomic int free_seats;
    _Atomic int workers;
    fs_cpus callers_cpus, usable_cpus; /* the last caller's mask, and what fs_widen_if_pinned made of it */
    fs_cpus workers_cpus;
    int steered; /* workers whose mask is `workers_cpus` */
    pthread_t threads[FS_MAX_THREADS];
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER,
          .posted = PTHREAD_COND_INITIALIZER,
          .helper_left = PTHREAD_COND_INITIALIZER};

/* Yields as it spins, in case the awaited thread needs this very core. */
static void spin_until(_Atomic int *count, bool zero) {
    for (int64_t deadline = fs_nanoseconds() + SPIN_NANOSECONDS;
         (*count == 0) != zero && fs_nanoseconds() < deadline;)
        sched_yield();
}

static void drain(region *r) {
    for (int64_t task; (task = r->next_task++) < r->tasks;) r->run(r->work, task);
}

static region *take_seat(void) {
    spin_until(&pool.free_seats, false);
    pthread_mutex_lock(&pool.lock);
    while (pool.free_seats == 0) pthread_cond_wait(&pool.posted, &pool.lock);
    region *r = pool.open;
    while (r->seats == 0) r = r->next;
    r->seats--;
    r->helpers++;
    pool.free_seats--;
    pthread_mutex_unlock(&pool.lock);
    return r;
}

static void *serve(void *unused) {
    for (;;) {
        region *r = take_seat();
        drain(r);
        pthread_mutex_lock(&pool.lock);
        if (--r->helpers == 0) pthread_cond_broadcast(&pool.helper_left);
        pthread_mutex_unlock(&pool.lock);
    }
    return unused;
}

/* A forked child has none of the workers, and may have inherited a lock that one of them held. */
static void forget_workers(void) {
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.posted, NULL);
    pthread_cond_init(&pool.helper_left, NULL);
    pool.open = NULL;
    pool.free_seats = 0;
    pool.workers = 0;
    pool.steered = 0;
    pool.callers_cpus = (fs_cpus){0};
}

__attribute__((constructor)) static void watch_for_fork(void) { pthread_atfork(NULL, NULL, forget_workers); }

static bool create_thread(pthread_t *thread) {
    pthread_attr_t attributes;
    size_t stack_bytes;
    if (pthread_getattr_default_np(&attributes) != 0) return false;
    pthread_attr_getstacksize(&attributes, &stack_bytes);
    if (stack_bytes < MIN_WORKER_STACK_BYTES) pthread_attr_setstacksize(&attributes, MIN_WORKER_STACK_BYTES);
    bool created = pthread_create(thread, &attributes, serve, NULL) == 0;
    pthread_attr_destroy(&attributes);
    return created;
}

/* Workers block signals, which belong to the host's threads. SIGSEGV and SIGBUS stay open, so that the
 * host's crash handler still sees them. */
static bool start_worker(void) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    bool started = create_thread(&pool.threads[pool.workers]);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    /* The creator names the worker, which on a busy machine may not run for a long time. */
    if (started) pthread_setname_np(pool.threads[pool.workers], "fusestep");
    return started;
}

bool fs_pool_reserve(int threads) {
    if (pool.workers < threads - 1) {
        pthread_mutex_lock(&pool.lock);
        while (pool.workers < threads - 1 && start_worker()) pool.workers++;
        pthread_mutex_unlock(&pool.lock);
    }
    return pool.workers >= threads - 1;
}

/* Linux tends to wake a thread on the waker's core, above all in a virtual machine, and may take longer
 * than a small step lasts to move it. So the workers may run on every usable CPU but the caller's. */
static void keep_workers_off_this_cpu(void) {
    fs_cpus cpus = {0};
    fs_add_affinity(&cpus, 0);
    if (!fs_same_cpus(&cpus, &pool.callers_cpus)) {
        pool.usable_cpus = pool.callers_cpus = cpus;
        fs_widen_if_pinned(&pool.usable_cpus);
    }
    cpus = pool.usable_cpus;
    int cpu = sched_getcpu();
    if (cpu < 0 || fs_count_cpus(&cpus) < 2) return;
    CPU_CLR_S(cpu, sizeof cpus, cpus.sets);
    if (!fs_same_cpus(&cpus, &pool.workers_cpus)) {
        pool.workers_cpus = cpus;
        pool.steered = 0;
    }
    while (pool.steered < pool.workers)
        pthread_setaffinity_np(pool.threads[pool.steered++], sizeof cpus, cpus.sets);
}

void fs_pool_run(int threads, int64_t tasks, void (*run)(void *work, int64_t task), void *work) {
    region r = {.run = run, .work = work, .tasks = tasks, .seats = threads - 1};
    pthread_mutex_lock(&pool.lock);
    if (!pool.open) keep_workers_off_this_cpu();
    r.next = pool.open;
    pool.open = &r;
    pool.free_seats += r.seats;
    pthread_mutex_unlock(&pool.lock);
    for (int seat = 1; seat < threads; seat++) pthread_cond_signal(&pool.posted);

    drain(&r);

    /* Closing the region first means that a worker who is slow to wake is not waited for. */
    pthread_mutex_lock(&pool.lock);
    region **link = &pool.open;
    while (*link != &r) link = &(*link)->next;
    *link = r.next;
    pool.free_seats -= r.seats;
    pthread_mutex_unlock(&pool.lock);

    spin_until(&r.helpers, true);
    pthread_mutex_lock(&pool.lock);
    while (r.helpers > 0) pthread_cond_wait(&pool.helper_left, &pool.lock);
    pthread_mutex_unlock(&pool.lock);
}
