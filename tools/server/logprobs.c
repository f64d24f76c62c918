#include "logprobs.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A token that is not whole characters is spelled as OpenAI does: "bytes:\xe2\x80". */
static json_t *token_name(nb_text token) {
    json_t *name = memchr(token.data, 0, token.length) ? NULL : json_stringn(token.data, token.length);
    char *spelled = name ? NULL : malloc(sizeof "bytes:" + 4 * token.length);
    if (!spelled)
        return name;
    char *end = stpcpy(spelled, "bytes:");
    for (size_t i = 0; i < token.length; i++)
        end += sprintf(end, "\\x%02x", (unsigned char)token.data[i]);
    name = json_string(spelled);
    free(spelled);
    return name;
}

json_t *empty_logprobs(bool chat) {
    return chat ? json_pack("{s:[], s:n}", "content", "refusal")
                : json_pack("{s:[], s:[], s:[], s:[]}", "tokens", "token_logprobs", "top_logprobs",
                            "text_offset");
}

static json_t *append_to(json_t *logprobs, const char *key, json_t *item) {
    if (json_array_append_new(json_object_get(logprobs, key), item) == 0)
        return logprobs;
    json_decref(logprobs);
    return NULL;
}

static json_t *chat_entry(const nb_tokenizer *tokenizer, nb_logprob entry) {
    nb_text token = nb_token_text(tokenizer, entry.token);
    json_t *bytes = json_array();
    for (size_t i = 0; i < token.length; i++)
        bytes = append(bytes, json_integer((unsigned char)token.data[i]));
    return json_pack("{s:o, s:f, s:o}", "token", token_name(token), "logprob", (double)entry.logprob, "bytes",
                     bytes);
}

json_t *add_chat_logprob(json_t *logprobs, const nb_tokenizer *tokenizer, const event *heard) {
    if (!heard->piece.in_answer)
        return logprobs;
    json_t *top = json_array();
    for (size_t i = 0; i < heard->top_count; i++)
        top = append(top, chat_entry(tokenizer, heard->top[i]));
    return append_to(logprobs, "content",
                     with_member(chat_entry(tokenizer, heard->token), "top_logprobs", top));
}

/* Of two tokens with one name, the likelier stays. */
static json_t *add_by_name(json_t *top, const nb_tokenizer *tokenizer, nb_logprob entry) {
    json_t *name = token_name(nb_token_text(tokenizer, entry.token));
    const char *key = json_string_value(name);
    if (!json_object_get(top, key))
        top = with_member(top, key, json_real(entry.logprob));
    json_decref(name);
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

json_t *add_text_logprob(json_t *logprobs, const nb_tokenizer *tokenizer, const event *heard,
                         text_place *place) {
    bool first = isnan(heard->token.logprob);
    json_t *top = first ? json_null() : json_object();
    for (size_t i = 0; !first && i <= heard->top_count; i++)
        top = add_by_name(top, tokenizer, i < heard->top_count ? heard->top[i] : heard->token);
    nb_text token = nb_token_text(tokenizer, heard->token.token);
    logprobs = append_to(logprobs, "tokens", token_name(token));
    logprobs = append_to(logprobs, "token_logprobs", first ? json_null() : json_real(heard->token.logprob));
    logprobs = append_to(logprobs, "top_logprobs", top);
    return append_to(logprobs, "text_offset",
                     json_integer((json_int_t)offset_of(place, token, heard->in_prompt)));
}
