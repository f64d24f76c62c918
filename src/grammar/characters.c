/* Characters as rules over bytes. UTF-8 and JSON's \u escapes both write a code point as a row of digits, so
 * one function serves both: it splits a set by the first digit, and joins the digits whose rests are equal.
 */
#include "grammar/ranges.h"

#include "base/numbers.h"
#include "text/unicode.h"

#include <stdlib.h>

/* A digit that others follow has no more values. */
enum { MAX_GROUPS = 64 };

typedef struct digit {
    const char *before; /* the text in front of it */
    uint8_t bits;
    uint8_t zero; /* the byte for 0, or in hexadecimal what is added to the value */
} digit;

/* One way to write the code points from `first` to `last`. */
typedef struct form {
    uint32_t first, last;
    uint32_t origin; /* the code point whose digits are all 0 */
    uint8_t bits;
    bool is_hex;
    digit digits[6];
} form;

static const form utf8_forms[] = {
    {0, 0x7f, 0, 7, false, {{"", 7, 0}}},
    {0x80, 0x7ff, 0, 11, false, {{"", 5, 0xc0}, {"", 6, 0x80}}},
    {0x800, 0xffff, 0, 16, false, {{"", 4, 0xe0}, {"", 6, 0x80}, {"", 6, 0x80}}},
    {0x10000, 0x10ffff, 0, 21, false, {{"", 3, 0xf0}, {"", 6, 0x80}, {"", 6, 0x80}, {"", 6, 0x80}}},
};
static const form escape_forms[] = {
    {0, 0xffff, 0, 16, true, {{"\\u", 4, 0}, {"", 4, 0}, {"", 4, 0}, {"", 4, 0}}},
    {0x10000,
     0x10ffff,
     0x10000,
     20,
     true,
     {{"\\ud", 2, 8}, {"", 4, 0}, {"", 4, 0}, {"\\ud", 2, 12}, {"", 4, 0}, {"", 4, 0}}},
};

static const char escaped[] = "\"\\\b\f\n\r\t/", escapes[] = "\"\\bfnrt/";
static const nb_code_range surrogates = {0xd800, 0xdfff};
static const nb_code_range must_escape[] = {{0, 0x1f}, {'"', '"'}, {'\\', '\\'}};
static const nb_code_range has_shorter_form[] = {{'\b', '\n'}, {'\f', '\r'}, {' ', NB_LAST_CODE_POINT}};

typedef struct speller {
    nb_grammar *grammar;
    nb_spelling spelling;
    nb_ranges codes;
    const form *form;
} speller;

static nb_rule bytes_then(nb_grammar *grammar, nb_text bytes, nb_rule rest) {
    for (size_t i = bytes.length; i-- > 0;)
        rest = nb_node_sequence(grammar, nb_node_byte(grammar, (uint8_t)bytes.data[i]), rest);
    return rest;
}

static void add_digit(const speller *job, nb_byte_set *set, uint32_t value) {
    if (!job->form->is_hex) {
        nb_set_add(set, (uint8_t)value);
        return;
    }
    nb_set_add(set, (uint8_t) "0123456789abcdef"[value]);
    if (job->spelling == NB_SPELL_JSON_ANY)
        nb_set_add(set, (uint8_t) "0123456789ABCDEF"[value]);
}

/* The "d" that starts a surrogate is a digit too. */
static nb_rule after_text(const speller *job, const char *before, nb_rule rest) {
    size_t length = strlen(before);
    if (length && before[length - 1] == 'd') {
        nb_byte_set set = {0};
        add_digit(job, &set, 0xd);
        rest = nb_node_sequence(job->grammar, nb_node_bytes(job->grammar, set), rest);
        length--;
    }
    return bytes_then(job->grammar, (nb_text){before, length}, rest);
}

static nb_rule spell_any_digits(const speller *job, const digit *place, uint32_t bits) {
    if (!bits)
        return NB_RULE_EMPTY;
    nb_byte_set set = {0};
    for (uint32_t value = 0; value < 1U << place->bits; value++)
        add_digit(job, &set, place->zero + value);
    nb_rule rest = spell_any_digits(job, place + 1, bits - place->bits);
    return after_text(job, place->before,
                      nb_node_sequence(job->grammar, nb_node_bytes(job->grammar, set), rest));
}

/* The digits from `place` on, of those among the 2^bits code points from `start`. */
static nb_rule spell_digits(const speller *job, const digit *place, uint32_t start, uint32_t bits) {
    nb_grammar *grammar = job->grammar;
    struct {
        nb_rule rest;
        nb_byte_set digits;
    } groups[MAX_GROUPS];
    uint32_t count = 0, rest_bits = bits - place->bits, block = 1U << rest_bits;
    uint32_t code = NB_MAX(start, job->form->first), last = NB_MIN(start + (1U << bits) - 1, job->form->last);
    const nb_code_range *range = nb_ranges_find(&job->codes, code);
    nb_rule any = NB_RULE_NOTHING;
    while (range && (code = NB_MAX(code, range->first)) <= last && nb_spend(grammar, 1)) {
        uint32_t value = (code - start) >> rest_bits, next = start + (value + 1) * block;
        bool is_whole = next - code == block && next - 1 <= NB_MIN(range->last, last);
        if (is_whole && any == NB_RULE_NOTHING)
            any = spell_any_digits(job, place + 1, rest_bits);
        nb_rule rest = is_whole ? any : spell_digits(job, place + 1, next - block, rest_bits);
        uint32_t group = 0;
        while (group < count && groups[group].rest != rest)
            group++;
        if (group == count) {
            groups[count].rest = rest;
            groups[count++].digits = (nb_byte_set){0};
        }
        add_digit(job, &groups[group].digits, place->zero + value);
        code = next;
        if (code > range->last)
            range = nb_ranges_find(&job->codes, code);
    }
    nb_rule choice = NB_RULE_NOTHING;
    for (uint32_t i = 0; i < count; i++) {
        nb_rule digits = nb_node_bytes(grammar, groups[i].digits);
        choice = nb_node_choice(grammar, choice, nb_node_sequence(grammar, digits, groups[i].rest));
    }
    return count ? after_text(job, place->before, choice) : NB_RULE_NOTHING;
}

