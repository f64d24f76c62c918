#include "text/jinja/lexer.h"

#include "base/numbers.h"
#include "text/jinja/strings.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <utf8proc.h>

typedef struct lexer {
    jinja_run *run;
    jinja_value source;
    size_t at;
    size_t counted; /* run->line is the line of this place */
    jinja_vector tokens;
} lexer;

/* The next character but `ahead`, if it is ASCII; otherwise 0. */
static int peek(const lexer *in, size_t ahead) {
    uint32_t code = in->at + ahead < in->source.count ? in->source.chars[in->at + ahead] : 0;
    return code < 0x80 ? (int)code : 0;
}

static bool take(lexer *in, const char *ascii) {
    bool found = jinja_has_at(in->source, in->at, ascii);
    in->at += found ? strlen(ascii) : 0;
    return found;
}

static void skip_space(lexer *in) {
    while (in->at < in->source.count && jinja_is_space(in->source.chars[in->at]))
        in->at++;
}

static void emit(lexer *in, jinja_token_kind kind, jinja_value value) {
    for (; in->counted < in->at; in->counted++)
        in->run->line += in->source.chars[in->counted] == '\n';
    jinja_append(in->run, &in->tokens, &(jinja_token){kind, in->run->line, value}, 1, sizeof(jinja_token));
}

/* Takes "%}", "#}" or "}}" with its sign, and the white space that goes with it. */
static bool take_closer(lexer *in, const char *closer) {
    bool is_block = closer[0] != '}';
    bool has_sign = peek(in, 0) == '-' || (is_block && peek(in, 0) == '+');
    int sign = has_sign ? peek(in, 0) : 0;
    if (!jinja_has_at(in->source, in->at + (sign != 0), closer))
        return false;
    in->at += 2 + (sign != 0);
    if (sign == '-')
        skip_space(in);
    else if (is_block && !sign)
        take(in, "\n");
    return true;
}

/* Emits the text from `start` to the opener at hand, less what the opener strips, and takes the opener. */
static void take_opener(lexer *in, size_t start) {
    const jinja_char *chars = in->source.chars;
    int sign = peek(in, 2) == '-' || peek(in, 2) == '+' ? peek(in, 2) : 0;
    size_t end = in->at;
    while (end > start && jinja_is_space(chars[end - 1]) && (sign == '-' || chars[end - 1] != '\n'))
        end--;
    bool is_block = peek(in, 1) != '{';
    bool starts_line = end == 0 || chars[end - 1] == '\n';
    bool indents_block = !sign && is_block && starts_line;
    if (sign != '-' && !indents_block)
        end = in->at;
    if (end > start)
        emit(in, JINJA_TOKEN_TEXT, jinja_part(in->source, start, end));
    in->at += 2 + (sign != 0);
}

static uint32_t take_digits(lexer *in, uint32_t base, size_t min_digits, size_t max_digits) {
    uint32_t code = 0;
    size_t count = 0;
    for (; count < max_digits && isxdigit(peek(in, 0)); count++, in->at++) {
        uint32_t digit =
            (uint32_t)(isdigit(peek(in, 0)) ? peek(in, 0) - '0' : tolower(peek(in, 0)) - 'a' + 10);
        if (digit >= base)
            break;
        code = code * base + digit;
    }
    if (count < min_digits || code > 0x10ffff || !utf8proc_codepoint_valid((int32_t)code))
        JINJA_FAIL(in->run, "a string has a bad escape");
    return code;
}

/* What follows a backslash. An unknown escape keeps its backslash. */
static jinja_char take_escape(lexer *in) {
    static const char letters[] = "ntr\\'\"abfv";
    const char *letter = memchr(letters, peek(in, 0), sizeof letters - 1);
    if (letter) {
        in->at++;
        return (uint8_t) "\n\t\r\\'\"\a\b\f\v"[letter - letters];
    }
    if (take(in, "N{"))
        JINJA_REFUSE(in->run, "the escape \\N");
    if (take(in, "x"))
        return take_digits(in, 16, 2, 2);
    if (take(in, "u"))
        return take_digits(in, 16, 4, 4);
    if (take(in, "U"))
        return take_digits(in, 16, 8, 8);
    bool is_octal = peek(in, 0) >= '0' && peek(in, 0) <= '7';
    return is_octal ? take_digits(in, 8, 1, 3) : '\\';
}

static jinja_value take_string(lexer *in) {
    char quote[] = {(char)in->source.chars[in->at++], '\0'};
    jinja_vector text = {0};
    while (!take(in, quote)) {
        if (in->at == in->source.count)
            JINJA_FAIL(in->run, "a string is not closed");
        if (!take(in, "\\\n"))
            jinja_put_char(in->run, &text, take(in, "\\") ? take_escape(in) : in->source.chars[in->at++]);
    }
    return jinja_finish(JINJA_STRING, text);
}

/* Takes a prefix of `length` characters and the digits after it, if there are any. */
static bool take_decimal(lexer *in, size_t length, jinja_vector *text) {
    if (!isdigit(peek(in, length)))
        return false;
    for (size_t i = 0; i < length || isdigit(peek(in, 0)) || (peek(in, 0) == '_' && isdigit(peek(in, 1)));
         i++)
        if (!take(in, "_"))
            jinja_put_char(in->run, text, in->source.chars[in->at++]);
    return true;
}

