#include "text/chat/preambles.h"

#include "base/error.h"
#include "text/unicode.h"

#define HARMONY_CALL "<|start|>assistant to="
#define LLAMA_HEADER "<|start_header_id|>assistant<|end_header_id|>\n\n"

/* How a preamble is written, and the template's text that it goes before. */
typedef struct placing {
    const char *start, *end;
    nb_text landmark;
} placing;

static placing placing_of(const nb_call_format *format) {
    switch (format->kind) {
    case NB_CALLS_HARMONY:
        return (placing){"<|start|>assistant<|channel|>commentary<|message|>", "<|end|>",
                         nb_text_of(HARMONY_CALL)};
    case NB_CALLS_LLAMA3: /* its call is all of a turn */
        return (placing){LLAMA_HEADER, "<|eot_id|>", nb_text_of(LLAMA_HEADER "{\"name\": \"")};
    default: return (placing){"", format->gap, nb_text_of(format->marker)};
    }
}

static bool detach(nb_turn *turn) {
    if (!turn->call_count || !turn->content.length)
        return false;
    turn->preamble = turn->content;
    turn->content = (nb_text){0};
    return true;
}

bool nb_detach_preambles(nb_chat *chat) {
    bool any = false;
    for (size_t i = 0; i < chat->count; i++)
        any |= detach(&chat->turns[i]);
    return any;
}

/* Harmony's template shows such content as reasoning: not beside other reasoning, nor before an answer. */
static void detach_harmonys(nb_chat *chat) {
    bool is_answered = false;
    for (size_t i = chat->count; i--;) {
        nb_turn *turn = &chat->turns[i];
        if (is_answered || turn->reasoning.length)
            detach(turn);
        is_answered |= nb_turn_is(turn, "assistant") && !turn->call_count;
    }
}

void nb_detach_usual_preambles(nb_chat *chat) {
    switch (chat->format->kind) {
    case NB_CALLS_HARMONY: detach_harmonys(chat); break;
    case NB_CALLS_LLAMA3:
    case NB_CALLS_GEMMA4:
    case NB_CALLS_MISTRAL_LIST:
    case NB_CALLS_MISTRAL_IDS: nb_detach_preambles(chat); break;
    default: break;
    }
}

/* A list of calls has one landmark. */
static size_t landmarks_in(const nb_chat *chat, const nb_turn *turn) {
    return turn->call_count && chat->format->open[0] ? 1 : turn->call_count;
}

static size_t skip_landmarks(const nb_marked_text *rendered, nb_text landmark, size_t at, size_t count) {
    for (at = nb_marked_find_own(rendered, landmark, at); count; count--)
        at = nb_marked_find_own(rendered, landmark, at + 1);
    return at;
}

static nb_status append_preamble(nb_marked_text *marked, placing how, nb_text preamble) {
    NB_TRY(nb_marked_text_append(marked, nb_text_of(how.start), NB_MARK_NONE));
    NB_TRY(nb_marked_text_append(marked, nb_text_part(preamble, 1, preamble.length), NB_MARK_MESSAGE));
    return nb_marked_text_append(marked, nb_text_of(how.end), NB_MARK_NONE);
}

/* Landmarks beyond those of the calls are examples in the template's instructions, which come first. */
nb_status nb_copy_with_preambles(const nb_chat *chat, const nb_marked_text *rendered,
                                 nb_marked_text *marked) {
    size_t length = rendered->text.length, expected = 0, found = 0;
    bool has_preamble = false;
    for (size_t i = 0; i < chat->count; i++) {
        expected += landmarks_in(chat, &chat->turns[i]);
        has_preamble |= chat->turns[i].preamble.length > 0;
    }
    if (!has_preamble)
        return nb_marked_text_copy(marked, rendered, 0, length);
    placing how = placing_of(chat->format);
    for (size_t at = 0; (at = nb_marked_find_own(rendered, how.landmark, at)) < length; at++)
        found++;
    NB_REQUIRE(found >= expected,
               "the chat template would leave out the text beside tool calls; give that text "
               "as a message of its own");
    size_t copied = 0, at = skip_landmarks(rendered, how.landmark, 0, found - expected);
    for (const nb_turn *turn = chat->turns; turn < chat->turns + chat->count; turn++) {
        if (turn->preamble.length) {
            NB_TRY(nb_marked_text_copy(marked, rendered, copied, at));
            NB_TRY(append_preamble(marked, how, turn->preamble));
            copied = at;
        }
        at = skip_landmarks(rendered, how.landmark, at, landmarks_in(chat, turn));
    }
    return nb_marked_text_copy(marked, rendered, copied, length);
}
