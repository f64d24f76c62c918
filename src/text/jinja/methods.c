/* The methods of strings and dicts. transformers forbids those that change a value, and so do we. */
#include "base/numbers.h"
#include "text/jinja/builtins.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

#include <utf8proc.h>

static jinja_value string_at(const jinja_call *call, size_t index) {
    return jinja_expect(call->run, call->at[index], JINJA_STRING);
}

/* An optional count, where a negative one means no limit. */
static uint64_t limit_at(const jinja_call *call, size_t index) {
    return jinja_is_given(call->at[index]) ? (uint64_t)jinja_expect_whole(call->run, call->at[index])
                                           : UINT64_MAX;
}

static jinja_value strip(const jinja_call *call) {
    return jinja_strip(call->run, call->self, call->at[0], call->variant);
}

enum { LOWER, UPPER, CAPITALIZE, TITLE_AFTER_BREAK, TITLE_AFTER_UNCASED };

static bool wants_upper(int style, jinja_value string, size_t index) {
    if (style <= UPPER || index == 0)
        return style != LOWER;
    uint32_t before = jinja_code(string, index - 1);
    if (style == TITLE_AFTER_BREAK)
        return jinja_is_space(before) || (before && before < 0x80 && strchr("-({[<", (int)before));
    utf8proc_category_t category = utf8proc_category((int32_t)before);
    return style == TITLE_AFTER_UNCASED &&
           (category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_LT);
}

static jinja_value change_case(const jinja_call *call) {
    jinja_vector text = {0};
    for (size_t i = 0; i < call->self.count; i++) {
        int32_t code = (int32_t)jinja_code(call->self, i);
        code = wants_upper(call->variant, call->self, i) ? utf8proc_toupper(code) : utf8proc_tolower(code);
        jinja_put_char(call->run, &text, (jinja_char)code | (call->self.chars[i] & JINJA_LITERAL));
    }
    return jinja_finish(JINJA_STRING, text);
}

/* The first or the last `count` characters, or as many as there are. */
static jinja_value edge(jinja_value string, size_t count, int side) {
    count = NB_MIN(count, string.count);
    return side == JINJA_LEFT ? jinja_part(string, 0, count)
                              : jinja_part(string, string.count - count, string.count);
}

static jinja_value has_affix(const jinja_call *call) {
    jinja_value affixes = call->at[0].kind == JINJA_TUPLE ? call->at[0] : jinja_tuple(call->run, call->at, 1);
    jinja_spend(call->run, affixes.count);
    for (size_t i = 0; i < affixes.count; i++) {
        jinja_value affix = jinja_expect(call->run, affixes.items[i], JINJA_STRING);
        if (jinja_equal(call->run, affix, edge(call->self, affix.count, call->variant)))
            return jinja_boolean(true);
    }
    return jinja_boolean(false);
}

static jinja_value remove_affix(const jinja_call *call) {
    size_t count = string_at(call, 0).count;
    return jinja_truth(has_affix(call))
               ? edge(call->self, call->self.count - count, JINJA_BOTH - call->variant)
               : call->self;
}

/* Where the next separator from `side` starts, or -1. Without one given, it is any white space. */
static int64_t find_separator(jinja_run *run, jinja_value rest, jinja_value separator, int side) {
    if (jinja_is_given(separator))
        return jinja_search(run, rest, separator, 0, side == JINJA_RIGHT);
    for (size_t i = 0; i < rest.count; i++) {
        size_t at = side == JINJA_LEFT ? i : rest.count - 1 - i;
        jinja_spend(run, 1);
        if (jinja_is_space(jinja_code(rest, at)))
            return (int64_t)at;
    }
    return -1;
}

static jinja_value split_string(jinja_run *run, jinja_value rest, jinja_value separator, uint64_t limit,
                                int side) {
    bool on_space = !jinja_is_given(separator);
    if (!on_space && !jinja_expect(run, separator, JINJA_STRING).count)
        JINJA_REFUSE(run, "an empty separator");
    jinja_vector list = {0};
    for (;; limit--) {
        rest = on_space ? jinja_strip(run, rest, separator, side) : rest;
        int64_t at = limit ? find_separator(run, rest, separator, side) : -1;
        if (at < 0)
            break;
        jinja_value before = jinja_part(rest, 0, (size_t)at);
        jinja_value after = jinja_part(rest, (size_t)at + (on_space ? 1 : separator.count), rest.count);
        jinja_push(run, &list, side == JINJA_LEFT ? before : after);
        rest = side == JINJA_LEFT ? after : before;
    }
    if (rest.count || !on_space)
        jinja_push(run, &list, rest);
    jinja_value parts = jinja_finish(JINJA_LIST, list);
    return side == JINJA_LEFT ? parts : jinja_reverse(run, parts);
}

static jinja_value split(const jinja_call *call) {
    return split_string(call->run, call->self, call->at[0], limit_at(call, 1), call->variant);
}

static jinja_value split_lines(const jinja_call *call) {
    return jinja_lines(call->run, call->self);
}

static jinja_value replace(const jinja_call *call) {
    jinja_value parts =
        split_string(call->run, call->self, string_at(call, 0), limit_at(call, 2), JINJA_LEFT);
    return jinja_join(call->run, parts, string_at(call, 1));
}

static jinja_value count_parts(const jinja_call *call) {
    return jinja_integer(
        (int64_t)split_string(call->run, call->self, string_at(call, 0), UINT64_MAX, JINJA_LEFT).count - 1);
}

