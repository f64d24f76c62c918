#include "model/quantize/quantize.h"

#include "base/error.h"
#include "format/gguf.h"
#include "model/name.h"

#include <stdlib.h>
#include <strings.h>

typedef enum part {
    OTHER,
    EXACT,
    OUTPUT,
    LAYER_TABLE,
    LAYER_PROJECTION,
    QUERY,
    KEY,
    VALUE,
    QKV,
    GATE,       /* of a delta net */
    HEAD_INPUT, /* its decays and strengths */
    DELTA_OUTPUT,
    MIXER,
    RAISE,
    DOWN
} part;

/* The first that a name contains counts. */
static const struct {
    const char *text;
    part kind;
} parts[] = {
    {"_norm.", EXACT},           {".ffn_gate_inp", EXACT}, /* a router's small error picks another expert */
    {"cls.output.", EXACT},      {"per_layer_model_proj.", LAYER_PROJECTION},
    {".attn_q.", QUERY},         {".attn_k.", KEY},
    {".attn_v.", VALUE},         {".attn_output.", MIXER},
    {".ffn_gate", RAISE},        {".ffn_up", RAISE},
    {".ffn_down", DOWN},         {".attn_qkv.", QKV},
    {".attn_gate.", GATE},       {".ssm_alpha.", HEAD_INPUT},
    {".ssm_beta.", HEAD_INPUT},  {".ssm_conv1d.", EXACT},
    {".ssm_out.", DELTA_OUTPUT},
};

static const struct {
    const char *name;
    uint32_t file_type; /* llama.cpp's number; compact has that of its nearest kin, Q4_K_S */
} mixes[] = {
    [NB_MIX_COMPACT] = {"compact", 14},
    [NB_MIX_Q4_K_M] = {"q4_k_m", 15},
    [NB_MIX_Q8_0] = {"q8_0", 7},
    [NB_MIX_F16] = {"f16", 1},
};

typedef struct model_facts {
    const nb_store *store;
    const nb_tensor *output;
    bool tied;
    uint64_t layers;
    uint64_t value_layers; /* fewer where layers share their KV */
    uint32_t experts;
} model_facts;

nb_status nb_mix_find(const char *name, nb_mix *mix) {
    for (size_t i = 0; i < NB_COUNT(mixes); i++) {
        *mix = (nb_mix)i;
        if (strcasecmp(name, mixes[i].name) == 0)
            return NB_OK;
    }
    return NB_FAIL(NB_ERROR_ARGUMENT, "unknown type \"%s\"; use auto, compact, q4_k_m, q8_0 or f16", name);
}

const char *nb_mix_name(nb_mix mix) {
    return mixes[mix].name;
}

bool nb_bears_four_bits(const nb_store *source) {
    return nb_store_parameters(source) >= 3000000000;
}

static part part_of(const model_facts *model, const nb_tensor *tensor) {
    const char *ending = strrchr(tensor->name, '.');
    if (tensor->rank < 2 || !ending || strcmp(ending, ".weight") != 0)
        return EXACT;
    for (size_t i = 0; i < NB_COUNT(parts); i++)
        if (strstr(tensor->name, parts[i].text))
            return parts[i].kind;
    if (strcmp(tensor->name, "per_layer_token_embd.weight") == 0)
        return LAYER_TABLE;
    return tensor == model->output ? OUTPUT : OTHER;
}

static uint64_t layer_of(const nb_tensor *tensor) {
    return strncmp(tensor->name, "blk.", 4) == 0 ? (uint32_t)strtoul(tensor->name + 4, NULL, 10) : 0;
}

static model_facts study(const nb_store *source) {
    const nb_tensor *output = nb_store_find(source, "output.weight");
    model_facts model = {.store = source,
                         .output = output ? output : nb_store_find(source, "token_embd.weight"),
                         .tied = !output};
    for (size_t i = 0; i < nb_store_count(source); i++) {
        const nb_tensor *tensor = nb_store_at(source, i);
        model.layers = NB_MAX(layer_of(tensor) + 1, model.layers);
        model.value_layers += part_of(&model, tensor) == VALUE || part_of(&model, tensor) == QKV;
        model.experts = NB_MAX(tensor->rows.experts, model.experts);
    }
    return model;
}

/* A K type, unless the padding of its last block makes it larger than the type with blocks of 32. */
static nb_type smaller(nb_type k_type, nb_type other, const nb_tensor *tensor) {
    return nb_row_bytes(k_type, tensor->shape[0]) <= nb_row_bytes(other, tensor->shape[0]) ? k_type : other;
}

/* Extra bits go where a byte removes the most divergence: to the output layer, whose error reaches the logits
 * undamped; to K and V, which are small and serve many heads; and to the first and last MLP. */
