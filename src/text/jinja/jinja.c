#include "text/jinja/jinja.h"

#include "text/jinja/evaluate.h"
#include "text/jinja/strings.h"

#include <errno.h>
#include <locale.h>
#include <stdlib.h>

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

/* An integer past 64 bits counts as a float, but is still printed whole. */
static jinja_value import_spelled_number(jinja_run *run, const char *spelling) {
    jinja_allow(run, strlen(spelling));
    char *end;
    errno = 0;
    int64_t integer = strtoll(spelling, &end, 10);
    jinja_value number = *end || errno ? jinja_float(strtod(spelling, NULL)) : jinja_integer(integer);
    number.spelling = spelling;
    return number;
}

static jinja_value import_integer(jinja_run *run, yyjson_mut_val *json) {
    if (yyjson_mut_is_sint(json) || yyjson_mut_get_uint(json) <= INT64_MAX)
        return jinja_integer(yyjson_mut_get_sint(json));
    enum { DIGITS = 21 };
    char *spelling = jinja_allocate(run, DIGITS, 1);
    snprintf(spelling, DIGITS, "%llu", (unsigned long long)yyjson_mut_get_uint(json));
    return import_spelled_number(run, spelling);
}

static jinja_value import_json(jinja_run *run, yyjson_mut_val *json) {
    nb_text text = string_of(json);
    jinja_allow(run, BYTES_PER_VALUE + text.length);
    jinja_descend(run);
    jinja_value value = JINJA_VALUE(JINJA_NONE);
    if (yyjson_mut_is_str(json)) {
        value = jinja_from_switched(run, text);
    } else if (yyjson_mut_is_raw(json)) {
        value = import_spelled_number(run, yyjson_mut_get_raw(json));
    } else if (yyjson_mut_is_bool(json)) {
        value = jinja_boolean(yyjson_mut_is_true(json));
    } else if (yyjson_mut_is_int(json)) {
        value = import_integer(run, json);
    } else if (yyjson_mut_is_real(json)) {
        value = jinja_float(yyjson_mut_get_real(json));
    } else if (yyjson_mut_is_arr(json)) {
        jinja_vector list = {0};
        yyjson_mut_arr_iter items = yyjson_mut_arr_iter_with(json);
        for (yyjson_mut_val *item; (item = yyjson_mut_arr_iter_next(&items));)
            jinja_push(run, &list, import_json(run, item));
        value = jinja_finish(JINJA_LIST, list);
    } else if (yyjson_mut_is_obj(json)) {
        value = jinja_new_dict(run, JINJA_DICT);
        yyjson_mut_obj_iter names = yyjson_mut_obj_iter_with(json);
        for (yyjson_mut_val *name; (name = yyjson_mut_obj_iter_next(&names));) {
            jinja_allow(run, string_of(name).length);
            jinja_pair pair = {jinja_from_switched(run, string_of(name)),
                               import_json(run, yyjson_mut_obj_iter_get_val(name))};
            jinja_append(run, value.pairs, &pair, 1, sizeof pair);
        }
    }
    jinja_ascend(run);
    return value;
}

static nb_status export_text(jinja_run *run, jinja_value text, nb_marked_text *marked) {
    for (size_t start = 0, end = 0; start < text.count; start = end) {
        nb_mark mark = jinja_mark(text, start);
        while (end < text.count && jinja_mark(text, end) == mark)
            end++;
        NB_TRY(nb_marked_text_append(marked, jinja_utf8(run, jinja_part(text, start, end)), mark));
    }
    return NB_OK;
}

static nb_status render(rendering *job) {
    jinja_run *run = &job->run;
    if (setjmp(run->exit))
        return run->status;
    run->adds_anything = job->input.adds_anything;
    jinja_allow(run, job->input.spare_bytes);
    jinja_scope *scope = jinja_new_scope(run, NULL);
    scope->pairs = *jinja_expect(run, import_json(run, job->input.variables), JINJA_DICT).pairs;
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
