#include "common/prompt.h"

#include <stdlib.h>

static prompt_flags flags;
static bool exact;

static const option options[] = {
    PROMPT_OPTIONS(flags),
    {"--exact", OPTION_SWITCH, &exact, "also show each logprob, and the choices' total mass"},
    {0},
};

static bool print_scores(const nb_choices *choices, const nb_score *scores) {
    if (common.json) {
        yyjson_mut_doc *json = new_json();
        yyjson_mut_doc_set_root(json, json_of_scores(json, choices, scores));
        return print_json(json);
    }
    for (size_t i = 0; i < choices->count; i++) {
        printf("%.4f  ", scores[i].probability);
        if (exact)
            printf("%9.4f  ", scores[i].logprob);
        puts(choices->texts[i].data);
    }
    if (exact)
        printf("mass %.4g\n", mass_of(scores, choices->count));
    return flush_output();
}

static outcome choose(char **arguments, size_t count) {
    if (check_prompt_flags(&flags) != DONE)
        return WRONG_USAGE;
    nb_text *texts = allocated(calloc(count, sizeof *texts));
    for (size_t i = 2; i < count; i++)
        texts[i - 2] = text_of(arguments[i]);
    nb_choices choices = {.size = sizeof choices, .exact = exact, .texts = texts, .count = count - 2};
    if (check_choices("choice", texts, choices.count) != DONE) {
        free(texts);
        return WRONG_USAGE;
    }
    nb_message messages[2];
    nb_prompt prompt = make_prompt(&flags, text_of(arguments[1]), messages);
    nb_session_options settings = session_options();
    nb_model *model = NULL;
    nb_session *session = NULL;
    nb_score *scores = NULL;
    bool done = open_model(arguments[0], model_options(&settings, NB_USE_SESSION), &model) &&
                check(nb_session_create(model, &settings, &session)) &&
                check(nb_choose(session, &prompt, &choices, &scores)) && print_scores(&choices, scores);
    nb_free(scores);
    nb_session_free(session);
    nb_model_close(model);
    free(texts);
    return done ? DONE : FAILED;
}

const command choose_command = {
    .name = "choose",
    .arguments = "MODEL PROMPT CHOICE...",
    .min_arguments = 3,
    .max_arguments = SIZE_MAX,
    .summary = "Give each choice's probability as the answer to a prompt",
    .example =
        "nibble choose HuggingFaceTB/SmolLM2-135M-Instruct --raw 'The sky is' ' blue' ' green' ' loud'",
    .options = options,
    .runs_model = true,
    .run = choose,
};
