/* The compiler's memory, its budget and its messages. */
#include "grammar/schema/compiler.h"

#include "base/error.h"

#include <stdio.h>

enum { MAX_BYTES = 128 << 20, MAX_PATH_BYTES = 400, MAX_SHOWN_KEY_BYTES = 60 };

yyjson_val *nb_schema_parent(const nb_compiler *c, yyjson_val *value) {
    return value == c->root ? NULL : c->root + c->parents[value - c->root];
}

/* The key or the index of a value, as a JSON pointer has it. A long key is cut between characters. */
static void name_step(const nb_compiler *c, yyjson_val *value, char *step, size_t size) {
    yyjson_val *parent = nb_schema_parent(c, value);
    if (yyjson_is_arr(parent)) {
        size_t index = 0;
        for (yyjson_arr_iter items = yyjson_arr_iter_with(parent); yyjson_arr_iter_next(&items) != value;)
            index++;
        snprintf(step, size, "%zu", index);
        return;
    }
    size_t length = 0;
    for (const char *at = yyjson_get_str(value - 1); *at && length + 3 < size; at++) {
        if (length >= MAX_SHOWN_KEY_BYTES && (*at & 0xc0) != 0x80)
            break;
        if (*at == '~' || *at == '/') {
            step[length++] = '~';
            step[length++] = *at == '~' ? '0' : '1';
        } else {
            step[length++] = (uint8_t)*at < ' ' ? '?' : *at;
        }
    }
    step[length] = 0;
}

static void describe(const nb_compiler *c, yyjson_val *where, const char *reason) {
    char step[MAX_SHOWN_KEY_BYTES + 8];
    char path[MAX_PATH_BYTES];
    char *start = path + sizeof path - 1;
    *start = 0;
    yyjson_val *at = where;
    for (; at != c->root; at = nb_schema_parent(c, at)) {
        name_step(c, at, step, sizeof step);
        size_t length = strlen(step);
        if (length >= (size_t)(start - path))
            break;
        start -= length + 1;
        start[0] = '/';
        memcpy(start + 1, step, length);
    }
    name_step(c, where, step, sizeof step);
    nb_set_error("the schema's \"%s\" at %s%s %s", step, at == c->root ? "#" : "...", start, reason);
}

void nb_schema_fail(nb_compiler *c, nb_status status, yyjson_val *where, const char *reason) {
    if (where && where != c->root)
        describe(c, where, reason);
    else if (reason)
        nb_set_error("the schema %s", reason);
    c->status = status;
    longjmp(c->exit, 1);
}

void nb_schema_too_complex(nb_compiler *c, yyjson_val *where) {
    if (where && yyjson_is_arr(nb_schema_parent(c, where))) /* a branch is no more to blame than the others */
        where = nb_schema_parent(c, where);
    nb_schema_fail(
        c, NB_ERROR_LIMIT, where,
        "makes too many cases; use fewer of oneOf, not, if and dependencies together, or give each "
        "branch a required property with its own const");
}

_Noreturn static void fail_for_size(nb_compiler *c) {
    nb_schema_fail(c, NB_ERROR_LIMIT, NULL,
                   "takes too much work to compile, with any that came before it; make it smaller,"
                   " or use anyOf in place of oneOf");
}

void nb_schema_spend(nb_compiler *c, uint64_t steps) {
    c->steps += steps;
    if (c->steps > c->max_steps || c->arena.bytes > MAX_BYTES)
        fail_for_size(c);
    nb_status status = nb_grammar_status(c->grammar);
    if (status != NB_OK)
        nb_schema_fail(c, status, NULL, NULL);
}

void *nb_schema_allocate(nb_compiler *c, size_t count, size_t item_bytes) {
    if (nb_size_add(c->arena.bytes, nb_size_mul(count, item_bytes)) > MAX_BYTES)
        fail_for_size(c);
    void *memory = nb_arena_array(&c->arena, count, item_bytes);
    if (!memory)
        nb_schema_fail(c, NB_ERROR_MEMORY, NULL, NULL);
    return memory;
}

/* A list's capacity is its count rounded up to a power of two. */
void *nb_schema_grow(nb_compiler *c, void *items, size_t count, size_t item_bytes) {
    if (count & (count - 1))
        return items;
    void *larger = nb_schema_allocate(c, count ? 2 * count : 1, item_bytes);
    return count ? memcpy(larger, items, count * item_bytes) : larger;
}

void nb_schema_push(nb_compiler *c, void *pointer) {
    if (nb_buffer_append(&c->stack, (const void *)&pointer, sizeof pointer) != NB_OK)
        nb_schema_fail(c, NB_ERROR_MEMORY, NULL, NULL);
}

bool nb_schema_recall(nb_compiler *c, nb_text key, unsigned variant, nb_rule *rule) {
    nb_schema_spend(c, c->known_rule_count * (1 + key.length / 256) / 4);
    for (size_t i = 0; i < c->known_rule_count; i++)
        if (c->known_rules[i].variant == variant && nb_same_text(c->known_rules[i].key, key)) {
            *rule = c->known_rules[i].rule;
            return true;
        }
    return false;
}

nb_rule nb_schema_remember(nb_compiler *c, nb_text key, unsigned variant, nb_rule rule) {
    key.data = memcpy(nb_schema_allocate(c, key.length + 1, 1), key.data, key.length);
    NB_APPEND(c, c->known_rules, c->known_rule_count, (nb_known_rule){key, variant, rule});
    return rule;
}

nb_status nb_schema_pattern(nb_compiler *c, nb_text pattern, nb_regex_kind kind, nb_spelling spelling,
                            nb_rule *rule) {
    unsigned variant = 1 + (kind << 4 | spelling);
    if (nb_schema_recall(c, pattern, variant, rule))
        return NB_OK;
    nb_status status = nb_rule_regex(c->grammar, pattern, kind, spelling, rule);
    nb_schema_spend(c, pattern.length);
    if (status == NB_OK)
        nb_schema_remember(c, pattern, variant, *rule);
    return status;
}
