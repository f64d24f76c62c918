/* Chooses one quoting for a whole file, by reading it in each that could be meant. A file as a CSV writer
 * leaves it takes one pass. */
#include "csv_parts.h"

#include <inttypes.h>

/* ---- One pass ---- */

/* Such as 17, 4.5, a17 and 2024-01-22. */
static bool is_id(nb_text text) {
    text = trimmed(text);
    return strcspn(text.data, "0123456789") < text.length && strcspn(text.data, " \n\"") >= text.length;
}

static bool take_survey(table *input, dialect tried, csv_survey *survey) {
    if (!start_csv_rows(input, tried))
        return false;
    *survey = (csv_survey){
        .dialect = tried, .has_bad_header = input->header.error != NULL, .width = input->csv->named_columns};
    for (size_t i = 0; i < input->header.count; i++) {
        survey->header_hash = hash_text(survey->header_hash, input->header.cells[i].text);
        survey->id_columns |= i < 64 ? UINT64_C(1) << i : 0;
    }
    /* Where other rows lack a first cell too, an empty row at the end is one of the table's. */
    bool keeps_empty_rows = input->header.count == 1;
    uint64_t empty_rows = 0;
    row next = {0};
    while (read_csv_row(input, &next)) {
        size_t width = filled_width(&next);
        survey->width = width > survey->width ? width : survey->width;
        *(next.error ? &survey->bad : &survey->good) += 1;
        if (!width && !next.error) {
            empty_rows++;
            continue;
        }
        keeps_empty_rows |= empty_rows || (width && !next.cells[0].text.length);
        empty_rows = 0;
        for (size_t i = 0; i < 64 && i < next.count && !next.error; i++)
            if (survey->id_columns >> i & 1 && !is_id(next.cells[i].text))
                survey->id_columns &= ~(UINT64_C(1) << i);
    }
    clear_row(&next);
    survey->padding_rows = keeps_empty_rows ? 0 : empty_rows;
    survey->counts = input->csv->counts;
    return !input->text.failed;
}

/* ---- Among the dialects that have quotes ---- */

static uint64_t misplaced_quotes(const csv_survey *survey) {
    return survey->counts.unclosed + survey->counts.stray;
}

static bool fits_better(const csv_survey *a, const csv_survey *b) {
    if (a->has_bad_header != b->has_bad_header)
        return b->has_bad_header;
    return a->bad != b->bad ? a->bad < b->bad : misplaced_quotes(a) < misplaced_quotes(b);
}

/* Keeps `best` unless it has faults, and the other dialect has fewer. */
static bool try_instead(table *input, dialect tried, csv_survey *best) {
    if (!best->bad && !misplaced_quotes(best))
        return true;
    csv_survey other;
    if (!take_survey(input, tried, &other))
        return false;
    if (fits_better(&other, best))
        *best = other;
    return true;
}

static bool choose_among_quoted(table *input, csv_survey *best) {
    dialect first = input->csv->dialect;
    if (!take_survey(input, first, best))
        return false;
    bool may_be_padded = !first.padded && first.separator != NO_CHARACTER && best->bad && best->counts.stray;
    if (may_be_padded && !try_instead(input, (dialect){first.separator, first.quoting, true}, best))
        return false;
    return input->quoting ||
           try_instead(input, (dialect){first.separator, QUOTING_BACKSLASH, first.padded}, best);
}

/* ---- Quotes, or none ---- */

/* Tabs need no quotes around them, so many programs write a TSV file's quotes as they are. */
static bool quotes_are_text(const csv_survey *quoted, const csv_survey *bare) {
    bool tabs = quoted->dialect.separator == '\t';
    uint64_t proper = tabs ? quoted->counts.escaped : quoted->counts.quoted;
    if (!misplaced_quotes(quoted) || proper > misplaced_quotes(quoted))
        return false;
    /* One column fits without quotes whatever it holds, so it takes more to split a quoted cell's lines. */
    if (quoted->dialect.separator == NO_CHARACTER && quoted->counts.multiline &&
        proper == misplaced_quotes(quoted))
        return false;
    return bare->bad < quoted->bad || quoted->has_bad_header || (tabs && bare->bad == quoted->bad);
}

/* Whether the lines inside quotes look like rows, as when one text opens a quote and a later one ends in 6".
 */
static bool hides_rows(const csv_survey *quoted, const csv_survey *bare) {
    int64_t more_good = (int64_t)(bare->good - quoted->good), more_bad = (int64_t)(bare->bad - quoted->bad);
    bool breaks_ids = quoted->id_columns & ~bare->id_columns;
    if (more_good <= 0 || more_good <= more_bad || breaks_ids)
        return false;
    if (quoted->dialect.separator == NO_CHARACTER) /* any line would look like a row */
        return misplaced_quotes(quoted);
    return quoted->dialect.separator == '\t' || bare->id_columns || (more_good > 1 && more_bad <= 0);
}

bool choose_dialect(table *input, csv_survey *chosen) {
    if (input->quoting == QUOTING_NONE)
        return take_survey(input, input->csv->dialect, chosen);
    bool padded = input->csv->dialect.padded;
    if (!choose_among_quoted(input, chosen))
        return false;
    bool may_hide_rows = chosen->counts.multiline && !chosen->counts.escaped;
    if (input->quoting || (!misplaced_quotes(chosen) && !may_hide_rows))
        return true;
    csv_survey bare;
    if (!take_survey(input, (dialect){chosen->dialect.separator, QUOTING_NONE, padded}, &bare))
        return false;
    bool has_quoted_header = !chosen->has_bad_header && chosen->header_hash != bare.header_hash;
    if (has_quoted_header)
        return true;
    if (quotes_are_text(chosen, &bare)) {
        *chosen = bare;
        return true;
    }
    return !chosen->counts.multiline || !hides_rows(chosen, &bare) ||
           fail("%s, line %" PRIu64 ": a quote (\") joins lines that look like rows; give --quoting none if "
                "quotes are plain text (%" PRIu64 " rows), or --quoting %s if they enclose cells (%" PRIu64
                ")",
                input->text.name, chosen->counts.multiline, bare.good + bare.bad,
                chosen->dialect.quoting == QUOTING_CSV ? "csv" : "backslash", chosen->good + chosen->bad);
}
