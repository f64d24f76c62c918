/* Makes formulas, and those that say that a value equals a given one. */
#include "grammar/schema/compiler.h"

#include <math.h>
#include <stdlib.h>

enum { MAX_CONSTANT_DEPTH = 48 };

nb_formula *nb_formula_new(nb_compiler *c, nb_formula model) {
    nb_formula *formula = nb_schema_allocate(c, 1, sizeof *formula);
    *formula = model;
    return formula;
}

void nb_formula_add(nb_compiler *c, nb_formula *list, nb_formula *part) {
    NB_APPEND(c, list->parts, list->count, part);
}

nb_formula *nb_formula_list(nb_compiler *c, nb_formula_kind kind, nb_formula *const *parts, size_t count) {
    nb_formula *list = nb_formula_new(c, (nb_formula){.kind = kind});
    for (size_t i = 0; i < count; i++)
        nb_formula_add(c, list, parts[i]);
    return list;
}

nb_formula *nb_formula_not(nb_compiler *c, nb_formula *formula) {
    if (!formula->negation)
        formula->negation =
            nb_formula_new(c, (nb_formula){.kind = NB_NOT, .child = formula, .negation = formula});
    return formula->negation;
}

nb_formula *nb_formula_type(nb_compiler *c, unsigned types) {
    return nb_formula_new(c, (nb_formula){.kind = NB_IS_TYPE, .types = types});
}

nb_formula *nb_formula_bound(nb_compiler *c, unsigned types, nb_number limit, bool is_upper) {
    return nb_formula_new(
        c, (nb_formula){.kind = NB_BOUND, .types = types, .limit = limit, .is_upper = is_upper});
}

nb_formula *nb_formula_required(nb_compiler *c, nb_text name) {
    return nb_formula_new(c, (nb_formula){.kind = NB_REQUIRED, .types = NB_TYPE_OBJECT, .name = name});
}

nb_formula *nb_formula_property(nb_compiler *c, nb_text name, nb_formula *child) {
    return nb_formula_new(
        c, (nb_formula){.kind = NB_PROPERTY, .types = NB_TYPE_OBJECT, .child = child, .name = name});
}

nb_formula *nb_formula_items(nb_compiler *c, uint32_t first, uint32_t end, nb_formula *child) {
    return nb_formula_new(
        c,
        (nb_formula){.kind = NB_ITEMS, .types = NB_TYPE_ARRAY, .child = child, .first = first, .end = end});
}

nb_formula *nb_formula_members(nb_compiler *c, nb_formula *keys, nb_formula *names, nb_formula *child) {
    return nb_formula_new(
        c, (nb_formula){
               .kind = NB_MEMBERS, .types = NB_TYPE_OBJECT, .child = child, .keys = keys, .names = names});
}

nb_formula *nb_formula_refusal(nb_compiler *c, nb_status status, yyjson_val *where, const char *reason) {
    return nb_formula_new(
        c,
        (nb_formula){
            .kind = NB_REFUSED, .types = NB_TYPE_ANY, .source = where, .status = status, .reason = reason});
}

nb_formula *nb_formula_of(nb_compiler *c, yyjson_val *schema) {
    if (yyjson_is_bool(schema))
        return yyjson_get_bool(schema) ? c->anything : c->nothing;
    if (!yyjson_is_obj(schema))
        return nb_formula_refusal(c, NB_ERROR_ARGUMENT, schema, "must be an object or a boolean");
    if (!yyjson_obj_size(schema))
        return c->anything;
    nb_formula **formula = &c->schemas[schema - c->root];
    if (!*formula)
        *formula = nb_formula_new(c, (nb_formula){.kind = NB_UNREAD, .source = schema});
    return *formula;
}

/* ---- Constants ---- */

int nb_compare_texts(const void *first, const void *second) {
    const nb_text *a = first, *b = second;
    int order = memcmp(a->data, b->data, NB_MIN(a->length, b->length));
    return order ? order : (a->length > b->length) - (a->length < b->length);
}

int nb_compare_numbers(const void *first, const void *second) {
    const nb_number *a = first, *b = second;
    return (*a > *b) - (*a < *b);
}

nb_formula *nb_formula_texts(nb_compiler *c, nb_text *texts, size_t count) {
    if (count)
        qsort(texts, count, sizeof *texts, nb_compare_texts);
    return nb_formula_new(
        c, (nb_formula){.kind = NB_TEXTS, .types = NB_TYPE_STRING, .count = count, .texts = texts});
}

bool nb_formula_has_text(const nb_formula *texts, nb_text text) {
    return texts && texts->count && bsearch(&text, texts->texts, texts->count, sizeof text, nb_compare_texts);
}