static jinja_value find(const jinja_call *call) {
    int64_t start = jinja_is_given(call->at[1]) ? jinja_expect_whole(call->run, call->at[1]) : 0;
    start = start < 0 ? NB_MAX(start + (int64_t)call->self.count, 0) : start;
    return jinja_integer(
        jinja_search(call->run, call->self, string_at(call, 0), (size_t)start, call->variant == JINJA_RIGHT));
}

static jinja_value join(const jinja_call *call) {
    jinja_value list = jinja_iterate(call->run, call->at[0]);
    for (size_t i = 0; i < list.count; i++)
        jinja_expect(call->run, list.items[i], JINJA_STRING);
    return jinja_join(call->run, list, call->self);
}

/* The argument that "{}", "{0}" or "{name}" stands for. */
static jinja_value format_field(const jinja_call *call, jinja_value field, size_t *next) {
    const jinja_arguments *arguments = call->arguments;
    const jinja_value *found = jinja_find(call->run, &arguments->keywords, field);
    if (found)
        return *found;
    size_t index = field.count ? jinja_code(field, 0) - '0' : (*next)++;
    if (field.count > 1 || (field.count && index > 9) || index >= arguments->positional.count)
        JINJA_REFUSE(call->run, "the format field '{%s}' with these arguments",
                     jinja_utf8(call->run, field).data);
    return arguments->positional.items[index];
}

static jinja_value format(const jinja_call *call) {
    jinja_run *run = call->run;
    jinja_value self = call->self;
    jinja_vector text = {0};
    jinja_spend(run, self.count);
    for (size_t at = 0, next = 0; at < self.count; at++) {
        bool doubled = jinja_has_at(self, at, "{{") || jinja_has_at(self, at, "}}");
        if (doubled || (jinja_code(self, at) != '{' && jinja_code(self, at) != '}')) {
            jinja_put_char(run, &text, self.chars[at]);
            at += doubled;
            continue;
        }
        int64_t end = jinja_search(run, self, JINJA_WORD("}"), at, false);
        if (end <= (int64_t)at)
            JINJA_FAIL(run, "a format has a lone brace");
        jinja_put(run, &text,
                  jinja_string(run, format_field(call, jinja_part(self, at + 1, (size_t)end), &next)));
        at = (size_t)end;
    }
    return jinja_finish(JINJA_STRING, text);
}

static jinja_value get(const jinja_call *call) {
    const jinja_value *found = jinja_find(call->run, call->self.pairs, call->at[0]);
    if (found)
        return *found;
    return call->arguments->positional.count > 1 ? call->at[1] : JINJA_VALUE(JINJA_NONE);
}

static jinja_value view(const jinja_call *call) {
    return jinja_dict_view(call->run, call->self, (jinja_view)call->variant);
}

const jinja_builtin jinja_string_filters[] = {
    {"trim", strip, JINJA_BOTH, {"chars"}},
    {"lower", change_case, LOWER, {0}},
    {"upper", change_case, UPPER, {0}},
    {"capitalize", change_case, CAPITALIZE, {0}},
    {"title", change_case, TITLE_AFTER_BREAK, {0}},
    {"replace", replace, 0, {"old", "new", "count"}},
    {0},
};

static const jinja_builtin string_methods[] = {
    {"strip", strip, JINJA_BOTH, {"chars"}},
    {"lstrip", strip, JINJA_LEFT, {"chars"}},
    {"rstrip", strip, JINJA_RIGHT, {"chars"}},
    {"lower", change_case, LOWER, {0}},
    {"upper", change_case, UPPER, {0}},
    {"capitalize", change_case, CAPITALIZE, {0}},
    {"title", change_case, TITLE_AFTER_UNCASED, {0}},
    {"startswith", has_affix, JINJA_LEFT, {"prefix"}},
    {"endswith", has_affix, JINJA_RIGHT, {"suffix"}},
    {"removeprefix", remove_affix, JINJA_LEFT, {"prefix"}},
    {"removesuffix", remove_affix, JINJA_RIGHT, {"suffix"}},
    {"split", split, JINJA_LEFT, {"sep", "maxsplit"}},
    {"rsplit", split, JINJA_RIGHT, {"sep", "maxsplit"}},
    {"splitlines", split_lines, 0, {0}},
    {"replace", replace, 0, {"old", "new", "count"}},
    {"count", count_parts, 0, {"sub"}},
    {"find", find, JINJA_LEFT, {"sub", "start"}},
    {"rfind", find, JINJA_RIGHT, {"sub", "start"}},
    {"join", join, 0, {"iterable"}},
    {"format", format, 0, {"*"}},
    {0},
};

static const jinja_builtin dict_methods[] = {
    {"get", get, 0, {"key", "default"}},
    {"keys", view, JINJA_KEYS, {0}},
    {"values", view, JINJA_VALUES, {0}},
    {"items", view, JINJA_ITEMS, {0}},
    {0},
};

jinja_value jinja_method(jinja_run *run, jinja_value self, jinja_value name) {
    const jinja_builtin *method = NULL;
    if (self.kind == JINJA_STRING || self.kind == JINJA_DICT) {
        jinja_spend(run, 2); /* for the search */
        method = jinja_find_builtin(self.kind == JINJA_STRING ? string_methods : dict_methods, name);
    }
    return method ? JINJA_VALUE(JINJA_FUNCTION, .function = method, .self = jinja_tuple(run, &self, 1).items)
                  : jinja_undefined(name);
}
