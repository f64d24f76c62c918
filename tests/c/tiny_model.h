/* Tiny models with random weights, one for each thing that a sequence can keep: all its KV pages, a sliding
 * window's, and a state. */
#ifndef NB_TESTS_TINY_MODEL_H
#define NB_TESTS_TINY_MODEL_H

#include "devices.h"
#include "format/gguf_writer.h"
#include "nibble/engine.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

enum { WIDTH = 48, HEADS = 2, HEAD_SIZE = 64, HIDDEN = 72, VOCABULARY = 53, MAX_LAYERS = 6, CONTEXT = 260 };
enum { KEY_HEADS = 2, VALUE_HEADS = 4, DELTA_SIZE = 16, TAPS = 4 };
enum { VALUES = VALUE_HEADS * DELTA_SIZE, CHANNELS = 2 * KEY_HEADS * DELTA_SIZE + VALUES };

typedef enum layer_kind { LLAMA = 1, GEMMA = 2, GATED = 4, DELTA = 8 } layer_kind;

typedef struct family {
    const char *architecture;
    layer_kind layers[MAX_LAYERS];
    uint32_t window;
} family;

/* Gemma's sixth layer is its first global one. */
static const family families[] = {{"llama", {LLAMA, LLAMA}, 0},
                                  {"gemma3", {GEMMA, GEMMA, GEMMA, GEMMA, GEMMA, GEMMA}, 20},
                                  {"qwen35", {DELTA, GATED, DELTA}, 0}};

static uint32_t below(unsigned *seed, size_t limit) {
    return (uint32_t)((size_t)rand_r(seed) % limit);
}

static uint32_t layer_count(const family *kind) {
    uint32_t count = 0;
    while (count < MAX_LAYERS && kind->layers[count])
        count++;
    return count;
}

static nb_metadata describe(const family *kind) {
    bool has_states = kind->layers[0] == DELTA;
    const struct {
        const char *key;
        uint32_t value; /* 0 to leave it out */
    } numbers[] = {{"block_count", layer_count(kind)},
                   {"context_length", CONTEXT},
                   {"embedding_length", WIDTH},
                   {"feed_forward_length", HIDDEN},
                   {"attention.head_count", HEADS},
                   {"attention.head_count_kv", 1},
                   {"attention.key_length", HEAD_SIZE},
                   {"attention.value_length", HEAD_SIZE},
                   {"attention.sliding_window", kind->window},
                   {"rope.dimension_count", has_states * HEAD_SIZE / 4},
                   {"ssm.group_count", has_states * KEY_HEADS},
                   {"ssm.time_step_rank", has_states * VALUE_HEADS},
                   {"ssm.state_size", has_states * DELTA_SIZE},
                   {"ssm.inner_size", has_states * VALUES},
                   {"ssm.conv_kernel", has_states * TAPS}};
    nb_metadata metadata = {0};
    char key[80];
    assert_ok(nb_metadata_add_text(&metadata, "general.architecture", nb_text_of(kind->architecture)));
    for (size_t i = 0; i < NB_COUNT(numbers); i++) {
        snprintf(key, sizeof key, "%s.%s", kind->architecture, numbers[i].key);
        if (numbers[i].value)
            assert_ok(nb_metadata_add_u32(&metadata, key, numbers[i].value));
    }
    snprintf(key, sizeof key, "%s.attention.layer_norm_rms_epsilon", kind->architecture);
    assert_ok(nb_metadata_add_f32(&metadata, key, 1e-5F));
    snprintf(key, sizeof key, "%s.rope.freq_base", kind->architecture);
    assert_ok(nb_metadata_add_f32(&metadata, key, 1e4F));
    return metadata;
}

