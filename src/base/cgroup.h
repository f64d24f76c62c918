/* The limits that Linux's control groups, of version 1 or 2, put on this process. */
#ifndef NB_BASE_CGROUP_H
#define NB_BASE_CGROUP_H

#include <stdint.h>

#define NB_CGROUP_MEMBERSHIP "/proc/self/cgroup"
#define NB_CGROUP_ROOT "/sys/fs/cgroup"

/* Reads the two numbers that follow `key` on the first line that starts with it. Those that the file lacks,
 * or gives as a word such as "max", stay as they are. */
void nb_read_file_numbers(const char *folder, const char *name, const char *key, int64_t numbers[2]);
/* The least `limit` of the controller's groups that `membership` lists under `root`, and of their parents.
 * UINT64_MAX if there is none. */
uint64_t nb_cgroup_least(const char *membership, const char *root, const char *controller,
                         uint64_t (*limit)(const char *folder));

#endif
