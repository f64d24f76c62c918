/* What the commands share. A command is one file that defines a `command`, and a line in main.c. */
#ifndef NIBBLE_COMMON_COMMON_H
#define NIBBLE_COMMON_COMMON_H

#include "harness/clock.h"
#include "nibble/hub.h"
#include "json/read.h"

#include <stdio.h>
#include <string.h>

static inline nb_text text_of(const char *string) {
    return (nb_text){string, strlen(string)};
}

/* Editors put a byte order mark before a file's text, and "$(cat FILE)" carries it into an argument. */
static inline nb_text without_bom(nb_text text) {
    static const char mark[] = "\uFEFF";
    size_t bytes = sizeof mark - 1;
    bool marked = text.length >= bytes && memcmp(text.data, mark, bytes) == 0;
    return marked ? (nb_text){text.data + bytes, text.length - bytes} : text;
}

/* ---- Text (text.c) ---- */

/* A text that grows. A zeroed one is empty. Once it has `data`, which is from malloc, a NUL follows the text.
 */
typedef struct text_buffer {
    char *data;
    size_t length;
    size_t capacity;
} text_buffer;

static inline nb_text text_in(const text_buffer *buffer) {
    return (nb_text){buffer->data ? buffer->data : "", buffer->length};
}

void buffer_append(text_buffer *buffer, nb_text text);
/* Keeps the first `length` bytes. */
void buffer_cut(text_buffer *buffer, size_t length);
bool is_blank_text(nb_text text);

/* These two report their own failures, in which `name` stands for the text. */
/* All of a file but a BOM, with a NUL after it. Free `*data` whatever happens. */
bool read_stream(FILE *file, const char *name, size_t max_mib, char **data, size_t *length);
/* `*document` is NULL after a failure. */
bool read_json_text(nb_text text, const char *name, yyjson_doc **document);

/* ---- Commands and their options (options.c) ---- */

typedef enum outcome { DONE = 0, FAILED = 1, WRONG_USAGE = 2 } outcome;

typedef struct text_list {
    const char **items;
    size_t count;
} text_list;

typedef enum option_kind {
    OPTION_SWITCH,   /* bool */
    OPTION_TEXT,     /* const char * */
    OPTION_TEXTS,    /* text_list: the option may be repeated */
    OPTION_COUNT,    /* uint32_t */
    OPTION_LIMIT,    /* int64_t: a count, or -1 */
    OPTION_REAL,     /* float, 0 or more */
    OPTION_SIGNED,   /* float */
    OPTION_FRACTION, /* float, from 0 to 1 */
} option_kind;

typedef struct option {
    const char *spelling; /* as the help shows it: "-t, --threads N" */
    option_kind kind;
    void *value;
    const char *help;
} option;

typedef struct command {
    const char *name;
    const char *arguments; /* "MODEL [PROMPT]" */
    size_t min_arguments;
    size_t max_arguments;
    const char *summary;
    const char *example;
    const option *options; /* ends with a zeroed entry; may be NULL */
    bool runs_model;       /* takes --device and the other model options; every command takes --json */
    outcome (*run)(char **arguments, size_t count);
} command;

typedef struct common_flags {
    const char *device;
    const char *type;
    const char *pooling;
    const char *lora; /* resolve_model turns it into a path */
    uint32_t threads;
    uint32_t context;
    uint32_t batch;
    const char *cache_type;
    float snapshot_memory; /* in GB, like the next two */
    float gpu_memory;
    float host_memory;
    int64_t gpu_layers; /* -1 leaves it to the plan */
    uint32_t cpu_moe_layers;
    bool json;
} common_flags;

extern common_flags common;

#define THREADS_OPTION                                                                                       \
    { "-t, --threads N", OPTION_COUNT, &common.threads, "CPU threads (default: the usable cores)" }

#define LORA_OPTION                                                                                          \
    {                                                                                                        \
        "--lora ADAPTER", OPTION_TEXT, &common.lora,                                                         \
            "merge in a PEFT folder or a GGUF adapter, by path or hub name"                                  \
    }

