#include "base/cores.h"

#include "base/numbers.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

/* The file's first two numbers, with 0 for a word such as "max". Without the file they stay as they are. */
static void read_numbers(const char *folder, const char *name, long numbers[2]) {
    char path[PATH_MAX], line[64] = "", *rest;
    FILE *file = snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
    if (!file)
        return;
    if (!fgets(line, sizeof line, file))
        line[0] = '\0';
    fclose(file);
    numbers[0] = strtol(line, &rest, 10);
    numbers[1] = strtol(rest, NULL, 10);
}

static uint32_t folder_quota(const char *folder) {
    long quota[2] = {0}, period[2] = {0};
    read_numbers(folder, "cpu.max", quota);
    period[0] = quota[1];
    if (quota[0] <= 0) {
        read_numbers(folder, "cpu.cfs_quota_us", quota);
        read_numbers(folder, "cpu.cfs_period_us", period);
    }
    if (quota[0] <= 0 || period[0] <= 0)
        return UINT32_MAX;
    long cores = quota[0] / period[0];
    return (uint32_t)NB_MAX(cores, 1);
}

uint32_t nb_cgroup_cores(const char *membership, const char *root) {
    uint32_t cores = UINT32_MAX;
    FILE *file = fopen(membership, "re");
    if (!file)
        return cores;
    char line[PATH_MAX], folder[PATH_MAX];
    while (fgets(line, sizeof line, file)) { /* "id:controllers:path" */
        char *group = line;
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (!group || (*controllers && !strstr(controllers, "cpu")))
            continue;
        group[strcspn(group, "\n")] = '\0';
        if (snprintf(folder, sizeof folder, "%s/%s%s", root, controllers, group) >= PATH_MAX)
            continue;
        for (char *end = folder + strlen(folder); end && end >= folder + strlen(root);
             end = strrchr(folder, '/')) {
            *end = '\0';
            uint32_t quota = folder_quota(folder);
            cores = NB_MIN(cores, quota);
        }
    }
    fclose(file);
    return cores;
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
        long first_sibling[2] = {cpu};
        read_numbers(folder, "thread_siblings_list", first_sibling);
        CPU_SET(first_sibling[0], &cores);
    }
    return (uint32_t)CPU_COUNT(&cores);
}

uint32_t nb_usable_cores(void) {
    uint32_t cores = physical_cores();
    uint32_t quota = nb_cgroup_cores("/proc/self/cgroup", "/sys/fs/cgroup");
    return NB_MIN(cores, quota);
}
