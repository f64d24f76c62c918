/* What the parts of the schema compiler share. It works in three steps, each only as far as the next asks:
 *
 *   1. keywords.c reads a schema as a formula: ALL, ANY, ONE and NOT over atoms such as "has the key a".
 *   2. shapes.c multiplies formulas out to shapes. A shape is one type and a list of atoms, each of which
 *      holds or does not. What the atoms ask of one member or item is a term: formulas that must all hold.
 *   3. values.c writes a term's shapes as rules, through one file a type.
 *
 * All memory is in an arena, and a failure jumps back to schema.c. */
#ifndef NB_GRAMMAR_SCHEMA_COMPILER_H
#define NB_GRAMMAR_SCHEMA_COMPILER_H

#include "base/arena.h"
#include "base/buffer.h"
#include "base/numbers.h"
#include "grammar/schema/schema.h"
#include "json/read.h"

#include <setjmp.h>

typedef enum nb_formula_kind {
    NB_UNREAD, /* the schema at `source`, which becomes NB_ALL when it is first needed */
    NB_ALL,
    NB_ANY,
    NB_ONE,
    NB_NOT,
    NB_REFERENCE,
    NB_IS_TYPE,
    NB_REFUSED, /* a keyword that is an error once a value of its types meets it */

    /* The atoms. Each holds for any value that is not of its `types`. */
    NB_BOUND, /* on a number, or on the count of a string's characters, of items or of members */
    NB_INTEGER,
    NB_MULTIPLE,
    NB_NUMBERS, /* it is one of these */
    NB_TEXTS,
    NB_PATTERN,
    NB_ITEMS,    /* those from `first` to before `end` match `child` */
    NB_CONTAINS, /* at least `first` items match `child` */
    NB_UNIQUE,
    NB_REQUIRED,
    NB_PROPERTY, /* the member `name`, if there is one, matches `child` */
    NB_MEMBERS,  /* each whose key matches `keys`, and is not among `names`, matches `child` */
    NB_LISTED,   /* always holds: it marks an object for nb_schema_options.closed */
} nb_formula_kind;

/* Holds every double and every 64-bit integer. */
typedef long double nb_number;

typedef struct nb_formula nb_formula;
typedef struct nb_term nb_term;

struct nb_formula {
    nb_formula_kind kind;
    unsigned types;
    yyjson_val *source;   /* the keyword's value, for messages */
    nb_formula *child;    /* also of NB_NOT and NB_REFERENCE */
    nb_formula *negation; /* once it has been asked for */
    nb_term *terms;       /* those that end with this formula */
    size_t count;         /* of parts, numbers or texts */
    union {
        nb_formula **parts;
        struct {
            nb_number *numbers;    /* sorted */
            bool has_whole_floats; /* the schema writes one as 1.0 */
        };
        nb_text *texts; /* sorted */
        nb_text name;
        struct {
            nb_number limit;
            bool is_upper, is_exclusive;
        };
        struct {
            uint32_t divisor, decimals;
        };
        struct {
            nb_text pattern;
            const char *hint; /* of a format: a pattern that all hold which any checker takes for one */
            bool is_format;   /* so `pattern` is for the whole text */
        };
        struct {
            uint32_t first, end;
        };
        struct {
            nb_formula *keys, *names;
        };
        struct {
            nb_status status;
            const char *reason;
        };
    };
};

/* A list of atoms from the newest back, which shares its older part with other shapes. The last link has no
 * atom. So `for (fact = shape; fact->atom; fact = fact->older)` visits them all. */
typedef struct nb_shape {
    struct nb_shape *older;
    nb_formula *atom;
    uint8_t type;
    bool holds;
    bool checked; /* no contradiction was found in it */
} nb_shape;

/* The formulas of `earlier`, and `last`. Equal terms are one object, and none has a formula twice, so a
 * recursive schema has finitely many. */
struct nb_term {
    nb_term *earlier;
    nb_formula *last; /* NULL in the term that any value matches */
    nb_term *sibling; /* the next with the same `last` */
    enum { NB_UNSOLVED, NB_SOLVING, NB_SOLVED } solution;
    nb_shape **shapes;
    size_t shape_count;
    enum { NB_UNWRITTEN, NB_WRITING, NB_WRITTEN } writing;
    nb_rule rule;
    bool is_declared; /* `rule` came from nb_rule_declare */
};

typedef struct nb_interval {
    nb_number low, high;
    bool low_is_open, high_is_open;
} nb_interval;

/* The one string that a shape is, or that its member `key` must be. */
typedef struct nb_tag {
    nb_text key;
    const nb_text *value; /* NULL if there is no such string */
} nb_tag;

/* A schema with an $id, or with an anchor after the "#". */
typedef struct nb_resource {
    const char *uri;
    yyjson_val *schema;
} nb_resource;

