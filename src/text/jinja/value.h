/* Values, which behave as Python's do. Only a namespace or a loop changes once made. */
#ifndef NB_TEXT_JINJA_VALUE_H
#define NB_TEXT_JINJA_VALUE_H

#include "nibble/engine.h"
#include "text/jinja/run.h"

/* A code point. The top bits are its nb_mark, so every copy and slice carries the mark along. */
typedef uint32_t jinja_char;
#define JINJA_MARK_SHIFT 30
#define JINJA_LITERAL (3U << JINJA_MARK_SHIFT)

typedef enum jinja_kind {
    JINJA_UNDEFINED,
    JINJA_NONE,
    JINJA_BOOLEAN,
    JINJA_INTEGER,
    JINJA_FLOAT,
    JINJA_STRING,
    JINJA_LIST,
    JINJA_TUPLE,
    JINJA_GENERATOR, /* a list that is true even when empty, as the results of map and select are */
    JINJA_DICT,
    JINJA_NAMESPACE,
    JINJA_LOOP,
    JINJA_MACRO,
    JINJA_FUNCTION,
} jinja_kind;

typedef struct jinja_value {
    jinja_kind kind;
    size_t count; /* of `chars` or `items` */
    union {
        int64_t integer; /* a boolean too */
        double real;
        const jinja_char *chars; /* for an undefined value, the name that was missing */
        const struct jinja_value *items;
        jinja_vector *pairs; /* of jinja_pair, for a dict or a namespace */
        struct jinja_loop *loop;
        const struct jinja_node *macro;
        const struct jinja_builtin *function;
    };
    union {
        jinja_vector *growing;          /* holds a string that `+` may be able to extend in place */
        struct jinja_scope *scope;      /* where a macro was defined */
        const struct jinja_value *self; /* what a method belongs to */
        const char *spelling;           /* of a number that is printed as a caller wrote it, or NULL */
    };
} jinja_value;

typedef struct jinja_pair {
    jinja_value key;
    jinja_value value;
} jinja_pair;

#define JINJA_VALUE(...) ((jinja_value){.kind = __VA_ARGS__})
#define JINJA_WORD(word) JINJA_VALUE(JINJA_STRING, .count = sizeof(word) - 1, .chars = U"" word)

static inline jinja_value jinja_boolean(bool truth) {
    return JINJA_VALUE(JINJA_BOOLEAN, .integer = truth);
}

static inline jinja_value jinja_integer(int64_t integer) {
    return JINJA_VALUE(JINJA_INTEGER, .integer = integer);
}

static inline jinja_value jinja_float(double real) {
    return JINJA_VALUE(JINJA_FLOAT, .real = real);
}

/* A string or a sequence of what the vector holds. */
static inline jinja_value jinja_finish(jinja_kind kind, jinja_vector vector) {
    return JINJA_VALUE(kind, .count = vector.count, .items = vector.data);
}

static inline bool jinja_is_whole(jinja_value value) {
    return value.kind == JINJA_BOOLEAN || value.kind == JINJA_INTEGER;
}

static inline bool jinja_is_number(jinja_value value) {
    return jinja_is_whole(value) || value.kind == JINJA_FLOAT;
}

static inline bool jinja_is_list(jinja_value value) {
    return value.kind == JINJA_LIST || value.kind == JINJA_TUPLE;
}

/* For optional arguments. */
static inline bool jinja_is_given(jinja_value value) {
    return value.kind > JINJA_NONE;
}

static inline double jinja_real(jinja_value number) {
    return number.kind == JINJA_FLOAT ? number.real : (double)number.integer;
}

static inline void jinja_push(jinja_run *run, jinja_vector *list, jinja_value item) {
    jinja_append(run, list, &item, 1, sizeof item);
}

/* Fails with "<the value> <complaint>", naming an undefined value and the kind of any other. */
_Noreturn void jinja_reject(jinja_run *run, jinja_value value, const char *complaint);
/* Returns `value` if it is of this kind. */
jinja_value jinja_expect(jinja_run *run, jinja_value value, jinja_kind kind);
int64_t jinja_expect_whole(jinja_run *run, jinja_value value);
jinja_value jinja_undefined(jinja_value name);

bool jinja_truth(jinja_value value);
bool jinja_equal(jinja_run *run, jinja_value a, jinja_value b);
/* Negative, zero or positive. */
int jinja_order(jinja_run *run, jinja_value a, jinja_value b);
/* What a `for` would see, as a list. */
jinja_value jinja_iterate(jinja_run *run, jinja_value value);
/* Part of a string or a list, without copying. */
jinja_value jinja_part(jinja_value value, size_t start, size_t end);
jinja_value jinja_tuple(jinja_run *run, const jinja_value *items, size_t count);

jinja_value jinja_new_dict(jinja_run *run, jinja_kind kind);
/* NULL if absent. */
jinja_value *jinja_find(jinja_run *run, const jinja_vector *pairs, jinja_value key);
void jinja_store(jinja_run *run, jinja_vector *pairs, jinja_value key, jinja_value value);
typedef enum jinja_view { JINJA_KEYS, JINJA_VALUES, JINJA_ITEMS } jinja_view;
jinja_value jinja_dict_view(jinja_run *run, jinja_value dict, jinja_view view);

#endif
