/* Nibble's engine: load a language model, then generate text or score choices. See docs/engine.md.
 *
 * The rules of kernels.h hold here too. Models and tokenizers are immutable and may be shared between
 * threads; a session has one caller at a time. Text is UTF-8. */
#ifndef NIBBLE_ENGINE_H
#define NIBBLE_ENGINE_H

#include "nibble/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Frees an array or a string that a call returned. */
NB_API void nb_free(void *result);
/* Sets this thread's nb_error_message. It is for libraries that build on this one, as libnibble-hub does. */
NB_API void nb_set_error_message(const char *message);

/* For a server that shares memory among its clients. It hears of the memory that grows with a call's input:
 * rendered prompts, tokens, grammars and results. Returning false fails the call with NB_ERROR_MEMORY. What
 * nb_free or another thread frees is not given back, and some that is given back may be older than the meter.
 */
typedef struct nb_memory_meter {
    bool (*take)(void *user, size_t bytes);
    void (*give_back)(void *user, size_t bytes);
    void *user;
} nb_memory_meter;

/* It holds for this thread's calls, until a zeroed one is set. */
NB_API void nb_set_memory_meter(nb_memory_meter meter);

/* Called on the caller's thread during "quantizing", "loading", "reading" (a prompt) and "scoring".
 * Returning false ends the call with NB_ERROR_CANCELLED. */
typedef struct nb_progress {
    bool (*report)(void *user, const char *stage, uint64_t done, uint64_t total);
    void *user;
} nb_progress;

/* ---- Files ---- */

/* The metadata and tensors of a GGUF, safetensors or LiteRT file, or of a checkpoint folder, as JSON.
 * Free `*json` with nb_free. */
NB_API nb_status nb_inspect(const char *path, char **json);

typedef struct nb_quantize_options {
    size_t size;
    /* "compact", "q4_k_m", "q8_0" or "f16". "auto" (or NULL) is q8_0 under 3 billion parameters, else
     * compact. */
    const char *type;
    uint32_t threads;
    nb_progress progress;
    bool force;       /* replace `out` if it exists; otherwise that is an error */
    const char *lora; /* as in nb_model_options */
} nb_quantize_options;

/* Later versions may add fields at the end. */
typedef struct nb_quantize_result {
    uint64_t file_bytes;
    uint64_t weight_bytes;
    uint64_t parameters;
    double relative_error; /* the root of the summed squared changes over the summed squared weights */
    const char *caveat;    /* why llama.cpp will not run the file as Nibble does, or NULL */
    const char *type;      /* that was written */
} nb_quantize_result;

/* Writes a checkpoint or an unquantized GGUF file as the GGUF file `out`, which appears only once it is
 * whole. `options` and `result` may be NULL. Free `*result` with nb_free. See docs/quantize.md. */
NB_API nb_status nb_quantize(const char *path, const char *out, const nb_quantize_options *options,
                             nb_quantize_result **result);

/* A file that nb_model_open has cached. */
typedef struct nb_quantized_copy {
    const char *path;
    const char *source; /* the real path of its checkpoint, or NULL if that is not known */
    const char *lora;   /* that of its adapter, or NULL */
    uint64_t bytes;
    bool unfinished;
} nb_quantized_copy;

/* Unfinished copies and those of version 0.1 do not name their source. They get one if it is among `folders`,
 * which are real paths. Free `*copies` with nb_free. hub.h's nb_list gives the downloads too. */
NB_API nb_status nb_list_quantized(const char *const *folders, size_t folder_count,
                                   nb_quantized_copy **copies, size_t *count);

/* ---- Text ---- */

typedef struct nb_tokenizer nb_tokenizer;

typedef struct nb_text {
    const char *data;
    size_t length;
} nb_text;

/* A function that the model may call. See docs/tools.md. */
typedef struct nb_tool {
    nb_text name;
    nb_text description; /* may be empty */
    nb_text parameters;  /* the JSON Schema of an object; empty if it takes none */
    bool strict;         /* refuse a keyword that cannot be enforced, and do not pass over it */
} nb_tool;

