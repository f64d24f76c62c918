#include "text/jinja/value.h"

#include "base/numbers.h"
#include "text/jinja/strings.h"

static const char *const kind_names[] = {
    "an undefined value", "none",   "a boolean",   "an integer", "a float", "a string",   "a list", "a tuple",
    "a generator",        "a dict", "a namespace", "a loop",     "a macro", "a function",
};

void jinja_reject(jinja_run *run, jinja_value value, const char *complaint) {
    if (value.kind == JINJA_UNDEFINED && value.count)
        JINJA_FAIL(run, "'%s' is undefined or not supported", jinja_utf8(run, value).data);
    JINJA_FAIL(run, "%s %s", kind_names[value.kind], complaint);
}

jinja_value jinja_expect(jinja_run *run, jinja_value value, jinja_kind kind) {
    if (value.kind == JINJA_UNDEFINED)
        jinja_reject(run, value, "cannot be used here");
    if (value.kind != kind)
        JINJA_FAIL(run, "expected %s, not %s", kind_names[kind], kind_names[value.kind]);
    return value;
}

int64_t jinja_expect_whole(jinja_run *run, jinja_value value) {
    return jinja_is_whole(value) ? value.integer : jinja_expect(run, value, JINJA_INTEGER).integer;
}

jinja_value jinja_undefined(jinja_value name) {
    return name.kind == JINJA_STRING ? JINJA_VALUE(JINJA_UNDEFINED, .count = name.count, .chars = name.chars)
                                     : JINJA_VALUE(JINJA_UNDEFINED);
}

bool jinja_truth(jinja_value value) {
    if (jinja_is_number(value))
        return jinja_real(value) != 0;
    if (value.kind == JINJA_STRING || jinja_is_list(value))
        return value.count > 0;
    return value.kind == JINJA_DICT ? value.pairs->count > 0 : jinja_is_given(value);
}

/* Where two strings or two lists first differ. */
static size_t common_length(jinja_run *run, jinja_value a, jinja_value b) {
    size_t count = NB_MIN(a.count, b.count);
    size_t same = 0;
    jinja_descend(run);
    while (same < count && (a.kind == JINJA_STRING ? jinja_code(a, same) == jinja_code(b, same)
                                                   : jinja_equal(run, a.items[same], b.items[same])))
        same++;
    jinja_ascend(run);
    jinja_spend(run, same);
    return same;
}

static bool equal_dicts(jinja_run *run, const jinja_vector *a, const jinja_vector *b) {
    bool equal = a->count == b->count;
    jinja_descend(run);
    for (size_t i = 0; equal && i < a->count; i++) {
        const jinja_pair *pair = (const jinja_pair *)a->data + i;
        const jinja_value *other = jinja_find(run, b, pair->key);
        equal = other && jinja_equal(run, pair->value, *other);
    }
    jinja_ascend(run);
    return equal;
}

bool jinja_equal(jinja_run *run, jinja_value a, jinja_value b) {
    if (jinja_is_number(a) && jinja_is_number(b))
        return jinja_is_whole(a) && jinja_is_whole(b) ? a.integer == b.integer
                                                      : jinja_real(a) == jinja_real(b);
    if (a.kind != b.kind)
        return false;
    if (a.kind == JINJA_STRING || jinja_is_list(a))
        return a.count == b.count && common_length(run, a, b) == a.count;
    if (a.kind == JINJA_DICT)
        return equal_dicts(run, a.pairs, b.pairs);
    return !jinja_is_given(a) || a.items == b.items;
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

int jinja_order(jinja_run *run, jinja_value a, jinja_value b) {
    if (jinja_is_whole(a) && jinja_is_whole(b))
        return ORDER(a.integer, b.integer);
    if (jinja_is_number(a) && jinja_is_number(b))
        return ORDER(jinja_real(a), jinja_real(b));
    if (a.kind != b.kind || !(a.kind == JINJA_STRING || jinja_is_list(a)))
        jinja_reject(run, jinja_is_given(b) ? a : b, "cannot be ordered against this value");
    size_t same = common_length(run, a, b);
    if (same == a.count || same == b.count)
        return ORDER(a.count, b.count);
    if (a.kind == JINJA_STRING)
        return ORDER(jinja_code(a, same), jinja_code(b, same));
    jinja_descend(run);
    int order = jinja_order(run, a.items[same], b.items[same]);
    jinja_ascend(run);
    return order;
}

jinja_value jinja_iterate(jinja_run *run, jinja_value value) {
    jinja_vector list = {0};
    if (value.kind == JINJA_DICT)
        return jinja_dict_view(run, value, JINJA_KEYS);
    if (jinja_is_list(value) || value.kind == JINJA_GENERATOR)
        return JINJA_VALUE(JINJA_LIST, .count = value.count, .items = value.items);
    if (value.kind == JINJA_STRING)
        for (size_t i = 0; i < value.count; i++)
            jinja_push(run, &list, jinja_part(value, i, i + 1));
    else if (value.kind != JINJA_UNDEFINED)
        jinja_reject(run, value, "is not iterable");
    return jinja_finish(JINJA_LIST, list);
}

jinja_value jinja_part(jinja_value value, size_t start, size_t end) {
    if (start && value.kind == JINJA_STRING)
        value.chars += start;
    else if (start)
        value.items += start;
    value.count = end - start;
    return value;
}

jinja_value jinja_tuple(jinja_run *run, const jinja_value *items, size_t count) {
    jinja_vector tuple = {0};
    jinja_append(run, &tuple, items, count, sizeof *items);
    return jinja_finish(JINJA_TUPLE, tuple);
}

jinja_value jinja_new_dict(jinja_run *run, jinja_kind kind) {
    return JINJA_VALUE(kind, .pairs = jinja_allocate(run, 1, sizeof(jinja_vector)));
}

jinja_value *jinja_find(jinja_run *run, const jinja_vector *pairs, jinja_value key) {
    jinja_spend(run, pairs->count / 4);
    for (size_t i = 0; i < pairs->count; i++) {
        jinja_pair *pair = (jinja_pair *)pairs->data + i;
        if (pair->key.count == key.count && jinja_equal(run, pair->key, key))
            return &pair->value;
    }
    return NULL;
}

void jinja_store(jinja_run *run, jinja_vector *pairs, jinja_value key, jinja_value value) {
    jinja_value *held = jinja_find(run, pairs, key);
    if (held)
        *held = value;
    else
        jinja_append(run, pairs, &(jinja_pair){key, value}, 1, sizeof(jinja_pair));
}

jinja_value jinja_dict_view(jinja_run *run, jinja_value dict, jinja_view view) {
    jinja_vector list = {0};
    for (size_t i = 0; i < dict.pairs->count; i++) {
        const jinja_pair *pair = (const jinja_pair *)dict.pairs->data + i;
        jinja_value halves[] = {[JINJA_KEYS] = pair->key, [JINJA_VALUES] = pair->value};
        jinja_push(run, &list, view == JINJA_ITEMS ? jinja_tuple(run, halves, 2) : halves[view]);
    }
    return jinja_finish(JINJA_LIST, list);
}
