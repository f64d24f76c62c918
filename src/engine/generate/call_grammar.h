/* The grammar of a reply's calls: its format around the schemas of its tools. */
#ifndef NB_ENGINE_GENERATE_CALL_GRAMMAR_H
#define NB_ENGINE_GENERATE_CALL_GRAMMAR_H

#include "grammar/grammar.h"
#include "text/calls/spec.h"

/* `tools` are those of the spec, which learns the types of their parameters here, in `arena`. The rule goes
 * from the first call's marker to the end of the last call. */
nb_status nb_rule_calls(nb_grammar *grammar, nb_call_spec *spec, const nb_tool *tools, bool single_call,
                        nb_arena *arena, nb_rule *rule);

#endif
