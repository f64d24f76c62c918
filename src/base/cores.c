#include "base/cores.h"

#include "base/cgroup.h"
#include "base/numbers.h"

#include <sched.h>
#include <stdio.h>

static uint64_t folder_quota(const char *folder) {
    int64_t quota[2] = {0}, period[2] = {0};
    nb_read_file_numbers(folder, "cpu.max", "", quota);
    period[0] = quota[1];
    if (quota[0] <= 0) {
        nb_read_file_numbers(folder, "cpu.cfs_quota_us", "", quota);
        nb_read_file_numbers(folder, "cpu.cfs_period_us", "", period);
    }
    if (quota[0] <= 0 || period[0] <= 0)
        return UINT64_MAX;
    return (uint64_t)NB_MAX(quota[0] / period[0], 1);
}

uint32_t nb_cgroup_cores(const char *membership, const char *root) {
    uint64_t cores = nb_cgroup_least(membership, root, "cpu", folder_quota);
    return (uint32_t)NB_MIN(cores, UINT32_MAX);
}

static uint32_t physical_cores(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return CPU_SETSIZE / 8; /* the mask only fails to fit on a machine far larger than this */
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        char folder[64];
        snprintf(folder, sizeof folder, "/sys/devices/system/cpu/cpu%d/topology", cpu);
        int64_t first_sibling[2] = {cpu};
        nb_read_file_numbers(folder, "thread_siblings_list", "", first_sibling);
        CPU_SET(first_sibling[0], &cores);
    }
    return (uint32_t)CPU_COUNT(&cores);
}

uint32_t nb_usable_cores(void) {
    uint32_t cores = physical_cores();
    uint32_t quota = nb_cgroup_cores(NB_CGROUP_MEMBERSHIP, NB_CGROUP_ROOT);
    return NB_MIN(cores, quota);
}
