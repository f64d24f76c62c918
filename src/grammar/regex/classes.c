/* Reads what stands for one character: itself, a dot, an escape, or a class in brackets. */
#include "grammar/regex/reader.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/unicode.h"

#define NOT_ONE_CODE UINT32_MAX

static const nb_code_range digits[] = {{'0', '9'}};
static const nb_code_range word[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
static const nb_code_range spaces[] = {{'\t', '\r'}, {' ', ' '}};
/* With Unicode's separators, these are all that either Python or ECMAScript calls a space. */
static const nb_code_range rare_spaces[] = {
    {0x1c, 0x1f},     {0x85, 0x85},     {0xa0, 0xa0},     {0x1680, 0x1680}, {0x2000, 0x200a},
    {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f}, {0x3000, 0x3000}, {0xfeff, 0xfeff}};
static const nb_code_range line_ends[] = {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}};

static bool is_one_of(int byte, const char *bytes) {
    return byte > 0 && strchr(bytes, byte);
}

/* Adds what is in `scratch`, or all else, and empties it. */
static void add_scratch(nb_regex_reader *reader, nb_reading reading, bool inverted) {
    if (inverted)
        nb_ranges_invert(reader->grammar, &reader->scratch);
    nb_ranges_add(reader->grammar, &reader->codes[reading], reader->scratch.items, reader->scratch.count);
    reader->scratch.count = 0;
}

/* \d, \s, \w, and in capitals their opposites. */
static void add_shorthand(nb_regex_reader *reader, int letter) {
    nb_grammar *grammar = reader->grammar;
    nb_ranges *ranges = &reader->scratch;
    int lower = letter | ' ';
    for (nb_reading reading = 0; reading < NB_READINGS; reading++) {
        if (lower == 'd')
            nb_ranges_add(grammar, ranges, digits, NB_COUNT(digits));
        else if (lower == 'w')
            nb_ranges_add(grammar, ranges, word, NB_COUNT(word));
        else
            nb_ranges_add(grammar, ranges, spaces, NB_COUNT(spaces));
        if (reading == NB_READ_UNICODE && lower == 's')
            nb_ranges_add(grammar, ranges, rare_spaces, NB_COUNT(rare_spaces));
        if (reading == NB_READ_UNICODE && lower != 's')
            nb_add_property(grammar, ranges, lower == 'd' ? (nb_text){"Nd", 2} : (nb_text){"N", 1});
        if (reading == NB_READ_UNICODE && lower == 'w')
            nb_add_property(grammar, ranges, (nb_text){"L", 1});
        add_scratch(reader, reading, letter != lower);
    }
}

static nb_status read_property(nb_regex_reader *reader, bool inverted) {
    bool has_braces = nb_regex_skip(reader, "{");
    if (has_braces && !nb_regex_skip(reader, "gc="))
        nb_regex_skip(reader, "General_Category=");
    size_t start = reader->at;
    while (nb_regex_peek(reader) >= 0 && (has_braces ? nb_regex_peek(reader) != '}' : reader->at == start))
        reader->at++;
    nb_text name = nb_text_part(reader->pattern, start, reader->at);
    if (has_braces && !nb_regex_skip(reader, "}"))
        return nb_regex_malformed(reader, "\\p{ is not closed");
    for (nb_reading reading = 0; reading < NB_READINGS; reading++) {
        if (!nb_add_property(reader->grammar, &reader->scratch, name))
            return nb_regex_refuse(reader, "a Unicode property other than a general category such as \\p{L}");
        add_scratch(reader, reading, inverted);
    }
    return NB_OK;
}

static int digit_value(int byte) {
    if (byte >= '0' && byte <= '9')
        return byte - '0';
    return is_one_of(byte, "abcdefABCDEF") ? (byte | ' ') - 'a' + 10 : 16;
}

/* Reads up to `max` digits, and gives how many. */
static int read_digits(nb_regex_reader *reader, int base, int max, uint32_t *value) {
    int count = 0;
    for (*value = 0; count < max && digit_value(nb_regex_peek(reader)) < base; count++, reader->at++)
        *value = *value * (uint32_t)base + (uint32_t)digit_value(nb_regex_peek(reader));
    return count;
}

static nb_status read_hex(nb_regex_reader *reader, int count, uint32_t *code) {
    bool is_whole = nb_regex_skip(reader, "{")
                        ? read_digits(reader, 16, 8, code) && nb_regex_skip(reader, "}")
                        : read_digits(reader, 16, count, code) == count;
    if (!is_whole || *code > NB_LAST_CODE_POINT)
        return nb_regex_malformed(reader, "an escape needs the hexadecimal digits of a character");
    size_t end = reader->at;
    uint32_t low;
    if (*code >> 10 == 0xd800 >> 10 && nb_regex_skip(reader, "\\u") &&
        read_digits(reader, 16, 4, &low) == 4 && low >> 10 == 0xdc00 >> 10)
        *code = 0x10000 + ((*code & 0x3ff) << 10 | (low & 0x3ff));
    else
        reader->at = end;
    return NB_OK;
}

static bool is_letter(int byte) {
    return (byte | ' ') >= 'a' && (byte | ' ') <= 'z';
}

