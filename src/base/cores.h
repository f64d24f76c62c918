#ifndef NB_BASE_CORES_H
#define NB_BASE_CORES_H

#include <stdint.h>

/* The physical cores in the affinity mask, or the cgroup quota if that is lower. */
uint32_t nb_usable_cores(void);
/* The tightest CPU quota, in whole cores, on the groups that `membership` (/proc/self/cgroup) lists
 * under `root` (/sys/fs/cgroup) or on their parents. UINT32_MAX if there is none. */
uint32_t nb_cgroup_cores(const char *membership, const char *root);

#endif