#define POOLING_OPTION                                                                                       \
    { "--pooling KIND", OPTION_TEXT, &common.pooling, "last: embed with a model whose files give no pooling" }

/* Whether the command line has the option whose variable this is. */
bool was_given(const void *value);
/* The place of an option's value among `words`, which end with NULL, in any case; the first if it was not
 * given. Otherwise reports wrong usage and returns -1. */
int find_word(const char *name, const char *value, const char *const *words);
/* Reads the words after the command's name, then runs it or prints its help. */
outcome execute(const command *chosen, char **words, size_t count);

/* ---- Slips (nearest.c) ---- */

/* A zeroed one has found none. */
typedef struct nearest_word {
    nb_text word;
    size_t distance;
} nearest_word;

/* Keeps `known` if it is like `typed`, and more so than any before. */
void consider_word(nearest_word *nearest, const char *typed, nb_text known);

/* Another program's word for something. */
typedef struct synonym {
    const char *theirs;
    const char *ours;
} synonym;

/* The list ends with a zeroed entry. NULL if `typed` is not in it. */
const char *find_synonym(const synonym *synonyms, const char *typed);

/* ---- Output (output.c) ---- */

/* For UTF-8 from a model or a file. A terminal would obey its control characters, so there they are spelled
 * as in JSON, but for tabs and newlines. A pipe or a file gets the text as it is. */
void print_safely(FILE *to, nb_text text);

/* Each writes one line on stderr. `fail` and `check` return whether all is well. */
void tell(const char *format, ...) __attribute__((format(printf, 1, 2)));
bool fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
bool check(nb_status status);
outcome wrong_usage(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Returns a new allocation. If it has failed, says so and exits. */
void *allocated(void *allocation) __attribute__((returns_nonnull));
/* From malloc, through `allocated`. */
char *format_text(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));
typedef struct size_text {
    char text[16];
} size_text;
/* As "4.9 GB". */
size_text format_size(uint64_t bytes);
/* In $TMPDIR, which tmpfile ignores. It goes when it is closed. NULL after a failure, which is reported. */
FILE *temporary_file(void);
/* Only such a string can go into JSON. */
bool is_utf8(const char *string);

/* An empty object, in a document that exits as `allocated` does, so additions to it need no check. */
yyjson_mut_doc *new_json(void);
/* Prints the document as one line, and frees it. */
bool print_json(yyjson_mut_doc *json);
bool flush_output(void);

/* ---- Progress (progress.c) ---- */

/* Draws a bar on stderr, if that is a terminal and the work takes a while. It goes when done == total. */
void show_progress(const char *label, uint64_t done, uint64_t total);
/* The same for bytes that arrive, with their size, their speed and the time left. */
void show_transfer(const char *label, uint64_t done, uint64_t total);
void clear_progress(void);

/* While caught, one Ctrl-C sets `interrupted` and cancels calls that were given `progress_bar`. */
void catch_interrupt(bool caught);
/* The same, but a second one does not end the process. */
void catch_every_interrupt(void);
/* The same for SIGTERM and SIGHUP, unless they are ignored. */
void catch_termination(bool caught);
/* Dies of the signal that was caught, if there was one. That tells a calling shell to stop too. */
void pass_signal_on(void);
bool interrupted(void);
void forget_interrupt(void);
extern const nb_progress progress_bar;

/* ---- Models (model.c). These report their own failures. ---- */

/* Turns a path or a hub name into a local path, and --lora too. `force` is that of nb_download. Free `*path`
 * with nb_free. */
bool resolve_model(const char *name, nb_purpose purpose, bool force, char **path);
/* The same with any options, whose size, progress and notes it sets. This one leaves failures to the caller.
 */
nb_status fetch_model(const char *name, nb_download_options options, char **path);
/* Session options as the common flags say. */
nb_session_options session_options(void);
/* Model options likewise, with a plan for such a session, which they point to. */
nb_model_options model_options(const nb_session_options *session, nb_use use);
/* Opens a path or a hub name, and says what runs it. */
bool open_model(const char *name, nb_model_options options, nb_model **model);
/* The same for a path that resolve_model gave. */
bool load_model(const char *path, nb_model_options options, nb_model **model);

#endif
