#include "conversation.h"

#include <stdlib.h>

void add_message(conversation *talk, const char *role, nb_text content) {
    char *copy = allocated(malloc(content.length + 1));
    memcpy(copy, content.data, content.length);
    talk->messages = allocated(reallocarray(talk->messages, talk->count + 1, sizeof *talk->messages));
    talk->messages[talk->count++] = (nb_message){.role = role, .content = {copy, content.length}};
}

void keep_messages(conversation *talk, size_t count) {
    while (talk->count > count)
        free((char *)talk->messages[--talk->count].content.data);
    if (talk->first_seen > count)
        talk->first_seen = count;
}

void free_conversation(conversation *talk) {
    keep_messages(talk, 0);
    free(talk->messages);
    free(talk->system.data);
    free(talk->attached.data);
}

nb_prompt conversation_prompt(const conversation *talk, size_t first) {
    nb_message *messages = allocated(calloc(talk->count - first + 1, sizeof *messages));
    size_t count = 0;
    if (talk->system.length)
        messages[count++] = (nb_message){.role = "system", .content = text_in(&talk->system)};
    for (size_t i = first; i < talk->count; i++)
        messages[count++] = talk->messages[i];
    return chat_prompt(talk->settings->flags, messages, count);
}

/* ---- Fitting the context ---- */

static size_t context_of(const conversation *talk) {
    return nb_model_get_plan(talk->settings->model)->session.context;
}

static nb_status count_tokens(const conversation *talk, size_t first, size_t *tokens) {
    const nb_tokenizer *tokenizer;
    nb_prompt prompt = conversation_prompt(talk, first);
    int32_t *ids = NULL;
    nb_status status = nb_model_get_tokenizer(talk->settings->model, &tokenizer);
    if (status == NB_OK)
        status = nb_tokenize_prompt(tokenizer, &prompt, &ids, tokens);
    nb_free(ids);
    free((void *)prompt.messages);
    return status;
}

/* Any other failure will be reported when the prompt is run. */
static bool fits(const conversation *talk, size_t first, size_t max_tokens) {
    size_t tokens;
    nb_status status = count_tokens(talk, first, &tokens);
    return status == NB_OK ? tokens <= max_tokens : status != NB_ERROR_LIMIT;
}

static bool check_last_fits(const conversation *talk, const char *what) {
    size_t tokens = 0;
    if (!check(count_tokens(talk, talk->count - 1, &tokens)))
        return false;
    return tokens < context_of(talk) ||
           fail("%s is too long: with it the prompt has %zu tokens, and the context is %zu; shorten it, or "
                "start again with a larger -c",
                what, tokens, context_of(talk));
}

static bool starts_turn(const conversation *talk, size_t index) {
    return strcmp(talk->messages[index].role, "user") == 0;
}

/* The first turn that starts at `index` or later. */
static size_t next_turn(const conversation *talk, size_t index) {
    while (!starts_turn(talk, index))
        index++;
    return index;
}

static size_t earliest_turn_that_fits(const conversation *talk, size_t max_tokens) {
    size_t low = talk->first_seen, high = talk->count - 1;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (fits(talk, next_turn(talk, middle), max_tokens))
            high = middle;
        else
            low = middle + 1;
    }
    return next_turn(talk, low);
}

/* After a cut the whole prompt is read again. So it goes down to half of what may be used, and many turns
 * pass before the next. The latest answer stays if it can, as the new message is likely to be about it. */
bool find_first_seen(const conversation *talk, size_t *first) {
    size_t context = context_of(talk), max_reply = talk->settings->sampling->max_tokens;
    size_t reply_room = max_reply && max_reply < context / 4 ? max_reply : context / 4;
    size_t max_prompt = context - reply_room;
    *first = talk->first_seen;
    if (fits(talk, *first, max_prompt))
        return true;
    if (!check_last_fits(talk, "the message"))
        return false;
    *first = earliest_turn_that_fits(talk, max_prompt / 2);
    if (*first < talk->count - 1)
        return true;
    for (size_t previous = *first; previous-- > talk->first_seen;)
        if (starts_turn(talk, previous)) {
            *first = fits(talk, previous, max_prompt) ? previous : *first;
            break;
        }
    return true;
}

bool check_can_go_on(conversation *talk, const char *what) {
    size_t tokens;
    add_message(talk, "user", talk->attached.length ? text_in(&talk->attached) : text_of("?"));
    bool can = check_last_fits(talk, what) && check(count_tokens(talk, talk->first_seen, &tokens));
    keep_messages(talk, talk->count - 1);
    return can;
}