typedef struct nb_member_types {
    nb_text key;
    unsigned types;
} nb_member_types;

/* A rule that took work to build, and what it was built from. */
typedef struct nb_known_rule {
    nb_text key;
    unsigned variant;
    nb_rule rule;
} nb_known_rule;

typedef struct nb_compiler {
    nb_grammar *grammar;
    nb_schema_options options;
    bool simplifies; /* leaves out the keywords that multiply shapes: a lenient compiler's second try */
    nb_arena arena;
    nb_buffer stack; /* of pointers: lists that are being worked on */
    jmp_buf exit;
    nb_status status;
    uint64_t steps, max_steps;
    unsigned depth;         /* of formulas being applied */
    unsigned writing_depth; /* of terms being written */

    yyjson_val *root;
    int draft;            /* 4, 6, 7, 2019 or 2020; 0 if the schema does not say */
    uint32_t *parents;    /* of each value, by its distance from the root */
    nb_formula **schemas; /* in the same way */
    const char **bases;   /* in the same way: the URI that references inside it start from */
    nb_resource *resources;
    size_t resource_count;
    bool has_inner_ids;

    nb_formula *anything, *nothing, *any_string;
    nb_term any_value;
    nb_shape whole_types[7];
    nb_known_rule *known_rules;
    size_t known_rule_count;
    nb_term **postponed; /* declared, and not yet written */
    size_t postponed_count;
    nb_member_types *member_types; /* of an outermost object with raw strings */
    size_t member_type_count;
    bool has_several_tops; /* that object has more than one shape */
} nb_compiler;

/* ---- compiler.c ---- */

/* The message starts with the keyword whose value is `where`, and its path. `where` may be NULL. */
_Noreturn void nb_schema_fail(nb_compiler *c, nb_status status, yyjson_val *where, const char *reason);
_Noreturn void nb_schema_too_complex(nb_compiler *c, yyjson_val *where);
/* Counts work, and fails once there has been too much, or if the grammar has failed. */
void nb_schema_spend(nb_compiler *c, uint64_t steps);
void *nb_schema_allocate(nb_compiler *c, size_t count, size_t item_bytes);
/* Gives `items`, or a copy, with room for one more. They must have come from here, or be none. */
void *nb_schema_grow(nb_compiler *c, void *items, size_t count, size_t item_bytes);
/* `item` must not itself append to the list. */
#define NB_APPEND(c, items, count, ...)                                                                      \
    ((items) = nb_schema_grow(c, items, count, sizeof(__typeof__(*(items)))),                                \
     (items)[(count)++] = (__VA_ARGS__))

static inline bool nb_same_text(nb_text a, nb_text b) {
    return a.length == b.length && memcmp(a.data, b.data, a.length) == 0;
}

void nb_schema_push(nb_compiler *c, void *pointer);

static inline size_t nb_stack_size(const nb_compiler *c) {
    return c->stack.length / sizeof(void *);
}

/* A push may move it. */
static inline void **nb_stack(const nb_compiler *c) {
    return (void **)c->stack.data;
}

static inline void nb_stack_cut(nb_compiler *c, size_t size) {
    c->stack.length = size * sizeof(void *);
}

/* Schemas repeat their patterns and their ranges, so each is built once. `key` is copied. */
bool nb_schema_recall(nb_compiler *c, nb_text key, unsigned variant, nb_rule *rule);
nb_rule nb_schema_remember(nb_compiler *c, nb_text key, unsigned variant, nb_rule rule);
/* nb_rule_regex, through those two. */
nb_status nb_schema_pattern(nb_compiler *c, nb_text pattern, nb_regex_kind kind, nb_spelling spelling,
                            nb_rule *rule);

/* NULL for the root. */
yyjson_val *nb_schema_parent(const nb_compiler *c, yyjson_val *value);

/* ---- formulas.c ---- */

nb_formula *nb_formula_new(nb_compiler *c, nb_formula model);
nb_formula *nb_formula_list(nb_compiler *c, nb_formula_kind kind, nb_formula *const *parts, size_t count);
#define NB_FORMULA(c, kind, ...)                                                                             \
    nb_formula_list(c, kind, (nb_formula *[]){__VA_ARGS__},                                                  \
                    sizeof((nb_formula *[]){__VA_ARGS__}) / sizeof(nb_formula *))
