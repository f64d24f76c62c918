/* A request's messages. */
#include "fields.h"

#include <stdlib.h>

enum { MAX_MESSAGES = 1 << 16 };

static bool is_text_part(yyjson_val *type) {
    return !type || yyjson_equals_str(type, "text") || yyjson_equals_str(type, "input_text") ||
           yyjson_equals_str(type, "output_text");
}

static nb_text read_part(exchange *request, size_t message, size_t index, yyjson_val *object) {
    section part = {.object = object, .field = "messages"};
    snprintf(part.prefix, sizeof part.prefix, "messages[%zu].content[%zu].", message, index);
    yyjson_val *type = field_in(request, &part, "type");
    if (!is_text_part(type))
        refuse_field(request, &part, "type", "is '%.40s'; only text parts are supported",
                     nb_json_string(type).data);
    refuse_unsupported_content(request, &part);
    return without_bom(read_text_in(request, &part, "text"));
}

/* Joins the parts with newlines, and writes them to `to` unless it is NULL. Returns their length. */
static size_t join_parts(exchange *request, size_t message, yyjson_val *parts, char *to) {
    size_t length = 0;
    yyjson_arr_iter each = yyjson_arr_iter_with(parts);
    for (size_t i = 0; i < yyjson_arr_size(parts) && !is_refused(request); i++) {
        nb_text text = read_part(request, message, i, yyjson_arr_iter_next(&each));
        size_t start = i ? length + 1 : 0;
        if (to && i)
            to[length] = '\n';
        if (to)
            memcpy(to + start, text.data, text.length);
        length = start + text.length;
    }
    return length;
}

static const char *read_role(exchange *request, const section *message) {
    static const char *const roles[] = {"system", "developer", "user", "assistant"};
    nb_text role = read_text_in(request, message, "role");
    bool is_whole = strlen(role.data) == role.length;
    for (size_t i = 0; is_whole && i < sizeof roles / sizeof *roles; i++)
        if (strcmp(role.data, roles[i]) == 0)
            return roles[i];
    refuse_field(request, message, "role",
                 "must be system, developer, user or assistant; tools are not supported");
    return "";
}

/* A message in parts is joined at `joined`, unless that is NULL, and adds its length to `joined_bytes`. */
static nb_message read_message(exchange *request, size_t index, yyjson_val *object, char *joined,
                               size_t *joined_bytes) {
    if (!yyjson_is_obj(object))
        refuse(request, MHD_HTTP_BAD_REQUEST, "messages",
               "messages[%zu] must be an object with a role and content", index);
    section message = item_section("messages", index, object);
    const char *role = read_role(request, &message);
    refuse_unsupported_content(request, &message);
    yyjson_val *content = field_in(request, &message, "content");
    if (!yyjson_is_arr(content))
        return (nb_message){.role = role, .content = read_text_in(request, &message, "content")};
    size_t length = join_parts(request, index, content, joined);
    *joined_bytes += length;
    return (nb_message){.role = role, .content = {joined, length}};
}

/* The joined texts follow the messages. With `messages` NULL, this only checks. Returns those texts' bytes.
 */
static size_t read_messages(exchange *request, yyjson_val *list, size_t count, nb_message *messages) {
    size_t joined_bytes = 0;
    yyjson_arr_iter each = yyjson_arr_iter_with(list);
    for (size_t i = 0; i < count && !is_refused(request); i++) {
        char *joined = messages ? (char *)(messages + count) + joined_bytes : NULL;
        nb_message message = read_message(request, i, yyjson_arr_iter_next(&each), joined, &joined_bytes);
        if (messages)
            messages[i] = message;
    }
    return joined_bytes;
}

void read_chat(exchange *request, nb_prompt *prompt) {
    yyjson_val *list = field_of(request, "messages");
    size_t count = read_length(request, list, "messages", MAX_MESSAGES);
    size_t joined_bytes = read_messages(request, list, count, NULL);
    nb_message *messages = malloc(count * sizeof *messages + joined_bytes + 1);
    if (messages)
        read_messages(request, list, count, messages);
    else
        refuse_for_memory(request);
    prompt->messages = messages;
    prompt->message_count = count;
    prompt->thinking = read_thinking(request);
}
