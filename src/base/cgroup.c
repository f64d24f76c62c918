#include "base/cgroup.h"

#include "base/numbers.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAX_FILE_BYTES = 8192 };

/* Empty if there is no such file. It allocates nothing, so it tells the truth when memory has run out. */
static void read_file(const char *path, char text[MAX_FILE_BYTES]) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = descriptor < 0 ? 0 : read(descriptor, text, MAX_FILE_BYTES - 1);
    text[NB_MAX(length, 0)] = '\0';
    if (descriptor >= 0)
        close(descriptor);
}

void nb_read_file_numbers(const char *folder, const char *name, const char *key, int64_t numbers[2]) {
    char path[PATH_MAX], text[MAX_FILE_BYTES], *rest = text, *line;
    if (snprintf(path, sizeof path, "%s/%s", folder, name) >= PATH_MAX)
        return;
    read_file(path, text);
    while ((line = strsep(&rest, "\n")) && strncmp(line, key, strlen(key)) != 0)
        continue;
    if (!line)
        return;
    char *start = line + strlen(key), *end;
    for (int i = 0; i < 2; i++, start = end) {
        int64_t number = strtoll(start, &end, 0);
        if (end != start)
            numbers[i] = number;
    }
}

uint64_t nb_cgroup_least(const char *membership, const char *root, const char *controller,
                         uint64_t (*limit)(const char *folder)) {
    uint64_t least = UINT64_MAX;
    char text[MAX_FILE_BYTES], folder[PATH_MAX], *rest = text;
    read_file(membership, text);
    for (char *group; (group = strsep(&rest, "\n"));) { /* "id:controllers:path" */
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        if (!group || (*controllers && !strstr(controllers, controller)))
            continue;
        if (snprintf(folder, sizeof folder, "%s/%s%s", root, controllers, group) >= PATH_MAX)
            continue;
        for (char *end = folder + strlen(folder); end && end >= folder + strlen(root);
             end = strrchr(folder, '/')) {
            *end = '\0';
            uint64_t own = limit(folder);
            least = NB_MIN(least, own);
        }
    }
    return least;
}