static nb_type compact_type(const model_facts *model, const nb_tensor *tensor, part kind) {
    bool last = layer_of(tensor) + 1 == model->layers;
    if (kind == OUTPUT || kind == LAYER_PROJECTION || (kind == DOWN && last))
        return smaller(NB_Q6_K, NB_Q8_0, tensor);
    if (kind == KEY || kind == VALUE ||
        ((kind == RAISE || kind == DOWN || kind == QKV) && (last || layer_of(tensor) == 0)))
        return smaller(NB_Q5_K, NB_Q5_0, tensor);
    return kind == LAYER_TABLE ? NB_Q4_0 : NB_Q4_K;
}

/* The first and last eighth, and every third layer between. */
static bool is_favoured(uint64_t layer, uint64_t layers) {
    return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

/* llama-quantize counts only the layers that have a V. Gemma 4's global layers may lack one. */
static uint64_t earlier_value_layers(const model_facts *model, const nb_tensor *tensor) {
    uint64_t count = 0;
    for (uint32_t layer = 0; layer < layer_of(tensor); layer++)
        count += nb_store_find(model->store, nb_name_of("blk.%u.attn_v.weight", layer).text) ||
                 nb_store_find(model->store, nb_name_of("blk.%u.attn_qkv.weight", layer).text);
    return count;
}

/* llama-quantize's choices. It favours the attention of models with 8 experts, and V in those of 80 layers.
 */
static nb_type q4_k_m_type(const model_facts *model, const nb_tensor *tensor, part kind) {
    if (kind == QKV)
        kind = VALUE;
    if (model->experts == 8 && (kind == KEY || kind == VALUE || kind == MIXER))
        return kind == MIXER ? NB_Q5_K : NB_Q8_0;
    if (kind == OUTPUT || (kind == LAYER_TABLE && model->tied) ||
        (kind == VALUE && is_favoured(earlier_value_layers(model, tensor), model->value_layers)) ||
        (kind == DOWN && is_favoured(layer_of(tensor), model->layers)))
        return NB_Q6_K;
    return kind == VALUE && model->layers == 80 ? NB_Q5_K : NB_Q4_K;
}

/* Standard GGUF has whole blocks only. For Q5_K llama-quantize falls back to Q5_1, which we do not write. */
static nb_type fit_width(nb_type type, uint64_t width) {
    if (width % nb_facts(type).block_values == 0)
        return type;
    return width % NB_GROUP ? NB_F16 : type == NB_Q4_K ? NB_Q5_0 : NB_Q8_0;
}

static nb_type choose_type(nb_mix mix, const model_facts *model, const nb_tensor *tensor, part kind) {
    if (tensor->rows.type == NB_MXFP4)
        return NB_MXFP4;
    if (kind == EXACT)
        return NB_F32;
    /* These have one row a head, so bits cost nothing, and a decay's error compounds from token to token. */
    if (kind == HEAD_INPUT && mix != NB_MIX_F16)
        return fit_width(NB_Q8_0, tensor->shape[0]);
    if (mix == NB_MIX_COMPACT)
        return compact_type(model, tensor, kind);
    if (mix == NB_MIX_F16)
        return NB_F16;
    if (kind == LAYER_PROJECTION)
        return tensor->rows.type;
    return fit_width(mix == NB_MIX_Q8_0 ? NB_Q8_0 : q4_k_m_type(model, tensor, kind), tensor->shape[0]);
}

nb_status nb_mix_plan(nb_mix mix, nb_store *source, nb_tensor_plan *plans) {
    model_facts model = study(source);
    for (size_t i = 0; i < nb_store_count(source); i++) {
        const nb_tensor *tensor = nb_store_at(source, i);
        if (!tensor->rank || !tensor->rows.columns || !nb_tensor_row_count(tensor))
            return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is empty or has no dimensions", tensor->name);
        part kind = part_of(&model, tensor);
        plans[i].type = choose_type(mix, &model, tensor, kind);
        plans[i].int4_table = plans[i].type == NB_Q4_0;
        bool reads =
            kind == QUERY || kind == KEY || kind == VALUE || kind == QKV || kind == GATE || kind == RAISE;
        bool writes = kind == MIXER || kind == DELTA_OUTPUT || kind == DOWN;
        plans[i].use = reads ? NB_STREAM_READS : writes ? NB_STREAM_WRITES : NB_STREAM_UNKNOWN;
    }
    if (mix == NB_MIX_COMPACT)
        NB_TRY(nb_metadata_add_u32(&source->metadata, NB_KEY_COMPACT_VERSION, NB_COMPACT_VERSION));
    NB_TRY(nb_metadata_add_u32(&source->metadata, "general.quantization_version", 2));
    return nb_metadata_add_u32(&source->metadata, "general.file_type", mixes[mix].file_type);
}