nb_number nb_number_of(yyjson_val *value) {
    const char *huge = yyjson_get_raw(value); /* an integer past 64 bits, or a number past any double */
    if (huge)
        return strpbrk(huge, ".eE") ? copysignl(INFINITY, *huge == '-' ? -1 : 1) : strtold(huge, NULL);
    if (yyjson_is_uint(value))
        return yyjson_get_uint(value);
    if (yyjson_is_sint(value))
        return yyjson_get_sint(value);
    return yyjson_get_real(value);
}

static nb_formula *any_equal(nb_compiler *c, yyjson_val *first, size_t count, unsigned depth);

static nb_formula *equal_array(nb_compiler *c, yyjson_val *array, unsigned depth) {
    nb_number size = yyjson_arr_size(array);
    nb_formula *all = NB_FORMULA(c, NB_ALL, nb_formula_type(c, NB_TYPE_ARRAY),
                                 nb_formula_bound(c, NB_TYPE_ARRAY, size, false),
                                 nb_formula_bound(c, NB_TYPE_ARRAY, size, true));
    yyjson_arr_iter items = yyjson_arr_iter_with(array);
    uint32_t index = 0;
    for (yyjson_val *item; (item = yyjson_arr_iter_next(&items)); index++)
        nb_formula_add(c, all, nb_formula_items(c, index, index + 1, any_equal(c, item, 1, depth)));
    return all;
}

static nb_formula *equal_object(nb_compiler *c, yyjson_val *object, unsigned depth) {
    nb_formula *all = NB_FORMULA(c, NB_ALL, nb_formula_type(c, NB_TYPE_OBJECT));
    nb_text *names = NULL;
    size_t count = 0;
    yyjson_obj_iter keys = yyjson_obj_iter_with(object);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));) {
        nb_text name = nb_json_string(key);
        NB_APPEND(c, names, count, name);
        nb_formula_add(c, all, nb_formula_required(c, name));
        nb_formula_add(c, all, nb_formula_property(c, name, any_equal(c, key + 1, 1, depth)));
    }
    nb_formula_add(c, all, nb_formula_members(c, c->anything, nb_formula_texts(c, names, count), c->nothing));
    return all;
}

/* Strings share one atom, and so do numbers, so that a long enum is no more shapes than a short one. */
static nb_formula *any_equal(nb_compiler *c, yyjson_val *first, size_t count, unsigned depth) {
    if (depth > MAX_CONSTANT_DEPTH)
        return nb_formula_refusal(c, NB_ERROR_LIMIT, first, "nests too deep inside a const or an enum");
    nb_formula *any = nb_formula_list(c, NB_ANY, NULL, 0);
    nb_formula numbers = {.kind = NB_NUMBERS, .types = NB_TYPE_NUMBER};
    nb_text *texts = NULL;
    size_t text_count = 0;
    unsigned types = 0;
    yyjson_val *value = first;
    for (size_t i = 0; i < count; i++, value = unsafe_yyjson_get_next(value)) {
        if (yyjson_is_raw(value))
            return nb_formula_refusal(c, NB_ERROR_UNSUPPORTED, value,
                                      "cannot be enforced past 64 bits; make it a string");
        if (yyjson_is_arr(value))
            nb_formula_add(c, any, equal_array(c, value, depth + 1));
        else if (yyjson_is_obj(value))
            nb_formula_add(c, any, equal_object(c, value, depth + 1));
        else if (yyjson_is_str(value))
            NB_APPEND(c, texts, text_count, nb_json_string(value));
        else if (!yyjson_is_num(value))
            types |= yyjson_is_null(value)   ? NB_TYPE_NULL
                     : yyjson_is_true(value) ? NB_TYPE_TRUE
                                             : NB_TYPE_FALSE;
        else if (isfinite(yyjson_get_num(value)))
            NB_APPEND(c, numbers.numbers, numbers.count, nb_number_of(value));
        numbers.has_whole_floats |=
            yyjson_is_real(value) && floor(yyjson_get_real(value)) == yyjson_get_real(value);
    }
    types |= (text_count ? NB_TYPE_STRING : 0) | (numbers.count ? NB_TYPE_NUMBER : 0);
    nb_formula *scalars = NB_FORMULA(c, NB_ALL, nb_formula_type(c, types));
    if (text_count)
        nb_formula_add(c, scalars, nb_formula_texts(c, texts, text_count));
    if (numbers.count) {
        qsort(numbers.numbers, numbers.count, sizeof(nb_number), nb_compare_numbers);
        nb_formula_add(c, scalars, nb_formula_new(c, numbers));
    }
    if (!any->count)
        return scalars;
    nb_formula_add(c, any, scalars);
    return any;
}

nb_formula *nb_formula_enum(nb_compiler *c, yyjson_val *first, size_t count) {
    return any_equal(c, first, count, 0);
}
