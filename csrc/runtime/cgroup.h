/* The CPU quota of a Linux control group, version 1 or 2. */
#pragma once

/* The tightest quota over the process's groups and their ancestors, in CPUs rounded up; 0 for none.
 * `membership` is a file like /proc/self/cgroup, and `mount` a directory like /sys/fs/cgroup. */
int fs_cgroup_quota(const char *membership, const char *mount);
