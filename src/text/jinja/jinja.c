#include "text/jinja/jinja.h"

#include "text/jinja/evaluate.h"
#include "text/jinja/strings.h"

#include <locale.h>

/* The limits on steps and memory grow with the variables, from these. */
enum { MAX_SOURCE_KIB = 512, BASE_STEPS = 10000000, BASE_MEMORY_MIB = 64, BYTES_PER_VALUE = 16 };

typedef struct rendering {
    jinja_run run;
    nb_text source;
    nb_jinja_input input;
    nb_marked_text *marked;
} rendering;

static nb_text string_of(yyjson_mut_val *json) {
    return (nb_text){yyjson_mut_get_str(json), yyjson_mut_is_str(json) ? yyjson_mut_get_len(json) : 0};
}

static jinja_value import_json(rendering *job, const char *key, yyjson_mut_val *json) {
    jinja_run *run = &job->run;
    nb_text text = string_of(json);
    jinja_allow(run, BYTES_PER_VALUE + text.length);
    jinja_descend(run);
    jinja_value value = JINJA_VALUE(JINJA_NONE);
    if (yyjson_mut_is_str(json)) {
        value = jinja_from_utf8(run, text, job->input.is_literal(key, text));
    } else if (yyjson_mut_is_bool(json)) {
        value = jinja_boolean(yyjson_mut_is_true(json));
    } else if (yyjson_mut_is_int(json)) {
        value = jinja_integer(yyjson_mut_get_sint(json));
    } else if (yyjson_mut_is_real(json)) {
        value = jinja_float(yyjson_mut_get_real(json));
    } else if (yyjson_mut_is_arr(json)) {
        jinja_vector list = {0};
        yyjson_mut_arr_iter items = yyjson_mut_arr_iter_with(json);
        for (yyjson_mut_val *item; (item = yyjson_mut_arr_iter_next(&items));)
            jinja_push(run, &list, import_json(job, key, item));
        value = jinja_finish(JINJA_LIST, list);
    } else if (yyjson_mut_is_obj(json)) {
        value = jinja_new_dict(run, JINJA_DICT);
        yyjson_mut_obj_iter names = yyjson_mut_obj_iter_with(json);
        for (yyjson_mut_val *name; (name = yyjson_mut_obj_iter_next(&names));) {
            jinja_pair pair = {jinja_from_utf8(run, string_of(name), true),
                               import_json(job, string_of(name).data, yyjson_mut_obj_iter_get_val(name))};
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
    jinja_allow(run, job->input.spare_bytes);
    jinja_scope *scope = jinja_new_scope(run, NULL);
    scope->pairs = *jinja_expect(run, import_json(job, "", job->input.variables), JINJA_DICT).pairs;
    jinja_value text = jinja_capture(run, scope, jinja_parse(run, job->source));
    run->line = 0;
    return export_text(run, text, job->marked);
}

nb_status nb_jinja_check_length(nb_text source) {
    if (source.length > MAX_SOURCE_KIB << 10)
        return NB_FAIL(NB_ERROR_LIMIT, "the chat template is longer than %d KiB", MAX_SOURCE_KIB);
    return NB_OK;
}

nb_status nb_jinja_render(nb_text source, nb_jinja_input input, nb_marked_text *marked) {
    NB_TRY(nb_jinja_check_length(source));
    /* Numbers and dates are read and written alike in every locale. This affects only our thread. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain)
        return NB_FAIL_MEMORY();
    locale_t hosts = uselocale(plain);
    rendering job = {{.max_steps = BASE_STEPS, .max_bytes = BASE_MEMORY_MIB << 20}, source, input, marked};
    nb_status status = render(&job);
    if (status != NB_OK && job.run.line)
        nb_prefix_error("line %u", job.run.line);
    nb_arena_free(&job.run.arena);
    uselocale(hosts);
    freelocale(plain);
    return status;
}
