/* Temporary files that stand in for those of /proc, /sys and /dev. */
#ifndef NIBBLE_TESTS_TREE_H
#define NIBBLE_TESTS_TREE_H

#include "devices.h"

#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct tree_entry {
    const char *path, *text;
} tree_entry;

/* Makes the files and their folders in a new folder, which becomes the working one. */
static inline char *enter_tree(const tree_entry *tree, size_t count) {
    char *root = strdup("tree-XXXXXX");
    assert_true(root && mkdtemp(root) && chdir(root) == 0);
    for (const tree_entry *entry = tree; entry < tree + count; entry++) {
        for (const char *end = entry->path; (end = strchr(end, '/')); end++) {
            char *folder = strndup(entry->path, (size_t)(end - entry->path));
            mkdir(folder, 0700);
            free(folder);
        }
        FILE *file = fopen(entry->path, "w");
        assert_true(file && fputs(entry->text, file) >= 0 && fclose(file) == 0);
    }
    return root;
}

static inline int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
    (void)facts, (void)kind, (void)place;
    return remove(path);
}

static inline void leave_tree(char *root) {
    assert_true(chdir("..") == 0 && nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
    free(root);
}

#endif