typedef struct nb_tool_call {
    nb_text id; /* which the message with its result repeats; may be empty */
    nb_text name;
    nb_text arguments; /* a JSON object */
} nb_tool_call;

/* All but the first two fields may be left zero. */
typedef struct nb_message {
    const char *role;
    nb_text content;
    nb_text reasoning;              /* of an assistant, for the templates that show it again */
    const nb_tool_call *tool_calls; /* of an assistant */
    size_t tool_call_count;
    nb_text tool_call_id; /* of the role "tool": the call that this is the result of */
} nb_message;

/* Whether a model that can reason before it answers should. See docs/text.md. */
typedef enum nb_thinking {
    NB_THINKING_DEFAULT = 0, /* as the chat template has it */
    NB_THINKING_ON = 1,
    NB_THINKING_OFF = 2,
} nb_thinking;

/* Exactly one of messages, text and ids. */
typedef struct nb_prompt {
    size_t size;
    const nb_message *messages; /* through the chat template */
    size_t message_count;
    nb_thinking thinking; /* only with messages */
    nb_text text;         /* raw: control tokens are read, and one BOS is added if the model wants it */
    const int32_t *ids;   /* used untouched */
    size_t id_count;

    /* The rest are only for messages. */
    const nb_tool *tools;
    size_t tool_count;
    const char *reasoning_effort; /* "minimal", "low", "medium" or "high", for a template that reads it */
    nb_text template_arguments;   /* a JSON object of further variables for the template */
    bool continue_last;           /* the reply goes on from the last message, which is an assistant's */
} nb_prompt;

/* Reads only the tokenizer of a GGUF file or a checkpoint folder. */
NB_API nb_status nb_tokenizer_open(const char *path, nb_tokenizer **tokenizer);
NB_API void nb_tokenizer_close(nb_tokenizer *tokenizer);

typedef enum nb_tokenize_flag {
    NB_TOKENIZE_ADD_SPECIAL = 1,  /* start with one BOS, if the model wants it */
    NB_TOKENIZE_PARSE_SPECIAL = 2 /* read "<|im_end|>" and the like as control tokens, not as text */
} nb_tokenize_flag;

/* A token, and the bytes of a text that it came from. Tokens that share a character each get all of it. */
typedef struct nb_token_span {
    int32_t token;
    size_t start, end; /* both 0 for a BOS that was added */
} nb_token_span;

/* Free the ids, the spans or the text of these five with nb_free. */
NB_API nb_status nb_tokenize(const nb_tokenizer *tokenizer, nb_text text, uint32_t flags, int32_t **ids,
                             size_t *count);
NB_API nb_status nb_tokenize_spans(const nb_tokenizer *tokenizer, nb_text text, uint32_t flags,
                                   nb_token_span **spans, size_t *count);
/* The ids that generating would start from. Messages go through the chat template, up to where the
 * assistant's reply starts, and stay text: nothing in them becomes a control token. */
NB_API nb_status nb_tokenize_prompt(const nb_tokenizer *tokenizer, const nb_prompt *prompt, int32_t **ids,
                                    size_t *count);
/* The text of `ids`, NUL-terminated, without control tokens. */
NB_API nb_status nb_detokenize(const nb_tokenizer *tokenizer, const int32_t *ids, size_t count, char **text,
                               size_t *length);
/* The same, with each control token as its name. */
NB_API nb_status nb_detokenize_special(const nb_tokenizer *tokenizer, const int32_t *ids, size_t count,
                                       char **text, size_t *length);
/* One token's bytes, which may be part of a character, or a control token's name. The tokenizer owns them.
 * Empty for an id that it lacks. */
NB_API nb_text nb_token_text(const nb_tokenizer *tokenizer, int32_t id);

/* ---- Models ---- */

typedef struct nb_model nb_model;

enum { NB_MAX_DEFAULT_CONTEXT = 8192 };

