/* Temporary files that stand in for those of /proc, /sys and /dev. */
#ifndef NIBBLE_TESTS_TREE_H
#define NIBBLE_TESTS_TREE_H

#include "devices.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct tree_entry {
    const char *name, *text; /* no text for a folder */
} tree_entry;

/* Makes the tree in a new folder, which becomes the working one. */
static inline char *enter_tree(const tree_entry *tree, size_t count) {
    char *root = strdup("tree-XXXXXX");
    assert_true(root && mkdtemp(root) && chdir(root) == 0);
    for (const tree_entry *entry = tree; entry < tree + count; entry++) {
        FILE *file = entry->text ? fopen(entry->name, "w") : NULL;
        assert_true(file ? fputs(entry->text, file) >= 0 && fclose(file) == 0
                         : mkdir(entry->name, 0700) == 0);
    }
    return root;
}

static inline void leave_tree(char *root, const tree_entry *tree, size_t count) {
    while (count > 0)
        remove(tree[--count].name);
    assert_true(chdir("..") == 0 && rmdir(root) == 0);
    free(root);
}

#endif
