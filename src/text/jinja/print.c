#include "text/jinja/print.h"

#include "text/jinja/builtins.h"
#include "text/jinja/strings.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

typedef struct printer {
    jinja_run *run;
    const jinja_style *style;
    jinja_vector text;
    size_t level;
} printer;

static void print_value(printer *out, jinja_value value);

static void put(printer *out, const char *ascii) {
    jinja_put_ascii(out->run, &out->text, ascii);
}

/* The fewest digits that read back as the same number. */
static void print_float(printer *out, double real) {
    if (!isfinite(real))
        JINJA_REFUSE(out->run, "printing a number that is not finite");
    char digits[40];
    int decimals = -1;
    do {
        snprintf(digits, sizeof digits, "%.*e", ++decimals, real);
        jinja_spend(out->run, 50);
    } while (strtod(digits, NULL) != real);
    int exponent = (int)strtol(strrchr(digits, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(digits, sizeof digits, "%.*f", decimals > exponent ? decimals - exponent : 1, real);
    put(out, digits);
}

static void print_number(printer *out, jinja_value number) {
    if (number.spelling) {
        jinja_put(out->run, &out->text, jinja_from_utf8(out->run, nb_text_of(number.spelling), NB_MARK_DATA));
    } else if (number.kind == JINJA_FLOAT) {
        print_float(out, number.real);
    } else {
        char digits[24];
        snprintf(digits, sizeof digits, "%" PRId64, number.integer);
        put(out, digits);
    }
}

static bool is_printable(uint32_t code) {
    utf8proc_category_t category = utf8proc_category((int32_t)code);
    return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

/* False if the character stands for itself. */
static bool escape(const jinja_style *style, uint32_t code, char quote, char *text, size_t size) {
    const char *controls = style->json ? "\n\r\t\b\f" : "\n\r\t";
    const char *control = code && code < ' ' ? strchr(controls, (int)code) : NULL;
    if (control)
        snprintf(text, size, "\\%c", "nrtbf"[control - controls]);
    else if (code == '\\' || code == (uint32_t)quote)
        snprintf(text, size, "\\%c", (char)code);
    else if (style->json ? code >= ' ' && (code < 0x7f || !style->ascii) : is_printable(code))
        return false;
    else if (code > 0xffff && style->json)
        snprintf(text, size, "\\u%04x\\u%04x", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
    else if (code > 0xffff)
        snprintf(text, size, "\\U%08x", code);
    else
        snprintf(text, size, code > 0xff || style->json ? "\\u%04x" : "\\x%02x", code);
    return true;
}

static void print_quoted(printer *out, jinja_value string) {
    bool doubled = out->style->json || (jinja_search(out->run, string, JINJA_WORD("'"), 0, false) >= 0 &&
                                        jinja_search(out->run, string, JINJA_WORD("\""), 0, false) < 0);
    const char *quote = doubled ? "\"" : "'";
    put(out, quote);
    for (size_t i = 0; i < string.count; i++) {
        char escaped[24];
        if (escape(out->style, jinja_code(string, i), *quote, escaped, sizeof escaped))
            for (const char *c = escaped; *c; c++)
                jinja_put_char(out->run, &out->text, (uint8_t)*c | (string.chars[i] & JINJA_LITERAL));
        else
            jinja_put_char(out->run, &out->text, string.chars[i]);
    }
    put(out, quote);
}

static void start_line(printer *out) {
    if (out->style->indent.kind != JINJA_STRING)
        return;
    put(out, "\n");
    jinja_spend(out->run, out->level);
    for (size_t i = 0; i < out->level; i++)
        jinja_put(out->run, &out->text, out->style->indent);
}

static void print_pair(printer *out, jinja_value key, jinja_value value) {
    print_value(out,
                out->style->json && key.kind != JINJA_STRING ? jinja_format(out->run, key, out->style) : key);
    jinja_put(out->run, &out->text, out->style->colon);
    print_value(out, value);
}

static void print_container(printer *out, jinja_value container) {
    bool is_dict = container.kind == JINJA_DICT;
    bool is_tuple = container.kind == JINJA_TUPLE && !out->style->json;
    jinja_value list = is_dict ? jinja_dict_view(out->run, container, JINJA_ITEMS) : container;
    if (is_dict && out->style->sort_keys)
        list = jinja_sort(out->run, list, list, false);
    const char *opener = "[";
    const char *closer = "]";
    if (is_dict) {
        opener = "{";
        closer = "}";
    } else if (is_tuple) {
        opener = "(";
        closer = list.count == 1 ? ",)" : ")";
    }
    put(out, opener);
    out->level++;
    for (size_t i = 0; i < list.count; i++) {
        if (i)
            jinja_put(out->run, &out->text, out->style->comma);
        start_line(out);
        if (is_dict)
            print_pair(out, list.items[i].items[0], list.items[i].items[1]);
        else
            print_value(out, list.items[i]);
    }
    out->level--;
    if (list.count)
        start_line(out);
    put(out, closer);
}

static void print_value(printer *out, jinja_value value) {
    static const char *const words[][2] = {{"False", "false"}, {"True", "true"}, {"None", "null"}};
    jinja_descend(out->run);
    switch (value.kind) {
    case JINJA_NONE: put(out, words[2][out->style->json]); break;
    case JINJA_BOOLEAN: put(out, words[value.integer][out->style->json]); break;
    case JINJA_INTEGER:
    case JINJA_FLOAT: print_number(out, value); break;
    case JINJA_STRING: print_quoted(out, value); break;
    case JINJA_LIST:
    case JINJA_TUPLE:
    case JINJA_DICT: print_container(out, value); break;
    default:
        if (value.kind != JINJA_UNDEFINED || out->style->json)
            jinja_reject(out->run, value, "cannot be printed");
        put(out, "Undefined");
    }
    jinja_ascend(out->run);
}

jinja_value jinja_format(jinja_run *run, jinja_value value, const jinja_style *style) {
    printer out = {.run = run, .style = style};
    print_value(&out, value);
    return jinja_finish(JINJA_STRING, out.text);
}

jinja_value jinja_string(jinja_run *run, jinja_value value) {
    if (value.kind == JINJA_STRING)
        return value;
    if (value.kind == JINJA_UNDEFINED)
        return JINJA_WORD("");
    return jinja_format(run, value, &(jinja_style){.comma = JINJA_WORD(", "), .colon = JINJA_WORD(": ")});
}
