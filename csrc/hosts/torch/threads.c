/* A fusestep_parallel_for over PyTorch's threads. They spin for milliseconds after each of its operations,
 * so a pool of our own would share the cores with them. A private library, apart from the ABI. */
#include <stdatomic.h>

#include "fusestep.h"

/* Filled in by Python, from PyTorch's stable C interface. */
typedef struct {
    int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                            void (*body)(int64_t begin, int64_t end, void *data), void *data);
} torch_pool;

typedef struct {
    void (*run)(void *work, int64_t task);
    void *work;
    int64_t tasks;
    _Atomic int64_t next_task;
} region;

/* PyTorch gives each thread an equal range, but tasks differ in length, so they come from a counter. */
static void drain(int64_t begin, int64_t end, void *data) {
    (void)begin, (void)end;
    region *r = data;
    for (int64_t task; (task = r->next_task++) < r->tasks;) r->run(r->work, task);
}

FUSESTEP_API void fusestep_on_torch_threads(void *pool, int64_t tasks, void (*run)(void *work, int64_t task),
                                            void *work) {
    region r = {.run = run, .work = work, .tasks = tasks};
    /* Should PyTorch fail, the step has been counted already and must be finished. */
    if (((const torch_pool *)pool)->parallel_for(0, tasks, 1, drain, &r) != 0) drain(0, 0, &r);
}
