#include "text/jinja/evaluate.h"

#include "text/jinja/builtins.h"
#include "text/jinja/strings.h"

jinja_scope *jinja_new_scope(jinja_run *run, jinja_scope *outer) {
    jinja_scope *scope = jinja_allocate(run, 1, sizeof *scope);
    scope->outer = outer;
    return scope;
}

static jinja_value look_up(jinja_run *run, const jinja_scope *scope, jinja_value name) {
    for (; scope; scope = scope->outer) {
        jinja_spend(run, 1);
        const jinja_value *found = jinja_find(run, &scope->pairs, name);
        if (found)
            return *found;
    }
    const jinja_builtin *function = jinja_find_builtin(jinja_functions, name);
    return function ? JINJA_VALUE(JINJA_FUNCTION, .function = function) : jinja_undefined(name);
}

static jinja_arguments evaluate_items(jinja_run *run, jinja_scope *scope, const jinja_node *item) {
    jinja_vector positional = {0};
    jinja_vector keywords = {0};
    for (; item; item = item->next) {
        if (item->kind == JINJA_NODE_KEYWORD)
            jinja_store(run, &keywords, item->value, jinja_evaluate(run, scope, item->left));
        else
            jinja_push(run, &positional, jinja_evaluate(run, scope, item));
    }
    return (jinja_arguments){jinja_finish(JINJA_LIST, positional), keywords};
}

static jinja_value evaluate_container(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    jinja_value list = evaluate_items(run, scope, node->items).positional;
    if (node->kind != JINJA_NODE_DICT) {
        list.kind = node->kind == JINJA_NODE_LIST ? JINJA_LIST : JINJA_TUPLE;
        return list;
    }
    jinja_value dict = jinja_new_dict(run, JINJA_DICT);
    for (size_t i = 0; i + 1 < list.count; i += 2)
        jinja_store(run, dict.pairs, list.items[i], list.items[i + 1]);
    return dict;
}

static jinja_value call_macro(jinja_run *run, jinja_value macro, const jinja_arguments *arguments) {
    jinja_scope *scope = jinja_new_scope(run, macro.scope);
    size_t positional = 0;
    size_t keywords = 0;
    for (const jinja_node *parameter = macro.macro->items; parameter; parameter = parameter->next) {
        const jinja_value *given;
        if (positional < arguments->positional.count) {
            given = &arguments->positional.items[positional++];
        } else {
            given = jinja_find(run, &arguments->keywords, parameter->value);
            keywords += given != NULL;
        }
        jinja_value value = jinja_undefined(parameter->value);
        if (given)
            value = *given;
        else if (parameter->left)
            value = jinja_evaluate(run, scope, parameter->left);
        jinja_store(run, &scope->pairs, parameter->value, value);
    }
    if (positional < arguments->positional.count || keywords < arguments->keywords.count)
        JINJA_REFUSE(run, "passing '%s' arguments that it does not name (varargs, kwargs)",
                     jinja_utf8(run, macro.macro->value).data);
    return jinja_evaluate(run, scope, macro.macro->left);
}

static jinja_value evaluate_call(jinja_run *run, jinja_scope *scope, const jinja_node *node,
                                 jinja_value left) {
    jinja_arguments arguments = evaluate_items(run, scope, node->items);
    run->line = node->line;
    if (node->kind == JINJA_NODE_FILTER)
        return jinja_apply_filter(run, node->value, left, &arguments);
    if (node->kind == JINJA_NODE_TEST)
        return jinja_boolean(jinja_apply_test(run, node->value, left, &arguments));
    if (left.kind == JINJA_MACRO)
        return call_macro(run, left, &arguments);
    if (left.kind != JINJA_FUNCTION)
        jinja_reject(run, left, "cannot be called");
    return jinja_call_builtin(run, left.function, left.self ? *left.self : JINJA_VALUE(JINJA_NONE),
                              &arguments);
}

static jinja_value evaluate_chain(jinja_run *run, jinja_scope *scope, const jinja_node *link,
                                  jinja_value left) {
    for (; link; link = link->next) {
        jinja_value right = jinja_evaluate(run, scope, link->right);
        if (!jinja_truth(jinja_operate(run, link->operation, left, right)))
            return jinja_boolean(false);
        left = right;
    }
    return jinja_boolean(true);
}

/* For the nodes that start with their left operand. */
static jinja_value evaluate_rest(jinja_run *run, jinja_scope *scope, const jinja_node *node,
                                 jinja_value left) {
    switch (node->kind) {
    case JINJA_NODE_ATTRIBUTE: return jinja_attribute(run, left, node->value);
    case JINJA_NODE_ITEM: return jinja_item(run, left, jinja_evaluate(run, scope, node->right));
    case JINJA_NODE_SLICE: return jinja_slice(run, left, jinja_evaluate(run, scope, node->right).items);
    case JINJA_NODE_NOT: return jinja_boolean(!jinja_truth(left));
    case JINJA_NODE_AND: return jinja_truth(left) ? jinja_evaluate(run, scope, node->right) : left;
    case JINJA_NODE_OR: return jinja_truth(left) ? left : jinja_evaluate(run, scope, node->right);
    case JINJA_NODE_BINARY:
        return jinja_operate(run, node->operation, left, jinja_evaluate(run, scope, node->right));
    case JINJA_NODE_CHAIN: return evaluate_chain(run, scope, node->items, left);
    default: return evaluate_call(run, scope, node, left);
    }
}

static jinja_value evaluate_node(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    switch (node->kind) {
    case JINJA_NODE_CONSTANT: return node->value;
    case JINJA_NODE_NAME: return look_up(run, scope, node->value);
    case JINJA_NODE_LIST:
    case JINJA_NODE_TUPLE:
    case JINJA_NODE_DICT: return evaluate_container(run, scope, node);
    case JINJA_NODE_CAPTURE: return jinja_capture(run, jinja_new_scope(run, scope), node->items);
    case JINJA_NODE_CHOICE:
        node = jinja_truth(jinja_evaluate(run, scope, node->test)) ? node->left : node->right;
        return node ? jinja_evaluate(run, scope, node) : JINJA_VALUE(JINJA_UNDEFINED);
    default: return evaluate_rest(run, scope, node, jinja_evaluate(run, scope, node->left));
    }
}

jinja_value jinja_evaluate(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    run->line = node->line;
    jinja_descend(run);
    jinja_value value = evaluate_node(run, scope, node);
    jinja_ascend(run);
    return value;
}
