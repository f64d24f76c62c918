#include "base/cgroup.h"

#include "base/numbers.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

void nb_read_file_numbers(const char *folder, const char *name, const char *key, int64_t numbers[2]) {
    char path[PATH_MAX], line[256];
    FILE *file = snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
    if (!file)
        return;
    bool found = false;
    while (!found && fgets(line, sizeof line, file))
        found = strncmp(line, key, strlen(key)) == 0;
    fclose(file);
    char *start = line + strlen(key), *end;
    for (int i = 0; found && i < 2; i++, start = end) {
        int64_t number = strtoll(start, &end, 0);
        if (end != start)
            numbers[i] = number;
    }
}

uint64_t nb_cgroup_least(const char *membership, const char *root, const char *controller,
                         uint64_t (*limit)(const char *folder)) {
    uint64_t least = UINT64_MAX;
    FILE *file = fopen(membership, "re");
    if (!file)
        return least;
    char line[PATH_MAX], folder[PATH_MAX];
    while (fgets(line, sizeof line, file)) { /* "id:controllers:path" */
        char *group = line;
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (!group || (*controllers && !strstr(controllers, controller)))
            continue;
        group[strcspn(group, "\n")] = '\0';
        if (snprintf(folder, sizeof folder, "%s/%s%s", root, controllers, group) >= PATH_MAX)
            continue;
        for (char *end = folder + strlen(folder); end && end >= folder + strlen(root);
             end = strrchr(folder, '/')) {
            *end = '\0';
            uint64_t own = limit(folder);
            least = NB_MIN(least, own);
        }
    }
    fclose(file);
    return least;
}