/* After a backslash and `letter`, which is ASCII. */
static nb_status read_escape(nb_regex_reader *reader, int letter, bool in_brackets, uint32_t *code) {
    static const char letters[] = "tnrfvab", controls[] = "\t\n\r\f\v\a\b";
    *code = NOT_ONE_CODE;
    if (!in_brackets && is_one_of(letter, "bB"))
        return nb_regex_refuse(reader, "a word boundary");
    if (is_one_of(letter, "123456789kg"))
        return nb_regex_refuse(reader, "a backreference");
    if (is_one_of(letter, "pP"))
        return read_property(reader, letter == 'P');
    if (is_one_of(letter, "xuU"))
        return read_hex(reader, letter == 'x' ? 2 : letter == 'u' ? 4 : 8, code);
    if (is_one_of(letter, "dDsSwW"))
        add_shorthand(reader, letter);
    else if (is_one_of(letter, letters))
        *code = (uint8_t)controls[strchr(letters, letter) - letters];
    else if (letter == '0')
        read_digits(reader, 8, 2, code);
    else if (letter == 'c' && is_letter(nb_regex_peek(reader)))
        *code = (uint32_t)reader->pattern.data[reader->at++] % 32;
    else if (is_letter(letter))
        return nb_regex_refuse(reader, (char[]){'\\', (char)letter, 0});
    else
        *code = (uint32_t)letter;
    return NB_OK;
}

/* Gives one code point, or adds several and gives NOT_ONE_CODE. */
static nb_status read_item(nb_regex_reader *reader, bool in_brackets, uint32_t *code) {
    *code = NOT_ONE_CODE;
    bool is_escaped = nb_regex_skip(reader, "\\");
    if (nb_regex_peek(reader) < 0)
        return nb_regex_malformed(reader, is_escaped ? "nothing follows a backslash" : "[ is not closed");
    size_t length = nb_utf8_read(reader->pattern, reader->at, code);
    if (!length)
        return nb_regex_malformed(reader, "it is not valid UTF-8");
    reader->at += length;
    return is_escaped && length == 1 ? read_escape(reader, (int)*code, in_brackets, code) : NB_OK;
}

static void add_range(nb_regex_reader *reader, uint32_t first, uint32_t last) {
    for (nb_reading reading = 0; reading < NB_READINGS; reading++)
        nb_ranges_add(reader->grammar, &reader->codes[reading], &(nb_code_range){first, last}, 1);
}

static bool starts_posix_class(const nb_regex_reader *reader) {
    nb_regex_reader ahead = *reader;
    if (!nb_regex_skip(&ahead, "[:"))
        return false;
    while (is_letter(nb_regex_peek(&ahead)))
        ahead.at++;
    return nb_regex_skip(&ahead, ":]");
}

static nb_status read_range(nb_regex_reader *reader) {
    if (starts_posix_class(reader))
        return nb_regex_refuse(reader, "a POSIX class such as [:alpha:]");
    uint32_t first, last = NOT_ONE_CODE;
    NB_TRY(read_item(reader, true, &first));
    add_range(reader, first, first);
    if (!nb_regex_skip(reader, "-"))
        return NB_OK;
    if (nb_regex_peek(reader) != ']')
        NB_TRY(read_item(reader, true, &last));
    if (first == NOT_ONE_CODE || last == NOT_ONE_CODE) { /* as in [a-] and [\w-.] */
        add_range(reader, last, last);
        first = last = '-';
    }
    add_range(reader, first, last);
    return first <= last ? NB_OK : nb_regex_malformed(reader, "a range runs backwards");
}

static nb_status read_brackets(nb_regex_reader *reader) {
    /* To ECMAScript, [] is an empty class. To the others, a first ] is a member. */
    if (reader->kind == NB_REGEX_WHOLE && nb_regex_peek(reader) == ']')
        NB_TRY(read_range(reader));
    while (!nb_regex_skip(reader, "]"))
        NB_TRY(read_range(reader));
    return NB_OK;
}

/* The characters of both readings, or where it is negated of either. */
static nb_rule rule_of_codes(nb_regex_reader *reader, bool inverted) {
    nb_grammar *grammar = reader->grammar;
    nb_ranges *all = &reader->scratch;
    bool of_both = !reader->flags.is_negated;
    for (nb_reading reading = 0; reading < NB_READINGS; reading++) {
        nb_ranges *codes = &reader->codes[reading];
        if (reader->flags.ignores_case)
            nb_add_other_cases(grammar, codes, reading);
        if (inverted != of_both)
            nb_ranges_invert(grammar, codes);
        nb_ranges_add(grammar, all, codes->items, codes->count);
    }
    if (of_both)
        nb_ranges_invert(grammar, all);
    return nb_rule_class(grammar, all->items, all->count, reader->spelling);
}

nb_status nb_regex_read_class(nb_regex_reader *reader, nb_rule *rule) {
    reader->codes[NB_READ_ASCII].count = reader->codes[NB_READ_UNICODE].count = reader->scratch.count = 0;
    size_t start = reader->at;
    bool inverted = false;
    if (nb_regex_skip(reader, ".")) {
        inverted = true;
        size_t excluded =
            reader->flags.is_negated ? 1 : NB_COUNT(line_ends); /* Python's is the first alone */
        for (size_t i = 0; i < excluded && !reader->flags.dot_takes_all; i++)
            add_range(reader, line_ends[i].first, line_ends[i].last);
    } else if (nb_regex_skip(reader, "[")) {
        inverted = nb_regex_skip(reader, "^");
        NB_TRY(read_brackets(reader));
    } else {
        uint32_t code;
        NB_TRY(read_item(reader, false, &code));
        if (reader->pattern.data[start] != '\\' && !reader->flags.ignores_case) {
            *rule = nb_rule_text(reader->grammar, nb_text_part(reader->pattern, start, reader->at),
                                 reader->spelling);
            return NB_OK;
        }
        add_range(reader, code, code);
    }
    *rule = rule_of_codes(reader, inverted);
    return NB_OK;
}
