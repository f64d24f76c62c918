#include "sampling.h"

#include "common/prompt.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

enum { MAX_SCHEMA_MIB = 4 /* as in the library */ };

static uint32_t choose_seed(const sampling_flags *flags, bool is_chat) {
    const nb_generate_options *asked = &flags->asked;
    bool samples_by_flag = was_given(&asked->temperature) || was_given(&asked->top_k) ||
                           was_given(&asked->top_p) || was_given(&asked->min_p);
    bool is_random = was_given(&flags->seed) ? flags->seed < 0 : is_chat || samples_by_flag;
    uint32_t chosen = flags->seed < 0 ? 0 : (uint32_t)flags->seed;
    if (is_random && getrandom(&chosen, sizeof chosen, 0) != sizeof chosen)
        chosen = (uint32_t)getpid();
    return chosen;
}

/* As llama.cpp spells it: the bias's sign parts it from the id. */
static bool parse_bias(const char *text, nb_logit_bias *bias) {
    char *sign, *end;
    unsigned long long token = strtoull(text, &sign, 10);
    if (!isdigit((unsigned char)*text) || token > INT32_MAX || (*sign != '+' && *sign != '-'))
        return false;
    *bias = (nb_logit_bias){(int32_t)token, strtof(sign, &end)};
    return !*end && bias->bias < INFINITY;
}

static outcome read_biases(text_list texts, nb_generate_options *sampling) {
    if (!texts.count)
        return DONE;
    nb_logit_bias *biases = allocated(calloc(texts.count, sizeof *biases));
    sampling->logit_biases = biases;
    sampling->logit_bias_count = texts.count;
    for (size_t i = 0; i < texts.count; i++)
        if (!parse_bias(texts.items[i], &biases[i]))
            return wrong_usage("--logit-bias takes a token's id and a bias, as 42+1.5 or 42-inf, not '%s'",
                               texts.items[i]);
    return DONE;
}

static bool read_schema(const char *given, nb_text *schema) {
    bool is_inline = given[strspn(given, " \t\r\n")] == '{' && access(given, F_OK) != 0;
    if (is_inline) {
        *schema = text_of(format_text("%s", given));
    } else {
        FILE *file = fopen(given, "rb");
        if (!file)
            return fail("cannot open the schema %s: %s", given, strerror(errno));
        char *text;
        bool is_read = read_stream(file, given, MAX_SCHEMA_MIB, &text, &schema->length);
        schema->data = text;
        fclose(file);
        if (!is_read)
            return false;
    }
    yyjson_doc *document; /* the library reads it again, and judges what it says */
    bool is_json = read_json_text(*schema, is_inline ? "the schema" : given, &document);
    yyjson_doc_free(document);
    return is_json;
}

outcome read_sampling_flags(const sampling_flags *flags, bool is_chat, nb_generate_options *sampling) {
    *sampling = (nb_generate_options){.size = sizeof *sampling,
                                      .top_k = 40,
                                      .top_p = 0.95F,
                                      .min_p = 0.05F,
                                      .seed = choose_seed(flags, is_chat),
                                      .stop = flags->stops.items,
                                      .stop_count = flags->stops.count};
    if (was_given(&flags->max_tokens) && flags->max_tokens == 0)
        return wrong_usage("-n takes 1 or more, or -1 for no limit");
    for (size_t i = 0; i < flags->stops.count; i++)
        if (!*flags->stops.items[i])
            return wrong_usage("--stop takes a text that is not empty");
    if (flags->json_schema && flags->regex)
        return wrong_usage("give --json-schema or --regex, not both");
    if (flags->regex && !*flags->regex)
        return wrong_usage("--regex takes a pattern that is not empty");
    if (read_biases(flags->biases, sampling) != DONE)
        return WRONG_USAGE;
    if (flags->regex)
        sampling->regex = text_of(flags->regex);
    if (flags->reasoning_budget > 0)
        sampling->reasoning_budget = (uint32_t)flags->reasoning_budget;
    return !flags->json_schema || read_schema(flags->json_schema, &sampling->json_schema) ? DONE : FAILED;
}

bool settle_sampling(const sampling_flags *flags, const nb_model *model, nb_generate_options *sampling) {
    if (!check(nb_model_get_sampling(model, sampling)))
        return false;
    const nb_generate_options *asked = &flags->asked;
    if (was_given(&asked->temperature))
        sampling->temperature = asked->temperature;
    if (was_given(&asked->top_k))
        sampling->top_k = asked->top_k;
    if (was_given(&asked->top_p))
        sampling->top_p = nb_given_top_p(asked->top_p);
    if (was_given(&asked->min_p))
        sampling->min_p = asked->min_p;
    if (was_given(&asked->repeat_penalty))
        sampling->repeat_penalty = asked->repeat_penalty;
    if (was_given(&asked->presence_penalty))
        sampling->presence_penalty = asked->presence_penalty;
    if (was_given(&asked->frequency_penalty))
        sampling->frequency_penalty = asked->frequency_penalty;
    if (was_given(&flags->max_tokens))
        sampling->max_tokens = flags->max_tokens < 0 ? UINT32_MAX : (uint32_t)flags->max_tokens;
    return true;
}

void free_sampling(nb_generate_options *sampling) {
    free((void *)sampling->logit_biases);
    free((void *)sampling->json_schema.data);
}
