/* Finds what a $ref names. Only the schema's own document is looked at: nothing is ever fetched. */
#include "grammar/schema/compiler.h"

#include <ctype.h>
#include <stdlib.h>

bool nb_schema_draft_is(const nb_compiler *c, int since, int until) {
    return !c->draft || (since <= c->draft && c->draft <= until);
}

static int find_draft(yyjson_val *root) {
    static const struct {
        const char *name;
        int draft;
    } drafts[] = {
        {"/draft-04/", 4}, {"/draft-06/", 6}, {"/draft-07/", 7}, {"/2019-09/", 2019}, {"/2020-12/", 2020}};
    const char *uri = nb_json_string(nb_json_get(root, "$schema")).data;
    for (size_t i = 0; i < NB_COUNT(drafts); i++)
        if (strstr(uri, drafts[i].name))
            return drafts[i].draft;
    return 0;
}

/* ---- URIs ---- */

static char *join(nb_compiler *c, const char *start, size_t start_length, const char *rest) {
    size_t rest_length = strlen(rest);
    nb_schema_spend(c, (start_length + rest_length) / 16);
    char *text = nb_schema_allocate(c, start_length + rest_length + 1, 1);
    memcpy(text, start, start_length);
    memcpy(text + start_length, rest, rest_length + 1);
    return text;
}

/* With its colon, or 0 if there is none. */
static size_t scheme_length(const char *uri) {
    size_t length = strcspn(uri, ":/?#");
    return uri[length] == ':' ? length + 1 : 0;
}

/* As in RFC 3986, but dots count only at the start of `reference`. `base` has no fragment. */
static char *absolute(nb_compiler *c, const char *base, const char *reference) {
    nb_schema_spend(c, strlen(base) / 4);
    if (scheme_length(reference))
        return join(c, "", 0, reference);
    if (reference[0] == '#' || !reference[0])
        return join(c, base, strlen(base), reference);
    size_t path = scheme_length(base);
    if (strncmp(reference, "//", 2) == 0)
        return join(c, base, path, reference);
    bool has_host = strncmp(base + path, "//", 2) == 0;
    if (has_host)
        path += 2 + strcspn(base + path + 2, "/?");
    if (reference[0] == '/')
        return join(c, base, path, reference);
    size_t end = path + strcspn(base + path, "?");
    for (bool climbs = true; climbs;) {
        while (end > path && base[--end] != '/')
            continue;
        while (strncmp(reference, "./", 2) == 0)
            reference += 2;
        climbs = strncmp(reference, "../", 3) == 0;
        reference += climbs ? 3 : 0;
    }
    return join(c, base, end, has_host || base[end] == '/' ? join(c, "/", 1, reference) : reference);
}

/* ---- Ids and anchors ---- */

static bool is_one_of(yyjson_val *key, const char *const *names) {
    while (*names && !yyjson_equals_str(key, *names))
        names++;
    return *names;
}

static void add_resource(nb_compiler *c, const char *uri, yyjson_val *schema) {
    NB_APPEND(c, c->resources, c->resource_count, (nb_resource){uri, schema});
}

/* Gives the base for what is inside the schema. */
static const char *name_schema(nb_compiler *c, yyjson_val *schema, const char *base) {
    yyjson_val *id = nb_schema_draft_is(c, 6, 2020) ? nb_json_get(schema, "$id") : NULL;
    if (!id && nb_schema_draft_is(c, 4, 4))
        id = nb_json_get(schema, "id");
    bool is_hidden = schema != c->root && !nb_schema_draft_is(c, 2019, 2020) && nb_json_get(schema, "$ref");
    if (yyjson_is_str(id) && !is_hidden) {
        char *uri = absolute(c, base, yyjson_get_str(id));
        size_t length = strcspn(uri, "#");
        if (uri[length] && uri[length + 1])
            add_resource(c, uri, schema);
        if (yyjson_get_str(id)[0] != '#') {
            base = join(c, uri, length, "");
            add_resource(c, base, schema);
            c->has_inner_ids |= schema != c->root;
        }
    }
    static const char *const anchors[] = {"$anchor", "$dynamicAnchor"};
    for (size_t i = 0; i < NB_COUNT(anchors); i++) {
        const char *anchor = yyjson_get_str(nb_json_get(schema, anchors[i]));
        if (anchor)
            add_resource(c, absolute(c, base, join(c, "#", 1, anchor)), schema);
    }
    return base;
}

