#include "engine/score/spellings.h"

#include "base/error.h"
#include "text/unicode.h"

#include <utf8proc.h>

nb_status nb_respell(nb_text label, unsigned differences, nb_buffer *spelling) {
    spelling->length = 0;
    bool has_space = label.data[0] == ' ';
    nb_text word = nb_text_part(label, has_space, label.length);
    if (!word.length)
        return NB_OK;

    uint32_t code;
    size_t first_bytes = nb_utf8_read(word, 0, &code);
    int32_t first = (int32_t)code;
    if (differences & NB_OTHER_CASE) {
        int32_t lower = utf8proc_tolower(first);
        int32_t other = lower != first ? lower : utf8proc_totitle(first);
        if (other == first)
            return NB_OK;
        first = other;
    }

    bool gets_space = differences & NB_OTHER_SPACE ? !has_space : has_space;
    uint8_t letter[4];
    NB_TRY(nb_buffer_append(spelling, " ", gets_space));
    NB_TRY(nb_buffer_append(spelling, letter, (size_t)utf8proc_encode_char(first, letter)));
    return nb_buffer_append(spelling, word.data + first_bytes, word.length - first_bytes);
}
