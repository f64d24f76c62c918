#include "engine/prompt.h"

#include "base/error.h"
#include "base/numbers.h"
#include "engine/session.h"

nb_status nb_prompt_write(const nb_prompt *prompt, nb_prompt_text *text) {
    nb_prompt given;
    NB_TRY(nb_read_sized(&given, sizeof given, prompt, "prompt"));
    NB_REQUIRE(!!given.messages + !!given.text.data + !!given.ids == 1,
               "a prompt has exactly one of messages, text and ids");
    NB_REQUIRE(given.messages || given.thinking == NB_THINKING_DEFAULT,
               "thinking is set through the chat template, so it needs a prompt of messages");
    text->form = given.messages ? NB_PROMPT_CHAT : given.ids ? NB_PROMPT_IDS : NB_PROMPT_RAW;
    if (given.messages)
        return nb_render_chat(text->tokenizer, given.messages, given.message_count, given.thinking,
                              &text->marked);
    if (given.ids)
        return nb_buffer_append(&text->ids, given.ids, nb_size_mul(given.id_count, sizeof *given.ids));
    return nb_marked_text_append(&text->marked, given.text, false);
}

nb_status nb_prompt_render(const nb_session *session, const nb_prompt *prompt, nb_prompt_text *text) {
    NB_TRY(nb_model_get_tokenizer(nb_session_model(session), &text->tokenizer));
    text->context = nb_session_settings(session)->context;
    return nb_prompt_write(prompt, text);
}

nb_status nb_prompt_encode(nb_prompt_text *text) {
    if (text->form == NB_PROMPT_IDS)
        return NB_OK;
    text->ids.length = 0;
    return nb_encode_within(text->tokenizer, &text->marked, true, text->context, &text->ids);
}

void nb_prompt_text_free(nb_prompt_text *text) {
    nb_marked_text_free(&text->marked);
    nb_buffer_free(&text->ids);
}

nb_status nb_check_fit(const nb_session *session, size_t prompt_tokens, size_t choice_tokens) {
    uint32_t context = nb_session_settings(session)->context;
    NB_REQUIRE(prompt_tokens > 0, "the prompt is empty");
    if (prompt_tokens > context)
        return NB_FAIL(NB_ERROR_CONTEXT, "the prompt has %zu tokens, but the context is %u", prompt_tokens,
                       context);
    if (prompt_tokens + choice_tokens > context)
        return NB_FAIL(NB_ERROR_CONTEXT,
                       "the prompt and the longest choice need %zu tokens, but the context is %u",
                       prompt_tokens + choice_tokens, context);
    return NB_OK;
}

nb_status nb_read_prompt(nb_session *session, const nb_buffer *ids, nb_batch batch) {
    size_t count = nb_id_count(ids);
    NB_TRY(nb_check_fit(session, count, 0));
    size_t kept = nb_session_common_prefix(session, 0, nb_ids(ids), count - 1);
    NB_TRY(nb_session_truncate(session, 0, kept));
    nb_input input = {.tokens = nb_ids(ids) + kept, .count = count - kept, .outputs = 1};
    batch.inputs = &input;
    batch.input_count = 1;
    return nb_session_run(session, &batch);
}
