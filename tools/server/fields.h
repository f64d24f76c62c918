/* Reading a request's fields. One that is null counts as absent. A call that finds a fault refuses the
 * request, and returns a harmless value. */
#ifndef NIBBLE_SERVER_FIELDS_H
#define NIBBLE_SERVER_FIELDS_H

#include "common/common.h"
#include "exchange.h"

/* An object of the request, and how errors name it. */
typedef struct section {
    yyjson_val *object; /* NULL if it is absent */
    const char *field;  /* the body's field that it lies in; NULL for the body itself */
    char prefix[64];    /* what stands before the names of its fields, such as "messages[2]." */
} section;

/* ---- Single fields (fields.c) ---- */

section body_of(const exchange *request);
/* The object in the body's field `name`. It may have no fields but `known`, which ends with NULL. */
section read_section(exchange *request, const char *name, const char *const *known);
/* Item `index` of the body's list `name`. */
section item_section(const char *name, size_t index, yyjson_val *object);
/* The message is the field's full name, a space, and then `format`. */
void refuse_field(exchange *request, const section *in, const char *name, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* Refuses a field that is given twice with different values, as one of them would be dropped. */
yyjson_val *field_in(exchange *request, const section *in, const char *name);
bool read_flag_in(exchange *request, const section *in, const char *name, bool otherwise);
nb_text read_text_in(exchange *request, const section *in, const char *name);

/* These read fields of the body. */
yyjson_val *field_of(exchange *request, const char *name);
bool read_flag(exchange *request, const char *name, bool otherwise);
double read_real(exchange *request, const char *name, double otherwise, double min, double max);
int64_t read_whole(exchange *request, const char *name, int64_t otherwise, int64_t min, int64_t max);
nb_text read_text(exchange *request, const char *name);
/* `item`, which is at `index` in the list `name`, must be a string. */
nb_text read_text_item(exchange *request, const char *name, size_t index, yyjson_val *item);
/* Returns the length of a list of 1 to `max` items, or 0. */
size_t read_length(exchange *request, yyjson_val *list, const char *name, size_t max);

/* ---- Fields that ask for what Nibble does not do (unsupported.c) ---- */

/* Those that no route reads, and misspellings. */
void refuse_unsupported_fields(exchange *request);
/* Those that only other routes read. A route asks after it has read its own, whose faults say more. */
void refuse_fields_of_other_routes(exchange *request);
/* Those of a message, a part of one, or a document. */
void refuse_unsupported_content(exchange *request, const section *in);

/* ---- What to run (messages.c, thinking.c, settings.c) ---- */

/* Sets the messages and thinking of `prompt`. Free the messages. */
void read_chat(exchange *request, nb_prompt *prompt);
nb_thinking read_thinking(exchange *request);
/* The lowest of the limits that the request gives under any server's name, which must be `min` or more. Its
 * -1 is UINT32_MAX. If it gives none: the model's, or else `otherwise`. */
uint32_t read_max_tokens(exchange *request, uint32_t otherwise, uint32_t min);
/* Free `stop`. */
nb_generate_options read_sampling(exchange *request, uint32_t max_tokens);
/* Fills in all of the request's scope but its API key. */
void read_cache_scope(exchange *request);

#endif
