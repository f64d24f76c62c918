#include "prompt.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_INPUT_MIB = 256 };

/* An nb_thinking, or -1 after wrong usage. */
static int thinking_of(const prompt_flags *flags) {
    static const char *const modes[] = {
        [NB_THINKING_DEFAULT] = "auto", [NB_THINKING_ON] = "on", [NB_THINKING_OFF] = "off", NULL};
    return find_word("--reasoning", flags->reasoning, modes);
}

static const char *const efforts[] = {"minimal", "low", "medium", "high", NULL};

static bool is_json_object(const char *text, const char *name) {
    yyjson_doc *json;
    bool is_object = read_json_text(text_of(text), name, &json) &&
                     (yyjson_is_obj(yyjson_doc_get_root(json)) || fail("%s takes a JSON object", name));
    yyjson_doc_free(json);
    return is_object;
}

outcome check_prompt_flags(const prompt_flags *flags) {
    if (thinking_of(flags) < 0 || find_word("--reasoning-effort", flags->reasoning_effort, efforts) < 0)
        return WRONG_USAGE;
    if (flags->template_arguments && !is_json_object(flags->template_arguments, "--chat-template-kwargs"))
        return WRONG_USAGE;
    const char *templated = flags->system                               ? "--system"
                            : thinking_of(flags) != NB_THINKING_DEFAULT ? "--reasoning"
                            : flags->reasoning_effort                   ? "--reasoning-effort"
                            : flags->template_arguments                 ? "--chat-template-kwargs"
                                                                        : NULL;
    if (flags->raw && templated)
        return wrong_usage("%s needs the chat template, which --raw turns off", templated);
    return DONE;
}

static int compare_texts(const void *left, const void *right) {
    return strcmp(((const nb_text *)left)->data, ((const nb_text *)right)->data);
}

outcome check_choices(const char *noun, const nb_text *texts, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (!texts[i].length || !is_utf8(texts[i].data))
            return wrong_usage("%s %zu is %s", noun, i + 1, texts[i].length ? "not UTF-8" : "empty");
    if (count < 2)
        return DONE;
    nb_text *sorted = allocated(calloc(count, sizeof *sorted));
    memcpy(sorted, texts, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, compare_texts);
    outcome usage = DONE;
    for (size_t i = 1; usage == DONE && i < count; i++)
        if (compare_texts(&sorted[i - 1], &sorted[i]) == 0)
            usage = wrong_usage("the %s '%s' is given twice", noun, sorted[i].data);
    free(sorted);
    return usage;
}

nb_prompt chat_prompt(const prompt_flags *flags, const nb_message *messages, size_t count) {
    nb_prompt prompt = {.size = sizeof prompt,
                        .messages = messages,
                        .message_count = count,
                        .thinking = (nb_thinking)thinking_of(flags)};
    if (flags->reasoning_effort)
        prompt.reasoning_effort = efforts[find_word("--reasoning-effort", flags->reasoning_effort, efforts)];
    if (flags->template_arguments)
        prompt.template_arguments = text_of(flags->template_arguments);
    return prompt;
}

nb_prompt make_prompt(const prompt_flags *flags, nb_text text, nb_message messages[2]) {
    if (flags->raw)
        return (nb_prompt){.size = sizeof(nb_prompt), .text = text};
    size_t count = 0;
    if (flags->system)
        messages[count++] = (nb_message){.role = "system", .content = text_of(flags->system)};
    messages[count++] = (nb_message){.role = "user", .content = text};
    return chat_prompt(flags, messages, count);
}

bool read_input(char **data, size_t *length) {
    return read_stream(stdin, "the input", MAX_INPUT_MIB, data, length);
}

double mass_of(const nb_score *scores, size_t count) {
    double mass = 0;
    for (size_t i = 0; i < count; i++)
        mass += scores[i].mass;
    return mass;
}

yyjson_mut_val *json_of_ids(yyjson_mut_doc *json, const int32_t *ids, size_t count) {
    return yyjson_mut_arr_with_sint32(json, ids, count);
}

static bool add_score(yyjson_mut_doc *json, yyjson_mut_val *list, nb_text text, const nb_score *score,
                      bool exact) {
    yyjson_mut_val *entry = yyjson_mut_arr_add_obj(json, list);
    return yyjson_mut_obj_add_strncpy(json, entry, "text", text.data, text.length) &&
           yyjson_mut_obj_add_val(json, entry, "tokens",
                                  json_of_ids(json, score->tokens, score->token_count)) &&
           yyjson_mut_obj_add_real(json, entry, "probability", score->probability) &&
           (!exact || yyjson_mut_obj_add_real(json, entry, "logprob", score->logprob));
}

yyjson_mut_val *json_of_scores(yyjson_mut_doc *json, const nb_choices *choices, const nb_score *scores) {
    yyjson_mut_val *object = yyjson_mut_obj(json);
    yyjson_mut_val *list = yyjson_mut_obj_add_arr(json, object, "choices");
    bool whole = list != NULL;
    for (size_t i = 0; whole && i < choices->count; i++)
        whole = add_score(json, list, choices->texts[i], &scores[i], choices->exact);
    if (whole && choices->exact)
        whole = yyjson_mut_obj_add_real(json, object, "mass", mass_of(scores, choices->count));
    return whole ? object : NULL;
}
