/* Chooses one quoting for a whole file, by reading it in each that could be meant. A file as a CSV writer
 * leaves it takes one pass. */
#include "csv_parts.h"

#include <inttypes.h>

/* ---- One pass ---- */

static bool take_survey(table *input, dialect tried, csv_survey *survey) {
    if (!start_csv_rows(input, tried))
        return false;
    *survey = (csv_survey){
        .dialect = tried, .has_bad_header = input->header.error != NULL, .width = input->csv->named_columns};
    for (size_t i = 0; i < input->header.count; i++)
        survey->header_hash = hash_text(survey->header_hash, input->header.cells[i].text);
    row next = {0};
    while (read_csv_row(input, &next)) {
        size_t width = filled_width(&next);
        survey->width = width > survey->width ? width : survey->width;
        *(next.error ? &survey->bad : &survey->good) += 1;
    }
    clear_row(&next);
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
    if (quoted->dialect.separator == NO_CHARACTER && quoted->counts.hiding &&
        proper == misplaced_quotes(quoted))
        return false;
    return bare->bad < quoted->bad || quoted->has_bad_header || (tabs && bare->bad == quoted->bad);
}

/* As when one text opens a quote and a later one ends in 6". */
static bool may_hide_rows(const csv_survey *survey) {
    const csv_counts *counts = &survey->counts;
    if (!counts->hiding)
        return false;
    /* Among many cells of several lines, one may look like rows by chance. */
    if (survey->dialect.separator != NO_CHARACTER)
        return counts->hidden_rows >= counts->prose;
    /* In one column any line looks like a row, so only further quotes can show that a CSV writer made these.
     */
    return misplaced_quotes(survey) || (counts->needed < 2 && !counts->escaped);
}

bool choose_dialect(table *input, csv_survey *chosen) {
    if (input->quoting == QUOTING_NONE)
        return take_survey(input, input->csv->dialect, chosen);
    bool padded = input->csv->dialect.padded;
    if (!choose_among_quoted(input, chosen))
        return false;
    if (input->quoting || (!misplaced_quotes(chosen) && !may_hide_rows(chosen)))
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
    return !may_hide_rows(chosen) ||
           fail("%s, line %" PRIu64
                ": a quote (\") joins lines that could be rows; give --quoting %s if quotes "
                "enclose cells (%" PRIu64 " rows), or --quoting none if quotes are plain text (%" PRIu64
                " rows)",
                input->text.name, chosen->counts.hiding,
                chosen->dialect.quoting == QUOTING_CSV ? "csv" : "backslash", chosen->good + chosen->bad,
                bare.good + bare.bad);
}
