#include "runtime/cpus.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_OPENMP_RUNTIMES = 8, MAX_CPUS_IN_A_PLACE = 1024 };

static void add_cpus(fs_cpus *cpus, const fs_cpus *more) {
    CPU_OR_S(sizeof *cpus, cpus->sets, cpus->sets, more->sets);
}

void fs_add_affinity(fs_cpus *cpus, pid_t thread) {
    fs_cpus mask = {0};
    if (sched_getaffinity(thread, sizeof mask, mask.sets) == 0) add_cpus(cpus, &mask);
}

static bool openmp_may_pin(void) {
    return getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") ||
           getenv("KMP_AFFINITY");
}

/* OpenMP divides the mask that the process started with into places, and pins each of its threads, the main
 * one included, to one place. The places are then the only record of that first mask. */
static void add_places_around(fs_cpus *cpus, const fs_cpus *pinned, void *runtime) {
    int (*count_places)(void) = dlsym(runtime, "omp_get_num_places");
    int (*count_cpus)(int place) = dlsym(runtime, "omp_get_place_num_procs");
    void (*list_cpus)(int place, int *ids) = dlsym(runtime, "omp_get_place_proc_ids");
    if (!count_places || !count_cpus || !list_cpus) return;

    fs_cpus all = {0};
    bool pinned_to_a_place = false;
    for (int place = 0, places = count_places(); place < places; place++) {
        int ids[MAX_CPUS_IN_A_PLACE], count = count_cpus(place);
        if (count > MAX_CPUS_IN_A_PLACE) return;
        list_cpus(place, ids);
        fs_cpus members = {0};
        for (int i = 0; i < count; i++) CPU_SET_S(ids[i], sizeof members, members.sets);
        pinned_to_a_place |= fs_same_cpus(&members, pinned);
        add_cpus(&all, &members);
    }
    if (pinned_to_a_place) add_cpus(cpus, &all);
}

typedef struct {
    const char *paths[MAX_OPENMP_RUNTIMES];
    int count;
} runtimes;

/* Wheels bring runtimes of their own, under names such as libgomp-a34b3233.so.1. */
static int note_if_openmp(struct dl_phdr_info *library, size_t size, void *found) {
    (void)size;
    runtimes *r = found;
    const char *path = library->dlpi_name;
    if (path && (strstr(path, "/libgomp") || strstr(path, "/libomp") || strstr(path, "/libiomp")))
        r->paths[r->count++] = path;
    return r->count == MAX_OPENMP_RUNTIMES;
}

static void add_openmp_places(fs_cpus *cpus, const fs_cpus *pinned) {
    /* Calling dlopen by name would make the linker warn about every static program. */
    void *(*open_library)(const char *path, int flags) = dlsym(RTLD_DEFAULT, "dlopen");
    runtimes found = {0};
    if (open_library) dl_iterate_phdr(note_if_openmp, &found);
    for (int i = 0; i < found.count; i++) {
        void *runtime = open_library(found.paths[i], RTLD_LAZY | RTLD_NOLOAD);
        if (!runtime) continue;
        add_places_around(cpus, pinned, runtime);
        dlclose(runtime);
    }
}

void fs_widen_if_pinned(fs_cpus *cpus) {
    const fs_cpus callers = *cpus;
    if (fs_count_cpus(&callers) == 1) fs_add_affinity(cpus, getpid());
    if (openmp_may_pin()) add_openmp_places(cpus, &callers);
}
