#include "common.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { TABLES = 4 };

common_flags common = {.gpu_layers = -1};
static bool wants_help;
static const char *hub_repository;
static const char *hub_file;

/* The variables of the options that were given. */
static const void **given;
static size_t given_count;

bool was_given(const void *value) {
    for (size_t i = 0; i < given_count; i++)
        if (given[i] == value)
            return true;
    return false;
}

static void note_given(const option *entry) {
    if (was_given(entry->value))
        return;
    given = allocated(reallocarray(given, given_count + 1, sizeof *given));
    given[given_count++] = entry->value;
}

static const option running_options[] = {
    {"--device NAME", OPTION_TEXT, &common.device,
     "auto (the default), cpu, cuda, webgpu or reference; see 'nibble devices'"},
    THREADS_OPTION,
    {"-c, --ctx-size N", OPTION_COUNT, &common.context, "context in tokens (default: the longest that fits)"},
    {"-b, --batch-size N", OPTION_COUNT, &common.batch, "prompt tokens in one step (default 512; GPU 2048)"},
    {"--cache-type TYPE", OPTION_TEXT, &common.cache_type, "of the KV cache: f16 (the default), q8 or q4"},
    {"--gpu-memory GB", OPTION_REAL, &common.gpu_memory, "the most to take on a GPU (default: what is free)"},
    {"--host-memory GB", OPTION_REAL, &common.host_memory,
     "what to count on having on the host (default: what is free)"},
    {"-ngl, --gpu-layers N", OPTION_LIMIT, &common.gpu_layers, "layers on the GPU (default: what fits)"},
    {"-ncmoe, --n-cpu-moe N", OPTION_COUNT, &common.cpu_moe_layers,
     "layers whose experts stay on the host (default: as need be)"},
    {"--snapshot-memory GB", OPTION_REAL, &common.snapshot_memory,
     "for going back in a recurrent or sliding-window model (default: 0.5 to 4.3)"},
    {"--type TYPE", OPTION_TEXT, &common.type,
     "for a checkpoint: auto (the default), keep, q8_0 or compact (4 bits)"},
    LORA_OPTION,
    {0},
};

static const option naming_options[] = {
    {"-hf, --hf-repo NAME", OPTION_TEXT, &hub_repository,
     "a hub name in the place of MODEL, as in llama.cpp"},
    {"-hff, --hf-file FILE", OPTION_TEXT, &hub_file, "with -hf: one GGUF file of that repository"},
    {0},
};

static const option general_options[] = {
    {"--json", OPTION_SWITCH, &common.json, "print the result as JSON"},
    {"-h, --help", OPTION_SWITCH, &wants_help, "print this help"},
    {0},
};

static void print_help(const command *chosen, const option *const *tables) {
    printf("Usage: nibble %s %s [OPTION...]\n\n%s.\n\nOptions:\n", chosen->name, chosen->arguments,
           chosen->summary);
    for (int i = 0; i < TABLES; i++)
        for (const option *entry = tables[i]; entry && entry->spelling; entry++)
            printf("  %-24s %s\n", entry->spelling, entry->help);
    printf("\nExample:\n  %s\n", chosen->example);
}

/* If there is none, `nearest` may have one that is like it. */
static const option *find_option(const option *const *tables, const char *name, nearest_word *nearest) {
    for (int i = 0; i < TABLES; i++)
        for (const option *entry = tables[i]; entry && entry->spelling; entry++)
            for (const char *at = entry->spelling; *at == '-'; at += strspn(at, ", ")) {
                size_t spelled = strcspn(at, ", ");
                if (spelled == strlen(name) && memcmp(at, name, spelled) == 0)
                    return entry;
                consider_word(nearest, name, (nb_text){at, spelled});
                at += spelled;
            }
    return NULL;
}

