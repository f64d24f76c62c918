/* What follows `|`. */
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static const jinja_arguments no_arguments = {.positional = {.kind = JINJA_LIST}};

static jinja_value or_else(jinja_value argument, jinja_value usual) {
    return jinja_is_given(argument) ? argument : usual;
}

static jinja_value items_of(const jinja_call *call) {
    jinja_value list = jinja_iterate(call->run, call->self);
    jinja_spend(call->run, list.count);
    return list;
}

/* Follows a path such as "function.name" or "pair.0". */
static jinja_value follow(jinja_run *run, jinja_value item, jinja_value path) {
    if (path.kind != JINJA_STRING)
        return jinja_is_given(path) ? jinja_item(run, item, path) : item;
    for (size_t start = 0, end; start <= path.count; start = end + 1) {
        int64_t dot = jinja_search(run, path, JINJA_WORD("."), start, false);
        end = dot < 0 ? path.count : (size_t)dot;
        jinja_value key = jinja_part(path, start, end);
        if (key.count && jinja_code(key, 0) >= '0' && jinja_code(key, 0) <= '9')
            key = jinja_apply_filter(run, JINJA_WORD("int"), key, &no_arguments);
        item = jinja_item(run, item, key);
    }
    return item;
}

/* What each item is compared by. */
static jinja_value keys_of(jinja_run *run, jinja_value list, jinja_value path, bool case_sensitive) {
    jinja_vector keys = {0};
    for (size_t i = 0; i < list.count; i++) {
        jinja_value key = follow(run, list.items[i], path);
        if (key.kind == JINJA_STRING && !case_sensitive)
            key = jinja_apply_filter(run, JINJA_WORD("lower"), key, &no_arguments);
        jinja_push(run, &keys, key);
    }
    return jinja_finish(JINJA_LIST, keys);
}

