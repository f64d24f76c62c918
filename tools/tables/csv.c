/* Rows of CSV and TSV: records that are held against the header. */
#include "csv_parts.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

/* ---- A header that comes again, as in files that were joined ---- */

static size_t name_bytes(const row *names) {
    size_t bytes = 0;
    for (size_t i = 0; i < names->count; i++)
        bytes += trimmed(names->cells[i].text).length;
    return bytes;
}

static uint64_t hash_name(const cell *name) {
    nb_text text = trimmed(name->text);
    uint64_t hash = 1;
    for (size_t i = 0; i < text.length; i++)
        hash = hash_number(hash, (uint64_t)tolower((unsigned char)text.data[i]));
    return hash;
}

static bool repeats_header(table *input, const row *next) {
    csv_reader *reader = input->csv;
    if (filled_width(next) != reader->named_columns || name_bytes(next) != reader->header_bytes)
        return false;
    bool in_order = true;
    uint64_t difference = 0; /* of sums, which no order changes */
    for (size_t i = 0; i < reader->named_columns; i++) {
        difference += hash_name(&next->cells[i]) - hash_name(&input->header.cells[i]);
        in_order &= !difference;
    }
    if (!difference && !in_order && !reader->counts.reordered_header)
        reader->counts.reordered_header = next->place;
    return in_order;
}

/* ---- Rows ---- */

/* Joins the cells from `last` on, so that a row with too many loses no text. */
static void join_cells(row *wide, size_t last, unsigned char separator) {
    char *joined = NULL;
    size_t length = 0;
    FILE *stream = allocated(open_memstream(&joined, &length));
    for (size_t i = last; i < wide->count; i++) {
        if (i > last)
            fputc(separator, stream);
        fwrite(wide->cells[i].text.data, 1, wide->cells[i].text.length, stream);
        free((char *)wide->cells[i].text.data);
    }
    wide->cells[last].text.data = allocated(fclose(stream) == 0 ? joined : NULL);
    wide->cells[last].text.length = length;
    wide->count = last + 1;
}

static bool is_no_row(table *input, row *next) {
    csv_reader *reader = input->csv;
    if (next->error)
        return false;
    if (!filled_width(next))
        return next->count < reader->named_columns;
    if (!repeats_header(input, next))
        return false;
    if (reader->named_columns > 1) {
        reader->counts.repeated_headers++;
        return true;
    }
    if (!input->given_names.count) /* one word could be a text as well */
        next->error = format_text("the row repeats the header");
    return false;
}

bool read_csv_row(table *input, row *next) {
    do {
        if (!read_record(input, next))
            return false;
    } while (is_no_row(input, next));
    size_t columns = input->header.count, named = input->csv->named_columns;
    bool too_many = filled_width(next) > columns;
    if (!next->error && (too_many || next->count < named))
        next->error = format_text("the row has %zu cell%s, but the header has %zu", next->count,
                                  next->count == 1 ? "" : "s", named);
    if (too_many && columns)
        join_cells(next, columns - 1, input->csv->dialect.separator);
    return true;
}

bool start_csv_rows(table *input, dialect chosen) {
    row record = {0};
    const row *names = input->given_names.count ? &input->given_names : &record;
    bool readable = start_records(input, chosen, input->csv->first_line);
    if (readable && names == &record)
        read_record(input, &record);
    clear_row(&input->header);
    for (size_t i = 0; i < names->count; i++)
        add_cell(&input->header, i, trimmed(names->cells[i].text), false);
    input->header.error = record.error;
    record.error = NULL;
    clear_row(&record);
    input->csv->named_columns = filled_width(&input->header);
    input->csv->header_bytes = name_bytes(&input->header);
    input->csv->counts.hiding = input->csv->counts.hidden_rows = 0; /* a name's line break hides no row */
    return !input->text.failed;
}

/* ---- Opening ---- */

static bool check_survey(const table *input, const csv_survey *survey) {
    const char *name = input->text.name;
    if (input->header.error)
        return fail("%s, line %" PRIu64 ": %s", name, input->csv->first_line, input->header.error);
    if (survey->counts.endless)
        return fail("%s, line %" PRIu64
                    ": a quote is not closed within %d MiB, the limit for a row; if quotes "
                    "are plain text, give --quoting none",
                    name, survey->counts.endless, MAX_ROW_BYTES >> 20);
    if (survey->counts.reordered_header)
        return fail("%s, line %" PRIu64 ": the header comes again with its columns in another order; split "
                    "the file there",
                    name, survey->counts.reordered_header);
    return true;
}

static void note_omissions(const csv_survey *survey, bool has_title, uint64_t first_line) {
    uint64_t headers = survey->counts.repeated_headers;
    if (has_title)
        fprintf(stderr, "Note: the header is on line %" PRIu64 "; what is above it is left out.\n",
                first_line);
    if (headers)
        fprintf(stderr, "Note: rows that repeat the header are left out: %" PRIu64 ".\n", headers);
}

bool open_csv(table *input) {
    csv_survey survey;
    if (!find_csv_start(input) || !choose_dialect(input, &survey) || !start_csv_rows(input, survey.dialect) ||
        !check_survey(input, &survey))
        return false;
    keep_cells(&input->header, survey.width); /* columns with neither a name nor a value */
    if (!pick_columns(input))
        return false;
    input->rows = survey.good + survey.bad;
    input->quoting = survey.dialect.quoting;
    if (input->format == FORMAT_UNKNOWN)
        input->format = survey.dialect.separator == '\t' ? FORMAT_TSV : FORMAT_CSV;
    uint64_t first_line = input->csv->first_line;
    note_omissions(&survey, first_line > 1 && !input->given_names.count, first_line);
    return true;
}
