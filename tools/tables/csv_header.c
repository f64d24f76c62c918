/* Finds a file's separator and its header, from its first records. A title may stand above the header, but a
 * row that merely holds a column's name as a value must not pass for one. */
#include "csv_parts.h"

#include <strings.h>

enum { MAX_CANDIDATES = 100, MAX_NOTE_ROWS = 8 };

/* A record that could be the header. */
typedef struct candidate {
    uint64_t line;
    uint64_t hash;
    unsigned char separator;
    size_t cells, width;
    size_t matches; /* with the wanted names */
    bool has_number, padded, after_blank;
    bool is_phrase;       /* one cell of several words, as a title is */
    size_t later;         /* records below it */
    size_t later_wide;    /* of those, with a cell for each of its names */
    size_t later_alike;   /* and no further cell */
    size_t later_numeric; /* with a number */
    bool is_first;
} candidate;

typedef struct candidates {
    candidate items[MAX_CANDIDATES];
    size_t count;
} candidates;

/* ---- Reading them ---- */

static candidate describe(const table *input, const row *record) {
    candidate entry = {.line = record->place,
                       .separator = input->csv->dialect.separator,
                       .cells = record->count,
                       .width = filled_width(record)};
    for (size_t i = 0; i < record->count; i++) {
        nb_text text = trimmed(record->cells[i].text);
        entry.hash = hash_text(entry.hash, text);
        entry.has_number |= text.length && strspn(text.data, "0123456789.,:/-") >= text.length;
        entry.is_phrase |= entry.width == 1 && memchr(text.data, ' ', text.length);
        entry.padded |= i > 0 && record->cells[i].text.data[0] == ' ';
    }
    for (size_t i = 0, column; i < input->wanted.count; i++)
        entry.matches += find_name(record, input->wanted.items[i], &column) > 0;
    return entry;
}

static quoting first_quoting(const table *input) {
    return input->quoting ? input->quoting : QUOTING_CSV;
}

static bool read_candidates(table *input, char separator, uint64_t line, candidates *list) {
    list->count = 0;
    if (!start_records(input, (dialect){(unsigned char)separator, first_quoting(input), false}, line))
        return false;
    row record = {0};
    bool after_empty_row = false;
    while (list->count < MAX_CANDIDATES && input->text.place.offset < MAX_ROW_BYTES &&
           read_record(input, &record)) {
        bool empty = !filled_width(&record) && !record.error;
        if (!empty) {
            list->items[list->count] = describe(input, &record);
            list->items[list->count].is_first = !list->count;
            list->items[list->count++].after_blank = after_empty_row || input->csv->after_blank;
        }
        after_empty_row = empty;
    }
    clear_row(&record);
    for (candidate *upper = list->items; upper < list->items + list->count; upper++)
        for (const candidate *lower = upper + 1; lower < list->items + list->count; lower++) {
            upper->later++;
            upper->later_wide += lower->cells >= upper->width;
            upper->later_numeric += lower->has_number;
            upper->later_alike += lower->cells >= upper->width && lower->width <= upper->cells;
        }
    return !input->text.failed;
}

/* ---- Judging them ---- */

static bool heads_rows(const candidate *entry) {
    return 2 * entry->later_alike > entry->later;
}

/* Whether what stands above a record is a title or notes, and not the top of the record's own table. */
static bool could_be_header(const candidates *list, const candidate *entry) {
    const candidate *end = list->items + list->count;
    if (entry->is_first)
        return true;
    if (entry->later ? !heads_rows(entry) : !entry->after_blank)
        return false;
    size_t notes = 0, as_wide = 0, rivals = 0;
    for (const candidate *above = list->items; above < entry; above++) {
        bool is_prose = above->padded && !entry->padded; /* as "Survey of 2024, spring" is */
        bool could_be_row = above->width >= entry->width && !is_prose;
        bool is_note = above->width > 1 || could_be_row;
        notes += is_note;
        rivals += is_note && !is_prose && !above->is_phrase && !above->has_number; /* for the header */
        as_wide += could_be_row;
    }
    if (!notes)
        return true;
    for (const candidate *below = entry + 1; below < end; below++)
        if (below->matches >= entry->matches && below->hash != entry->hash)
            return false; /* values come again, and names do not */
    bool set_apart = entry->after_blank && entry->later && !entry[1].after_blank;
    if (notes > MAX_NOTE_ROWS)
        return false;
    /* Against a rival, it must differ from the rows below as names do from values. */
    bool is_names = !entry->has_number && (!rivals || (entry->later && entry->later_numeric == entry->later));
    return as_wide ? set_apart && is_names : set_apart || is_names;
}

