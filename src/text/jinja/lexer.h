#ifndef NB_TEXT_JINJA_LEXER_H
#define NB_TEXT_JINJA_LEXER_H

#include "text/jinja/value.h"

typedef enum jinja_token_kind {
    JINJA_TOKEN_END,
    JINJA_TOKEN_TEXT,
    JINJA_TOKEN_NAME,
    JINJA_TOKEN_CONSTANT,
    JINJA_TOKEN_SYMBOL, /* an operator, a bracket, or one of {{ }} {% %} */
} jinja_token_kind;

typedef struct jinja_token {
    jinja_token_kind kind;
    uint32_t line;
    jinja_value value;
} jinja_token;

/* All white space control is done here. The last token is JINJA_TOKEN_END. */
const jinja_token *jinja_lex(jinja_run *run, nb_text source);

#endif