/* The keys of a map, such as that of "properties", are no keywords. */
static void visit(nb_compiler *c, yyjson_val *value, const char *base, bool is_map) {
    static const char *const data[] = {"const", "enum", "default", "example", "examples", NULL};
    static const char *const maps[] = {"properties",   "patternProperties", "definitions", "$defs",
                                       "dependencies", "dependentSchemas",  NULL};
    if (yyjson_is_obj(value) && !is_map)
        base = name_schema(c, value, base);
    c->bases[value - c->root] = base;
    yyjson_arr_iter items = yyjson_arr_iter_with(value);
    for (yyjson_val *item; (item = yyjson_arr_iter_next(&items));)
        visit(c, item, base, false);
    yyjson_obj_iter keys = yyjson_obj_iter_with(value);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));)
        if (yyjson_is_ctn(key + 1) && (is_map || !is_one_of(key, data)))
            visit(c, key + 1, base, !is_map && is_one_of(key, maps));
}

void nb_schema_index(nb_compiler *c) {
    c->draft = find_draft(c->root);
    add_resource(c, "", c->root);
    visit(c, c->root, "", false);
}

/* ---- References ---- */

static yyjson_val *find_resource(nb_compiler *c, const char *uri) {
    nb_schema_spend(c, c->resource_count * (1 + strlen(uri) / 256));
    for (size_t i = 0; i < c->resource_count; i++)
        if (strcmp(c->resources[i].uri, uri) == 0)
            return c->resources[i].schema;
    return NULL;
}

static void decode_percents(char *text) {
    char *to = text;
    for (const char *at = text; *at; at++) {
        bool is_escape = at[0] == '%' && isxdigit((uint8_t)at[1]) && isxdigit((uint8_t)at[2]);
        *to++ = is_escape ? (char)strtol((char[]){at[1], at[2], 0}, NULL, 16) : *at;
        at += is_escape ? 2 : 0;
    }
    *to = 0;
}

static yyjson_val *follow(nb_compiler *c, yyjson_val *value, const char *pointer) {
    char *step = join(c, "", 0, pointer);
    while (value && *pointer++ == '/') {
        size_t length = 0;
        for (; *pointer && *pointer != '/'; pointer++) {
            bool is_escape = pointer[0] == '~' && (pointer[1] == '0' || pointer[1] == '1');
            pointer += is_escape;
            step[length++] = !is_escape ? *pointer : *pointer == '0' ? '~' : '/';
        }
        step[length] = 0;
        nb_schema_spend(c, yyjson_get_len(value) / 4);
        bool is_index = yyjson_is_arr(value) && length && strspn(step, "0123456789") == length;
        value = is_index ? yyjson_arr_get(value, strtoul(step, NULL, 10)) : nb_json_get(value, step);
    }
    return value;
}

yyjson_val *nb_schema_resolve(nb_compiler *c, yyjson_val *reference) {
    const char *text = yyjson_get_str(reference);
    if (!text)
        return NULL;
    yyjson_val *holder = reference;
    while (!c->bases[holder - c->root])
        holder = nb_schema_parent(c, holder);
    char *uri = absolute(c, c->bases[holder - c->root], text);
    char *fragment = uri + strcspn(uri, "#");
    if (fragment[0] && fragment[1] && fragment[1] != '/')
        return find_resource(c, uri);
    if (*fragment)
        *fragment++ = 0;
    decode_percents(fragment);
    yyjson_val *target = follow(c, find_resource(c, uri), fragment);
    /* Many generators give each subschema an id, and still mean the document's root by "#". */
    return target || text[0] != '#' ? target : follow(c, c->root, fragment);
}
