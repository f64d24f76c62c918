/* Answers each line of JSON on stdin with one on stdout, in the locale of the environment. Each answer
 * has the `seconds` of processor time that it took.
 *
 *   {"open": path}                           the tokenizer for the requests that follow
 *   {"save": path, "as": path}               writes a tokenizer's metadata as GGUF
 *   {"hex": text, "flags": n}                ids
 *   {"zeros": count}                         ids of so many NULs
 *   {"messages": [...], "thinking": n}       ids
 *   {"ids": [...]}                           text
 *   {"template": source, "variables": {...}} text, and the part of it that is marked as users'
 */
#include "base/error.h"
#include "format/gguf_writer.h"
#include "model/source.h"
#include "text/jinja/jinja.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static nb_tokenizer *tokenizer;

static void *allocate(size_t count, size_t item_bytes) {
    void *memory = calloc(count + 1, item_bytes);
    if (!memory)
        abort();
    return memory;
}

static void give_ids(json_t *reply, int32_t *ids, size_t count) {
    json_t *list = json_array();
    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, json_integer(ids[i]));
    json_object_set_new(reply, "ids", list);
    nb_free(ids);
}

static nb_status open_tokenizer(const char *path, json_t *reply) {
    nb_tokenizer_close(tokenizer);
    NB_TRY(nb_tokenizer_open(path, &tokenizer));
    json_t *enders = json_array();
    for (int32_t id = 0; id < (int32_t)nb_tokenizer_size(tokenizer); id++)
        if (nb_token_ends_turn(tokenizer, id))
            json_array_append_new(enders, json_integer(id));
    json_object_set_new(reply, "enders", enders);
    json_object_set_new(reply, "end_of_turn", json_integer(nb_end_of_turn_token(tokenizer)));
    return NB_OK;
}

static nb_status save(const char *path, const char *target) {
    nb_store store = {0};
    nb_buffer header = {0};
    nb_status status = nb_source_open_tokenizer(path, &store);
    if (status == NB_OK)
        status = nb_gguf_header(&store.metadata, NULL, 0, &header, &(uint64_t){0});
    FILE *file = fopen(target, "wb");
    if (!file || fwrite(header.data, 1, header.length, file) != header.length || fclose(file) != 0)
        abort();
    nb_buffer_free(&header);
    nb_store_close(&store);
    return status;
}

static nb_status tokenize(nb_text hex, size_t length, uint32_t flags, json_t *reply) {
    char *bytes = allocate(length, 1);
    for (size_t i = 0; i < hex.length / 2; i++)
        bytes[i] = (char)strtol((char[]){hex.data[2 * i], hex.data[2 * i + 1], 0}, NULL, 16);
    int32_t *ids = NULL;
    size_t count = 0;
    nb_status status = nb_tokenize(tokenizer, (nb_text){bytes, length}, flags, &ids, &count);
    give_ids(reply, ids, count);
    free(bytes);
    return status;
}

static nb_status chat(const json_t *list, nb_thinking thinking, json_t *reply) {
    nb_message *messages = allocate(json_array_size(list), sizeof *messages);
    for (size_t i = 0; i < json_array_size(list); i++)
        messages[i] = (nb_message){json_string_value(json_object_get(json_array_get(list, i), "role")),
                                   nb_json_text(json_object_get(json_array_get(list, i), "content"))};
    int32_t *ids = NULL;
    size_t count = 0;
    nb_prompt prompt = {sizeof prompt, messages, json_array_size(list), .thinking = thinking};
    nb_status status = nb_tokenize_prompt(tokenizer, &prompt, &ids, &count);
    give_ids(reply, ids, count);
    free(messages);
    return status;
}

static nb_status detokenize(const json_t *list, json_t *reply) {
    int32_t *ids = allocate(json_array_size(list), sizeof *ids);
    for (size_t i = 0; i < json_array_size(list); i++)
        ids[i] = (int32_t)json_integer_value(json_array_get(list, i));
    char *text = NULL;
    size_t length = 0;
    nb_status status = nb_detokenize(tokenizer, ids, json_array_size(list), &text, &length);
    json_object_set_new(reply, "text", json_stringn(text, length));
    nb_free(text);
    free(ids);
    return status;
}

static bool is_content(const char *key, nb_text text) {
    (void)text;
    return strcmp(key, "content") == 0;
}

static nb_status render(nb_text source, json_t *variables, json_t *reply) {
    nb_marked_text marked = {0};
    nb_status status = nb_jinja_render(source, variables, is_content, &marked);
    char *literal = allocate(marked.text.length, 1);
    size_t length = 0;
    for (size_t i = 0; i < marked.text.length; i++)
        if (marked.is_literal.data[i])
            literal[length++] = marked.text.data[i];
    json_object_set_new(reply, "text",
                        json_stringn(marked.text.data ? marked.text.data : "", marked.text.length));
    json_object_set_new(reply, "literal", json_stringn(literal, length));
    free(literal);
    nb_marked_text_free(&marked);
    return status;
}

static nb_status answer(const json_t *request, json_t *reply) {
    const json_t *field;
    if ((field = json_object_get(request, "open")))
        return open_tokenizer(json_string_value(field), reply);
    if ((field = json_object_get(request, "save")))
        return save(json_string_value(field), json_string_value(json_object_get(request, "as")));
    if ((field = json_object_get(request, "hex")))
        return tokenize(nb_json_text(field), json_string_length(field) / 2,
                        (uint32_t)json_integer_value(json_object_get(request, "flags")), reply);
    if ((field = json_object_get(request, "zeros")))
        return tokenize(nb_text_of(""), (size_t)json_integer_value(field), 0, reply);
    if ((field = json_object_get(request, "messages")))
        return chat(field, (nb_thinking)json_integer_value(json_object_get(request, "thinking")), reply);
    if ((field = json_object_get(request, "ids")))
        return detokenize(field, reply);
    return render(nb_json_text(json_object_get(request, "template")), json_object_get(request, "variables"),
                  reply);
}

int main(void) {
    setlocale(LC_ALL, "");
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        json_t *request = json_loads(line, JSON_ALLOW_NUL, NULL);
        json_t *reply = json_pack("{s:s}", "decimal_point", localeconv()->decimal_point);
        clock_t start = clock();
        if (answer(request, reply) != NB_OK)
            json_object_set_new(reply, "error", json_string(nb_error_message()));
        json_object_set_new(reply, "seconds", json_real((double)(clock() - start) / CLOCKS_PER_SEC));
        json_dumpf(reply, stdout, JSON_COMPACT);
        putchar('\n');
        fflush(stdout);
        json_decref(request);
        json_decref(reply);
    }
    free(line);
    nb_tokenizer_close(tokenizer);
    return 0;
}
