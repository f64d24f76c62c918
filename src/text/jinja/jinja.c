#include "text/jinja/jinja.h"

#include "text/jinja/evaluate.h"
#include "text/jinja/strings.h"

#include <locale.h>

/* The limits on steps and memory grow with the variables, from these. */
enum { MAX_SOURCE_KIB = 512, BASE_STEPS = 10000000, BASE_MEMORY_MIB = 64, BYTES_PER_VALUE = 16 };

typedef struct rendering {
    jinja_run run;
    nb_text source;
    json_t *variables;
    nb_jinja_marker *is_literal;
    nb_marked_text *marked;
} rendering;

static jinja_value import_json(rendering *job, const char *key, json_t *json) {
    jinja_run *run = &job->run;
    nb_text text = nb_json_text(json);
    jinja_allow(run, BYTES_PER_VALUE + text.length);
    jinja_descend(run);
    jinja_value value = JINJA_VALUE(JINJA_NONE);
    if (json_is_string(json)) {
        value = jinja_from_utf8(run, text, job->is_literal(key, text));
    } else if (json_is_boolean(json)) {
        value = jinja_boolean(json_is_true(json));
    } else if (json_is_number(json)) {
        value =
            json_is_real(json) ? jinja_float(json_real_value(json)) : jinja_integer(json_integer_value(json));
    } else if (json_is_array(json)) {
        jinja_vector list = {0};
        for (size_t i = 0; i < json_array_size(json); i++)
            jinja_push(run, &list, import_json(job, key, json_array_get(json, i)));
        value = jinja_finish(JINJA_LIST, list);
    } else if (json_is_object(json)) {
        value = jinja_new_dict(run, JINJA_DICT);
        const char *name;
        json_t *item;
        json_object_foreach (json, name, item) {
            jinja_pair pair = {jinja_from_utf8(run, nb_text_of(name), true), import_json(job, name, item)};
            jinja_append(run, value.pairs, &pair, 1, sizeof pair);
        }
    }
    jinja_ascend(run);
    return value;
}

static nb_status export_text(jinja_run *run, jinja_value text, nb_marked_text *marked) {
    for (size_t start = 0, end = 0; start < text.count; start = end) {
        jinja_char mark = text.chars[start] & JINJA_LITERAL;
        while (end < text.count && (text.chars[end] & JINJA_LITERAL) == mark)
            end++;
        NB_TRY(nb_marked_text_append(marked, jinja_utf8(run, jinja_part(text, start, end)), mark));
    }
    return NB_OK;
}

static nb_status render(rendering *job) {
    jinja_run *run = &job->run;
    if (setjmp(run->exit))
        return run->status;
    jinja_scope *scope = jinja_new_scope(run, NULL);
    scope->pairs = *jinja_expect(run, import_json(job, "", job->variables), JINJA_DICT).pairs;
    jinja_value text = jinja_capture(run, scope, jinja_parse(run, job->source));
    run->line = 0;
    return export_text(run, text, job->marked);
}

nb_status nb_jinja_check_length(nb_text source) {
    if (source.length > MAX_SOURCE_KIB << 10)
        return NB_FAIL(NB_ERROR_LIMIT, "the chat template is longer than %d KiB", MAX_SOURCE_KIB);
    return NB_OK;
}

nb_status nb_jinja_render(nb_text source, json_t *variables, nb_jinja_marker *is_literal,
                          nb_marked_text *marked) {
    NB_TRY(nb_jinja_check_length(source));
    /* Numbers and dates are read and written alike in every locale. This affects only our thread. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return NB_FAIL_MEMORY();
    locale_t hosts = uselocale(plain);
    rendering job = {
        {.max_steps = BASE_STEPS, .max_bytes = BASE_MEMORY_MIB << 20}, source, variables, is_literal, marked};
    nb_status status = render(&job);
    if (status != NB_OK && job.run.line)
        nb_prefix_error("line %u", job.run.line);
    nb_arena_free(&job.run.arena);
    uselocale(hosts);
    freelocale(plain);
    return status;
}
