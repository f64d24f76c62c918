#include "text/jinja/evaluate.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

typedef enum flow { GO_ON, BREAK, CONTINUE } flow;

/* A loop's filter runs only as far as needed, since it may read what the body sets. */
typedef struct jinja_loop {
    const jinja_node *node;
    jinja_scope *filter_scope;
    jinja_value items;   /* those known to pass the filter */
    jinja_value waiting; /* those not yet tried */
    jinja_vector passed;
    size_t index;
} jinja_loop;

static flow execute(jinja_run *run, jinja_scope *scope, const jinja_node *statements);

static void assign(jinja_run *run, jinja_scope *scope, const jinja_node *target, jinja_value value) {
    if (target->kind == JINJA_NODE_NAME) {
        jinja_store(run, &scope->pairs, target->value, value);
        return;
    }
    if (target->kind == JINJA_NODE_ATTRIBUTE) {
        jinja_value owner = jinja_expect(run, jinja_evaluate(run, scope, target->left), JINJA_NAMESPACE);
        jinja_store(run, owner.pairs, target->value, value);
        return;
    }
    jinja_value list = jinja_iterate(run, value);
    size_t count = 0;
    jinja_descend(run);
    for (const jinja_node *part = target->items; part; part = part->next, count++)
        if (count < list.count)
            assign(run, scope, part, list.items[count]);
    jinja_ascend(run);
    jinja_spend(run, count);
    if (count != list.count)
        JINJA_FAIL(run, "cannot unpack %zu values into %zu", list.count, count);
}

static bool has_item(jinja_run *run, jinja_loop *loop, size_t index) {
    while (loop->items.count <= index && loop->waiting.count) {
        jinja_spend(run, 1);
        jinja_value item = loop->waiting.items[0];
        loop->waiting = jinja_part(loop->waiting, 1, loop->waiting.count);
        assign(run, loop->filter_scope, loop->node->left, item);
        if (jinja_truth(jinja_evaluate(run, loop->filter_scope, loop->node->test)))
            jinja_push(run, &loop->passed, item);
        loop->items = jinja_finish(JINJA_LIST, loop->passed);
    }
    return index < loop->items.count;
}

static int64_t loop_length(jinja_run *run, jinja_loop *loop) {
    has_item(run, loop, SIZE_MAX);
    return (int64_t)loop->items.count;
}

jinja_value jinja_loop_attribute(jinja_run *run, jinja_loop *loop, jinja_value name) {
    size_t index = loop->index;
    if (jinja_spells(name, "index") || jinja_spells(name, "index0"))
        return jinja_integer((int64_t)index + jinja_spells(name, "index"));
    if (jinja_spells(name, "first"))
        return jinja_boolean(index == 0);
    if (jinja_spells(name, "last"))
        return jinja_boolean(!has_item(run, loop, index + 1));
    if (jinja_spells(name, "length"))
        return jinja_integer(loop_length(run, loop));
    if (jinja_spells(name, "revindex") || jinja_spells(name, "revindex0"))
        return jinja_integer(loop_length(run, loop) - (int64_t)index - jinja_spells(name, "revindex0"));
    if (jinja_spells(name, "depth") || jinja_spells(name, "depth0"))
        return jinja_integer(jinja_spells(name, "depth"));
    if (jinja_spells(name, "previtem") && index > 0)
        return loop->items.items[index - 1];
    if (jinja_spells(name, "nextitem") && has_item(run, loop, index + 1))
        return loop->items.items[index + 1];
    return jinja_undefined(name);
}

static flow execute_for(jinja_run *run, jinja_scope *outer, const jinja_node *node) {
    jinja_loop *loop = jinja_allocate(run, 1, sizeof *loop);
    *loop = (jinja_loop){.node = node, .filter_scope = jinja_new_scope(run, outer)};
    *(node->test ? &loop->waiting : &loop->items) =
        jinja_iterate(run, jinja_evaluate(run, outer, node->right));
    jinja_scope *scope = jinja_new_scope(run, outer);
    bool completed = false; /* jinja2 runs `else` unless some turn reached the end of the body */
    for (flow next = GO_ON; next != BREAK && has_item(run, loop, loop->index); loop->index++) {
        jinja_store(run, &scope->pairs, JINJA_WORD("loop"), JINJA_VALUE(JINJA_LOOP, .loop = loop));
        assign(run, scope, node->left, loop->items.items[loop->index]);
        next = execute(run, scope, node->items);
        completed = completed || next == GO_ON;
        scope->pairs.count = 0;
    }
    loop->index -= loop->index > 0; /* a namespace may have kept the loop */
    return completed ? GO_ON : execute(run, scope, node->otherwise);
}

static flow execute_statement(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    switch (node->kind) {
    case JINJA_NODE_OUTPUT:
        jinja_put(run, run->output, jinja_string(run, jinja_evaluate(run, scope, node->left)));
        break;
    case JINJA_NODE_SET: assign(run, scope, node->left, jinja_evaluate(run, scope, node->right)); break;
    case JINJA_NODE_MACRO:
        jinja_store(run, &scope->pairs, node->value, JINJA_VALUE(JINJA_MACRO, .macro = node, .scope = scope));
        break;
    case JINJA_NODE_IF:
        while (node && node->test && !jinja_truth(jinja_evaluate(run, scope, node->test)))
            node = node->right;
        return node ? execute(run, scope, node->items) : GO_ON;
    case JINJA_NODE_FOR: return execute_for(run, scope, node);
    default: return node->kind == JINJA_NODE_BREAK ? BREAK : CONTINUE;
    }
    return GO_ON;
}

static flow execute(jinja_run *run, jinja_scope *scope, const jinja_node *statements) {
    flow next = GO_ON;
    jinja_descend(run);
    for (; statements && next == GO_ON; statements = statements->next) {
        jinja_spend(run, 1);
        next = execute_statement(run, scope, statements);
    }
    jinja_ascend(run);
    return next;
}

jinja_value jinja_capture(jinja_run *run, jinja_scope *scope, const jinja_node *statements) {
    jinja_vector *outer = run->output;
    jinja_vector *output = run->output = jinja_allocate(run, 1, sizeof *output);
    execute(run, scope, statements);
    run->output = outer;
    return jinja_finish(JINJA_STRING, *output);
}
