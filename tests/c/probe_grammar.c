/* Answers each line of JSON on stdin with one on stdout. Bytes are written in hexadecimal.
 *
 *   {"open": path}                            the tokenizer for the grammars that follow, and its tokens
 *   {"rule": rule, "drops_space": bool}       a new matcher; see build for the rules
 *   {"match": [bytes, ...]}                   for each, 0 if it is refused, 1 if it may go on, 2 if it may
 * end
 *   {"take": [token, ...], "words": count}    takes them, and gives the mask and the forced tokens
 *   {"time": [token, ...]}                    from the start, the nanoseconds to mask and take each of them
 */
#include "base/error.h"
#include "grammar/matcher.h"
#include "grammar/schema/schema.h"
#include "text/tokenizer.h"
#include "json/read.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_OPERANDS = 128, MAX_FORCED = 64, MAX_WORDS = 1 << 14 };

static nb_tokenizer *tokenizer;
static nb_matcher *matcher;
static bool drops_space;
static yyjson_mut_doc *reply;
static uint32_t mask[MAX_WORDS];

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static yyjson_mut_val *give(const char *key, yyjson_mut_val *value) {
    yyjson_mut_obj_add_val(reply, yyjson_mut_doc_get_root(reply), key, value);
    return value;
}

static yyjson_mut_val *hex_of(nb_text bytes) {
    char *hex = malloc(2 * bytes.length + 1);
    if (!hex)
        abort();
    for (size_t i = 0; i < bytes.length; i++)
        snprintf(hex + 2 * i, 3, "%02x", (uint8_t)bytes.data[i]);
    yyjson_mut_val *value = yyjson_mut_strncpy(reply, hex, 2 * bytes.length);
    free(hex);
    return value;
}

/* In place. */
static nb_text bytes_of(yyjson_val *value) {
    nb_text hex = nb_json_string(value);
    char *bytes = (char *)hex.data;
    for (size_t i = 0; i < hex.length / 2; i++)
        bytes[i] = (char)strtol((char[]){hex.data[2 * i], hex.data[2 * i + 1], 0}, NULL, 16);
    return (nb_text){bytes, hex.length / 2};
}

static nb_status open_tokenizer(const char *path) {
    nb_matcher_free(matcher);
    matcher = NULL;
    nb_tokenizer_close(tokenizer);
    NB_TRY(nb_tokenizer_open(path, &tokenizer));
    yyjson_mut_val *tokens = give("tokens", yyjson_mut_arr(reply));
    yyjson_mut_val *enders = give("enders", yyjson_mut_arr(reply));
    for (int32_t id = 0; id < (int32_t)nb_tokenizer_size(tokenizer); id++) {
        yyjson_mut_arr_append(tokens, hex_of(nb_token_bytes(tokenizer, id)));
        if (nb_token_ends_turn(tokenizer, id))
            yyjson_mut_arr_add_int(reply, enders, id);
    }
    return NB_OK;
}

/* A string is itself. An array is a call's name and its arguments. ["self"] stands for the nearest
 * ["recursive", rule] around it. */
static nb_status build(nb_grammar *grammar, yyjson_val *value, nb_rule self, nb_rule *rule) {
    if (yyjson_is_str(value)) {
        *rule = nb_rule_text(grammar, nb_json_string(value), NB_SPELL_UTF8);
        return NB_OK;
    }
    nb_text name = nb_json_string(yyjson_arr_get(value, 0)), text = nb_json_string(yyjson_arr_get(value, 1));
    if (nb_text_is(name, "recursive"))
        self = nb_rule_declare(grammar);
    uint32_t operands[MAX_OPERANDS] = {0}; /* rules and numbers */
    size_t count = 0;
    for (yyjson_val *item; count < MAX_OPERANDS && (item = yyjson_arr_get(value, count + 1)); count++) {
        operands[count] = (uint32_t)yyjson_get_uint(item);
        if (!yyjson_is_num(item) && !nb_text_is_word_of(name, " regex search schema "))
            NB_TRY(build(grammar, item, self, &operands[count]));
    }
    if (nb_text_is(name, "schema"))
        return nb_schema_compile(grammar, text, (nb_schema_options){.lenient = operands[1]}, rule);
    if (nb_text_is_word_of(name, " regex search "))
        return nb_rule_regex(grammar, text, nb_text_is(name, "search"), operands[1], rule);
    if (nb_text_is(name, "recursive"))
        nb_rule_define(grammar, self, operands[0]);
    *rule = nb_text_is(name, "sequence")   ? nb_rule_sequence(grammar, operands, count)
            : nb_text_is(name, "choice")   ? nb_rule_choice(grammar, operands, count)
            : nb_text_is(name, "repeat")   ? nb_rule_repeat(grammar, operands[0], operands[1], operands[2])
            : nb_text_is(name, "both")     ? nb_rule_both(grammar, operands[0], operands[1])
            : nb_text_is(name, "except")   ? nb_rule_except(grammar, operands[0], operands[1])
            : nb_text_is(name, "multiple") ? nb_rule_multiple_of(grammar, operands[0], operands[1])
            : nb_text_is(name, "token")    ? nb_rule_token(grammar, (int32_t)operands[0])
            : nb_text_is(name, "without")  ? nb_rule_text_without(grammar, text)
                                           : self;
    return NB_OK;
}

