/* The chunks, and the tokens of each that count, are those of llama-perplexity, so the figures compare. */
#include "corpus.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_CHUNK = 512, MIN_CHUNK = 4, LOGIT_VALUES = 8 << 20 };

static const char *against;
static int64_t max_chunks = -1;

static const option options[] = {
    {"--against MODEL", OPTION_TEXT, &against, "compare with this model, as stored and with no --lora"},
    {"--chunks N", OPTION_LIMIT, &max_chunks, "stop after N chunks of -c tokens (here 512 by default)"},
    {0},
};

/* A running mean, with the sum of squared distances from it. */
typedef struct tally {
    double count;
    double mean;
    double spread;
} tally;

static void add(tally *sum, double value) {
    double distance = value - sum->mean;
    sum->mean += distance / ++sum->count;
    sum->spread += distance * (value - sum->mean);
}

static double standard_error(tally sum) {
    return sum.count > 1 ? sqrt(sum.spread / (sum.count - 1) / sum.count) : 0;
}

typedef struct reader {
    const char *name;
    nb_model *model;
    nb_session *session;
    float *logits;
    tally loss;
} reader;

typedef struct study {
    reader readers[2]; /* the model, then the reference */
    size_t reader_count;
    uint32_t vocabulary;
    uint32_t chunk;
    uint32_t rows; /* of logits at a time */
    uint64_t chunks;
    int32_t *ids;
    corpus text;
    tally divergence;
    tally agreement;
} study;

typedef struct softmax {
    uint32_t top;
    double log_sum;
    double lead; /* the expected excess of these logits over the other row's */
} softmax;

static softmax take_softmax(const float *logits, const float *other, uint32_t count) {
    uint32_t top = 0;
    for (uint32_t i = 1; i < count; i++)
        if (logits[i] > logits[top])
            top = i;
    double sum = 0, lead = 0;
    for (uint32_t i = 0; i < count; i++) {
        double share = expf(logits[i] - logits[top]);
        sum += share;
        lead += share * ((double)logits[i] - other[i]);
    }
    return (softmax){top, logits[top] + log(sum), lead / sum};
}

static bool score_row(study *job, size_t row, int32_t next) {
    softmax found[2] = {0};
    for (size_t i = 0; i < job->reader_count; i++) {
        reader *one = &job->readers[i];
        const float *logits = one->logits + row * job->vocabulary;
        found[i] = take_softmax(logits, job->readers[0].logits + row * job->vocabulary, job->vocabulary);
        if (!isfinite(found[i].log_sum + found[i].lead))
            return fail("%s gives logits that are not finite", one->name);
        add(&one->loss, found[i].log_sum - logits[next]);
    }
    if (against) {
        add(&job->divergence, fmax(found[1].lead - (found[1].log_sum - found[0].log_sum), 0));
        add(&job->agreement, found[0].top == found[1].top);
    }
    return true;
}

/* The first half of a chunk is context, and its last token has nothing to predict. */
static bool score_chunk(study *job, uint64_t index) {
    if (fread(job->ids, sizeof *job->ids, job->chunk, job->text.ids) != job->chunk)
        return fail("cannot read a temporary file");
    if (job->text.bos >= 0)
        job->ids[0] = job->text.bos;
    uint32_t end = job->chunk - 1;
    for (uint32_t done = 0, scored = job->chunk / 2; scored < end; done = scored) {
        uint32_t rows = end - scored < job->rows ? end - scored : job->rows;
        nb_input input = {.tokens = job->ids + done, .count = scored + rows - done, .outputs = rows};
        for (reader *one = job->readers; one < job->readers + job->reader_count; one++) {
            nb_batch batch = {.size = sizeof batch,
                              .inputs = &input,
                              .input_count = 1,
                              .logits = one->logits,
                              .logits_capacity = (size_t)rows * job->vocabulary};
            if (!check(nb_session_truncate(one->session, 0, done)) ||
                !check(nb_session_run(one->session, &batch)))
                return false;
        }
        for (uint32_t row = 0; row < rows; row++) {
            int32_t next = job->ids[++scored];
            if ((uint32_t)next >= job->vocabulary)
                return fail("the text has token %d, which is outside the model's %u", next, job->vocabulary);
            if (!score_row(job, row, next))
                return false;
        }
        show_progress("scoring", index * end + scored, job->chunks * end);
    }
    return true;
}

/* The session is made at once, so that the next model's plan does not count on its memory. */
static bool open_reader(study *job, reader *one) {
    nb_session_options settings = session_options();
    settings.sequences = 1;
    settings.cache_tokens = job->chunk;
    settings.progress = (nb_progress){0};
    nb_model_options wanted = model_options(&settings, NB_USE_SESSION);
    wanted.longest_context = false; /* the context is a chunk */
    if (!open_model(one->name, wanted, &one->model))
        return false;
    uint32_t trained = nb_model_get_info(one->model)->trained_context;
    if (!common.context && trained >= MIN_CHUNK && trained < job->chunk)
        job->chunk = trained;
    settings.cache_tokens = settings.context = job->chunk;
    return check(nb_session_create(one->model, &settings, &one->session));
}

