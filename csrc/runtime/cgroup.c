#include "runtime/cgroup.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { PATH_BYTES = 4096 };

/* Reads up to two numbers. Anything else, such as "max" or a missing file, leaves them alone. */
static void read_numbers(const char *directory, const char *name, long long *first, long long *second) {
    char path[PATH_BYTES + 32];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    FILE *file = fopen(path, "re");
    if (!file) return;
    if (fscanf(file, "%lld", first) == 1 && second && fscanf(file, "%lld", second) != 1) *second = 0;
    fclose(file);
}

static int quota_in(const char *directory) {
    long long quota = 0, period = 0;
    read_numbers(directory, "cpu.max", &quota, &period);
    read_numbers(directory, "cpu.cfs_quota_us", &quota, NULL);
    read_numbers(directory, "cpu.cfs_period_us", &period, NULL);
    if (quota <= 0 || period <= 0 || quota / period >= INT_MAX) return 0;
    return (int)(quota / period + (quota % period > 0));
}

static int tighter(int a, int b) { return a == 0 || (b != 0 && b < a) ? b : a; }

/* A container mounts its own group as the top, but version 1 still lists paths from the host's top. So
 * leading names are dropped until the rest of the path exists. */
static bool find_group(char directory[PATH_BYTES], const char *mount, const char *hierarchy,
                       const char *group) {
    for (;; group = strchrnul(group + 1, '/')) {
        if (snprintf(directory, PATH_BYTES, "%s/%s%s", mount, hierarchy, group) >= PATH_BYTES) return false;
        if (access(directory, F_OK) == 0) return true;
        if (!*group) return false;
    }
}

/* The tightest quota of a group and its ancestors. */
static int quota_along(const char *mount, const char *hierarchy, const char *group) {
    char directory[PATH_BYTES];
    if (!find_group(directory, mount, hierarchy, group)) return 0;
    char *below_top = directory + strlen(mount) + 1 + strlen(hierarchy);
    int quota = quota_in(directory);
    for (char *slash; (slash = strrchr(below_top, '/'));) {
        *slash = '\0';
        quota = tighter(quota, quota_in(directory));
    }
    return quota;
}

static bool lists_cpu(const char *controllers) {
    for (const char *at = controllers; (at = strstr(at, "cpu")); at += 3)
        if ((at == controllers || at[-1] == ',') && (at[3] == ',' || at[3] == '\0')) return true;
    return false;
}

int fs_cgroup_quota(const char *membership, const char *mount) {
    FILE *file = fopen(membership, "re");
    if (!file) return 0;
    int quota = 0;
    /* Each line is id:controllers:path. Version 2 lists no controllers. */
    for (char line[PATH_BYTES]; fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':'), *group = controllers ? strchr(++controllers, ':') : NULL;
        if (!group) continue;
        *group++ = '\0';
        if (*controllers && !lists_cpu(controllers)) continue;
        quota = tighter(quota, quota_along(mount, controllers, group));
        if (*controllers) quota = tighter(quota, quota_along(mount, "cpu", group));
    }
    fclose(file);
    return quota;
}
