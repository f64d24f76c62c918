/* Walks the tree: expressions in evaluate.c, statements in execute.c. */
#ifndef NB_TEXT_JINJA_EVALUATE_H
#define NB_TEXT_JINJA_EVALUATE_H

#include "text/jinja/syntax.h"

/* A loop's turn, a macro's call and a captured block each have their own. They are in the arena, as a
 * macro may outlive the block that defined it. */
typedef struct jinja_scope {
    jinja_vector pairs;
    struct jinja_scope *outer;
} jinja_scope;

jinja_scope *jinja_new_scope(jinja_run *run, jinja_scope *outer);
jinja_value jinja_evaluate(jinja_run *run, jinja_scope *scope, const jinja_node *node);
/* Runs statements and returns their output. */
jinja_value jinja_capture(jinja_run *run, jinja_scope *scope, const jinja_node *statements);
jinja_value jinja_loop_attribute(jinja_run *run, struct jinja_loop *loop, jinja_value name);

#endif
