/* What follows `is`. */
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/strings.h"

#define KIND(name) (1 << JINJA_##name)
#define SEQUENCES (KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT))

static jinja_value has_kind(const jinja_call *call) {
    return jinja_boolean(call->variant >> call->self.kind & 1);
}

static jinja_value is_boolean(const jinja_call *call) {
    return jinja_boolean(call->self.kind == JINJA_BOOLEAN && call->self.integer == call->variant);
}

static jinja_value compares(const jinja_call *call) {
    return jinja_operate(call->run, (jinja_operation)call->variant, call->self, call->at[0]);
}

static jinja_value has_remainder(const jinja_call *call) {
    jinja_value divisor = jinja_is_given(call->at[0]) ? call->at[0] : jinja_integer(2);
    jinja_value remainder = jinja_operate(call->run, JINJA_MODULO, call->self, divisor);
    return jinja_boolean(jinja_real(remainder) == call->variant);
}

static jinja_value is_same(const jinja_call *call) {
    if (call->at[0].kind > JINJA_BOOLEAN)
        JINJA_REFUSE(call->run, "'sameas' with anything but true, false or none");
    return jinja_boolean(call->self.kind == call->at[0].kind &&
                         jinja_equal(call->run, call->self, call->at[0]));
}

static const jinja_builtin tests[] = {
    {"defined", has_kind, ~KIND(UNDEFINED), {0}},
    {"undefined", has_kind, KIND(UNDEFINED), {0}},
    {"none", has_kind, KIND(NONE), {0}},
    {"string", has_kind, KIND(STRING), {0}},
    {"mapping", has_kind, KIND(DICT), {0}},
    {"boolean", has_kind, KIND(BOOLEAN), {0}},
    {"integer", has_kind, KIND(INTEGER), {0}},
    {"float", has_kind, KIND(FLOAT), {0}},
    {"number", has_kind, KIND(BOOLEAN) | KIND(INTEGER) | KIND(FLOAT), {0}},
    {"sequence", has_kind, SEQUENCES, {0}},
    {"iterable", has_kind, SEQUENCES | KIND(GENERATOR) | KIND(LOOP), {0}},
    {"callable", has_kind, KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION), {0}},
    {"true", is_boolean, true, {0}},
    {"false", is_boolean, false, {0}},
    {"even", has_remainder, 0, {0}},
    {"odd", has_remainder, 1, {0}},
    {"divisibleby", has_remainder, 0, {"num"}},
    {"sameas", is_same, 0, {"other"}},
    {"in", compares, JINJA_IN, {"seq"}},
    {"==", compares, JINJA_EQUAL, {"b"}},
    {"eq", compares, JINJA_EQUAL, {"b"}},
    {"equalto", compares, JINJA_EQUAL, {"b"}},
    {"!=", compares, JINJA_UNEQUAL, {"b"}},
    {"ne", compares, JINJA_UNEQUAL, {"b"}},
    {"<", compares, JINJA_LESS, {"b"}},
    {"lt", compares, JINJA_LESS, {"b"}},
    {"lessthan", compares, JINJA_LESS, {"b"}},
    {"<=", compares, JINJA_LESS_EQUAL, {"b"}},
    {"le", compares, JINJA_LESS_EQUAL, {"b"}},
    {">", compares, JINJA_GREATER, {"b"}},
    {"gt", compares, JINJA_GREATER, {"b"}},
    {"greaterthan", compares, JINJA_GREATER, {"b"}},
    {">=", compares, JINJA_GREATER_EQUAL, {"b"}},
    {"ge", compares, JINJA_GREATER_EQUAL, {"b"}},
    {0},
};

bool jinja_apply_test(jinja_run *run, jinja_value name, jinja_value self, const jinja_arguments *arguments) {
    const jinja_builtin *test = jinja_find_builtin(tests, jinja_expect(run, name, JINJA_STRING));
    if (!test)
        JINJA_REFUSE(run, "the test '%s'", jinja_utf8(run, name).data);
    return jinja_truth(jinja_call_builtin(run, test, self, arguments));
}
