/* What an answer is held to: a JSON Schema or a regular expression. Each server has its own fields for them.
 */
#include "fields.h"

static const char any_object[] = "{\"type\":\"object\"}";

/* Sets `slot`, which is the schema or the regular expression of the generation's options. */
static void hold(exchange *request, const section *in, const char *name, generation *run, nb_text *slot,
                 nb_text source) {
    if (run->constraint_field)
        refuse_field(request, in, name, "is a second constraint, beside that of %s", run->constraint_field);
    run->constraint_field = in->field ? in->field : name;
    *slot = source;
}

/* Clients that always send a field leave it as one of these. */
static yyjson_val *unless_empty(yyjson_val *value) {
    bool is_empty = (yyjson_is_str(value) || yyjson_is_arr(value)) && !yyjson_get_len(value);
    return is_empty || yyjson_is_false(value) ? NULL : value;
}

/* A schema, or the text of one. */
static void read_schema(exchange *request, const section *in, const char *name, generation *run) {
    yyjson_val *schema = unless_empty(field_in(request, in, name));
    if (!schema)
        return;
    if (!yyjson_is_obj(schema) && !yyjson_is_str(schema) && !yyjson_is_true(schema))
        refuse_field(request, in, name, "must be a JSON Schema");
    hold(request, in, name, run, &run->options.json_schema,
         yyjson_is_str(schema) ? nb_json_string(schema) : json_text(request, schema));
}

static void read_regex(exchange *request, const section *in, const char *name, generation *run) {
    if (unless_empty(field_in(request, in, name)))
        hold(request, in, name, run, &run->options.regex, read_text_in(request, in, name));
}

static void append_literal(exchange *request, growing_text *regex, nb_text text) {
    for (size_t i = 0; i < text.length && !is_refused(request); i++) {
        if (text.data[i] && strchr("\\^$.|?*+()[]{}", text.data[i]))
            append_text(request, regex, text_of("\\"));
        append_text(request, regex, (nb_text){text.data + i, 1});
    }
}

/* One of a list of strings. */
static void read_choices(exchange *request, const section *in, const char *name, generation *run) {
    if (!unless_empty(field_in(request, in, name)))
        return;
    growing_text regex = {0};
    yyjson_arr_iter each = yyjson_arr_iter_with(read_list_in(request, in, name, MAX_ROWS));
    for (yyjson_val *choice; (choice = yyjson_arr_iter_next(&each));) {
        if (!yyjson_is_str(choice))
            refuse_field(request, in, name, "must be a list of strings");
        append_text(request, &regex, text_of(regex.length ? "|" : "(?:"));
        append_literal(request, &regex, nb_json_string(choice));
    }
    append_text(request, &regex, text_of(")"));
    hold(request, in, name, run, &run->options.regex, text_so_far(&regex));
}

/* ---- OpenAI's ---- */

void read_format(exchange *request, const section *format, generation *run) {
    enum { PLAIN, OBJECT, SCHEMA };
    static const char *const types[] = {"text", "json_object", "json_schema", NULL};
    static const char *const known[] = {"type",        "json_schema", "schema", "name",
                                        "description", "strict",      NULL};
    if (!yyjson_obj_size(format->object))
        return;
    read_text_in(request, format, "type");
    int type = read_word_in(request, format, "type", types);
    refuse_unknown_fields(request, format, known);
    section inner = read_section_in(request, format, "json_schema", known + 2);
    const section *holder = inner.object ? &inner : format;
    bool has_schema = unless_empty(field_in(request, holder, "schema")) != NULL;
    if (has_schema && type == PLAIN)
        refuse_field(request, holder, "schema", "needs the type json_schema");
    else if (has_schema) /* llama-server takes one with json_object too */
        read_schema(request, holder, "schema", run);
    else if (type == SCHEMA)
        refuse_field(request, holder, "schema", "is missing");
    else if (type == OBJECT)
        hold(request, format, "type", run, &run->options.json_schema, text_of(any_object));
}

/* ---- Other servers' ---- */

/* vLLM's. Its other fields are for grammars in other notations, and for the layout of JSON. */
static void read_structured_outputs(exchange *request, generation *run) {
    section outputs = read_section(request, "structured_outputs", NULL);
    static const char *const known[] = {"json", "json_object", "regex", "choice", NULL};
    yyjson_obj_iter keys = yyjson_obj_iter_with(outputs.object);
    for (yyjson_val *key; (key = yyjson_obj_iter_next(&keys));) {
        yyjson_val *value = unless_empty(yyjson_obj_iter_get_val(key));
        if (value && !yyjson_is_null(value) && find_among(key, known) < 0)
            refuse_field(request, &outputs, yyjson_get_str(key), "is not supported");
    }
    read_schema(request, &outputs, "json", run);
    read_regex(request, &outputs, "regex", run);
    read_choices(request, &outputs, "choice", run);
    if (read_flag_in(request, &outputs, "json_object", false))
        hold(request, &outputs, "json_object", run, &run->options.json_schema, text_of(any_object));
}

/* Ollama's. */
static void read_format_field(exchange *request, const section *body, generation *run) {
    yyjson_val *format = unless_empty(field_of(request, "format"));
    if (yyjson_equals_str(format, "json"))
        hold(request, body, "format", run, &run->options.json_schema, text_of(any_object));
    else if (yyjson_is_obj(format))
        read_schema(request, body, "format", run);
    else if (format)
        refuse_field(request, body, "format", "must be \"json\" or a JSON Schema");
}

void read_constraint(exchange *request, generation *run) {
    section body = body_of(request), format = read_section(request, "response_format", NULL);
    read_format(request, &format, run);
    read_structured_outputs(request, run);
    read_format_field(request, &body, run);
    read_schema(request, &body, "json_schema", run);
    read_schema(request, &body, "guided_json", run);
    read_regex(request, &body, "guided_regex", run);
    read_regex(request, &body, "regex", run);
    read_choices(request, &body, "guided_choice", run);
}
