#include "engine/score/suffix.h"

#include "base/error.h"
#include "base/numbers.h"

enum { END_BYTES = 128, SETTLED_TOKENS = 8 };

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

static nb_status join(nb_suffix_encoder *encoder, nb_window *with, const nb_marked_text *more, size_t start,
                      size_t *changed, nb_tokens *added) {
    if (!with->length && !with->whole)
        NB_TRY(open_window(encoder->prompt, with == &encoder->all ? SIZE_MAX : END_BYTES, with));
    nb_marked_text_cut(&with->marked, with->length);
    NB_TRY(nb_marked_text_copy(&with->marked, more, start, more->text.length));
    encoder->joined.length = 0;
    NB_TRY(nb_buffer_reserve(&encoder->joined, 0));
    bool add_bos = with->whole && encoder->prompt->form != NB_PROMPT_IDS;
    NB_TRY(nb_encode_within(encoder->prompt->tokenizer, &with->marked, add_bos, encoder->prompt->context,
                            &encoder->joined));
    size_t kept = nb_common_tokens(nb_tokens_of(&with->ids), nb_tokens_of(&encoder->joined));
    *changed = nb_id_count(&with->ids) - kept;
    *added = (nb_tokens){nb_ids(&encoder->joined) + kept, nb_id_count(&encoder->joined) - kept};
    return NB_OK;
}

/* More text changes only the last few tokens of the prompt, so the prompt's end nearly always does. It is
 * trusted when a run of tokens that neither the cut nor the new text has changed lies between the two. */
nb_status nb_suffix_encode(nb_suffix_encoder *encoder, const nb_marked_text *more, size_t start,
                           size_t *changed, nb_tokens *added) {
    NB_TRY(join(encoder, &encoder->end, more, start, changed, added));
    if (encoder->end.whole || *changed + SETTLED_TOKENS <= encoder->end.agreed)
        return NB_OK;
    return join(encoder, &encoder->all, more, start, changed, added);
}

static void close_window(nb_window *opened) {
    nb_marked_text_free(&opened->marked);
    nb_buffer_free(&opened->ids);
}

void nb_suffix_encoder_free(nb_suffix_encoder *encoder) {
    close_window(&encoder->end);
    close_window(&encoder->all);
    nb_buffer_free(&encoder->joined);
}
