/* Answers each line of JSON on stdin with one on stdout, in the locale of the environment. Each answer
 * has the `seconds` of processor time that it took.
 *
 *   {"open": path}                           the tokenizer for the requests that follow
 *   {"save": path, "as": path}               writes a tokenizer's metadata as GGUF
 *   {"hex": text, "flags": n}                ids
 *   {"spans": text, "flags": n}              spans, each as [token, start, end]
 *   {"zeros": count}                         ids of so many NULs
 *   {"messages": [...], "thinking": n, ...}  ids; the keys are nb_prompt's. With "as_text", text and marks
 *   {"messages": [...], "reply": {...}, ...} the pieces of a reply: see replies.h
 *   {"ids": [...], "special": true}          text
 *   {"template": source, "variables": {...}} text, and the part of it that is marked as users'
 */
#include "base/error.h"
#include "engine/prompt.h"
#include "format/gguf_writer.h"
#include "json_prompt.h"
#include "model/load/source.h"
#include "replies.h"
#include "text/jinja/jinja.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static nb_tokenizer *tokenizer;
static yyjson_mut_doc *reply;

static void *allocate(size_t count, size_t item_bytes) {
    void *memory = calloc(count + 1, item_bytes);
    if (!memory)
        abort();
    return memory;
}

static void give(const char *key, yyjson_mut_val *value) {
    yyjson_mut_obj_add_val(reply, yyjson_mut_doc_get_root(reply), key, value);
}

static void give_text(const char *key, const char *text, size_t length) {
    give(key, yyjson_mut_strncpy(reply, text ? text : "", length));
}

static void give_ids(int32_t *ids, size_t count) {
    give("ids", yyjson_mut_arr_with_sint32(reply, ids, count));
    nb_free(ids);
}

