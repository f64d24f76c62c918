#include "base/error.h"
#include "text/parts.h"

nb_status nb_render_chat(const nb_tokenizer *tokenizer, const nb_message *messages, size_t count,
                         nb_marked_text *marked) {
    (void)tokenizer, (void)messages, (void)count, (void)marked;
    return NB_FAIL(NB_ERROR_UNSUPPORTED, "chat templates are not supported yet; use raw text");
}