/* A field that is 0 or NULL takes its value from the model's plan. Where memory allows, that is as given
 * here. */
typedef struct nb_session_options {
    size_t size;
    uint32_t context;      /* tokens in one sequence: the model's own, up to the above. At most its own */
    uint32_t sequences;    /* the model's default_sequences */
    uint64_t cache_tokens; /* in all sequences, shared ones counted once: `context` */
    uint32_t batch;        /* tokens in one step: 512, or on a GPU 2048 */
    nb_progress progress;
    /* For the snapshots that let a model with recurrent layers or sliding windows go back: 512 MiB and
     * one snapshot for each sequence, up to 4 GiB. */
    uint64_t snapshot_bytes;
    const char *cache_type; /* "f16"; or "q8" or "q4", which are smaller and less exact */
} nb_session_options;

/* What the session is for, which a model's plan leaves room for. */
typedef enum nb_use {
    NB_USE_SESSION,
    NB_USE_TABLE,   /* it has table_sequences */
    NB_USE_BATCHER, /* with a cache of up to four contexts, and sequences for scoring */
} nb_use;

enum { NB_NO_GPU_LAYERS = -1 };

typedef struct nb_model_options {
    size_t size;
    const char *device; /* this and `threads` as for nb_device_open */
    uint32_t threads;
    /* For a checkpoint: "keep" runs it as stored, and "q8_0" and "compact" quantize it once and cache that.
     * "auto" (or NULL) takes the one that the model's size calls for. */
    const char *type;
    nb_progress progress;
    const char *pooling; /* for nb_embed: "last", or NULL for the one that the model's files give */
    const char *lora;    /* a PEFT folder or a GGUF adapter to merge into the weights, or NULL */

    /* The rest is for the plan, which divides the model between a GPU and the host. */
    const nb_session_options *session; /* to leave room for; may be NULL */
    nb_use use;
    bool longest_context; /* the default context is the longest that costs no speed, from 4096 up */
    uint64_t gpu_bytes;   /* the most that the plan may give to a GPU; 0 for what is free */
    uint64_t host_bytes;  /* what it takes to be free on the host; 0 to ask the system */
    /* Either of these two fixes the split. 0 leaves it to the plan. */
    int32_t gpu_layers;      /* the last layers, which go to the GPU; or NB_NO_GPU_LAYERS */
    uint32_t cpu_moe_layers; /* the first layers, whose experts stay on the host */
} nb_model_options;

/* What one device holds, in bytes. */
typedef struct nb_plan_part {
    char device[320];    /* its description; empty if the plan does not use it */
    uint64_t free_bytes; /* that the plan could use; UINT64_MAX if that is not known */
    uint64_t weight_bytes;
    uint64_t cache_bytes;  /* of KV pages */
    uint64_t state_bytes;  /* of the sequences and their snapshots */
    uint64_t work_bytes;   /* for a step */
    uint64_t decode_bytes; /* of the weights, what one decoding step reads */
} nb_plan_part;

/* Where a model and one session go. */
typedef struct nb_plan {
    size_t size;
    nb_plan_part gpu;
    nb_plan_part host;
    uint32_t layers;
    /* What the host has. Counts are from the first layer. */
    bool host_embedding;
    uint32_t host_layers;        /* whole, with their KV pages */
    uint32_t host_feed_forwards; /* those, and further layers of which it has only the experts or the MLP */
    uint32_t stream_tokens;      /* a step of this many sends those weights to the GPU; 0 if none does */
    nb_session_options session;  /* with all but `progress` filled in */
    double decode_rate;          /* the expected tokens/s of one short sequence; from nb_plan_model only */
    char summary[1024]; /* one line: the device, the split, and why a better device was passed over */
} nb_plan;