static jinja_value take_number(lexer *in) {
    bool is_index = in->source.chars[in->at - 1] == '.'; /* as in pairs.0.1 */
    jinja_vector text = {0};
    take_decimal(in, 0, &text);
    bool is_float = !is_index && peek(in, 0) == '.' && take_decimal(in, 1, &text);
    if (!is_index && tolower(peek(in, 0)) == 'e')
        is_float |= take_decimal(in, peek(in, 1) == '-' || peek(in, 1) == '+' ? 2 : 1, &text);
    const char *digits = jinja_utf8(in->run, jinja_finish(JINJA_STRING, text)).data;
    errno = 0;
    jinja_value number =
        is_float ? jinja_float(strtod(digits, NULL)) : jinja_integer(strtoll(digits, NULL, 10));
    if (errno)
        JINJA_REFUSE(in->run, "the number %s", digits);
    return number;
}

static void lex_word(lexer *in, int *brackets) {
    static const char *const pairs[] = {"//", "**", "==", "!=", "<=", ">="};
    size_t start = in->at;
    int first = peek(in, 0);
    if (first == '"' || first == '\'' || isdigit(first)) {
        emit(in, JINJA_TOKEN_CONSTANT, isdigit(first) ? take_number(in) : take_string(in));
        return;
    }
    while (isalnum(peek(in, 0)) || peek(in, 0) == '_')
        in->at++;
    bool is_name = in->at > start;
    for (size_t i = 0; in->at == start && i < NB_COUNT(pairs); i++)
        take(in, pairs[i]);
    in->at += in->at == start;
    *brackets +=
        (first == '(' || first == '[' || first == '{') - (first == ')' || first == ']' || first == '}');
    emit(in, is_name ? JINJA_TOKEN_NAME : JINJA_TOKEN_SYMBOL, jinja_part(in->source, start, in->at));
}

static void lex_tag(lexer *in, bool is_block) {
    emit(in, JINJA_TOKEN_SYMBOL, is_block ? JINJA_WORD("{%") : JINJA_WORD("{{"));
    int brackets = 0;
    for (skip_space(in); brackets > 0 || !take_closer(in, is_block ? "%}" : "}}"); skip_space(in)) {
        if (in->at == in->source.count)
            JINJA_FAIL(in->run, "a tag is not closed");
        lex_word(in, &brackets);
    }
    emit(in, JINJA_TOKEN_SYMBOL, is_block ? JINJA_WORD("%}") : JINJA_WORD("}}"));
}

/* Takes the rest of a tag that holds only `word`, or nothing. */
static bool take_lone_word(lexer *in, const char *word) {
    size_t start = in->at;
    skip_space(in);
    if (take(in, word)) {
        skip_space(in);
        if (take_closer(in, "%}"))
            return true;
    }
    in->at = start;
    return false;
}

static void lex_raw(lexer *in) {
    if (jinja_has_at(in->source, in->at - 3, "%}\n"))
        in->at--; /* trim_blocks spares the newline after this one tag */
    for (size_t start = in->at; in->at < in->source.count; in->at++) {
        lexer ahead = *in;
        if ((take(&ahead, "{%-") || take(&ahead, "{%+") || take(&ahead, "{%")) &&
            take_lone_word(&ahead, "endraw")) {
            take_opener(in, start);
            in->at = ahead.at;
            return;
        }
    }
    JINJA_FAIL(in->run, "'endraw' is missing");
}

static void skip_comment(lexer *in) {
    for (; !take_closer(in, "#}"); in->at++)
        if (in->at == in->source.count)
            JINJA_FAIL(in->run, "a comment is not closed");
}

/* Every line ends in "\n", but for the last. */
static jinja_value unify_newlines(jinja_run *run, jinja_value source) {
    jinja_vector text = {0};
    for (size_t i = 0; i < source.count; i++)
        if (!jinja_has_at(source, i, "\r\n"))
            jinja_put_char(run, &text, source.chars[i] == '\r' ? '\n' : source.chars[i]);
    jinja_value unified = jinja_finish(JINJA_STRING, text);
    unified.count -= jinja_has_at(unified, unified.count - 1, "\n");
    return unified;
}

const jinja_token *jinja_lex(jinja_run *run, nb_text source) {
    lexer in = {.run = run, .source = unify_newlines(run, jinja_from_utf8(run, source, NB_MARK_NONE))};
    run->line = 1;
    size_t start = 0;
    while (in.at < in.source.count) {
        int kind = peek(&in, 0) == '{' ? peek(&in, 1) : 0;
        if (kind != '{' && kind != '%' && kind != '#') {
            in.at++;
            continue;
        }
        take_opener(&in, start);
        if (kind == '#')
            skip_comment(&in);
        else if (kind == '%' && take_lone_word(&in, "raw"))
            lex_raw(&in);
        else
            lex_tag(&in, kind == '%');
        start = in.at;
    }
    if (in.at > start)
        emit(&in, JINJA_TOKEN_TEXT, jinja_part(in.source, start, in.at));
    emit(&in, JINJA_TOKEN_END, JINJA_WORD(""));
    return in.tokens.data;
}
