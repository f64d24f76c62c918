/* probe_allocations CALL PATH makes each allocation of a call fail in turn, those of libc, yyjson, PCRE2 and
 * utf8proc included: first that one alone, then with all after it. The call must say that memory ran out and
 * keep nothing, and the next must give the usual result. Prints the number of allocations. PROBE_LORA
 * may name an adapter for the model. */
#include "uses.h"

#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* ---- The allocator ---- */

#ifdef __SANITIZE_ADDRESS__
#define REAL(name) __interceptor_##name
/* It allocates for libc behind our back, finds leaks itself, and needs memory to start a thread. */
enum { COUNTS_BLOCKS = 0, THREADS = 1 };
#else
#define REAL(name) __libc_##name
enum { COUNTS_BLOCKS = 1, THREADS = 2 };
#endif
#define UNCHECKED                                                                                            \
    __attribute__((no_sanitize("address", "undefined"))) /* runs before the sanitizer is ready */
#define REPLACES __attribute__((visibility("default"))) UNCHECKED

void *REAL(malloc)(size_t), *REAL(calloc)(size_t, size_t), *REAL(realloc)(void *, size_t);
void *REAL(memalign)(size_t, size_t), REAL(free)(void *);

static atomic_long asked, blocks, mapped_bytes;
static long first_refused = LONG_MAX, last_refused = LONG_MAX;

UNCHECKED static bool refuses(void) {
    long number = asked++;
    if (number < first_refused || number > last_refused)
        return false;
    errno = ENOMEM;
    return true;
}

