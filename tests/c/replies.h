/* Runs a reply through its constraint and its decoder with no model, for probe_text. A request has the keys
 * of nb_generate_options, and:
 *
 *   "say": ids     the reply's first tokens. It ends before one that the mask refuses, with "refused" set
 *   "walk": true   then tokens are forced, or drawn from the mask
 *   "closer": ids  which the walk tries now and then, as chance would never spell them
 *
 * The answer has "pieces", and "ids" for the first few calls. */
#ifndef NB_TESTS_REPLIES_H
#define NB_TESTS_REPLIES_H

#include "json/read.h"

nb_status run_reply(const nb_tokenizer *tokenizer, const nb_prompt *prompt, yyjson_val *request,
                    yyjson_mut_doc *answer);

#endif
