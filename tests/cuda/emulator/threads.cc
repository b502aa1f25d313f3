/* The threads of a block, as fibers that take turns: each runs until it has to wait for another. The order is
 * reversed from one block to the next, so that a missing barrier shows. */
#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx;

enum { MAX_THREADS = 256, WARP = 32, STACK_BYTES = 1 << 17 };

struct fiber {
    void *resume[5];
    bool started, running;
    uint64_t barriers, shuffles; /* reached so far */
    uint64_t offered[2];         /* by the parity of `shuffles`, as a partner may be one behind */
};

static fiber fibers[MAX_THREADS], scheduler;
static char stacks[MAX_THREADS][STACK_BYTES];
static void (*block_body)(void *);
static void *block_argument;
static unsigned block_threads;
static uint64_t arrivals, progress;

[[noreturn]] static void die(const char *why) {
    fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, why);
    abort();
}

static void run_fiber();

/* swapcontext would make two system calls each time. */
__attribute__((noinline, no_sanitize("address"))) static void enter(fiber *to) {
    if (to->started) __builtin_longjmp(to->resume, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[to - fibers];
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, run_fiber, 0);
    to->started = true;
    setcontext(&context);
}

__attribute__((noinline, no_sanitize("address"))) static void switch_to(fiber *to, fiber *from) {
    if (!__builtin_setjmp(from->resume)) enter(to);
}

static void yield() { switch_to(&scheduler, &fibers[threadIdx.x]); }

static void run_fiber() {
    for (;;) {
        block_body(block_argument);
        fibers[threadIdx.x].running = false;
        progress++;
        yield();
    }
}

void __syncthreads() {
    const uint64_t needed = ++fibers[threadIdx.x].barriers * block_threads;
    arrivals++, progress++;
    while (arrivals < needed) yield();
}

uint64_t exchange_in_warp(unsigned mask, uint64_t value, int distance) {
    const unsigned lane = threadIdx.x % WARP;
    if (!(mask >> lane & 1) || !(mask >> (lane ^ distance) & 1))
        die("a shuffle's mask leaves out one of its lanes");
    fiber *self = &fibers[threadIdx.x], *warp = self - lane;
    const uint64_t turn = ++self->shuffles;
    self->offered[turn % 2] = value;
    progress++;
    for (unsigned other = 0; other < WARP; other++)
        while (mask >> other & 1 && warp[other].shuffles < turn) yield();
    return warp[lane ^ distance].offered[turn % 2];
}

unsigned __ballot_sync(unsigned mask, bool vote) {
    exchange_in_warp(mask, vote, 0);
    const fiber *self = &fibers[threadIdx.x], *warp = self - threadIdx.x % WARP;
    unsigned votes = 0;
    for (unsigned lane = 0; lane < WARP; lane++)
        votes |= (unsigned)warp[lane].offered[self->shuffles % 2] << lane;
    return votes & mask;
}

void run_block(void (*body)(void *), void *argument, unsigned threads) {
    static bool backwards;
    if (threads > MAX_THREADS) die("too many threads");
    backwards = !backwards;
    block_body = body, block_argument = argument, block_threads = threads;
    arrivals = 0;
    scheduler.started = true;
    for (fiber &f : fibers) f.running = true, f.barriers = f.shuffles = 0;
    for (unsigned left = threads; left > 0;) {
        const uint64_t before = progress;
        for (unsigned turn = 0; turn < threads; turn++) {
            fiber *f = &fibers[threadIdx.x = backwards ? threads - 1 - turn : turn];
            if (!f->running) continue;
            switch_to(f, &scheduler);
            left -= !f->running;
        }
        if (progress == before) die("threads wait for one that will never come");
    }
}
