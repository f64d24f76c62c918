/* Unicode's general categories and cases, as ranges. utf8proc answers for one code point at a time, so all
 * are asked once, when a pattern first needs them. */
#include "grammar/regex/reader.h"

#include "base/numbers.h"

#include <pthread.h>
#include <utf8proc.h>

/* Unicode 15 needs about 3,300 and 2,900. */
enum { MAX_RUNS = 8192, MAX_CASE_PAIRS = 8192 };

/* Code points of one category, up to the next run. */
typedef struct run {
    uint32_t first;
    char category[2];
} run;

typedef struct case_pair {
    uint32_t code, other;
    bool is_mutual;
} case_pair;

static run runs[MAX_RUNS + 1];
static case_pair pairs[MAX_CASE_PAIRS];
static size_t run_count, pair_count;
static pthread_once_t tables_once = PTHREAD_ONCE_INIT;

static const char *const long_names[][2] = {
    {"Letter", "L"},
    {"Uppercase_Letter", "Lu"},
    {"Lowercase_Letter", "Ll"},
    {"Mark", "M"},
    {"Number", "N"},
    {"Decimal_Number", "Nd"},
    {"digit", "Nd"},
    {"Punctuation", "P"},
    {"Symbol", "S"},
    {"Separator", "Z"},
    {"Control", "Cc"},
    {"Other", "C"},
    {"Any", ""},
};

static void add_pair(int32_t code, int32_t other, int32_t back) {
    if (other != code && pair_count < MAX_CASE_PAIRS)
        pairs[pair_count++] = (case_pair){(uint32_t)code, (uint32_t)other, back == code};
}

static void fill_tables(void) {
    int last = -1;
    for (int32_t code = 0; code <= NB_LAST_CODE_POINT; code++) {
        int category = utf8proc_category(code);
        if (category != last && run_count < MAX_RUNS) {
            const char *name = utf8proc_category_string(code);
            runs[run_count++] = (run){(uint32_t)code, {name[0], name[1]}};
        }
        last = category;
        if (category == UTF8PROC_CATEGORY_CN || category == UTF8PROC_CATEGORY_CO)
            continue;
        int32_t lower = utf8proc_tolower(code), upper = utf8proc_toupper(code);
        add_pair(code, lower, utf8proc_toupper(lower));
        add_pair(code, upper, utf8proc_tolower(upper));
    }
    runs[run_count].first = NB_LAST_CODE_POINT + 1;
}

static bool is_named(nb_text name, const char *text) {
    return name.length == strlen(text) && memcmp(name.data, text, name.length) == 0;
}

bool nb_add_property(nb_grammar *grammar, nb_ranges *ranges, nb_text name) {
    if (is_named(name, "ASCII")) {
        nb_ranges_add(grammar, ranges, &(nb_code_range){0, 0x7f}, 1);
        return true;
    }
    if (!name.length)
        return false;
    for (size_t i = 0; i < NB_COUNT(long_names); i++)
        if (is_named(name, long_names[i][0]))
            name = (nb_text){long_names[i][1], strlen(long_names[i][1])};
    pthread_once(&tables_once, fill_tables);
    nb_spend(grammar, run_count / 2);
    bool is_known = false;
    for (size_t i = 0; i < run_count && name.length <= sizeof runs[i].category; i++) {
        if (memcmp(runs[i].category, name.data, name.length) == 0) {
            nb_ranges_add(grammar, ranges, &(nb_code_range){runs[i].first, runs[i + 1].first - 1}, 1);
            is_known = true;
        }
    }
    return is_known;
}

/* All engines agree on pairs that map to each other. Some also join the Kelvin sign to K, and so to k. */
void nb_add_other_cases(nb_grammar *grammar, nb_ranges *ranges, nb_reading reading) {
    pthread_once(&tables_once, fill_tables);
    bool is_wide = reading == NB_READ_UNICODE;
    for (int pass = 0; pass < (is_wide ? 2 : 1) && nb_spend(grammar, pair_count); pass++) {
        nb_ranges_tidy(grammar, ranges);
        uint32_t count = ranges->count;
        for (const case_pair *pair = pairs; pair < pairs + pair_count; pair++) {
            nb_ranges before = {ranges->items, count, count};
            bool has_code = nb_ranges_hold(&before, pair->code, pair->code);
            if ((is_wide || pair->is_mutual) &&
                has_code != nb_ranges_hold(&before, pair->other, pair->other)) {
                uint32_t added = has_code ? pair->other : pair->code;
                nb_ranges_add(grammar, ranges, &(nb_code_range){added, added}, 1);
            }
        }
    }
}