static outcome refuse_option(const command *chosen, const option *const *tables, const char *name,
                             nb_text nearest) {
    /* Those of llama.cpp, vLLM, Ollama and transformers that are not spelled like ours. */
    static const synonym synonyms[] = {{"--adapter", "--lora"},
                                       {"--adapter-path", "--lora"},
                                       {"--context", "--ctx-size"},
                                       {"--n-gpu-layers", "--gpu-layers"},
                                       {"--num-gpu", "--gpu-layers"},
                                       {"--cpu-moe", "--n-cpu-moe"},
                                       {"-cmoe", "--n-cpu-moe"},
                                       {"--gpu-memory-utilization", "--gpu-memory"},
                                       {"-ctk", "--cache-type"},
                                       {"-ctv", "--cache-type"},
                                       {"--cache-type-k", "--cache-type"},
                                       {"--cache-type-v", "--cache-type"},
                                       {"--kv-cache-dtype", "--cache-type"},
                                       {"--num-ctx", "--ctx-size"},
                                       {"--max-model-len", "--ctx-size"},
                                       {"--max-tokens", "--predict"},
                                       {"--num-predict", "--predict"},
                                       {"--max-new-tokens", "--predict"},
                                       {"--think", "--reasoning"},
                                       {"--format", "--json-schema"},
                                       {"--schema", "--json-schema"},
                                       {"-jf", "--json-schema"},
                                       {"--guided-json", "--json-schema"},
                                       {"--guided-regex", "--regex"},
                                       {"--repetition-penalty", "--repeat-penalty"},
                                       {0}};
    static const synonym arguments[] = {
        {"-m", "MODEL"}, {"--model", "MODEL"}, {"-p", "PROMPT"}, {"--prompt", "PROMPT"}, {0}};
    const char *argument = find_synonym(arguments, name);
    if (argument && strstr(chosen->arguments, argument))
        return wrong_usage("unknown option %s; give %s as an argument: nibble %s %s", name, argument,
                           chosen->name, chosen->arguments);
    if (strcmp(name, "--revision") == 0)
        return wrong_usage("unknown option %s; name the model as owner/name@REVISION", name);
    const char *ours = find_synonym(synonyms, name);
    if (ours && find_option(tables, ours, &(nearest_word){0}))
        nearest = text_of(ours);
    if (nearest.data)
        return wrong_usage("unknown option %s; did you mean %.*s?", name, (int)nearest.length, nearest.data);
    return wrong_usage("unknown option %s; see 'nibble %s --help'", name, chosen->name);
}

/* Puts what -hf names before the arguments. There is room, since the option itself took a word. */
static outcome insert_hub_name(char **arguments, size_t *count) {
    static char *name;
    if (!hub_repository)
        return hub_file ? wrong_usage("--hf-file needs --hf-repo") : DONE;
    const char *tag = strrchr(hub_repository, ':'); /* the file replaces it */
    bool has_tag = tag && !strchr(tag, '/');        /* and not a URL's scheme or port */
    size_t length = has_tag ? (size_t)(tag - hub_repository) : strlen(hub_repository);
    name = hub_file ? format_text("%.*s:%s", (int)length, hub_repository, hub_file)
                    : format_text("%s", hub_repository);
    memmove(arguments + 1, arguments, (*count)++ * sizeof *arguments);
    arguments[0] = name;
    return DONE;
}

/* Words such as "-1" and "- item" are arguments. */
static bool is_option(const char *word) {
    return word[0] == '-' && isalpha((unsigned char)word[word[1] == '-' ? 2 : 1]);
}

/* How large a count may be is for the library to say. */
static outcome store_number(const option *entry, const char *name, const char *text) {
    static const char *const wanted[] = {[OPTION_COUNT] = "a whole number that is not negative",
                                         [OPTION_LIMIT] = "-1 or a whole number that is not negative",
                                         [OPTION_REAL] = "a number that is not negative",
                                         [OPTION_SIGNED] = "a number",
                                         [OPTION_FRACTION] = "a number from 0 to 1"};
    char *end;
    double number = strtod(text, &end), min = entry->kind == OPTION_LIMIT    ? -1
                                              : entry->kind == OPTION_SIGNED ? -INFINITY
                                                                             : 0;
    bool whole = entry->kind == OPTION_COUNT || entry->kind == OPTION_LIMIT;
    if (end == text || *end || !(number >= min) || (whole && number != floor(number)) ||
        (entry->kind == OPTION_FRACTION && number > 1))
        return wrong_usage("%s takes %s, not '%s'", name, wanted[entry->kind], text);
    if (fabs(number) > UINT32_MAX)
        return wrong_usage("%s is too large for %s", text, name);
    if (entry->kind == OPTION_COUNT)
        *(uint32_t *)entry->value = (uint32_t)number;
    else if (entry->kind == OPTION_LIMIT)
        *(int64_t *)entry->value = (int64_t)number;
    else
        *(float *)entry->value = (float)number;
    return DONE;
}

