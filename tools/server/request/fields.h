/* Reading a request's fields. One that is null counts as absent. A call that finds a fault refuses the
 * request, and returns a harmless value. What a call returns lasts as long as the request. */
#ifndef NIBBLE_SERVER_FIELDS_H
#define NIBBLE_SERVER_FIELDS_H

#include "common/common.h"
#include "server/generation.h"

enum { MAX_MESSAGES = 1 << 16, MAX_TOOLS = 1024 };

/* An object of the request, and how errors name it. */
typedef struct section {
    yyjson_val *object; /* NULL if it is absent */
    const char *field;  /* the body's field that it lies in; NULL for the body itself */
    char prefix[96];    /* what stands before the names of its fields, such as "messages[2]." */
} section;

/* ---- Single fields (fields.c) ---- */

section body_of(const exchange *request);
/* The object in the field `name`. It may have no fields but `known`, which ends with NULL; or any, if that is
 * NULL. */
section read_section_in(exchange *request, const section *in, const char *name, const char *const *known);
/* `item`, which is at `index` in the list `name`, must be an object. */
section read_item_in(exchange *request, const section *in, const char *name, size_t index, yyjson_val *item);
void refuse_unknown_fields(exchange *request, const section *in, const char *const *known);
/* The message is the field's full name, a space, and then `format`. */
void refuse_field(exchange *request, const section *in, const char *name, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* Refuses a field that is given twice with different values, as one of them would be dropped. */
yyjson_val *field_in(exchange *request, const section *in, const char *name);
bool read_flag_in(exchange *request, const section *in, const char *name, bool otherwise);
int64_t read_whole_in(exchange *request, const section *in, const char *name, int64_t otherwise, int64_t min,
                      int64_t max);
nb_text read_text_in(exchange *request, const section *in, const char *name);
/* Empty if it is absent. */
nb_text read_optional_text_in(exchange *request, const section *in, const char *name);
/* A string with no NUL in it. */
const char *read_name_in(exchange *request, const section *in, const char *name);
/* The place of a string among `words`, which end with NULL. -1 if it is absent or refused. */
int read_word_in(exchange *request, const section *in, const char *name, const char *const *words);
/* The same for a value that may be anything, and with no refusal. */
int find_among(yyjson_val *value, const char *const *words);
/* A list of up to `max` items. NULL, which yyjson takes for an empty one, if it is absent or refused. */
yyjson_val *read_list_in(exchange *request, const section *in, const char *name, size_t max);
/* An object, as JSON text. Empty if it is absent. */
nb_text read_json_in(exchange *request, const section *in, const char *name);
/* Any value, as JSON text. */
nb_text json_text(exchange *request, yyjson_val *value);

/* Goes through a list of objects: `for (item_walk walk = walk_items(...); next_item(&walk);)`. */
typedef struct item_walk {
    exchange *request;
    const section *in;
    const char *name;
    yyjson_arr_iter rest;
    section item;
    size_t index; /* of the item */
} item_walk;

/* The list is as for read_list_in. */
item_walk walk_items(exchange *request, const section *in, const char *name, size_t max);
/* False at the end, and once the request is refused. */
bool next_item(item_walk *walk);

/* These read fields of the body. */
section read_section(exchange *request, const char *name, const char *const *known);
yyjson_val *field_of(exchange *request, const char *name);
bool read_flag(exchange *request, const char *name, bool otherwise);
double read_real(exchange *request, const char *name, double otherwise, double min, double max);
int64_t read_whole(exchange *request, const char *name, int64_t otherwise, int64_t min, int64_t max);
nb_text read_text(exchange *request, const char *name);
/* `item`, which is at `index` in the list `name`, must be a string. */
nb_text read_text_item(exchange *request, const char *name, size_t index, yyjson_val *item);
/* Returns the length of a list of 1 to `max` items, or 0. */
size_t read_length(exchange *request, yyjson_val *list, const char *name, size_t max);
/* A list of token ids, which is the field `name` or lies in it. */
int32_t *read_ids(exchange *request, const char *name, yyjson_val *list, size_t *count);
extern const char foreign_ids_advice[]; /* ends a message */
nb_text text_of_ids(exchange *request, const int32_t *ids, size_t count, bool with_controls);

/* ---- Fields that ask for what Nibble does not do (unsupported.c) ---- */

/* Those that no route reads, and misspellings. */
void refuse_unsupported_fields(exchange *request);
/* Those that only other routes read. A route asks after it has read its own, whose faults say more. */
void refuse_fields_of_other_routes(exchange *request);
/* Those of a message, a part of one, or a document. */
void refuse_unsupported_content(exchange *request, const section *in);

/* ---- Chats (messages.c, tools.c) ---- */

/* A string, or a list of text parts, which are joined by newlines. Empty if it is absent. */
nb_text read_content(exchange *request, const section *in, const char *name);
/* Of a call that was made: an object, or the text of one. */
nb_text read_call_arguments(exchange *request, const section *in, const char *name);
/* Sets the messages of `prompt`, which are those of chat completions. */
void read_messages(exchange *request, nb_prompt *prompt);
/* Then settles whether the last is continued, which it is only if a field asks. */
void read_continuation(exchange *request, nb_prompt *prompt);
/* A function's `name`, `description` and `strict`, and its schema, which is in the field `schema`. */
nb_tool read_function(exchange *request, const section *in, const char *schema);
/* The `function` of an object whose `type` is that. */
section read_function_section(exchange *request, const section *in);
/* Whether the request has `functions`, the older form of tools. */
bool has_functions(exchange *request);
/* The tools of chat completions, and the choice among them. */
void read_tools(exchange *request, generation *run);

/* ---- How to generate (thinking.c, format.c, settings.c). These know every API's spelling. ---- */

/* Sets the prompt's thinking, effort and template arguments, and the reasoning's budget and whether it shows.
 */
void read_thinking(exchange *request, generation *run);
/* The `effort` of an object, if it has one, takes the place of what read_thinking found. */
void change_effort(exchange *request, const section *in, generation *run);
/* Holds the answer to the `type` of an object: "text", "json_object", or "json_schema" with a `schema`, which
 * is beside the type or in an object named `json_schema`. */
void read_format(exchange *request, const section *format, generation *run);
/* `response_format`, and other servers' fields for a schema, a regular expression or a list of choices. */
void read_constraint(exchange *request, generation *run);
/* The lowest of the limits that the request gives under any server's name, which must be `min` or more. Its
 * -1 is UINT32_MAX. If it gives none: the model's, or else `otherwise`. */
uint32_t read_max_tokens(exchange *request, uint32_t otherwise, uint32_t min);
/* The seed, the filters, the penalties, the biases and the stop strings. */
void read_sampling(exchange *request, nb_generate_options *options);
/* Fills in all of the request's scope but its API key. */
void read_cache_scope(exchange *request);
/* Makes the string in a field, if there is one, a part of the request's scope. */
void read_scope_part(exchange *request, const section *in, const char *name, digest *part);

#endif
