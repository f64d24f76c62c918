#include "logprobs.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A token that is not whole characters is spelled as OpenAI does: "bytes:\xe2\x80". */
static yyjson_mut_val *token_name(exchange *request, int32_t id) {
    nb_text token = nb_token_text(request->engine->tokenizer, id);
    if (utf8_prefix_length(token) == token.length && !memchr(token.data, 0, token.length))
        return yyjson_mut_strn(request->reply, token.data, token.length);
    char *spelled = malloc(sizeof "bytes:" + 4 * token.length);
    if (!spelled) {
        refuse_for_memory(request);
        return NULL;
    }
    char *end = stpcpy(spelled, "bytes:");
    for (size_t i = 0; i < token.length; i++)
        end += sprintf(end, "\\x%02x", (unsigned char)token.data[i]);
    yyjson_mut_val *name = yyjson_mut_strcpy(request->reply, spelled);
    free(spelled);
    return name;
}

/* ---- Chats ---- */

static yyjson_mut_val *add_chat_entry(exchange *request, yyjson_mut_val *list, nb_logprob scored) {
    yyjson_mut_doc *json = request->reply;
    nb_text token = nb_token_text(request->engine->tokenizer, scored.token);
    yyjson_mut_val *entry = yyjson_mut_arr_add_obj(json, list);
    yyjson_mut_obj_add_val(json, entry, "token", token_name(request, scored.token));
    yyjson_mut_obj_add_val(json, entry, "logprob", json_of_float(json, scored.logprob));
    yyjson_mut_obj_add_val(json, entry, "bytes",
                           yyjson_mut_arr_with_uint8(json, (const uint8_t *)token.data, token.length));
    return entry;
}

yyjson_mut_val *chat_logprobs(exchange *request, const event *events) {
    yyjson_mut_doc *json = request->reply;
    yyjson_mut_val *logprobs = yyjson_mut_obj(json);
    yyjson_mut_val *content = yyjson_mut_obj_add_arr(json, logprobs, "content");
    yyjson_mut_obj_add_null(json, logprobs, "refusal");
    for (const event *heard = events; heard && !is_refused(request); heard = heard->next) {
        if (!heard->piece.in_answer)
            continue;
        yyjson_mut_val *entry = add_chat_entry(request, content, heard->token);
        yyjson_mut_val *top = yyjson_mut_obj_add_arr(json, entry, "top_logprobs");
        for (size_t i = 0; i < heard->top_count; i++)
            add_chat_entry(request, top, heard->top[i]);
    }
    return logprobs;
}

/* ---- Text completions ---- */

/* Of two tokens with one name, the likelier stays. */
static void add_by_name(exchange *request, yyjson_mut_val *top, nb_logprob scored) {
    yyjson_mut_val *name = token_name(request, scored.token);
    if (!yyjson_mut_obj_getn(top, yyjson_mut_get_str(name), yyjson_mut_get_len(name)))
        yyjson_mut_obj_add(top, name, json_of_float(request->reply, scored.logprob));
}

static yyjson_mut_val *top_by_name(exchange *request, const event *heard) {
    yyjson_mut_val *top = yyjson_mut_obj(request->reply);
    for (size_t i = 0; i < heard->top_count; i++)
        add_by_name(request, top, heard->top[i]);
    add_by_name(request, top, heard->token);
    return top;
}

static size_t characters_in(nb_text text) {
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++)
        count += ((unsigned char)text.data[i] & 0xc0) != 0x80;
    return count;
}

static bool skip(text_place *place, nb_text text) {
    if (text.length > place->rest.length || memcmp(place->rest.data, text.data, text.length) != 0)
        return false;
    place->rest = (nb_text){place->rest.data + text.length, place->rest.length - text.length};
    place->characters += characters_in(text);
    return true;
}

/* A BOS, or a space that the tokenizer added, is not in the prompt's text. */
static size_t offset_of(text_place *place, nb_text token, bool in_prompt) {
    if (!in_prompt)
        skip(place, place->rest);
    size_t offset = place->characters;
    if (!in_prompt)
        place->characters += characters_in(token);
    else if (!skip(place, token) && token.data[0] == ' ')
        skip(place, (nb_text){token.data + 1, token.length - 1});
    return offset;
}

yyjson_mut_val *text_logprobs(exchange *request, const event *events, text_place *place) {
    yyjson_mut_doc *json = request->reply;
    yyjson_mut_val *logprobs = yyjson_mut_obj(json);
    yyjson_mut_val *tokens = yyjson_mut_obj_add_arr(json, logprobs, "tokens");
    yyjson_mut_val *values = yyjson_mut_obj_add_arr(json, logprobs, "token_logprobs");
    yyjson_mut_val *tops = yyjson_mut_obj_add_arr(json, logprobs, "top_logprobs");
    yyjson_mut_val *offsets = yyjson_mut_obj_add_arr(json, logprobs, "text_offset");
    for (const event *heard = events; heard && !is_refused(request); heard = heard->next) {
        bool first = isnan(heard->token.logprob);
        nb_text token = nb_token_text(request->engine->tokenizer, heard->token.token);
        yyjson_mut_arr_append(tokens, token_name(request, heard->token.token));
        yyjson_mut_arr_append(values,
                              first ? yyjson_mut_null(json) : json_of_float(json, heard->token.logprob));
        yyjson_mut_arr_append(tops, first ? yyjson_mut_null(json) : top_by_name(request, heard));
        yyjson_mut_arr_add_uint(json, offsets, offset_of(place, token, heard->in_prompt));
    }
    return logprobs;
}
