#include "history.h"

#include <gnutls/gnutls.h>

void *make_room(exchange *request, void *items, size_t count, size_t *capacity, size_t item_bytes) {
    if (is_refused(request))
        return NULL;
    if (count < *capacity)
        return items;
    *capacity = 2 * count + 1;
    return reallocate(request, items, *capacity * item_bytes);
}

nb_text join_texts(exchange *request, const nb_text *texts, size_t count) {
    growing_text joined = {0};
    for (size_t i = 0; i < count; i++)
        append_text(request, &joined, texts[i]);
    return text_so_far(&joined);
}

/* ---- Messages ---- */

static bool ends_with_role(const history *chat, const char *role) {
    return chat->count && strcmp(chat->messages[chat->count - 1].role, role) == 0;
}

static void close_message(history *chat) {
    if (!chat->count)
        return;
    nb_message *last = &chat->messages[chat->count - 1];
    last->content = text_so_far(&chat->content);
    last->reasoning = text_so_far(&chat->reasoning);
    last->tool_calls = chat->calls;
    last->tool_call_count = chat->call_count;
    chat->content = chat->reasoning = (growing_text){0};
    chat->calls = NULL;
    chat->call_count = chat->call_capacity = 0;
}

static void append_message(history *chat, nb_message message) {
    close_message(chat);
    if (chat->count == MAX_MESSAGES)
        refuse(chat->request, MHD_HTTP_BAD_REQUEST, NULL, "the chat has more than %d messages", MAX_MESSAGES);
    nb_message *messages =
        make_room(chat->request, chat->messages, chat->count, &chat->capacity, sizeof *messages);
    if (!messages)
        return;
    chat->messages = messages;
    messages[chat->count++] = message;
}

void begin_message(history *chat, const char *role) {
    append_message(chat, (nb_message){.role = role});
}

void extend_message(history *chat, const char *role) {
    if (!ends_with_role(chat, role))
        begin_message(chat, role);
}

void begin_result(history *chat, nb_text call_id) {
    append_message(chat, (nb_message){.role = "tool", .tool_call_id = call_id});
}

static void add_line(exchange *request, growing_text *to, nb_text text) {
    if (to->length && text.length)
        append_text(request, to, text_of("\n"));
    append_text(request, to, text);
}

void add_content(history *chat, nb_text text) {
    add_line(chat->request, &chat->content, text);
}

void add_reasoning(history *chat, nb_text text) {
    if (!text.length)
        return;
    extend_message(chat, "assistant");
    add_line(chat->request, &chat->reasoning, text);
}

void add_call(history *chat, nb_tool_call call) {
    extend_message(chat, "assistant");
    nb_tool_call *calls =
        make_room(chat->request, chat->calls, chat->call_count, &chat->call_capacity, sizeof *calls);
    if (!calls)
        return;
    chat->calls = calls;
    calls[chat->call_count++] = call;
}

void finish_history(history *chat, bool may_continue, nb_prompt *prompt) {
    bool is_open = may_continue && ends_with_role(chat, "assistant") && !chat->call_count;
    bool is_empty = !chat->content.length && !chat->reasoning.length;
    close_message(chat);
    prompt->messages = chat->messages;
    prompt->message_count = is_open && is_empty ? chat->count - 1 : chat->count;
    prompt->continue_last = is_open && !is_empty;
}

/* ---- Reasoning that a client carries ---- */

/* "nibble" in base64, so that the whole is base64 as other servers' is. */
static const char wrapper[] = "bmliYmxl";

static gnutls_datum_t datum_of(nb_text text) {
    return (gnutls_datum_t){(unsigned char *)text.data, (unsigned)text.length};
}

nb_text wrap_reasoning(exchange *request, nb_text reasoning) {
    gnutls_datum_t plain = datum_of(reasoning), encoded = {0};
    if (reasoning.length && gnutls_base64_encode2(&plain, &encoded) != 0)
        refuse_for_memory(request);
    nb_text wrapped = JOIN(request, text_of(wrapper), {(const char *)encoded.data, encoded.size});
    gnutls_free(encoded.data);
    return wrapped;
}

nb_text unwrap_reasoning(exchange *request, nb_text wrapped) {
    size_t start = strlen(wrapper);
    if (wrapped.length <= start || memcmp(wrapped.data, wrapper, start) != 0)
        return text_of("");
    gnutls_datum_t encoded = datum_of((nb_text){wrapped.data + start, wrapped.length - start}), plain;
    int status = gnutls_base64_decode2(&encoded, &plain);
    if (status == GNUTLS_E_MEMORY_ERROR)
        refuse_for_memory(request);
    if (status != 0)
        return text_of("");
    nb_text reasoning = keep_text(request, (nb_text){(const char *)plain.data, plain.size});
    gnutls_free(plain.data);
    return utf8_prefix_length(reasoning) == reasoning.length ? reasoning : text_of("");
}
