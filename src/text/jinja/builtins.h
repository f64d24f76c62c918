/* Filters, tests, methods and global functions, each kind in a table of its own file. */
#ifndef NB_TEXT_JINJA_BUILTINS_H
#define NB_TEXT_JINJA_BUILTINS_H

#include "text/jinja/value.h"

enum { JINJA_MAX_PARAMETERS = 4 };

typedef struct jinja_arguments {
    jinja_value positional; /* a list */
    jinja_vector keywords;  /* of jinja_pair */
} jinja_arguments;

typedef struct jinja_call {
    jinja_run *run;
    jinja_value self; /* what is filtered or tested, or what a method belongs to */
    int variant;
    jinja_value at[JINJA_MAX_PARAMETERS]; /* by the order of `parameters`; undefined if left out */
    const jinja_arguments *arguments;
} jinja_call;

/* A table ends with a NULL name. */
typedef struct jinja_builtin {
    const char *name;
    jinja_value (*function)(const jinja_call *call);
    int variant;                                  /* tells apart the entries that share a function */
    const char *parameters[JINJA_MAX_PARAMETERS]; /* {"*"} if the function reads `arguments` itself */
} jinja_builtin;

extern const jinja_builtin jinja_functions[];
/* The filters that are string methods at heart. */
extern const jinja_builtin jinja_string_filters[];

/* NULL if absent. */
const jinja_builtin *jinja_find_builtin(const jinja_builtin *table, jinja_value name);
jinja_value jinja_call_builtin(jinja_run *run, const jinja_builtin *builtin, jinja_value self,
                               const jinja_arguments *arguments);

jinja_value jinja_apply_filter(jinja_run *run, jinja_value name, jinja_value self,
                               const jinja_arguments *arguments);
bool jinja_apply_test(jinja_run *run, jinja_value name, jinja_value self, const jinja_arguments *arguments);
/* Undefined if there is none. */
jinja_value jinja_method(jinja_run *run, jinja_value self, jinja_value name);

/* `list` in the order of `keys`, which has a key for each item. The sort is stable. */
jinja_value jinja_sort(jinja_run *run, jinja_value list, jinja_value keys, bool reverse);
jinja_value jinja_reverse(jinja_run *run, jinja_value sequence);
jinja_value jinja_join(jinja_run *run, jinja_value list, jinja_value separator);

#endif
