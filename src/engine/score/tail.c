#include "engine/score/tail.h"

#include "base/error.h"
#include "base/numbers.h"

enum { TAIL_BYTES = 128, SETTLED_TOKENS = 8 };

static nb_status open_window(const nb_prompt_text *prompt, size_t bytes, nb_window *opened) {
    const nb_marked_text *marked = &prompt->marked;
    size_t start = marked->text.length - NB_MIN(bytes, marked->text.length);
    while (start > 0 && (marked->text.data[start] & 0xc0) == 0x80)
        start--;
    opened->length = marked->text.length - start;
    opened->whole = start == 0;
    if (prompt->form == NB_PROMPT_IDS)
        return NB_OK;
    NB_TRY(nb_marked_text_copy(&opened->marked, marked, start, marked->text.length));
    NB_TRY(nb_encode(prompt->tokenizer, &opened->marked, opened->whole, &opened->ids));
    size_t own = nb_id_count(&opened->ids), all = nb_id_count(&prompt->ids);
    while (opened->agreed < NB_MIN(own, all) &&
           nb_ids(&opened->ids)[own - 1 - opened->agreed] == nb_ids(&prompt->ids)[all - 1 - opened->agreed])
        opened->agreed++;
    return NB_OK;
}

static nb_status join(nb_tail *tail, nb_window *with, const nb_marked_text *more, size_t start,
                      size_t *changed, nb_tokens *added) {
    if (!with->length && !with->whole)
        NB_TRY(open_window(tail->prompt, with == &tail->all ? SIZE_MAX : TAIL_BYTES, with));
    nb_marked_text_cut(&with->marked, with->length);
    NB_TRY(nb_marked_text_copy(&with->marked, more, start, more->text.length));
    tail->joint.length = 0;
    NB_TRY(nb_buffer_reserve(&tail->joint, 0));
    bool add_bos = with->whole && tail->prompt->form != NB_PROMPT_IDS;
    NB_TRY(nb_encode_within(tail->prompt->tokenizer, &with->marked, add_bos, tail->prompt->context,
                            &tail->joint));
    size_t kept = nb_common_tokens(nb_tokens_of(&with->ids), nb_tokens_of(&tail->joint));
    *changed = nb_id_count(&with->ids) - kept;
    *added = (nb_tokens){nb_ids(&tail->joint) + kept, nb_id_count(&tail->joint) - kept};
    return NB_OK;
}

/* More text changes only the last few tokens of the prompt, so the prompt's end nearly always does. It is
 * trusted when a run of tokens that neither the cut nor the new text has changed lies between the two. */
nb_status nb_tail_join(nb_tail *tail, const nb_marked_text *more, size_t start, size_t *changed,
                       nb_tokens *added) {
    NB_TRY(join(tail, &tail->end, more, start, changed, added));
    if (tail->end.whole || *changed + SETTLED_TOKENS <= tail->end.agreed)
        return NB_OK;
    return join(tail, &tail->all, more, start, changed, added);
}

static void close_window(nb_window *opened) {
    nb_marked_text_free(&opened->marked);
    nb_buffer_free(&opened->ids);
}

void nb_tail_free(nb_tail *tail) {
    close_window(&tail->end);
    close_window(&tail->all);
    nb_buffer_free(&tail->joint);
}