static nb_status open_tokenizer(const char *path) {
    nb_tokenizer_close(tokenizer);
    NB_TRY(nb_tokenizer_open(path, &tokenizer));
    yyjson_mut_val *enders = yyjson_mut_arr(reply);
    for (int32_t id = 0; id < (int32_t)nb_tokenizer_size(tokenizer); id++)
        if (nb_token_ends_turn(tokenizer, id))
            yyjson_mut_arr_add_int(reply, enders, id);
    give("enders", enders);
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

static nb_status tokenize(nb_text hex, size_t length, uint32_t flags) {
    char *bytes = allocate(length, 1);
    for (size_t i = 0; i < hex.length / 2; i++)
        bytes[i] = (char)strtol((char[]){hex.data[2 * i], hex.data[2 * i + 1], 0}, NULL, 16);
    int32_t *ids = NULL;
    size_t count = 0;
    nb_status status = nb_tokenize(tokenizer, (nb_text){bytes, length}, flags, &ids, &count);
    give_ids(ids, count);
    free(bytes);
    return status;
}

static nb_status find_spans(nb_text text, uint32_t flags) {
    nb_token_span *spans = NULL;
    size_t count = 0;
    nb_status status = nb_tokenize_spans(tokenizer, text, flags, &spans, &count);
    yyjson_mut_val *list = yyjson_mut_arr(reply);
    for (size_t i = 0; i < count; i++) {
        const uint64_t numbers[] = {(uint64_t)spans[i].token, spans[i].start, spans[i].end};
        yyjson_mut_arr_append(list, yyjson_mut_arr_with_uint64(reply, numbers, 3));
    }
    give("spans", list);
    nb_free(spans);
    return status;
}

static nb_status give_rendering(const nb_prompt *prompt) {
    nb_prompt_text text = {.tokenizer = tokenizer};
    nb_status status = nb_prompt_write(prompt, &text);
    give_text("text", text.marked.text.data, text.marked.text.length);
    give("marks",
         yyjson_mut_arr_with_uint8(reply, (uint8_t *)text.marked.is_literal.data, text.marked.text.length));
    give("continued", yyjson_mut_uint(reply, text.continued));
    nb_prompt_text_free(&text);
    return status;
}

static nb_status chat(yyjson_val *request) {
    nb_arena arena = {0};
    nb_prompt prompt = read_prompt(request, &arena);
    int32_t *ids = NULL;
    size_t count = 0;
    nb_status status = nb_json_get(request, "as_text") ? give_rendering(&prompt)
                                                       : nb_tokenize_prompt(tokenizer, &prompt, &ids, &count);
    give_ids(ids, count);
    nb_arena_free(&arena);
    return status;
}

static nb_status reply_to_chat(yyjson_val *request, yyjson_val *options) {
    nb_arena arena = {0};
    nb_prompt prompt = read_prompt(request, &arena);
    nb_status status = run_reply(tokenizer, &prompt, options, reply);
    nb_arena_free(&arena);
    return status;
}

static nb_status detokenize(yyjson_val *list, bool special) {
    int32_t *ids = allocate(yyjson_arr_size(list), sizeof *ids);
    for (size_t i = 0; i < yyjson_arr_size(list); i++)
        ids[i] = yyjson_get_int(yyjson_arr_get(list, i));
    char *text = NULL;
    size_t length = 0;
    nb_status status = (special ? nb_detokenize_special
                                : nb_detokenize)(tokenizer, ids, yyjson_arr_size(list), &text, &length);
    give_text("text", text, length);
    nb_free(text);
    free(ids);
    return status;
}

static nb_status render(nb_text source, yyjson_val *variables) {
    nb_marked_text marked = {0};
    nb_jinja_input input = {.variables = yyjson_val_mut_copy(reply, variables)};
    nb_status status = nb_jinja_render(source, input, &marked);
    char *literal = allocate(marked.text.length, 1);
    size_t length = 0;
    for (size_t i = 0; i < marked.text.length; i++)
        if (marked.is_literal.data[i])
            literal[length++] = marked.text.data[i];
    give_text("text", marked.text.data, marked.text.length);
    give_text("literal", literal, length);
    free(literal);
    nb_marked_text_free(&marked);
    return status;
}

static nb_status answer(yyjson_val *request) {
    yyjson_val *field;
    if ((field = nb_json_get(request, "open")))
        return open_tokenizer(yyjson_get_str(field));
    if ((field = nb_json_get(request, "save")))
        return save(yyjson_get_str(field), yyjson_get_str(nb_json_get(request, "as")));
    if ((field = nb_json_get(request, "hex")))
        return tokenize(nb_json_string(field), yyjson_get_len(field) / 2,
                        (uint32_t)yyjson_get_uint(nb_json_get(request, "flags")));
    if ((field = nb_json_get(request, "spans")))
        return find_spans(nb_json_string(field), (uint32_t)yyjson_get_uint(nb_json_get(request, "flags")));
    if ((field = nb_json_get(request, "zeros")))
        return tokenize(nb_text_of(""), yyjson_get_uint(field), 0);
    if ((field = nb_json_get(request, "reply")))
        return reply_to_chat(request, field);
    if (nb_json_get(request, "messages"))
        return chat(request);
    if ((field = nb_json_get(request, "ids")))
        return detokenize(field, yyjson_is_true(nb_json_get(request, "special")));
    return render(nb_json_string(nb_json_get(request, "template")), nb_json_get(request, "variables"));
}

int main(void) {
    setlocale(LC_ALL, "");
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        yyjson_doc *request = yyjson_read(line, strlen(line), 0);
        reply = yyjson_mut_doc_new(NULL);
        yyjson_mut_doc_set_root(reply, yyjson_mut_obj(reply));
        give("decimal_point", yyjson_mut_strcpy(reply, localeconv()->decimal_point));
        clock_t start = clock();
        if (answer(yyjson_doc_get_root(request)) != NB_OK)
            give("error", yyjson_mut_strcpy(reply, nb_error_message()));
        give("seconds", yyjson_mut_real(reply, (double)(clock() - start) / CLOCKS_PER_SEC));
        yyjson_mut_write_fp(stdout, reply, 0, NULL, NULL);
        putchar('\n');
        fflush(stdout);
        yyjson_doc_free(request);
        yyjson_mut_doc_free(reply);
    }
    free(line);
    nb_tokenizer_close(tokenizer);
    return 0;
}