static nb_status create(yyjson_val *value) {
    nb_matcher_free(matcher);
    matcher = NULL;
    nb_grammar *grammar;
    nb_rule root;
    NB_TRY(nb_grammar_create(&grammar));
    nb_status status = build(grammar, value, NB_RULE_NOTHING, &root);
    if (status != NB_OK) {
        nb_grammar_free(grammar);
        return status;
    }
    NB_TRY(nb_matcher_create(grammar, root, tokenizer, &matcher));
    return nb_matcher_restart(matcher, drops_space);
}

static nb_status match(yyjson_val *texts) {
    yyjson_mut_val *results = give("results", yyjson_mut_arr(reply));
    yyjson_arr_iter items = yyjson_arr_iter_with(texts);
    for (yyjson_val *item; (item = yyjson_arr_iter_next(&items));) {
        NB_TRY(nb_matcher_restart(matcher, drops_space));
        nb_status status = nb_matcher_take_bytes(matcher, bytes_of(item));
        if (status != NB_OK && status != NB_ERROR_ARGUMENT)
            return status;
        yyjson_mut_arr_add_int(reply, results, status == NB_OK ? 1 + nb_matcher_may_end(matcher) : 0);
    }
    return nb_matcher_restart(matcher, drops_space);
}

static nb_status take(yyjson_val *tokens, size_t words) {
    yyjson_arr_iter items = yyjson_arr_iter_with(tokens);
    for (yyjson_val *item; (item = yyjson_arr_iter_next(&items));)
        NB_TRY(nb_matcher_take(matcher, yyjson_get_int(item)));
    NB_REQUIRE(words <= MAX_WORDS, "too many words");
    memset(mask, 0xff, words * sizeof *mask);
    NB_TRY(nb_matcher_mask(matcher, mask, words));
    give("mask", hex_of((nb_text){(const char *)mask, words * sizeof *mask}));
    int32_t forced[MAX_FORCED];
    size_t count;
    NB_TRY(nb_matcher_forced(matcher, forced, MAX_FORCED, &count));
    give("forced", yyjson_mut_arr_with_sint32(reply, forced, count));
    return NB_OK;
}

/* It stops after the first token that is not allowed. */
static nb_status time_masks(yyjson_val *tokens) {
    NB_TRY(nb_matcher_restart(matcher, drops_space));
    yyjson_mut_val *times = give("nanoseconds", yyjson_mut_arr(reply));
    yyjson_arr_iter items = yyjson_arr_iter_with(tokens);
    bool allowed = true;
    for (yyjson_val *item; allowed && (item = yyjson_arr_iter_next(&items));) {
        int32_t token = yyjson_get_int(item);
        double start = seconds();
        NB_TRY(nb_matcher_mask(matcher, mask, (nb_tokenizer_size(tokenizer) + 31) / 32));
        allowed = mask[token / 32] >> token % 32 & 1;
        if (allowed)
            NB_TRY(nb_matcher_take(matcher, token));
        yyjson_mut_arr_add_int(reply, times, (int64_t)((seconds() - start) * 1e9));
    }
    give("allowed", yyjson_mut_bool(reply, allowed));
    return NB_OK;
}

static nb_status answer(yyjson_val *request) {
    yyjson_val *field;
    if ((field = nb_json_get(request, "open")))
        return open_tokenizer(yyjson_get_str(field));
    if ((field = nb_json_get(request, "rule"))) {
        drops_space = yyjson_is_true(nb_json_get(request, "drops_space"));
        return create(field);
    }
    NB_REQUIRE(matcher, "there is no matcher");
    if ((field = nb_json_get(request, "match")))
        return match(field);
    if ((field = nb_json_get(request, "time")))
        return time_masks(field);
    return take(nb_json_get(request, "take"), yyjson_get_uint(nb_json_get(request, "words")));
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        yyjson_doc *request = yyjson_read(line, strlen(line), 0);
        reply = yyjson_mut_doc_new(NULL);
        yyjson_mut_doc_set_root(reply, yyjson_mut_obj(reply));
        double start = seconds();
        if (answer(yyjson_doc_get_root(request)) != NB_OK)
            give("error", yyjson_mut_strcpy(reply, nb_error_message()));
        give("seconds", yyjson_mut_real(reply, seconds() - start));
        yyjson_mut_write_fp(stdout, reply, 0, NULL, NULL);
        putchar('\n');
        fflush(stdout);
        yyjson_doc_free(request);
        yyjson_mut_doc_free(reply);
    }
    free(line);
    nb_matcher_free(matcher);
    nb_tokenizer_close(tokenizer);
    return 0;
}