/* Of a repeated setting the last counts, so that an alias's can be overridden. Other texts are input. */
static bool is_setting(const option *entry) {
    return entry->value == &common.device || entry->value == &common.type;
}

static outcome store(const option *entry, const char *name, const char *text) {
    if (entry->kind == OPTION_SWITCH) {
        *(bool *)entry->value = true;
        return text ? wrong_usage("%s takes no value", name) : DONE;
    }
    if (!text)
        return wrong_usage("%s needs a value", name);
    if (entry->kind == OPTION_TEXT) {
        const char **kept = entry->value;
        if (was_given(kept) && !is_setting(entry) && strcmp(*kept, text) != 0)
            return wrong_usage("%s is given twice, and the first would be lost; give it once", name);
        *kept = text;
        return DONE;
    }
    if (entry->kind != OPTION_TEXTS)
        return store_number(entry, name, text);
    text_list *list = entry->value;
    list->items = allocated(reallocarray(list->items, list->count + 1, sizeof *list->items));
    list->items[list->count++] = text;
    return DONE;
}

int find_word(const char *name, const char *value, const char *const *words) {
    char list[128] = "";
    for (int i = 0; words[i]; i++) {
        if (!value || strcasecmp(value, words[i]) == 0)
            return i;
        size_t used = strlen(list);
        snprintf(list + used, sizeof list - used, "%s%s", !i ? "" : words[i + 1] ? ", " : " or ", words[i]);
    }
    wrong_usage("%s takes %s, not '%s'", name, list, value);
    return -1;
}

/* Here, so that a slip does not cost a download. A device that this machine lacks is no wrong usage. */
static outcome check_device(void) {
    nb_device *device = NULL;
    nb_status status = common.device ? nb_device_open(common.device, 1, &device) : NB_OK;
    nb_device_close(device);
    return check(status) ? DONE : status == NB_ERROR_ARGUMENT ? WRONG_USAGE : FAILED;
}

outcome execute(const command *chosen, char **words, size_t count) {
    const option *tables[TABLES] = {chosen->options, chosen->runs_model ? running_options : NULL,
                                    strstr(chosen->arguments, "MODEL") ? naming_options : NULL,
                                    general_options};
    size_t arguments = 0;
    bool options_ended = false;
    for (size_t i = 0; i < count; i++) {
        char *word = words[i];
        if (!options_ended && strcmp(word, "--") == 0) {
            options_ended = true;
        } else if (options_ended || !is_option(word)) {
            words[arguments++] = word;
        } else {
            char *value = word;
            const char *name = strsep(&value, "=");
            nearest_word nearest = {0};
            const option *entry = find_option(tables, name, &nearest);
            if (!entry)
                return refuse_option(chosen, tables, name, nearest.word);
            if (!value && entry->kind != OPTION_SWITCH && i + 1 < count)
                value = words[++i];
            if (store(entry, name, value) != DONE)
                return WRONG_USAGE;
            note_given(entry);
        }
    }
    if (wants_help) {
        print_help(chosen, tables);
        return DONE;
    }
    if (insert_hub_name(words, &arguments) != DONE)
        return WRONG_USAGE;
    if (arguments < chosen->min_arguments || arguments > chosen->max_arguments)
        return wrong_usage("too %s arguments; usage: nibble %s %s",
                           arguments < chosen->min_arguments ? "few" : "many", chosen->name,
                           chosen->arguments);
    static const char *const types[] = {"auto", "compact", "q8_0", "keep", NULL};
    int type = find_word("--type", common.type, types);
    if (type < 0)
        return WRONG_USAGE;
    common.type = types[type];
    static const char *const poolings[] = {"last", "mean", "cls", NULL};
    int pooling = find_word("--pooling", common.pooling, poolings);
    if (pooling < 0)
        return WRONG_USAGE;
    common.pooling = common.pooling ? poolings[pooling] : NULL;
    outcome device = check_device();
    return device == DONE ? chosen->run(words, arguments) : device;
}
