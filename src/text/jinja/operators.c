#include "text/jinja/operators.h"

#include "base/numbers.h"
#include "text/jinja/builtins.h"
#include "text/jinja/evaluate.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

#include <math.h>

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent /= 2)
        if ((exponent % 2 && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

/* Division rounds down, and a remainder has the divisor's sign. */
static int64_t whole_arithmetic(jinja_run *run, jinja_operation operation, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflows;
    switch (operation) {
    case JINJA_ADD: overflows = __builtin_add_overflow(a, b, &result); break;
    case JINJA_SUBTRACT: overflows = __builtin_sub_overflow(a, b, &result); break;
    case JINJA_MULTIPLY: overflows = __builtin_mul_overflow(a, b, &result); break;
    case JINJA_POWER: overflows = power_overflows(a, b, &result); break;
    default:
        overflows = a == INT64_MIN && b == -1;
        if (!overflows) {
            bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
            result = operation == JINJA_MODULO ? a % b + rounded_up * b : a / b - rounded_up;
        }
    }
    if (overflows)
        JINJA_REFUSE(run, "an integer of more than 64 bits");
    return result;
}

static double real_arithmetic(jinja_operation operation, double a, double b) {
    switch (operation) {
    case JINJA_ADD: return a + b;
    case JINJA_SUBTRACT: return a - b;
    case JINJA_MULTIPLY: return a * b;
    case JINJA_DIVIDE: return a / b;
    case JINJA_POWER: return pow(a, b);
    default: break;
    }
    double rest = fmod(a, b);
    rest = rest != 0 && (rest < 0) != (b < 0) ? rest + b : copysign(rest, b);
    return operation == JINJA_MODULO ? rest : copysign(round((a - rest) / b), a / b);
}

static void append_all(jinja_run *run, jinja_vector *vector, jinja_value sequence) {
    jinja_append(run, vector, sequence.items, sequence.count,
                 sequence.kind == JINJA_STRING ? sizeof(jinja_char) : sizeof(jinja_value));
}

static bool is_sequence(jinja_value value) {
    return value.kind == JINJA_STRING || jinja_is_list(value);
}

static jinja_value sequence_arithmetic(jinja_run *run, jinja_operation operation, jinja_value a,
                                       jinja_value b) {
    jinja_vector result = {0};
    if (operation == JINJA_ADD) {
        jinja_expect(run, b, a.kind);
        if (a.kind == JINJA_STRING)
            return jinja_concatenate(run, a, b);
        append_all(run, &result, a);
        append_all(run, &result, b);
    } else if (operation == JINJA_MULTIPLY) {
        for (int64_t times = jinja_expect_whole(run, b); times > 0 && a.count; times--)
            append_all(run, &result, a);
    } else if (operation == JINJA_MODULO && a.kind == JINJA_STRING) {
        JINJA_REFUSE(run, "formatting with %%");
    } else {
        jinja_reject(run, a, "is not a number");
    }
    return jinja_finish(a.kind, result);
}

static jinja_value arithmetic(jinja_run *run, jinja_operation operation, jinja_value a, jinja_value b) {
    if (is_sequence(a))
        return sequence_arithmetic(run, operation, a, b);
    if (is_sequence(b) && operation == JINJA_MULTIPLY)
        return sequence_arithmetic(run, operation, b, a);
    if (!jinja_is_number(a) || !jinja_is_number(b))
        jinja_reject(run, jinja_is_number(a) ? b : a, "is not a number");
    if (operation >= JINJA_DIVIDE && operation <= JINJA_MODULO && !jinja_truth(b))
        JINJA_FAIL(run, "division by zero");
    if (jinja_is_whole(a) && jinja_is_whole(b) && operation != JINJA_DIVIDE &&
        !(operation == JINJA_POWER && b.integer < 0))
        return jinja_integer(whole_arithmetic(run, operation, a.integer, b.integer));
    if (operation == JINJA_FLOOR_DIVIDE || operation == JINJA_MODULO)
        jinja_spend(run, 500); /* fmod takes a turn for each bit of the quotient, and there may be 2,000 */
    return jinja_float(real_arithmetic(operation, jinja_real(a), jinja_real(b)));
}

static bool contains(jinja_run *run, jinja_value container, jinja_value item) {
    if (container.kind == JINJA_STRING)
        return jinja_search(run, container, jinja_expect(run, item, JINJA_STRING), 0, false) >= 0;
    if (container.kind == JINJA_DICT)
        return jinja_find(run, container.pairs, item);
    jinja_value list = jinja_iterate(run, container);
    jinja_spend(run, list.count);
    for (size_t i = 0; i < list.count; i++)
        if (jinja_equal(run, list.items[i], item))
            return true;
    return false;
}

jinja_value jinja_operate(jinja_run *run, jinja_operation operation, jinja_value a, jinja_value b) {
    if (operation == JINJA_ADD && run->adds_anything && (a.kind == JINJA_STRING || b.kind == JINJA_STRING))
        operation = JINJA_JOIN;
    switch (operation) {
    case JINJA_JOIN: return jinja_concatenate(run, jinja_string(run, a), jinja_string(run, b));
    case JINJA_EQUAL: return jinja_boolean(jinja_equal(run, a, b));
    case JINJA_UNEQUAL: return jinja_boolean(!jinja_equal(run, a, b));
    case JINJA_LESS: return jinja_boolean(jinja_order(run, a, b) < 0);
    case JINJA_LESS_EQUAL: return jinja_boolean(jinja_order(run, a, b) <= 0);
    case JINJA_GREATER: return jinja_boolean(jinja_order(run, a, b) > 0);
    case JINJA_GREATER_EQUAL: return jinja_boolean(jinja_order(run, a, b) >= 0);
    case JINJA_IN: return jinja_boolean(contains(run, b, a));
    case JINJA_NOT_IN: return jinja_boolean(!contains(run, b, a));
    default: return arithmetic(run, operation, a, b);
    }
}

static jinja_value plain_item(jinja_run *run, jinja_value subject, jinja_value key) {
    if (subject.kind == JINJA_UNDEFINED)
        jinja_reject(run, subject, "has no items");
    if (subject.kind == JINJA_LOOP)
        return jinja_loop_attribute(run, subject.loop, key);
    if (subject.kind == JINJA_DICT || subject.kind == JINJA_NAMESPACE) {
        const jinja_value *found = jinja_find(run, subject.pairs, key);
        return found ? *found : jinja_undefined(key);
    }
    if (!is_sequence(subject) || !jinja_is_whole(key))
        return jinja_undefined(key);
    size_t index = (size_t)key.integer + (key.integer < 0 ? subject.count : 0);
    if (index >= subject.count)
        return jinja_undefined(key);
    return subject.kind == JINJA_STRING ? jinja_part(subject, index, index + 1) : subject.items[index];
}

jinja_value jinja_attribute(jinja_run *run, jinja_value subject, jinja_value name) {
    jinja_value method = jinja_method(run, subject, name);
    return method.kind == JINJA_FUNCTION ? method : plain_item(run, subject, name);
}

jinja_value jinja_item(jinja_run *run, jinja_value subject, jinja_value key) {
    jinja_value item = plain_item(run, subject, key);
    return item.kind == JINJA_UNDEFINED ? jinja_method(run, subject, key) : item;
}

static int64_t slice_bound(jinja_run *run, jinja_value bound, int64_t count, bool backward, int64_t usual) {
    if (bound.kind == JINJA_NONE)
        return usual;
    int64_t index = jinja_expect_whole(run, bound);
    int64_t min = backward ? -1 : 0;
    int64_t max = backward ? count - 1 : count;
    if (index < 0)
        return NB_MAX(index + count, min);
    return NB_MIN(index, max);
}

jinja_value jinja_slice(jinja_run *run, jinja_value subject, const jinja_value *bounds) {
    if (!is_sequence(subject))
        jinja_reject(run, subject, "cannot be sliced");
    int64_t count = (int64_t)subject.count;
    int64_t step = bounds[2].kind == JINJA_NONE ? 1 : jinja_expect_whole(run, bounds[2]);
    if (!step)
        JINJA_FAIL(run, "a slice's step is zero");
    bool backward = step < 0;
    int64_t start = slice_bound(run, bounds[0], count, backward, backward ? count - 1 : 0);
    int64_t stop = slice_bound(run, bounds[1], count, backward, backward ? -1 : count);
    if (step == 1)
        return jinja_part(subject, (size_t)start, (size_t)NB_MAX(start, stop));
    int64_t max_step = count + 1; /* a longer one gives the same, and could overflow */
    step = NB_MIN(step, max_step);
    step = NB_MAX(step, -max_step);
    jinja_vector result = {0};
    for (int64_t i = start; backward ? i > stop : i < stop; i += step)
        append_all(run, &result, jinja_part(subject, (size_t)i, (size_t)i + 1));
    return jinja_finish(subject.kind, result);
}