/* Owned by the model. Later versions may add fields at the end. */
typedef struct nb_model_info {
    const char *architecture;
    uint32_t vocabulary; /* tokens, and so the logits in a row */
    uint32_t width;
    uint32_t layers;
    uint32_t trained_context;
    uint64_t parameters;
    uint64_t weight_bytes;       /* as stored */
    uint64_t decode_bytes;       /* of those, the bytes that one decoding step reads */
    uint64_t kv_bytes_per_token; /* over the layers that see the whole context */
    /* What a checkpoint runs as: "keep", "q8_0", "compact", or "packed" if it came quantized. NULL for GGUF.
     */
    const char *type;
    uint32_t default_context; /* of a session that asks for none */
    uint64_t state_bytes; /* that each sequence keeps beside its KV pages, in a model with recurrent layers */
    /* Those of a session that asks for none, and those that suit a table's rows. They are 32 and 128, or as
     * many as have their states in 1 GiB, but at least 4. The plan lowers them where memory is short. */
    uint32_t default_sequences;
    uint32_t table_sequences;
} nb_model_info;

/* `path` is a GGUF file, its first shard, or a checkpoint folder. `options` may be NULL. */
NB_API nb_status nb_model_open(const char *path, const nb_model_options *options, nb_model **model);
/* Fails as nb_model_open would for the model's settings and its tensors' names, shapes and types, but loads
 * nothing. With `with_tokenizer`, a model that has no usable tokenizer gives NB_ERROR_UNSUPPORTED. */
NB_API nb_status nb_check_model(const char *path, bool with_tokenizer);
/* Gives the plan that nb_model_open would now make, without loading or quantizing. Set the plan's `size`. */
NB_API nb_status nb_plan_model(const char *path, const nb_model_options *options, nb_plan *plan);
NB_API void nb_model_close(nb_model *model);
NB_API const nb_model_info *nb_model_get_info(const nb_model *model);
NB_API const nb_plan *nb_model_get_plan(const nb_model *model);
/* The model owns its device and its tokenizer: do not close them. */
NB_API nb_device *nb_model_get_device(const nb_model *model);
/* Fails, with the reason, for a model that has no usable tokenizer. Such a model still takes ids. */
NB_API nb_status nb_model_get_tokenizer(const nb_model *model, const nb_tokenizer **tokenizer);

/* ---- Sessions: numbered sequences of tokens over one paged KV cache ---- */

typedef struct nb_session nb_session;

/* The model must outlive the session. `options` may be NULL. */
NB_API nb_status nb_session_create(const nb_model *model, const nb_session_options *options,
                                   nb_session **session);
NB_API void nb_session_free(nb_session *session);
/* Any thread may call this. The call that is using the session, or the generation that has it, ends with
 * NB_ERROR_CANCELLED within a step. If there is none, nothing happens. */
NB_API void nb_session_cancel(nb_session *session);

typedef struct nb_input {
    uint32_t sequence;
    const int32_t *tokens; /* appended to the sequence */
    size_t count;
    size_t outputs; /* logits are wanted for this many of the last tokens */
} nb_input;

typedef struct nb_batch {
    size_t size;
    const nb_input *inputs; /* of any lengths, each for another sequence */
    size_t input_count;
    const int32_t *select; /* token ids whose logits are wanted; NULL for the whole vocabulary */
    size_t select_count;
    float *logits;          /* a row for each output, in the order of the inputs */
    size_t logits_capacity; /* in values */
    /* With a `top` of 1 to 128, and no `select`, a row is only its largest logits: descending, the lower id
     * first among equals, and any that are not finite before all others. */
    uint32_t top;
    int32_t *top_ids; /* the token of each of `logits` */
    bool logprobs;    /* with `select`: each value less the log of the sum over the whole vocabulary */
} nb_batch;

/* Runs the model. After a failure every sequence is as it was. */
NB_API nb_status nb_session_run(nb_session *session, const nb_batch *batch);
/* Keeps at most the first `length` tokens of a sequence. A model with recurrent layers or sliding windows may
 * go back to a snapshot, and the next run or fork then reads the tokens after that again. */
