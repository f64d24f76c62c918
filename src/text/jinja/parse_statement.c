#include "text/jinja/strings.h"
#include "text/jinja/syntax.h"

static jinja_node *parse_statements(jinja_parser *in);

/* From the "%}" of one tag to the name of the tag that ends its body. */
static jinja_node *parse_body(jinja_parser *in, bool in_loop) {
    jinja_needs(in, "%}");
    bool outer = in->in_loop;
    in->in_loop = in_loop;
    jinja_descend(in->run);
    jinja_node *body = parse_statements(in);
    jinja_ascend(in->run);
    in->in_loop = outer;
    return body;
}

static void parse_capture(jinja_parser *in, jinja_node *capture, const char *closer) {
    capture->items = parse_body(in, false);
    jinja_needs(in, closer);
}

/* A body whose output goes through filters. The first has no bar if `filtered` is set. */
static jinja_node *parse_filtered_capture(jinja_parser *in, bool filtered, const char *closer) {
    jinja_node *capture = jinja_new_node(in, JINJA_NODE_CAPTURE, NULL);
    jinja_node *node = filtered ? jinja_parse_filter(in, capture) : capture;
    while (jinja_takes(in, "|"))
        node = jinja_parse_filter(in, node);
    parse_capture(in, capture, closer);
    return node;
}

/* What can be assigned to: a name, a namespace's attribute, or a tuple of them. */
static jinja_node *parse_target(jinja_parser *in) {
    if (jinja_takes(in, "(")) {
        jinja_descend(in->run);
        jinja_node *inner = jinja_parse_tuple(in, parse_target);
        jinja_ascend(in->run);
        jinja_needs(in, ")");
        return inner;
    }
    jinja_node *node = jinja_new_node(in, JINJA_NODE_NAME, NULL);
    node->value = jinja_parse_name(in);
    if (jinja_takes(in, ".")) {
        node = jinja_new_node(in, JINJA_NODE_ATTRIBUTE, node);
        node->value = jinja_parse_name(in);
    }
    return node;
}

static jinja_node *parse_if(jinja_parser *in) {
    jinja_node *first = NULL;
    jinja_node **end = &first;
    for (bool tested = true; tested || jinja_takes(in, "else"); end = &(*end)->right) {
        *end = jinja_new_node(in, JINJA_NODE_IF, NULL);
        (*end)->test = tested ? jinja_parse_tuple(in, jinja_parse_or) : NULL;
        (*end)->items = parse_body(in, in->in_loop);
        if (!tested)
            break;
        tested = jinja_takes(in, "elif");
    }
    jinja_needs(in, "endif");
    return first;
}

static jinja_node *parse_for(jinja_parser *in) {
    jinja_node *node = jinja_new_node(in, JINJA_NODE_FOR, jinja_parse_tuple(in, parse_target));
    jinja_needs(in, "in");
    node->right = jinja_parse_tuple(in, jinja_parse_or);
    if (jinja_takes(in, "if"))
        node->test = jinja_parse_expression(in);
    if (jinja_takes(in, "recursive"))
        JINJA_REFUSE(in->run, "a recursive loop");
    node->items = parse_body(in, true);
    if (jinja_takes(in, "else"))
        node->otherwise = parse_body(in, in->in_loop);
    jinja_needs(in, "endfor");
    return node;
}

static jinja_node *parse_set(jinja_parser *in) {
    jinja_node *node = jinja_new_node(in, JINJA_NODE_SET, jinja_parse_tuple(in, parse_target));
    node->right = jinja_takes(in, "=") ? jinja_parse_tuple(in, jinja_parse_expression)
                                       : parse_filtered_capture(in, false, "endset");
    return node;
}

static jinja_node *parse_parameter(jinja_parser *in) {
    jinja_node *node = jinja_new_node(in, JINJA_NODE_KEYWORD, NULL);
    node->value = jinja_parse_name(in);
    if (jinja_takes(in, "="))
        node->left = jinja_parse_expression(in);
    return node;
}

static jinja_node *parse_macro(jinja_parser *in) {
    jinja_node *node = jinja_new_node(in, JINJA_NODE_MACRO, jinja_new_node(in, JINJA_NODE_CAPTURE, NULL));
    node->value = jinja_parse_name(in);
    jinja_needs(in, "(");
    node->items = jinja_parse_items(in, parse_parameter, ")");
    parse_capture(in, node->left, "endmacro");
    return node;
}

static jinja_node *parse_tag(jinja_parser *in) {
    if (jinja_takes(in, "if"))
        return parse_if(in);
    if (jinja_takes(in, "for"))
        return parse_for(in);
    if (jinja_takes(in, "set"))
        return parse_set(in);
    if (jinja_takes(in, "macro"))
        return parse_macro(in);
    if (jinja_takes(in, "filter"))
        return jinja_new_node(in, JINJA_NODE_OUTPUT, parse_filtered_capture(in, true, "endfilter"));
    if (jinja_takes(in, "generation")) /* it marks the assistant's text for training */
        return jinja_new_node(in, JINJA_NODE_OUTPUT, parse_filtered_capture(in, false, "endgeneration"));
    if (in->in_loop && jinja_takes(in, "break"))
        return jinja_new_node(in, JINJA_NODE_BREAK, NULL);
    if (in->in_loop && jinja_takes(in, "continue"))
        return jinja_new_node(in, JINJA_NODE_CONTINUE, NULL);
    JINJA_REFUSE(in->run, "the tag '%s' in this place", jinja_utf8(in->run, jinja_parse_name(in)).data);
}

static bool sees_closing_tag(const jinja_parser *in) {
    return jinja_sees(in, "else") || jinja_sees(in, "elif") ||
           (in->token->kind == JINJA_TOKEN_NAME && jinja_has_at(in->token->value, 0, "end"));
}

static jinja_node *parse_statements(jinja_parser *in) {
    jinja_node *first = NULL;
    for (jinja_node **end = &first; in->token->kind != JINJA_TOKEN_END; end = &(*end)->next) {
        if (in->token->kind == JINJA_TOKEN_TEXT) {
            *end = jinja_new_node(in, JINJA_NODE_OUTPUT, jinja_new_node(in, JINJA_NODE_CONSTANT, NULL));
            (*end)->left->value = in->token++->value;
        } else if (jinja_takes(in, "{{")) {
            *end = jinja_new_node(in, JINJA_NODE_OUTPUT, jinja_parse_tuple(in, jinja_parse_expression));
            jinja_needs(in, "}}");
        } else {
            jinja_needs(in, "{%");
            if (sees_closing_tag(in))
                break;
            *end = parse_tag(in);
            jinja_needs(in, "%}");
        }
    }
    return first;
}

const jinja_node *jinja_parse(jinja_run *run, nb_text source) {
    jinja_parser in = {.run = run, .token = jinja_lex(run, source)};
    const jinja_node *statements = parse_statements(&in);
    if (in.token->kind != JINJA_TOKEN_END)
        JINJA_FAIL(run, "'%s' closes nothing", jinja_utf8(run, in.token->value).data);
    return statements;
}
