/* Walks through the texts that a grammar matches, for the targets that build one. */
#ifndef NB_FUZZ_WALK_H
#define NB_FUZZ_WALK_H

#include "grammar/matcher.h"
#include "support.h"
#include "text/unicode.h"

enum { MAX_STEPS = 64 };

/* Takes the first byte from `byte` on that is allowed. NB_ERROR_ARGUMENT if none is. */
static nb_status take_any(nb_matcher *matcher, uint8_t *byte) {
    nb_status status = NB_ERROR_ARGUMENT;
    for (int tries = 0; tries < 256 && status == NB_ERROR_ARGUMENT; tries++) {
        *byte += tries > 0;
        status = nb_matcher_take_bytes(matcher, (nb_text){(const char *)byte, 1});
    }
    return status;
}

/* `is_sound` must hold for each whole match on the way. */
static void walk_grammar(nb_matcher *matcher, nb_text steering, bool (*is_sound)(nb_text)) {
    uint8_t text[MAX_STEPS];
    for (size_t i = 0; i < steering.length && i < MAX_STEPS; i++) {
        bool may_end = nb_matcher_may_end(matcher);
        expect(!may_end || is_sound((nb_text){(const char *)text, i}), "a sound match");
        text[i] = (uint8_t)steering.data[i];
        nb_status status = take_any(matcher, &text[i]);
        expect(may_end || status != NB_ERROR_ARGUMENT, "no dead end");
        if (!succeeded(status))
            return;
    }
}

static bool is_text(nb_text text) {
    return nb_utf8_check(text) == NB_OK;
}

#endif