NB_API nb_status nb_session_truncate(nb_session *session, uint32_t sequence, size_t length);
/* Makes `to` a copy of `from` that shares its KV pages. */
NB_API nb_status nb_session_fork(nb_session *session, uint32_t from, uint32_t to);

/* ---- Generating and choosing ----
 * Both use sequence 0, and reuse the start of it that matches the prompt. Choosing clears the others. */

typedef struct nb_logit_bias {
    int32_t token;
    float bias; /* added to its logit; -INFINITY bans it */
} nb_logit_bias;

typedef enum nb_tool_choice {
    NB_TOOLS_AUTO = 0,     /* the model answers, or calls tools */
    NB_TOOLS_NONE = 1,     /* it sees the tools, but cannot call one */
    NB_TOOLS_REQUIRED = 2, /* it calls at least one */
} nb_tool_choice;

typedef struct nb_generate_options {
    size_t size;
    uint32_t max_tokens;  /* 0: the model's max_length, if it has one; UINT32_MAX: no limit */
    float temperature;    /* 0 picks the likeliest token */
    uint32_t top_k;       /* 0 for no limit */
    float top_p;          /* 0 or 1 for no limit */
    float min_p;          /* 0 for no limit */
    float repeat_penalty; /* on the last 64 tokens; 0 or 1 for none */
    bool ignore_eos;      /* go on past the end of the turn */
    uint64_t seed;
    const char *const *stop; /* the answer ends before the first of these */
    size_t stop_count;
    float presence_penalty;  /* taken from the logit of each token that the reply has had */
    float frequency_penalty; /* the same, for each time that it has had it */
    const nb_logit_bias *logit_biases;
    size_t logit_bias_count;
    uint32_t reasoning_budget; /* after this many tokens the reasoning is closed; 0 for no limit */

    /* At most one of these two. The answer, which follows any reasoning, is held to it. See docs/schemas.md.
     */
    nb_text json_schema;
    nb_text regex;

    /* For a prompt with tools. */
    nb_tool_choice tool_choice;
    const char *tool_name; /* the one that it must call, or NULL */
    bool single_call;      /* at most one call in a reply */
} nb_generate_options;

/* The `top_p` for one that a user or a file gave. To them 0 means the likeliest token alone, not no limit. */
NB_API float nb_given_top_p(float top_p);

/* Overwrites those sampling settings that the model's files publish, and leaves the rest. A `max_tokens`
 * of 0 becomes the published one. */
NB_API nb_status nb_model_get_sampling(const nb_model *model, nb_generate_options *options);

typedef enum nb_finish {
    NB_FINISH_NONE = 0,
    NB_FINISH_END_OF_TURN = 1,
    NB_FINISH_STOP = 2,
    NB_FINISH_MAX_TOKENS = 3,
    NB_FINISH_CONTEXT = 4,
    NB_FINISH_TOOL_CALLS = 5, /* the end of a turn that has calls */
} nb_finish;

/* What one token adds to a tool call. */
typedef struct nb_call_piece {
    size_t index; /* of the call in its reply */
    /* The id and the name are whole in the call's first piece, and empty in the others. The pieces' arguments
     * are valid UTF-8, and end to end they are a JSON object, unless the reply was cut short. */
    nb_tool_call call;
} nb_call_piece;

/* Owned by the generation, until its next call. Later versions may add fields at the end. */
typedef struct nb_piece {
    nb_text text; /* of the answer: valid UTF-8; empty while a character or a stop string is undecided */
    int32_t token;
    nb_finish finish;
    size_t prompt_tokens;
    size_t generated_tokens;
    nb_text reasoning;    /* valid UTF-8; told from the answer only after a prompt of messages */
    bool still_reasoning; /* in the last piece: the reply ended before its answer */
    bool in_answer;       /* the token added to the answer, though its text may still wait */
    const nb_call_piece *calls;
    size_t call_count;
    size_t offset; /* in the whole answer's text: the byte at which this token starts */
    nb_text stop;  /* with NB_FINISH_STOP, the string that was met */
} nb_piece;

typedef struct nb_generation nb_generation;