static void remove_codes(speller *job, const nb_code_range *ranges, size_t count) {
    nb_ranges_invert(job->grammar, &job->codes);
    nb_ranges_add(job->grammar, &job->codes, ranges, count);
    nb_ranges_invert(job->grammar, &job->codes);
}

static nb_rule spell_in(speller *job, const form *forms, size_t count) {
    nb_rule choice = NB_RULE_NOTHING;
    for (size_t i = count; i-- > 0;) {
        job->form = &forms[i];
        nb_rule rule = spell_digits(job, forms[i].digits, forms[i].origin, forms[i].bits);
        choice = nb_node_choice(job->grammar, rule, choice);
    }
    return choice;
}

static nb_rule spell_escapes(const speller *whole) {
    nb_grammar *grammar = whole->grammar;
    bool any_form = whole->spelling == NB_SPELL_JSON_ANY;
    nb_byte_set letters = {0};
    for (size_t i = 0; escaped[i]; i++)
        if (nb_ranges_hold(&whole->codes, (uint8_t)escaped[i], (uint8_t)escaped[i]) &&
            (any_form || escaped[i] != '/'))
            nb_set_add(&letters, (uint8_t)escapes[i]);
    nb_rule short_ones = bytes_then(grammar, (nb_text){"\\", 1}, nb_node_bytes(grammar, letters));
    speller job = {.grammar = grammar, .spelling = whole->spelling};
    nb_ranges_add(grammar, &job.codes, whole->codes.items, whole->codes.count);
    if (!any_form)
        remove_codes(&job, has_shorter_form, NB_COUNT(has_shorter_form));
    nb_rule long_ones = spell_in(&job, escape_forms, NB_COUNT(escape_forms));
    NB_FREE_LIST(job.codes);
    return nb_node_choice(grammar, short_ones, long_ones);
}

nb_rule nb_rule_class(nb_grammar *grammar, const nb_code_range *ranges, size_t count, nb_spelling spelling) {
    speller job = {.grammar = grammar, .spelling = spelling};
    nb_ranges_add(grammar, &job.codes, ranges, count);
    remove_codes(&job, &surrogates, 1);
    bool has_every_plain = true;
    for (size_t i = 0; i < NB_PLAIN_RANGES; i++)
        has_every_plain &= nb_ranges_hold(&job.codes, nb_plain_ranges[i].first, nb_plain_ranges[i].last);
    nb_rule rule = NB_RULE_NOTHING;
    if (spelling != NB_SPELL_UTF8) {
        rule = spell_escapes(&job);
        remove_codes(&job, must_escape, NB_COUNT(must_escape));
    }
    rule = nb_node_choice(grammar, spell_in(&job, utf8_forms, NB_COUNT(utf8_forms)), rule);
    NB_FREE_LIST(job.codes);
    if (grammar->status != NB_OK)
        return NB_RULE_NOTHING;
    if (has_every_plain) {
        nb_node_of(grammar, rule)->traits.flags |= NB_EVERY_PLAIN;
        nb_node_of(grammar, rule)->traits.min_plain = 1;
    }
    return rule;
}

nb_rule nb_rule_any_character(nb_grammar *grammar, nb_spelling spelling) {
    nb_rule *rule = &grammar->any_character[spelling];
    if (*rule == NB_RULE_NOTHING)
        *rule = nb_rule_class(grammar, &(nb_code_range){0, NB_LAST_CODE_POINT}, 1, spelling);
    return *rule;
}

nb_rule nb_rule_text(nb_grammar *grammar, nb_text text, nb_spelling spelling) {
    nb_rule rule = NB_RULE_EMPTY;
    for (size_t end = text.length, start; end > 0 && rule != NB_RULE_NOTHING; end = start) {
        for (start = end - 1; start > 0 && (text.data[start] & 0xc0) == 0x80;)
            start--;
        uint32_t code;
        if (nb_utf8_read(text, start, &code) != end - start)
            return nb_grammar_fail(grammar, NB_ERROR_ARGUMENT, "a text in the grammar is not valid UTF-8");
        bool json_escapes = code < ' ' || code == '"' || code == '\\';
        if (spelling == NB_SPELL_UTF8 || (spelling == NB_SPELL_JSON && !json_escapes))
            rule = bytes_then(grammar, nb_text_part(text, start, end), rule);
        else
            rule = nb_node_sequence(grammar,
                                    nb_rule_class(grammar, &(nb_code_range){code, code}, 1, spelling), rule);
    }
    return rule;
}

nb_rule nb_rule_literal(nb_grammar *grammar, const char *text) {
    return nb_rule_text(grammar, (nb_text){text, strlen(text)}, NB_SPELL_UTF8);
}
