/* Calling a builtin, and the global functions. */
#include "text/jinja/builtins.h"

#include "base/numbers.h"
#include "text/jinja/print.h"
#include "text/jinja/strings.h"

#include <time.h>

const jinja_builtin *jinja_find_builtin(const jinja_builtin *table, jinja_value name) {
    uint32_t first = name.kind == JINJA_STRING && name.count ? jinja_code(name, 0) : 0;
    while (table->name && !(first == (uint8_t)table->name[0] && jinja_spells(name, table->name)))
        table++;
    return table->name ? table : NULL;
}

static void bind_arguments(jinja_call *call, const jinja_builtin *builtin) {
    const jinja_arguments *arguments = call->arguments;
    size_t bound = 0;
    for (size_t i = 0; i < JINJA_MAX_PARAMETERS && builtin->parameters[i]; i++) {
        if (i < arguments->positional.count) {
            call->at[i] = arguments->positional.items[i];
            bound++;
            continue;
        }
        for (size_t k = 0; k < arguments->keywords.count; k++) {
            const jinja_pair *keyword = (const jinja_pair *)arguments->keywords.data + k;
            if (jinja_spells(keyword->key, builtin->parameters[i])) {
                call->at[i] = keyword->value;
                bound++;
            }
        }
    }
    if (bound < arguments->positional.count + arguments->keywords.count)
        JINJA_REFUSE(call->run, "'%s' with these arguments", builtin->name);
}

jinja_value jinja_call_builtin(jinja_run *run, const jinja_builtin *builtin, jinja_value self,
                               const jinja_arguments *arguments) {
    jinja_call call = {.run = run, .self = self, .variant = builtin->variant, .arguments = arguments};
    if (!builtin->parameters[0] || builtin->parameters[0][0] != '*')
        bind_arguments(&call, builtin);
    jinja_spend(run, 8);
    jinja_descend(run);
    jinja_value result = builtin->function(&call);
    jinja_ascend(run);
    return result;
}

static jinja_value make_dict(const jinja_call *call) {
    jinja_run *run = call->run;
    jinja_value dict = jinja_new_dict(run, (jinja_kind)call->variant);
    for (size_t i = 0; i < call->arguments->positional.count; i++) {
        jinja_value source = call->arguments->positional.items[i];
        source = source.kind == JINJA_DICT ? jinja_dict_view(run, source, JINJA_ITEMS)
                                           : jinja_iterate(run, source);
        for (size_t k = 0; k < source.count; k++) {
            jinja_value pair = jinja_iterate(run, source.items[k]);
            if (pair.count != 2)
                JINJA_FAIL(run, "a dict is made of pairs");
            jinja_spend(run, 1);
            jinja_store(run, dict.pairs, pair.items[0], pair.items[1]);
        }
    }
    const jinja_pair *keywords = call->arguments->keywords.data;
    for (size_t i = 0; i < call->arguments->keywords.count; i++)
        jinja_store(run, dict.pairs, keywords[i].key, keywords[i].value);
    return dict;
}

static jinja_value range(const jinja_call *call) {
    jinja_run *run = call->run;
    bool has_start = jinja_is_given(call->at[1]);
    int64_t next = has_start ? jinja_expect_whole(run, call->at[0]) : 0;
    int64_t stop = jinja_expect_whole(run, call->at[has_start]);
    int64_t step = jinja_is_given(call->at[2]) ? jinja_expect_whole(run, call->at[2]) : 1;
    if (!step)
        JINJA_FAIL(run, "a range's step is zero");
    jinja_vector list = {0};
    while (step > 0 ? next < stop : next > stop) {
        jinja_push(run, &list, jinja_integer(next));
        if (__builtin_add_overflow(next, step, &next))
            break;
    }
    return jinja_finish(JINJA_LIST, list);
}

static jinja_value raise_exception(const jinja_call *call) {
    const char *reason = jinja_utf8(call->run, jinja_string(call->run, call->at[0])).data;
    jinja_leave(call->run, NB_FAIL(NB_ERROR_ARGUMENT, "%s", reason));
}

static jinja_value strftime_now(const jinja_call *call) {
    jinja_run *run = call->run;
    jinja_value format = jinja_expect(run, call->at[0], JINJA_STRING);
    nb_mark strictest = NB_MARK_NONE;
    for (size_t i = 0; i < format.count; i++)
        strictest = NB_MAX(strictest, jinja_mark(format, i));
    jinja_spend(run, 100);
    time_t now = time(NULL);
    struct tm local;
    char text[512];
    size_t length =
        localtime_r(&now, &local) ? strftime(text, sizeof text, jinja_utf8(run, format).data, &local) : 0;
    if (!length && format.count)
        JINJA_FAIL(run, "strftime_now gives nothing or more than %zu bytes", sizeof text);
    return jinja_from_utf8(run, (nb_text){text, length}, strictest);
}

const jinja_builtin jinja_functions[] = {
    {"dict", make_dict, JINJA_DICT, {"*"}},
    {"namespace", make_dict, JINJA_NAMESPACE, {"*"}},
    {"raise_exception", raise_exception, 0, {"message"}},
    {"range", range, 0, {"start", "stop", "step"}},
    {"strftime_now", strftime_now, 0, {"format"}},
    {0},
};