UNCHECKED static void *counted(void *block) {
    blocks += block != NULL;
    return block;
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved */
REPLACES void *malloc(size_t bytes) {
    return refuses() ? NULL : counted(REAL(malloc)(bytes));
}

REPLACES void *calloc(size_t count, size_t bytes) {
    return refuses() ? NULL : counted(REAL(calloc)(count, bytes));
}

REPLACES void *realloc(void *block, size_t bytes) {
    if (!block)
        return malloc(bytes);
    return bytes > malloc_usable_size(block) && refuses() ? NULL : REAL(realloc)(block, bytes);
}

REPLACES int posix_memalign(void **block, size_t alignment, size_t bytes) {
    return !refuses() && (*block = counted(REAL(memalign)(alignment, bytes))) ? 0 : ENOMEM;
}

REPLACES void free(void *block) {
    blocks -= block != NULL;
    REAL(free)(block);
}

REPLACES void *mmap(void *address, size_t bytes, int protection, int flags, int descriptor, off_t offset) {
    long mapped = refuses() ? -1 : syscall(SYS_mmap, address, bytes, protection, flags, descriptor, offset);
    mapped_bytes += mapped == -1 ? 0 : (long)bytes;
    return (void *)mapped; /* NOLINT(performance-no-int-to-ptr) */
}

REPLACES int munmap(void *address, size_t bytes) {
    mapped_bytes -= (long)bytes;
    return (int)syscall(SYS_munmap, address, bytes);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

/* ---- The calls ---- */

static const char *path;
static nb_model *model;
static nb_session *session;

static nb_status open_model(const char *type, nb_model **opened) {
    nb_model_options options = {
        .size = sizeof options, .device = "cpu", .threads = THREADS, .type = type, .pooling = "last"};
    options.lora = getenv("PROBE_LORA");
    return nb_model_open(path, &options, opened);
}

static nb_status load_as(const char *type, uint64_t *digest) {
    nb_model *opened;
    nb_session *created = NULL;
    const nb_tokenizer *tokenizer;
    NB_TRY(open_model(type, &opened));
    nb_status status = nb_model_get_tokenizer(opened, &tokenizer);
    if (status == NB_OK)
        status = nb_session_create(opened, &small_session, &created);
    if (status == NB_OK)
        status = use_choice(created, &(nb_prompt){.size = sizeof(nb_prompt), .text = texts[2]}, digest);
    nb_session_free(created);
    nb_model_close(opened);
    return status;
}

static nb_status load(uint64_t *digest) {
    return load_as("keep", digest);
}

static nb_status load_compact(uint64_t *digest) {
    return load_as("compact", digest);
}

static nb_status inspect(uint64_t *digest) {
    return use_inspect(path, digest);
}

static nb_status tokenize(uint64_t *digest) {
    nb_tokenizer *tokenizer;
    NB_TRY(nb_tokenizer_open(path, &tokenizer));
    nb_status status = use_tokenizer(tokenizer, chat[1].content, digest);
    nb_tokenizer_close(tokenizer);
    return status;
}

static nb_status gather(uint64_t *digest) {
    nb_litert *file;
    nb_device *device;
    NB_TRY(nb_litert_open(path, &file));
    nb_status status = nb_device_open("cpu", THREADS, &device);
    if (status == NB_OK)
        status = use_tables(file, device, digest);
    nb_device_close(device);
    nb_litert_close(file);
    return status;
}

static nb_status generate(uint64_t *digest) {
    return use_generation(session, &chat_prompt, digest);
}

static nb_status call_tool(uint64_t *digest) {
    static const char schema[] = "{\"properties\": {\"a\": {\"enum\": [1, \"b\"]}}}";
    nb_tool tool = {.name = {"f", 1}, .parameters = {schema, sizeof schema - 1}};
    nb_prompt prompt = chat_prompt;
    prompt.tools = &tool;
    prompt.tool_count = 1;
    return use_generation(session, &prompt, digest);
}

static nb_status choose(uint64_t *digest) {
    return use_choice(session, &chat_prompt, digest);
}

static nb_status use_rows(nb_row_result *results, uint64_t *digest) {
    for (size_t i = 0; i < rows.rows; i++)
        fold(digest, results[i].values, sizeof(float));
    nb_free(results);
    return NB_OK;
}

static nb_status classify(uint64_t *digest) {
    nb_row_result *results;
    NB_TRY(
        nb_classify(session, &(nb_task){.size = sizeof(nb_task), .parts = texts}, &choices, &rows, &results));
    return use_rows(results, digest);
}

static nb_status rerank(uint64_t *digest) {
    nb_row_result *results;
    NB_TRY(nb_rerank(session, texts[0], texts[1], &rows, &results));
    return use_rows(results, digest);
}

static nb_status embed(uint64_t *digest) {
    nb_row_result *results;
    NB_TRY(nb_embed(session, &rows, &results));
    return use_rows(results, digest);
}

static nb_status batch_status;

static void hear(void *digest, const nb_event *event) {
    if (event->status == NB_OK)
        fold(digest, &event->token.token, sizeof event->token.token);
    else
        batch_status = event->status;
}

static nb_status batch(uint64_t *digest) {
    nb_batcher *batcher;
    NB_TRY(nb_batcher_create(model, &small_session, &batcher));
    nb_request request = {.size = sizeof request, .on_event = hear, .user = digest, .logprobs = true};
    batch_status = NB_OK;
    for (int i = 0; i < 2 && batch_status == NB_OK; i++, request.prompt_logprobs = true)
        batch_status = nb_batcher_add(batcher, &chat_prompt, &sampling, &request);
    while (nb_batcher_step(batcher))
        continue;
    nb_batcher_free(batcher);
    return batch_status;
}

typedef struct call {
    const char *name;
    nb_status (*make)(uint64_t *digest);
    bool needs_session;
} call;

static const call calls[] = {
    {"load", load, false},         {"compact", load_compact, false}, {"inspect", inspect, false},
    {"tokenize", tokenize, false}, {"gather", gather, false},        {"generate", generate, true},
    {"choose", choose, true},      {"classify", classify, true},     {"rerank", rerank, true},
    {"embed", embed, true},        {"batch", batch, true},           {"call", call_tool, true},
};

/* ---- The trials ---- */

static void require(bool condition, long first, const char *what) {
    if (condition)
        return;
    first_refused = LONG_MAX;
    fprintf(stderr, "allocation %ld: %s (%s)\n", first, what, nb_error_message());
    exit(1);
}

static void empty_cache(void) {
    char pattern[PATH_MAX];
    glob_t found = {0};
    snprintf(pattern, sizeof pattern, "%s/*.gguf", getenv("NIBBLE_CACHE"));
    if (glob(pattern, 0, NULL, &found) == 0)
        unlink(found.gl_pathv[0]);
    globfree(&found);
}

static int free_descriptor(void) {
    int descriptor = dup(STDIN_FILENO);
    close(descriptor);
    return descriptor;
}

typedef struct outcome {
    nb_status status;
    uint64_t digest;
    long allocations;
} outcome;

static outcome attempt(const call *chosen, long first, long last) {
    if (chosen->needs_session)
        require(nb_session_create(model, &small_session, &session) == NB_OK, first, "there is no session");
    if (chosen->make == load_compact)
        empty_cache();
    nb_set_error("no message");
    outcome got = {0};
    asked = 0;
    first_refused = first;
    last_refused = last;
    got.status = chosen->make(&got.digest);
    first_refused = LONG_MAX;
    got.allocations = asked;
    return got;
}

static void try_failure(const call *chosen, outcome usual, long first, long last) {
    long blocks_before = blocks, mapped_before = mapped_bytes;
    int descriptor = free_descriptor();
    outcome got = attempt(chosen, first, last);
    require(got.allocations > first, first, "the call did not get this far");
    require(got.status != NB_OK, first, "there is no error");
    require(strstr(nb_error_message(), "memory") || strstr(nb_error_message(), "threads"), first,
            "the message blames something else");
    uint64_t again = 0; /* neither the session nor the cache may have come to harm */
    if (chosen->needs_session || chosen->make == load_compact)
        require(chosen->make(&again) == NB_OK && again == usual.digest, first, "the next call goes wrong");
    nb_session_free(session);
    require(!COUNTS_BLOCKS || blocks == blocks_before, first, "memory leaks");
    require(mapped_bytes == mapped_before && free_descriptor() == descriptor, first,
            "a file or mapping leaks");
}

int main(int count, char **words) {
    const call *chosen = NULL;
    for (size_t i = 0; count == 3 && i < NB_COUNT(calls); i++)
        chosen = strcmp(calls[i].name, words[1]) == 0 ? &calls[i] : chosen;
    require(chosen && getenv("NIBBLE_CACHE"), -1, "give a call, a path and NIBBLE_CACHE");
    path = words[2];
    require(!chosen->needs_session || open_model("keep", &model) == NB_OK, -1, "the model does not load");
    outcome usual;
    for (int round = 0; round < 2; round++) { /* libc and PCRE2 keep some of what the first round gets */
        usual = attempt(chosen, LONG_MAX, LONG_MAX);
        require(usual.status == NB_OK, -1, "the call fails as it is");
        nb_session_free(session);
    }
    for (long first = 0; first < usual.allocations; first++) {
        try_failure(chosen, usual, first, first);
        try_failure(chosen, usual, first, LONG_MAX);
    }
    nb_model_close(model);
    printf("%ld\n", usual.allocations);
    return 0;
}