static const struct {
    const char *name;
    uint64_t columns, rows;
    unsigned kinds; /* of the layers that have it */
} layer_tensors[] = {
    {"attn_norm.weight", WIDTH, 1, LLAMA | GEMMA | GATED | DELTA},
    {"attn_q.weight", WIDTH, HEADS *HEAD_SIZE, LLAMA | GEMMA},
    {"attn_q.weight", WIDTH, 2 * HEADS *HEAD_SIZE, GATED},
    {"attn_k.weight", WIDTH, HEAD_SIZE, LLAMA | GEMMA | GATED},
    {"attn_v.weight", WIDTH, HEAD_SIZE, LLAMA | GEMMA | GATED},
    {"attn_output.weight", HEADS *HEAD_SIZE, WIDTH, LLAMA | GEMMA | GATED},
    {"attn_q_norm.weight", HEAD_SIZE, 1, GEMMA | GATED},
    {"attn_k_norm.weight", HEAD_SIZE, 1, GEMMA | GATED},
    {"attn_qkv.weight", WIDTH, CHANNELS, DELTA},
    {"attn_gate.weight", WIDTH, VALUES, DELTA},
    {"ssm_alpha.weight", WIDTH, VALUE_HEADS, DELTA},
    {"ssm_beta.weight", WIDTH, VALUE_HEADS, DELTA},
    {"ssm_conv1d.weight", TAPS, CHANNELS, DELTA},
    {"ssm_dt.bias", VALUE_HEADS, 1, DELTA},
    {"ssm_a", VALUE_HEADS, 1, DELTA},
    {"ssm_norm.weight", DELTA_SIZE, 1, DELTA},
    {"ssm_out.weight", VALUES, WIDTH, DELTA},
    {"post_attention_norm.weight", WIDTH, 1, GEMMA | GATED | DELTA},
    {"ffn_norm.weight", WIDTH, 1, LLAMA | GEMMA},
    {"ffn_gate.weight", WIDTH, HIDDEN, LLAMA | GEMMA | GATED | DELTA},
    {"ffn_up.weight", WIDTH, HIDDEN, LLAMA | GEMMA | GATED | DELTA},
    {"ffn_down.weight", HIDDEN, WIDTH, LLAMA | GEMMA | GATED | DELTA},
    {"post_ffw_norm.weight", WIDTH, 1, GEMMA},
};

static float draw_weight(const nb_gguf_entry *entry, unsigned *seed) {
    float noise = (float)below(seed, 2001) / 1000 - 1;
    if (entry->rank > 1)
        return noise * sqrtf(3 / (float)entry->shape[0]);
    /* States decay slowly, so that a wrong one still shows many tokens later. */
    return strstr(entry->name, "ssm_a") ? -expf(2 * noise - 5) : 1 + noise / 4;
}

static void write_model(const family *kind, FILE *file) {
    nb_metadata metadata = describe(kind);
    nb_gguf_entry entries[2 + MAX_LAYERS * NB_COUNT(layer_tensors)] = {
        {.name = "token_embd.weight", .rank = 2, .shape = {WIDTH, VOCABULARY}},
        {.name = "output_norm.weight", .rank = 1, .shape = {WIDTH}}};
    size_t count = 2;
    for (uint32_t layer = 0; layer < MAX_LAYERS; layer++)
        for (size_t i = 0; i < NB_COUNT(layer_tensors); i++)
            if (layer_tensors[i].kinds & kind->layers[layer])
                entries[count++] = (nb_gguf_entry){
                    .name = nb_arena_format(&metadata.arena, "blk.%u.%s", layer, layer_tensors[i].name),
                    .rank = layer_tensors[i].rows > 1 ? 2 : 1,
                    .shape = {layer_tensors[i].columns, layer_tensors[i].rows}};
    nb_buffer header = {0};
    uint64_t bytes;
    assert_ok(nb_gguf_header(&metadata, entries, count, &header, &bytes));
    assert_int_equal(ftruncate(fileno(file), (off_t)bytes), 0);
    fwrite(header.data, 1, header.length, file);
    unsigned seed = 7;
    for (const nb_gguf_entry *entry = entries; entry < entries + count; entry++) {
        assert_int_equal(fseek(file, (long)entry->offset, SEEK_SET), 0);
        for (uint64_t i = 0; i < entry->bytes / sizeof(float); i++) {
            float value = draw_weight(entry, &seed);
            fwrite(&value, sizeof value, 1, file);
        }
    }
    assert_int_equal(fclose(file), 0);
    nb_buffer_free(&header);
    nb_metadata_free(&metadata);
}

typedef struct model_file {
    char path[32];
} model_file;

/* The caller unlinks it. */
static model_file save_model(const family *kind) {
    model_file saved = {"/tmp/nibble-test-XXXXXX"};
    FILE *file = fdopen(mkstemp(saved.path), "wb");
    assert_non_null(file);
    write_model(kind, file);
    return saved;
}

#endif
