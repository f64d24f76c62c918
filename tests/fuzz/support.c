#include "support.h"

#include "../c/uses.h"
#include "base/mapping.h"
#include "format/metadata.h"
#include "json/read.h"

#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

enum { WEIGHT_BYTES = 64 << 10 };

#define MARK "\n@@"
#define QUANTIZED "quantized.gguf"

/* An input can name no other file. */
static const char *const names[] = {"model.gguf",
                                    "model-00001-of-00002.gguf",
                                    "model-00002-of-00002.gguf",
                                    "model.tflite",
                                    "config.json",
                                    "model.safetensors",
                                    "model.safetensors.index.json",
                                    "a.safetensors",
                                    "b.safetensors",
                                    "tokenizer.json",
                                    "tokenizer_config.json",
                                    "special_tokens_map.json",
                                    "added_tokens.json",
                                    "chat_template.json",
                                    "chat_template.jinja",
                                    "generation_config.json",
                                    "modules.json",
                                    "config_sentence_transformers.json",
                                    "sentence_bert_config.json",
                                    "1_Pooling/config.json",
                                    "tokenizer.model",
                                    "quantize_config.json",
                                    "lora/adapter_config.json",
                                    "lora/adapter_model.safetensors",
                                    "lora/adapter.gguf",
                                    QUANTIZED};

static char folder[PATH_MAX / 2];

void report_finding(const char *expected) {
    fprintf(stderr, "expected %s (%s)\n", expected, nb_error_message());
    abort();
}

bool succeeded(nb_status status) {
    expect(status == NB_OK || *nb_error_message(), "a message");
    expect(status != NB_ERROR_MEMORY, "that a small input needs little memory");
    nb_set_error("%s", "");
    return status == NB_OK;
}

/* ---- Files are read into heap blocks of their exact size, so that a read past the end is seen ---- */

nb_status __real_nb_mapping_open(const char *path, nb_mapping *mapping);
nb_status __wrap_nb_mapping_open(const char *path, nb_mapping *mapping);
void __real_nb_mapping_close(nb_mapping *mapping);
void __wrap_nb_mapping_close(nb_mapping *mapping);
void __wrap_nb_mapping_release(const nb_mapping *mapping, const void *start, size_t bytes);

nb_status __wrap_nb_mapping_open(const char *path, nb_mapping *mapping) {
    nb_mapping file;
    nb_status status = __real_nb_mapping_open(path, &file);
    *mapping =
        (nb_mapping){file.bytes ? memcpy(malloc(file.bytes), file.data, file.bytes) : NULL, file.bytes};
    __real_nb_mapping_close(&file);
    return status;
}

void __wrap_nb_mapping_close(nb_mapping *mapping) {
    free((void *)mapping->data);
    *mapping = (nb_mapping){0};
}

void __wrap_nb_mapping_release(const nb_mapping *mapping, const void *start, size_t bytes) {
    (void)mapping, (void)start, (void)bytes;
}

/* ---- Unpacking ---- */