/* The first record with the most wanted names, unless it is a one-word title just above the real header. With
 * no such name, the record to list in the message: the first that looks like the top of a table. */
static candidate best_candidate(const candidates *list) {
    const candidate *best = list->items, *end = list->items + list->count;
    for (const candidate *entry = best + 1; entry < end; entry++) {
        bool under_title = entry == best + 1 && best->width == 1 && entry->width > 1;
        bool better = entry->matches > best->matches || (entry->matches == best->matches && under_title);
        if (entry->matches && better && could_be_header(list, entry))
            best = entry;
    }
    for (const candidate *entry = list->items; !best->matches && entry < end && !entry->matches; entry++)
        if (heads_rows(entry) && (entry->is_first || entry->width > 1))
            return *entry;
    return *best;
}

static bool is_better(const candidate *found, const candidate *best) {
    /* With the wrong separator, a line inside a quoted cell can look like the header of one column. */
    const candidate *wide = found->cells > 1 ? found : best, *narrow = wide == found ? best : found;
    if (wide->cells > 1 && wide->is_first && heads_rows(wide) && narrow->cells == 1 && !narrow->is_first)
        return wide == found;
    if (found->matches != best->matches)
        return found->matches > best->matches;
    return found->cells > best->cells && (heads_rows(found) || found->line <= best->line);
}

/* With no header, the separator is the one that gives the most rows a cell for each name. */
static candidate count_fitting_rows(const candidates *list, size_t names) {
    candidate first = {.separator = list->items[0].separator, .cells = names};
    for (const candidate *entry = list->items; entry < list->items + list->count; entry++)
        first.matches += entry->cells >= names && entry->width <= names;
    return first;
}

/* ---- The search ---- */

/* Excel reads a first line such as "sep=;". Returns the line after it, or 1. */
static uint64_t read_separator_line(text_file *text, char separators[2]) {
    nb_text line;
    if (!seek_line(text, 1) || !read_line(text, &line) || line.length != 5 ||
        strncasecmp(line.data, "sep=", 4) != 0)
        return 1;
    separators[0] = line.data[4];
    separators[1] = '\0';
    return 2;
}

/* Gives no separator if the file has no record. */
static bool search(table *input, candidate *best) {
    char separators[5];
    memcpy(separators, input->format == FORMAT_TSV ? "\t,;|" : ",;\t|", sizeof separators);
    uint64_t line = read_separator_line(&input->text, separators);
    size_t names = input->given_names.count;
    *best = (candidate){.line = line};
    for (const char *separator = separators; *separator; separator++) {
        candidates list;
        if (!read_candidates(input, *separator, line, &list))
            return false;
        if (!list.count && !names)
            continue;
        list.items[0].separator = (unsigned char)*separator;
        if (input->has_no_title && list.count)
            list.count = 1;
        candidate found = names ? count_fitting_rows(&list, names) : best_candidate(&list);
        found.line = names ? line : found.line;
        if (!best->separator || is_better(&found, best))
            *best = found;
    }
    return true;
}

bool find_csv_start(table *input) {
    candidate best;
    if (!search(input, &best))
        return false;
    if (!best.separator)
        return fail("%s has no header", input->text.name);
    input->csv->first_line = best.line;
    input->csv->dialect =
        (dialect){best.cells > 1 ? best.separator : NO_CHARACTER, first_quoting(input), best.padded};
    return true;
}

bool has_csv_header(table *input) {
    candidate best;
    if (!search(input, &best) || !best.matches)
        return false;
    if (best.cells == 1) /* a .txt file may well be a list of words */
        return input->format != FORMAT_LINES;
    /* "Call, text, or write" is prose, unless most other lines have as many cells. */
    return !best.padded || 2 * best.later_wide > best.later;
}