/* Reads the prompt, and picks the first token. Until the generation is freed, the session must not be used
 * for anything else. NULL `options` are zeroed ones after nb_model_get_sampling. */
NB_API nb_status nb_generation_create(nb_session *session, const nb_prompt *prompt,
                                      const nb_generate_options *options, nb_generation **generation);
/* Gives one token's piece. The last piece has a `finish`. */
NB_API nb_status nb_generation_next(nb_generation *generation, const nb_piece **piece);
NB_API void nb_generation_free(nb_generation *generation);

typedef struct nb_choices {
    size_t size;
    bool exact; /* also give each logprob and mass, which takes all logits even for one-token choices */
    const nb_text *texts;
    size_t count;
} nb_choices;

/* A choice's mass is its likelihood, less that of the nearest choices whose tokens extend its own. */
typedef struct nb_score {
    double probability; /* its share of all the choices' mass */
    double logprob;     /* of its own tokens, with `exact`; otherwise NaN */
    const int32_t *tokens;
    size_t token_count;
    double mass; /* with `exact`; otherwise NaN */
} nb_score;

/* One score for each choice, in the order given. Free `*scores` with nb_free. */
NB_API nb_status nb_choose(nb_session *session, const nb_prompt *prompt, const nb_choices *choices,
                           nb_score **scores);

/* ---- Many rows at once: classifying, reranking and embedding ----
 * These use all of the session's sequences, one or more for each row in flight, so short rows want
 * table_sequences. The shared prompt prefix stays cached in sequence 0 between calls: give a long job in
 * chunks of some thousand rows. The session's progress counts rows, as "scoring". */

typedef struct nb_table {
    size_t size;
    bool truncate;        /* fit a row into the context by cutting the ends off its longest cells */
    const nb_text *cells; /* row after row. They stay text: nothing in them becomes a control token */
    size_t rows;
    size_t columns; /* 1 for reranking and embedding */
    bool has_ids;   /* for embedding alone: each cell's bytes are int32_t token ids, and not text */
} nb_table;

/* One for each row, in order, all freed by one nb_free. A row that is empty, too long or not UTF-8 fails
 * alone. */
typedef struct nb_row_result {
    nb_status status;
    const char *error;   /* one line, or NULL for NB_OK */
    const float *values; /* NaN after an error */
    double mass;         /* with `exact`, the labels' share of the model's probability; otherwise NaN */
    size_t tokens;       /* in the row's whole prompt */
    size_t cut_bytes;    /* left out of its cells */
} nb_row_result;

enum { NB_MASS_CHECK_ROWS = 32 };

typedef struct nb_task {
    size_t size;
    const nb_text *parts; /* columns + 1: a row's prompt is part 0, cell 0, part 1, cell 1, ... */
    bool raw;             /* no chat template, and control tokens in the parts are read */
    nb_text system;       /* a system message, unless its data is NULL */
    /* The call gives NB_ERROR_LOW_MASS if the labels' mean mass on the first NB_MASS_CHECK_ROWS rows is less.
     * A session that has seen a task pass does not check it again. 0 for 0.001; negative for no check. */
    double min_mass;
} nb_task;

/* A prompt such as "Is {title} about {topic}?", cut at its placeholders. */
typedef struct nb_placeholders {
    size_t count;
    const nb_text *names; /* of the columns, each followed by a NUL */
    const nb_text *parts; /* count + 1, as nb_task takes them */
} nb_placeholders;

/* "{{" and "}}" are braces. A prompt needs at least one {column}. Free `*found` with nb_free. */
NB_API nb_status nb_split_placeholders(nb_text prompt, nb_placeholders **found);

/* A row's values are the labels' probabilities, as nb_choose gives them, but a label's spellings count
 * together: with either case of its first letter, and with or without a space before it. */
NB_API nb_status nb_classify(nb_session *session, const nb_task *task, const nb_choices *labels,
                             const nb_table *table, nb_row_result **results);
