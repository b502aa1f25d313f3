/* The default thread count, on mocked machines. */
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/cgroup.h"
#include "runtime/thread_count.h"
#include "support/harness.h"

TEST(ranks_share_the_smaller_of_affinity_and_quota) {
    CHECK_EQUAL(fs_default_threads(8, 8, 0, 1), 8);
    CHECK_EQUAL(fs_default_threads(8, 8, 2, 1), 2);
    CHECK_EQUAL(fs_default_threads(2, 2, 8, 1), 2);
    CHECK_EQUAL(fs_default_threads(16, 16, 0, 4), 4);
    CHECK_EQUAL(fs_default_threads(64, 64, 7, 2), 3);
    CHECK_EQUAL(fs_default_threads(2, 2, 0, 8), 1);
    CHECK_EQUAL(fs_default_threads(4 * FS_MAX_THREADS, 4 * FS_MAX_THREADS, 0, 1), FS_MAX_THREADS);
}

TEST(cpus_that_a_launcher_has_divided_are_not_divided_again) {
    CHECK_EQUAL(fs_default_threads(8, 64, 0, 8), 8);  /* each rank has CPUs of its own */
    CHECK_EQUAL(fs_default_threads(32, 64, 0, 8), 8); /* four ranks on each of two NUMA nodes */
    CHECK_EQUAL(fs_default_threads(8, 64, 0, 2), 8);  /* most CPUs are given to no rank */
    CHECK_EQUAL(fs_default_threads(8, 64, 16, 8), 2); /* a quota covers all the ranks */
    CHECK_EQUAL(fs_default_threads(4, 64, 0, 1), 4);  /* taskset */
}

static void write_file(const char *path, const char *text) {
    char parent[256];
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        snprintf(parent, sizeof parent, "%.*s", (int)(slash - path), path);
        mkdir(parent, 0700);
    }
    FILE *file = fopen(path, "w");
    CHECK(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status, (void)type, (void)place;
    return remove(path);
}

/* `files` holds paths under the mount and their contents by turns, and ends in NULL. */
static int mocked_quota(const char *membership, const char *const *files) {
    char root[] = "/tmp/fusestep-cgroup-XXXXXX", list[64], path[256];
    CHECK(mkdtemp(root));
    snprintf(list, sizeof list, "%s/membership", root);
    if (membership) write_file(list, membership);
    for (; *files; files += 2) {
        snprintf(path, sizeof path, "%s/%s", root, files[0]);
        write_file(path, files[1]);
    }
    int quota = fs_cgroup_quota(list, root);
    CHECK(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
    return quota;
}

#define QUOTA(membership, ...) mocked_quota(membership, (const char *[]){__VA_ARGS__, NULL})

TEST(a_version_2_quota_is_rounded_up) {
    CHECK_EQUAL(QUOTA("0::/\n", "cpu.max", "200000 100000\n"), 2);
    CHECK_EQUAL(QUOTA("0::/job\n", "job/cpu.max", "250000 100000\n"), 3);
    CHECK_EQUAL(QUOTA("0::/a:b", "a:b/cpu.max", "1000 100000"), 1);
}

TEST(the_tightest_ancestor_sets_the_quota) {
    CHECK_EQUAL(QUOTA("0::/a/b/c\n", "a/b/c/cpu.max", "max 100\n", "a/b/cpu.max", "300 100\n", "a/cpu.max",
                      "800 100\n", "a/sibling/cpu.max", "100 100\n"),
                3);
    CHECK_EQUAL(QUOTA("0::/hidden/from/the/container\n", "cpu.max", "400 100\n"), 4);
}

TEST(a_version_1_quota_comes_from_the_cpu_controller) {
    CHECK_EQUAL(QUOTA("5:memory:/x\n4:cpu,cpuacct:/job\n0::/\n", "cpu,cpuacct/job/cpu.cfs_quota_us", "150\n",
                      "cpu,cpuacct/job/cpu.cfs_period_us", "100\n"),
                2);
    CHECK_EQUAL(QUOTA("4:cpuacct,cpu:/docker/id\n", "cpu/cpu.cfs_quota_us", "300\n", "cpu/cpu.cfs_period_us",
                      "100\n"),
                3);
    CHECK_EQUAL(
        QUOTA("3:cpuset:/job\n", "cpu/job/cpu.cfs_quota_us", "300\n", "cpu/job/cpu.cfs_period_us", "100\n"),
        0);
}

TEST(a_version_1_group_nested_in_a_container_s_own_is_found) {
    CHECK_EQUAL(QUOTA("4:cpu:/docker/id/job/rank\n", "cpu/cpu.cfs_quota_us", "800\n", "cpu/cpu.cfs_period_us",
                      "100\n", "cpu/job/cpu.cfs_quota_us", "200\n", "cpu/job/cpu.cfs_period_us", "100\n",
                      "cpu/job/rank/cpu.cfs_quota_us", "-1\n"),
                2);
    /* Outside a container the whole path exists, and a namesake nearer the top is another group. */
    CHECK_EQUAL(QUOTA("4:cpu:/user/job\n", "cpu/user/job/cpu.cfs_quota_us", "-1\n",
                      "cpu/job/cpu.cfs_quota_us", "200\n", "cpu/job/cpu.cfs_period_us", "100\n"),
                0);
}

TEST(unlimited_or_unreadable_groups_give_no_quota) {
    const char *const limits[] = {"max 100000\n",           "", "100\n", "100 0\n", "-1 100\n", "junk",
                                  "9000000000000000000 1\n"};
    for (int i = 0; i < LENGTH_OF(limits); i++) CHECK_EQUAL(QUOTA("0::/\n", "cpu.max", limits[i]), 0);
    CHECK_EQUAL(QUOTA("1:cpu:/\n", "cpu/cpu.cfs_quota_us", "-1\n", "cpu/cpu.cfs_period_us", "100\n"), 0);
    CHECK_EQUAL(QUOTA("junk\n:\n\n", "cpu.max", "100 100\n"), 0);
    CHECK_EQUAL(QUOTA(NULL, "cpu.max", "100 100\n"), 0);
}