const char *in_folder(const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

static void empty_folder(void) {
    for (size_t i = 0; i < NB_COUNT(names); i++)
        unlink(in_folder(names[i]));
}

static void write_weights(FILE *file, nb_text pattern) {
    static char weights[WEIGHT_BYTES];
    size_t filled = NB_MIN(pattern.length, sizeof weights);
    memcpy(weights, pattern.data, filled);
    for (; filled && filled < sizeof weights; filled *= 2)
        memcpy(weights + filled, weights, NB_MIN(filled, sizeof weights - filled));
    fwrite(weights, 1, filled ? sizeof weights : 0, file);
}

/* The first number in a type's name is its bits. */
static uint64_t item_bytes(const char *type) {
    const char *digits = type ? strpbrk(type, "123456789") : NULL;
    return digits ? strtoul(digits, NULL, 10) / 8 : 1;
}

static void add_offsets(yyjson_mut_doc *header) {
    uint64_t end = 0;
    yyjson_mut_obj_iter names = yyjson_mut_obj_iter_with(yyjson_mut_doc_get_root(header));
    for (yyjson_mut_val *name; (name = yyjson_mut_obj_iter_next(&names));) {
        yyjson_mut_val *entry = yyjson_mut_obj_iter_get_val(name);
        yyjson_mut_val *type = yyjson_mut_obj_get(entry, "dtype");
        uint64_t bytes = item_bytes(yyjson_mut_get_str(type));
        yyjson_mut_arr_iter sizes = yyjson_mut_arr_iter_with(yyjson_mut_obj_get(entry, "shape"));
        for (yyjson_mut_val *size; (size = yyjson_mut_arr_iter_next(&sizes));)
            bytes *= yyjson_mut_get_uint(size);
        uint64_t offsets[] = {end, end + bytes};
        end += bytes;
        if (!yyjson_mut_obj_get(entry, "data_offsets"))
            yyjson_mut_obj_add_val(header, entry, "data_offsets",
                                   yyjson_mut_arr_with_uint64(header, offsets, 2));
    }
}

static void write_safetensors_header(FILE *file, nb_text text) {
    yyjson_doc *given = yyjson_read(text.data, text.length, 0);
    yyjson_mut_doc *header = yyjson_doc_mut_copy(given, NULL);
    add_offsets(header);
    char *completed = yyjson_mut_write(header, 0, NULL);
    text = completed ? nb_text_of(completed) : text;
    fwrite(&(uint64_t){text.length}, sizeof(uint64_t), 1, file);
    fwrite(text.data, 1, text.length, file);
    free(completed);
    yyjson_mut_doc_free(header);
    yyjson_doc_free(given);
}

static void write_piece(nb_text piece, nb_text preamble) {
    const char *line_end = memchr(piece.data, '\n', piece.length);
    if (!line_end)
        return;
    bool header_only = piece.data[0] == '+';
    nb_text name = {piece.data + header_only, (size_t)(line_end - piece.data) - header_only};
    nb_text content = {line_end + 1, piece.length - (size_t)(line_end + 1 - piece.data)};
    for (size_t i = 0; i < NB_COUNT(names); i++) {
        if (!nb_text_is(name, names[i]))
            continue;
        FILE *file = fopen(in_folder(names[i]), "wb");
        expect(file, "room for the input's files");
        if (header_only && strstr(names[i], ".safetensors"))
            write_safetensors_header(file, content);
        else
            fwrite(content.data, 1, content.length, file);
        if (header_only)
            write_weights(file, preamble);
        fclose(file);
    }
}

static nb_text take_piece(nb_text *rest) {
    const char *mark = memmem(rest->data, rest->length, MARK, strlen(MARK));
    nb_text piece = {rest->data, mark ? (size_t)(mark - rest->data) : rest->length};
    size_t taken = piece.length + (mark ? strlen(MARK) : 0);
    *rest = (nb_text){rest->data + taken, rest->length - taken};
    return piece;
}

nb_text unpack(const uint8_t *data, size_t size) {
    if (!*folder) {
        expect(getenv("NIBBLE_FUZZ_SCRATCH"), "a folder in NIBBLE_FUZZ_SCRATCH");
        snprintf(folder, sizeof folder, "%s/XXXXXX", getenv("NIBBLE_FUZZ_SCRATCH"));
        expect(mkdtemp(folder) && mkdir(in_folder("1_Pooling"), 0700) == 0, "room for the input's files");
        expect(mkdir(in_folder("lora"), 0700) == 0, "room for the input's files");
    }
    empty_folder();
    nb_text rest = {(const char *)data, size}, preamble = take_piece(&rest);
    while (rest.length)
        write_piece(take_piece(&rest), preamble);
    return preamble;
}

/* ---- Models ---- */

static void run_model(const nb_model *model) {
    static const int32_t ids[] = {0, 0, 0};
    const nb_prompt prompt = {.size = sizeof prompt, .text = texts[2]};
    uint64_t digest = 0;
    nb_session *session;
    nb_session_options options = small_session;
    uint32_t trained = nb_model_get_info(model)->trained_context;
    options.context = trained < options.context ? trained : options.context;
    expect(succeeded(nb_session_create(model, &options, &session)), "a session for a model that loaded");
    const nb_tokenizer *tokenizer;
    if (succeeded(nb_model_get_tokenizer(model, &tokenizer))) {
        succeeded(use_generation(session, &prompt, &digest));
        succeeded(use_choice(session, &prompt, &digest));
    } else {
        float logit;
        succeeded(nb_session_run(session, &(nb_batch){.size = sizeof(nb_batch),
                                                      .inputs = &(nb_input){0, ids, NB_COUNT(ids), 1},
                                                      .input_count = 1,
                                                      .select = ids,
                                                      .select_count = 1,
                                                      .logits = &logit,
                                                      .logits_capacity = 1}));
    }
    nb_session_free(session);
}

static bool load_and_run(const char *path, const char *lora) {
    nb_model_options options = {
        .size = sizeof options, .device = "cpu", .threads = 1, .type = "keep", .lora = lora};
    nb_model *model;
    if (!succeeded(nb_model_open(path, &options, &model)))
        return false;
    run_model(model);
    nb_model_close(model);
    return true;
}

void use_model(const char *name) {
    static const char *const types[] = {"compact", "q4_k_m", "q8_0", "f16"};
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", in_folder(name));
    uint64_t digest = 0;
    succeeded(use_inspect(path, &digest));
    /* Quantizing is slow, so one input in eight has it. */
    size_t type = (digest >> 8) % (8 * NB_COUNT(types));
    if (!load_and_run(path, NULL) || type >= NB_COUNT(types))
        return;
    nb_quantize_options options = {.size = sizeof options, .type = types[type], .threads = 1};
    if (succeeded(nb_quantize(path, in_folder(QUANTIZED), &options, NULL)))
        expect(load_and_run(in_folder(QUANTIZED), NULL), "that a file we wrote loads");
}

void use_adapter(const char *name) {
    load_and_run(folder, in_folder(name));
}