/* A passage's one value is the probability of "yes" against "no". An empty `instruction` is web search. */
NB_API nb_status nb_rerank(nb_session *session, nb_text query, nb_text instruction, const nb_table *passages,
                           nb_row_result **results);
/* A text's values are the last layer's state at its last token: the model's `width` of them, scaled to
 * length 1 unless its files say not to. The model needs a pooling, from its files or from nb_model_options.
 */
NB_API nb_status nb_embed(nb_session *session, const nb_table *texts, nb_row_result **results);

/* ---- Many answers at once ----
 * A batcher runs requests together as they come and go. Prompts are read a step's worth at a
 * time, less the pages and messages at their start that a present or past request of the same cache scope
 * shares. Requests wait for a sequence and for pages. */

typedef struct nb_batcher nb_batcher;

enum { NB_MAX_TOP_LOGPROBS = 20 };

/* From the model's own distribution, before any penalty, filter or temperature. */
typedef struct nb_logprob {
    int32_t token;
    float logprob;
} nb_logprob;

/* Valid during the call that it is given to. Later versions may add fields at the end. */
typedef struct nb_event {
    nb_status status;      /* a failure has its nb_error_message, and no other field */
    const nb_piece *piece; /* NULL for a token of the prompt */
    nb_logprob token;      /* NaN without `logprobs`, and for the prompt's first token */
    const nb_logprob *top; /* the likeliest tokens in its place, descending */
    size_t top_count;
    size_t cached_tokens; /* of the prompt, which did not have to run */
} nb_event;

/* Both callbacks are called by whoever runs a step. The last
 * event is a failure or a piece with a `finish`. */
typedef struct nb_request {
    size_t size;
    bool logprobs;
    bool prompt_logprobs; /* first, an event for each token of the prompt, all of which then runs */
    uint32_t top_logprobs;
    void (*on_event)(void *user, const nb_event *event);
    bool (*is_wanted)(void *user); /* asked before each step, unless NULL; false gives NB_ERROR_CANCELLED */
    void *user;
    nb_text cache_scope; /* cached tokens are reused only between requests that have the same bytes here */
    /* Any address that the requests of one caller have in common, or NULL. A group that holds many of the
     * sequences gives some up to those that wait. */
    const void *group;
} nb_request;

/* The batcher has a session of its own, whose cache must hold a context. `options` may be NULL. */
NB_API nb_status nb_batcher_create(const nb_model *model, const nb_session_options *options,
                                   nb_batcher **batcher);
/* Unfinished requests get no further event. */
NB_API void nb_batcher_free(nb_batcher *batcher);
/* Tokenizes and checks a prompt, and queues it. Any thread may call this, even during a step. No argument
 * need outlive the call, but for the request's `user`. */
NB_API nb_status nb_batcher_add(nb_batcher *batcher, const nb_prompt *prompt,
                                const nb_generate_options *options, const nb_request *request);
/* Runs one step, for one caller at a time. Returns how many requests were in it: 0 if there are none. */
NB_API size_t nb_batcher_step(nb_batcher *batcher);

/* The terms on which a session is lent. */
typedef struct nb_loan {
    size_t size;
    nb_text cache_scope; /* this and the next as in nb_request */
    bool (*is_wanted)(void *user);
    /* With this, a scoring call says that there is work, and waits while another thread calls
     * nb_batcher_step. Any number of threads may score so, each on its own session. Without it, the call runs
     * the steps. */
    void (*wake)(void *user);
    void *user;
} nb_loan;

/* Lends a session for nb_choose, nb_classify, nb_rerank and nb_embed, and no other call. They share the
 * batcher's cache and steps with its requests. Any thread may call this. `loan` may be NULL. */
NB_API nb_status nb_batcher_lend_session(nb_batcher *batcher, const nb_loan *loan, nb_session **session);
/* Give each back, in place of nb_session_free, before the batcher is freed. */
NB_API void nb_batcher_return_session(nb_session *session);

#ifdef __cplusplus
}
#endif
#endif