static bool open_models(study *job) {
    job->chunk = common.context ? common.context : DEFAULT_CHUNK;
    for (reader *one = job->readers; one < job->readers + job->reader_count; one++) {
        if (!open_reader(job, one))
            return false;
        common.type = "keep"; /* these are for the reference */
        common.lora = common.cache_type = NULL;
        const nb_model_info *info = nb_model_get_info(one->model);
        if (job->vocabulary && job->vocabulary != info->vocabulary)
            return fail("the two models have different vocabularies: %u and %u tokens", job->vocabulary,
                        info->vocabulary);
        job->vocabulary = info->vocabulary;
    }
    return true;
}

static bool read_text(study *job, FILE *file) {
    corpus *text = &job->text;
    /* A reference with no tokenizer is taken at its word. */
    if (against && nb_model_get_tokenizer(job->readers[1].model, &text->reference) != NB_OK)
        text->reference = NULL;
    text->max_tokens = max_chunks < 0 ? UINT64_MAX : (uint64_t)max_chunks * job->chunk;
    if (!check(nb_model_get_tokenizer(job->readers[0].model, &text->tokenizer)) || !read_corpus(text, file))
        return false;
    job->chunks = (text->tokens < text->max_tokens ? text->tokens : text->max_tokens) / job->chunk;
    return job->chunks ||
           fail("%s is too short: it has %" PRIu64 " tokens, and a chunk takes %u (-c sets that)", text->name,
                text->tokens, job->chunk);
}

static bool score_text(study *job) {
    job->rows = LOGIT_VALUES / job->vocabulary + 1;
    job->rows = job->rows < job->chunk / 2 ? job->rows : job->chunk / 2;
    for (reader *one = job->readers; one < job->readers + job->reader_count; one++)
        one->logits = allocated(calloc(job->rows, job->vocabulary * sizeof *one->logits));
    job->ids = allocated(calloc(job->chunk, sizeof *job->ids));
    bool done = true;
    for (uint64_t i = 0; done && i < job->chunks; i++)
        done = score_chunk(job, i);
    return done;
}

typedef struct figure {
    const char *key;
    const char *error_key;
    const char *label;
    double value;
    double error;
} figure;

static bool print_figures(const study *job) {
    tally loss = job->readers[0].loss, reference = job->readers[1].loss;
    const figure figures[] = {
        {"perplexity", "perplexity_error", "perplexity", exp(loss.mean),
         exp(loss.mean) * standard_error(loss)},
        {"reference_perplexity", "reference_perplexity_error", "reference's perplexity", exp(reference.mean),
         exp(reference.mean) * standard_error(reference)},
        {"kl_divergence", "kl_divergence_error", "KL divergence", job->divergence.mean,
         standard_error(job->divergence)},
        {"top_token_agreement", "top_token_agreement_error", "top-token agreement", job->agreement.mean,
         standard_error(job->agreement)},
    };
    const figure *end = against ? figures + sizeof figures / sizeof *figures : figures + 1;
    if (!common.json) {
        for (const figure *one = figures; one < end; one++)
            printf("%-24s %.5g +/- %.2g\n", one->label, one->value, one->error);
        printf("%.0f tokens scored, in %" PRIu64 " chunks of %u\n", loss.count, job->chunks, job->chunk);
        return true;
    }
    yyjson_mut_doc *json = new_json();
    yyjson_mut_val *result = yyjson_mut_doc_get_root(json);
    yyjson_mut_obj_add_uint(json, result, "tokens", (uint64_t)loss.count);
    yyjson_mut_obj_add_uint(json, result, "chunks", job->chunks);
    yyjson_mut_obj_add_uint(json, result, "context", job->chunk);
    for (const figure *one = figures; one < end; one++) {
        yyjson_mut_obj_add_real(json, result, one->key, one->value);
        yyjson_mut_obj_add_real(json, result, one->error_key, one->error);
    }
    return print_json(json);
}

static outcome perplexity(char **arguments, size_t count) {
    (void)count;
    if (!max_chunks)
        return wrong_usage("--chunks takes 1 or more, or -1 for all");
    if (common.context && common.context < MIN_CHUNK)
        return wrong_usage("a chunk (-c) takes at least %d tokens", MIN_CHUNK);
    bool piped = strcmp(arguments[1], "-") == 0;
    FILE *file = piped ? stdin : fopen(arguments[1], "re");
    if (!file) {
        fail("cannot open %s: %s", arguments[1], strerror(errno));
        return FAILED;
    }
    study job = {.readers = {{.name = arguments[0]}, {.name = against}},
                 .reader_count = against ? 2 : 1,
                 .text = {.name = piped ? "the input" : arguments[1]}};
    bool done = open_models(&job) && read_text(&job, file) && score_text(&job) && print_figures(&job);
    for (size_t i = 0; i < sizeof job.readers / sizeof *job.readers; i++) {
        free(job.readers[i].logits);
        nb_session_free(job.readers[i].session);
        nb_model_close(job.readers[i].model);
    }
    free(job.ids);
    if (job.text.ids)
        fclose(job.text.ids);
    if (!piped)
        fclose(file);
    return done ? DONE : FAILED;
}

const command perplexity_command = {
    .name = "perplexity",
    .arguments = "MODEL FILE",
    .min_arguments = 2,
    .max_arguments = 2,
    .summary = "Measure how well a model predicts a text, and how far it is from another model",
    .example = "nibble perplexity smol.gguf book.txt --against HuggingFaceTB/SmolLM2-135M-Instruct",
    .options = options,
    .runs_model = true,
    .run = perplexity,
};