/* By insertion, as qsort is not stable and could not be left by a failure. */
jinja_value jinja_sort(jinja_run *run, jinja_value list, jinja_value keys, bool reverse) {
    jinja_pair *sorted = jinja_allocate(run, list.count, sizeof *sorted);
    for (size_t i = 0; i < list.count; i++) {
        size_t at = i;
        for (; at && jinja_order(run, sorted[at - 1].key, keys.items[i]) * (reverse ? -1 : 1) > 0; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = (jinja_pair){keys.items[i], list.items[i]};
        jinja_spend(run, i - at);
    }
    jinja_vector pairs = {sorted, list.count, list.count};
    return jinja_dict_view(run, JINJA_VALUE(JINJA_DICT, .pairs = &pairs), JINJA_VALUES);
}

jinja_value jinja_reverse(jinja_run *run, jinja_value sequence) {
    jinja_value bounds[] = {JINJA_VALUE(JINJA_NONE), JINJA_VALUE(JINJA_NONE), jinja_integer(-1)};
    return jinja_slice(run, sequence, bounds);
}

jinja_value jinja_join(jinja_run *run, jinja_value list, jinja_value separator) {
    jinja_spend(run, list.count);
    jinja_vector text = {0};
    for (size_t i = 0; i < list.count; i++) {
        if (i)
            jinja_put(run, &text, separator);
        jinja_put(run, &text, jinja_string(run, list.items[i]));
    }
    return jinja_finish(JINJA_STRING, text);
}

static jinja_value as_generator(jinja_value list) {
    list.kind = JINJA_GENERATOR;
    return list;
}

static jinja_value use_default(const jinja_call *call) {
    bool missing = jinja_truth(call->at[1]) ? !jinja_truth(call->self) : call->self.kind == JINJA_UNDEFINED;
    if (!missing)
        return call->self;
    return call->at[0].kind == JINJA_UNDEFINED && !call->arguments->positional.count ? JINJA_WORD("")
                                                                                     : call->at[0];
}

static jinja_value length(const jinja_call *call) {
    if (call->self.kind == JINJA_GENERATOR)
        jinja_reject(call->run, call->self, "has no length");
    return jinja_integer(
        (int64_t)(call->self.kind == JINJA_STRING ? call->self : jinja_iterate(call->run, call->self)).count);
}

static jinja_value to_string(const jinja_call *call) {
    return jinja_string(call->run, call->self);
}

static jinja_value to_number(const jinja_call *call) {
    jinja_value number = call->self;
    if (number.kind == JINJA_UNDEFINED)
        jinja_reject(call->run, number, "is not a number");
    if (number.kind == JINJA_STRING) {
        nb_text text =
            jinja_utf8(call->run, jinja_strip(call->run, number, JINJA_VALUE(JINJA_NONE), JINJA_BOTH));
        char *end;
        double real = strtod(text.data, &end);
        if (text.length && end == text.data + text.length && !strpbrk(text.data, "xXnN"))
            number = jinja_float(real);
    }
    bool whole = call->variant == JINJA_INTEGER;
    if (!jinja_is_number(number)) {
        jinja_value zero = whole ? jinja_integer(0) : jinja_float(0);
        return call->at[0].kind != JINJA_UNDEFINED ? call->at[0] : zero;
    }
    if (!whole)
        return jinja_float(jinja_real(number));
    if (number.kind == JINJA_FLOAT && !(fabs(number.real) < 0x1p53))
        JINJA_REFUSE(call->run, "'int' of a number past 2^53");
    return jinja_integer(number.kind == JINJA_FLOAT ? (int64_t)number.real : number.integer);
}

static jinja_value absolute(const jinja_call *call) {
    int sign = jinja_order(call->run, call->self, jinja_integer(0)) < 0 ? -1 : 1;
    return jinja_operate(call->run, JINJA_MULTIPLY, call->self, jinja_integer(sign));
}

/* A string as it is, or so many spaces. */
static jinja_value indentation(jinja_run *run, jinja_value width) {
    return width.kind == JINJA_STRING ? width : jinja_operate(run, JINJA_MULTIPLY, JINJA_WORD(" "), width);
}

static jinja_value to_json(const jinja_call *call) {
    jinja_run *run = call->run;
    bool indented = jinja_is_given(call->at[1]);
    jinja_style style = {.json = true,
                         .ascii = jinja_truth(call->at[0]),
                         .sort_keys = jinja_truth(call->at[3]),
                         .indent = indented ? indentation(run, call->at[1]) : JINJA_VALUE(JINJA_UNDEFINED),
                         .comma = indented ? JINJA_WORD(",") : JINJA_WORD(", "),
                         .colon = JINJA_WORD(": ")};
    if (jinja_is_given(call->at[2])) {
        style.comma = jinja_expect(run, jinja_item(run, call->at[2], jinja_integer(0)), JINJA_STRING);
        style.colon = jinja_expect(run, jinja_item(run, call->at[2], jinja_integer(1)), JINJA_STRING);
    }
    return jinja_format(run, call->self, &style);
}

static jinja_value indent(const jinja_call *call) {
    jinja_run *run = call->run;
    jinja_value prefix = indentation(run, or_else(call->at[0], jinja_integer(4)));
    jinja_value string = jinja_expect(run, call->self, JINJA_STRING);
    jinja_value lines = jinja_lines(run, jinja_concatenate(run, string, JINJA_WORD("\n")));
    jinja_vector text = {0};
    for (size_t i = 0; i < lines.count; i++) {
        if (i)
            jinja_put_char(run, &text, '\n');
        if (i ? lines.items[i].count || jinja_truth(call->at[2]) : jinja_truth(call->at[1]))
            jinja_put(run, &text, prefix);
        jinja_put(run, &text, lines.items[i]);
    }
    return jinja_finish(JINJA_STRING, text);
}

static jinja_value pick_end(const jinja_call *call) {
    jinja_value sequence =
        call->self.kind == JINJA_STRING ? call->self : jinja_iterate(call->run, call->self);
    return jinja_item(call->run, sequence, jinja_integer(call->variant));
}

static jinja_value pick_extreme(const jinja_call *call) {
    jinja_value list = items_of(call);
    jinja_value keys = keys_of(call->run, list, call->at[1], jinja_truth(call->at[0]));
    size_t best = 0;
    for (size_t i = 1; i < list.count; i++)
        if (jinja_order(call->run, keys.items[i], keys.items[best]) == call->variant)
            best = i;
    return list.count ? list.items[best] : JINJA_VALUE(JINJA_UNDEFINED);
}

static jinja_value reverse(const jinja_call *call) {
    return call->self.kind == JINJA_STRING ? jinja_reverse(call->run, call->self)
                                           : as_generator(jinja_reverse(call->run, items_of(call)));
}

static jinja_value join(const jinja_call *call) {
    return jinja_join(call->run, keys_of(call->run, items_of(call), call->at[1], true),
                      jinja_string(call->run, call->at[0]));
}

static jinja_value sum(const jinja_call *call) {
    jinja_value terms = keys_of(call->run, items_of(call), call->at[0], true);
    jinja_value total = or_else(call->at[1], jinja_integer(0));
    for (size_t i = 0; i < terms.count; i++)
        total = jinja_operate(call->run, JINJA_ADD, total, terms.items[i]);
    return total;
}

static jinja_value pairs_of(const jinja_call *call) {
    return jinja_dict_view(call->run, jinja_expect(call->run, call->self, JINJA_DICT), JINJA_ITEMS);
}

static jinja_value items(const jinja_call *call) {
    return as_generator(call->self.kind == JINJA_UNDEFINED ? items_of(call) : pairs_of(call));
}

static jinja_value sort(const jinja_call *call) {
    jinja_value list = items_of(call);
    return jinja_sort(call->run, list, keys_of(call->run, list, call->at[2], jinja_truth(call->at[1])),
                      jinja_truth(call->at[0]));
}

static jinja_value sort_dict(const jinja_call *call) {
    jinja_value pairs = pairs_of(call);
    jinja_value half = jinja_integer(jinja_spells(call->at[1], "value"));
    return jinja_sort(call->run, pairs, keys_of(call->run, pairs, half, jinja_truth(call->at[0])),
                      jinja_truth(call->at[2]));
}

static jinja_value unique(const jinja_call *call) {
    jinja_value list = items_of(call);
    jinja_value keys = keys_of(call->run, list, call->at[1], jinja_truth(call->at[0]));
    jinja_value seen = jinja_new_dict(call->run, JINJA_DICT);
    for (size_t i = 0; i < list.count; i++)
        if (!jinja_find(call->run, seen.pairs, keys.items[i]))
            jinja_store(call->run, seen.pairs, keys.items[i], list.items[i]);
    return as_generator(jinja_dict_view(call->run, seen, JINJA_VALUES));
}

/* Takes the first positional argument; undefined if there is none. */
static jinja_value shift(jinja_arguments *arguments) {
    jinja_value all = arguments->positional;
    if (!all.count)
        return JINJA_VALUE(JINJA_UNDEFINED);
    arguments->positional = jinja_part(all, 1, all.count);
    return all.items[0];
}

static jinja_value map(const jinja_call *call) {
    jinja_run *run = call->run;
    jinja_arguments rest = *call->arguments;
    jinja_value filter = shift(&rest);
    const jinja_value *path = jinja_find(run, &rest.keywords, JINJA_WORD("attribute"));
    const jinja_value *usual = jinja_find(run, &rest.keywords, JINJA_WORD("default"));
    jinja_value list = jinja_truth(call->self) ? items_of(call) : no_arguments.positional;
    jinja_vector results = {0};
    for (size_t i = 0; i < list.count; i++) {
        bool by_path = path && !jinja_is_given(filter);
        jinja_value result = by_path ? follow(run, list.items[i], *path)
                                     : jinja_apply_filter(run, filter, list.items[i], &rest);
        bool missing = by_path && result.kind == JINJA_UNDEFINED && usual && jinja_is_given(*usual);
        jinja_push(run, &results, missing ? *usual : result);
    }
    return jinja_finish(JINJA_GENERATOR, results);
}

enum { REJECTS = 1, BY_ATTRIBUTE = 2 };

static jinja_value select_items(const jinja_call *call) {
    jinja_run *run = call->run;
    jinja_arguments rest = *call->arguments;
    jinja_value path = call->variant & BY_ATTRIBUTE ? shift(&rest) : JINJA_VALUE(JINJA_NONE);
    jinja_value test = shift(&rest);
    jinja_value list = jinja_truth(call->self) ? items_of(call) : no_arguments.positional;
    jinja_vector kept = {0};
    for (size_t i = 0; i < list.count; i++) {
        jinja_value subject = follow(run, list.items[i], path);
        bool passes =
            jinja_is_given(test) ? jinja_apply_test(run, test, subject, &rest) : jinja_truth(subject);
        if (passes != (call->variant & REJECTS))
            jinja_push(run, &kept, list.items[i]);
    }
    return jinja_finish(JINJA_GENERATOR, kept);
}

static const jinja_builtin filters[] = {
    {"length", length, 0, {0}},
    {"count", length, 0, {0}},
    {"default", use_default, 0, {"default_value", "boolean"}},
    {"d", use_default, 0, {"default_value", "boolean"}},
    {"string", to_string, 0, {0}},
    {"safe", to_string, 0, {0}},
    {"int", to_number, JINJA_INTEGER, {"default"}},
    {"float", to_number, JINJA_FLOAT, {"default"}},
    {"abs", absolute, 0, {0}},
    {"tojson", to_json, 0, {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"indent", indent, 0, {"width", "first", "blank"}},
    {"list", items_of, 0, {0}},
    {"items", items, 0, {0}},
    {"first", pick_end, 0, {0}},
    {"last", pick_end, -1, {0}},
    {"min", pick_extreme, -1, {"case_sensitive", "attribute"}},
    {"max", pick_extreme, 1, {"case_sensitive", "attribute"}},
    {"reverse", reverse, 0, {0}},
    {"join", join, 0, {"d", "attribute"}},
    {"sum", sum, 0, {"attribute", "start"}},
    {"sort", sort, 0, {"reverse", "case_sensitive", "attribute"}},
    {"dictsort", sort_dict, 0, {"case_sensitive", "by", "reverse"}},
    {"unique", unique, 0, {"case_sensitive", "attribute"}},
    {"map", map, 0, {"*"}},
    {"select", select_items, 0, {"*"}},
    {"reject", select_items, REJECTS, {"*"}},
    {"selectattr", select_items, BY_ATTRIBUTE, {"*"}},
    {"rejectattr", select_items, BY_ATTRIBUTE | REJECTS, {"*"}},
    {0},
};

jinja_value jinja_apply_filter(jinja_run *run, jinja_value name, jinja_value self,
                               const jinja_arguments *arguments) {
    const jinja_builtin *filter =
        jinja_find_builtin(jinja_string_filters, jinja_expect(run, name, JINJA_STRING));
    if (filter)
        return jinja_call_builtin(run, filter, jinja_string(run, self), arguments);
    filter = jinja_find_builtin(filters, name);
    if (!filter)
        JINJA_REFUSE(run, "the filter '%s'", jinja_utf8(run, name).data);
    return jinja_call_builtin(run, filter, self, arguments);
}