void nb_formula_add(nb_compiler *c, nb_formula *list, nb_formula *part);
nb_formula *nb_formula_not(nb_compiler *c, nb_formula *formula);
nb_formula *nb_formula_type(nb_compiler *c, unsigned types);
nb_formula *nb_formula_bound(nb_compiler *c, unsigned types, nb_number limit, bool is_upper);
nb_formula *nb_formula_required(nb_compiler *c, nb_text name);
nb_formula *nb_formula_property(nb_compiler *c, nb_text name, nb_formula *child);
nb_formula *nb_formula_items(nb_compiler *c, uint32_t first, uint32_t end, nb_formula *child);
nb_formula *nb_formula_members(nb_compiler *c, nb_formula *keys, nb_formula *names, nb_formula *child);
/* Sorts `texts`, and keeps them. */
nb_formula *nb_formula_texts(nb_compiler *c, nb_text *texts, size_t count);
nb_formula *nb_formula_refusal(nb_compiler *c, nb_status status, yyjson_val *where, const char *reason);
/* The one formula for a subschema. */
nb_formula *nb_formula_of(nb_compiler *c, yyjson_val *schema);
/* Equal to one of `count` values that follow each other in the document. */
nb_formula *nb_formula_enum(nb_compiler *c, yyjson_val *first, size_t count);
bool nb_formula_has_text(const nb_formula *texts, nb_text text);
int nb_compare_texts(const void *first, const void *second);
int nb_compare_numbers(const void *first, const void *second);
nb_number nb_number_of(yyjson_val *value);

/* ---- keywords.c, references.c and formats.c ---- */

void nb_schema_read(nb_compiler *c, nb_formula *unread);
/* Whether the schema's draft is one of these, or it names none. */
bool nb_schema_draft_is(const nb_compiler *c, int since, int until);
/* Finds the draft, and each $id and anchor. */
void nb_schema_index(nb_compiler *c);
/* The schema that the string `reference` names, or NULL. */
yyjson_val *nb_schema_resolve(nb_compiler *c, yyjson_val *reference);
nb_formula *nb_schema_format(nb_compiler *c, yyjson_val *name);

/* ---- shapes.c ---- */

nb_term *nb_term_and(nb_compiler *c, nb_term *term, nb_formula *formula);
/* The formulas on the stack above `base`, from the top down. It takes them off. */
nb_term *nb_term_from_stack(nb_compiler *c, size_t base);
/* Fills in its shapes. */
nb_term *nb_term_solve(nb_compiler *c, nb_term *term);
/* False only if no value matches. */
bool nb_term_is_possible(nb_compiler *c, nb_term *term);
nb_interval nb_shape_interval(const nb_shape *shape);
/* The same for a count. `max` is NB_UNBOUNDED if there is no limit. False if no count will do. */
bool nb_shape_counts(const nb_shape *shape, uint32_t *min, uint32_t *max);
/* The newest such atom that holds, or NULL. */
nb_formula *nb_shape_find(const nb_shape *shape, nb_formula_kind kind);

/* ---- strings.c, numbers.c, digits.c, arrays.c and objects.c ----
 * The checks are false only if no value has the shape. */

bool nb_string_is_possible(nb_compiler *c, const nb_shape *shape);
bool nb_number_is_possible(nb_compiler *c, const nb_shape *shape);
bool nb_array_is_possible(nb_compiler *c, const nb_shape *shape);
bool nb_object_is_possible(nb_compiler *c, const nb_shape *shape);

nb_tag nb_shape_tag(nb_compiler *c, const nb_shape *shape);
bool nb_string_has(nb_compiler *c, const nb_shape *shape, nb_text text);
bool nb_number_has(nb_compiler *c, const nb_shape *shape, nb_number value);

/* NB_SPELL_JSON, or NB_SPELL_UTF8 if the syntax has its own quote. */
nb_spelling nb_string_spelling(const nb_compiler *c);
/* Without quotes. */
nb_rule nb_string_contents(nb_compiler *c, const nb_shape *shape, nb_spelling spelling);
nb_rule nb_string_quoted(nb_compiler *c, nb_rule contents);
nb_rule nb_texts_rule(nb_compiler *c, const nb_text *texts, size_t count, nb_spelling spelling);
nb_rule nb_any_text(nb_compiler *c, nb_spelling spelling);

nb_rule nb_string_rule(nb_compiler *c, const nb_shape *shape);
nb_rule nb_number_rule(nb_compiler *c, const nb_shape *shape);
nb_rule nb_array_rule(nb_compiler *c, const nb_shape *shape);
nb_rule nb_object_rule(nb_compiler *c, const nb_shape *shape, const nb_object_syntax *syntax);

/* ---- values.c ---- */

/* The syntax of all objects but the outermost. */
const nb_object_syntax *nb_inner_syntax(const nb_compiler *c);
/* `text`, which may be NULL. */
nb_rule nb_schema_literal(nb_compiler *c, const char *text);
/* A regular expression of the compiler's own. */
nb_rule nb_schema_regex(nb_compiler *c, const char *pattern);
/* Nothing if the syntax is exact. */
nb_rule nb_schema_whitespace(nb_compiler *c);
/* A value inside an object of this syntax. `key` matters only to raw strings. */
nb_rule nb_value_rule(nb_compiler *c, nb_term *term, const nb_object_syntax *holder, nb_text key);
nb_rule nb_root_rule(nb_compiler *c);

#endif
