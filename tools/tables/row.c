#include "row.h"

#include <search.h>
#include <stdlib.h>
#include <utf8proc.h>

/* ---- Rows ---- */

void add_cell(row *to, size_t column, nb_text text, bool is_json) {
    if (to->count == to->capacity) {
        to->capacity = 2 * to->capacity + 4;
        to->cells = allocated(reallocarray(to->cells, to->capacity, sizeof *to->cells));
    }
    char *copy = allocated(calloc(text.length + 1, 1));
    if (text.length)
        memcpy(copy, text.data, text.length);
    to->cells[to->count++] = (cell){column, {copy, text.length}, is_json};
}

void add_name(row *names, const char *name) {
    add_cell(names, names->count, text_of(name), false);
}

void add_list(row *to, const char *list) {
    for (const char *at = list; at;) {
        size_t length = strcspn(at, ",");
        add_cell(to, to->count, (nb_text){at, length}, false);
        at = at[length] ? at + length + 1 : NULL;
    }
}

void keep_cells(row *source, size_t count) {
    while (source->count > count)
        free((char *)source->cells[--source->count].text.data);
}

void clear_row(row *used) {
    keep_cells(used, 0);
    free(used->cells);
    free(used->error);
    *used = (row){0};
}

bool is_null(const cell *entry) {
    return entry->is_json && strcmp(entry->text.data, "null") == 0;
}

size_t filled_width(const row *source) {
    size_t width = source->count;
    while (width && !trimmed(source->cells[width - 1].text).length)
        width--;
    return width;
}

size_t row_bytes(const row *source) {
    size_t bytes = 0;
    for (size_t i = 0; i < source->count; i++)
        bytes += source->cells[i].text.length + 1;
    return bytes;
}

bool refuse_long_row(size_t bytes, row *next) {
    if (bytes > MAX_ROW_BYTES && !next->error)
        next->error = format_text("the row is longer than %d MiB", MAX_ROW_BYTES >> 20);
    return bytes > MAX_ROW_BYTES;
}

/* ---- Names as people spell them ---- */

static char *folded(const char *name) {
    char *text = allocated(utf8proc_NFKC_Casefold((const utf8proc_uint8_t *)name)), *to = text;
    for (const char *from = text; *from; from++)
        if (!strchr(" _\t\n", *from))
            *to++ = *from;
    *to = '\0';
    return text;
}

size_t find_name(const row *names, const char *name, size_t *column) {
    enum { MAX_NAME_BYTES = 1024 };
    size_t found = 0;
    for (size_t i = 0; i < names->count; i++)
        if (strcmp(names->cells[i].text.data, name) == 0 && !found++)
            *column = i;
    if (found)
        return found;
    char *plain = folded(name);
    for (size_t i = 0; i < names->count; i++) {
        char *other =
            names->cells[i].text.length <= MAX_NAME_BYTES ? folded(names->cells[i].text.data) : NULL;
        if (other && *other && strcmp(other, plain) == 0 && !found++)
            *column = i;
        free(other);
    }
    free(plain);
    return found;
}

/* ---- The index ---- */

typedef struct index_entry {
    nb_text name; /* its bytes follow the entry */
    size_t number;
} index_entry;

static int compare_entries(const void *left, const void *right) {
    nb_text a = ((const index_entry *)left)->name, b = ((const index_entry *)right)->name;
    if (a.length != b.length)
        return a.length < b.length ? -1 : 1;
    return memcmp(a.data, b.data, a.length);
}

void index_name(name_index *index, nb_text name, size_t number) {
    index_entry *entry = allocated(malloc(sizeof *entry + name.length));
    *entry = (index_entry){{memcpy(entry + 1, name.data, name.length), name.length}, number};
    index_entry **kept = allocated(tsearch(entry, &index->tree, compare_entries));
    if (*kept != entry)
        free(entry);
}

const size_t *look_up_name(const name_index *index, nb_text name) {
    index_entry **found = tfind(&(index_entry){.name = name}, &index->tree, compare_entries);
    return found ? &(*found)->number : NULL;
}

void clear_index(name_index *index) {
    tdestroy(index->tree, free);
    index->tree = NULL;
}
