/* Adapters as PEFT saves them: their modules under transformers' names, and their rows in its order. */
#include "model/lora/adapter.h"

#include "format/identify.h"
#include "format/safetensors.h"
#include "model/checkpoint/checkpoint.h"

#include <stddef.h>
#include <unistd.h>

typedef struct peft {
    nb_adapter *adapter;
    nb_peft_config config;
    bool *taken;          /* for each of the adapter's tensors */
    nb_target last;       /* the low-rank change in the highest layer */
    nb_rows tied_weight;  /* replaces a tied matrix at both ends of the model */
    bool changed_ends[2]; /* the embedding, and the output layer */
} peft;

/* ---- Names ---- */

/* Of two rows for a module, the first that the base has counts. */
static const char *const names[][2] = {
    {"embed_tokens", "token_embd"},
    {"lm_head", "output"},
    {"norm", "output_norm"},
    {"embed_tokens_per_layer", "per_layer_token_embd"},
    {"per_layer_model_projection", "per_layer_model_proj"},
    {"per_layer_projection_norm", "per_layer_proj_norm"},
    {"input_layernorm", "attn_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.qkv_proj", "attn_qkv"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"linear_attn.in_proj_qkv", "attn_qkv"},
    {"linear_attn.in_proj_z", "attn_gate"},
    {"linear_attn.in_proj_a", "ssm_alpha"},
    {"linear_attn.in_proj_b", "ssm_beta"},
    {"linear_attn.norm", "ssm_norm"},
    {"linear_attn.out_proj", "ssm_out"},
    {"post_attention_layernorm", "post_attention_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"pre_feedforward_layernorm", "ffn_norm"},
    {"post_feedforward_layernorm", "post_ffw_norm"},
    {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
    {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
    {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.gate_up_proj", "ffn_gate_up"},
    {"mlp.down_proj", "ffn_down"},
    {"shared_mlp.input_linear", "ffn_gate_up"},
    {"shared_mlp.output_linear", "ffn_down"},
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.router", "ffn_gate_inp"},
    {"router.proj", "ffn_gate_inp"},
    {"block_sparse_moe.gate", "ffn_gate_inp"},
    {"block_sparse_moe.router.layer", "ffn_gate_inp"},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
    {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
    {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
    {"per_layer_input_gate", "inp_gate"},
    {"per_layer_projection", "proj"},
    {"post_per_layer_input_norm", "post_norm"},
    /* These follow an expert's number. */
    {"gate_proj", "ffn_gate_exps"},
    {"up_proj", "ffn_up_exps"},
    {"down_proj", "ffn_down_exps"},
    {"w1", "ffn_gate_exps"},
    {"w3", "ffn_up_exps"},
    {"w2", "ffn_down_exps"},
};

static const char *after(const char *name, const char *prefix) {
    return strncmp(name, prefix, strlen(prefix)) == 0 ? name + strlen(prefix) : name;
}

/* A name that is not in the table stays, and the base then lacks it. */
static nb_target target_of(const peft *self, const char *module) {
    const char *name = after(after(after(module, "model."), "language_model."), "model.");
    nb_target target = {.layer = nb_take_index(&name, "layers.")};
    static const char *const experts[] = {"mlp.experts.", "block_sparse_moe.experts.", "experts."};
    target.expert = NB_ALL_EXPERTS;
    for (size_t i = 0; i < NB_COUNT(experts) && target.expert == NB_ALL_EXPERTS; i++)
        target.expert = nb_take_index(&name, experts[i]);
    target.name = nb_name_of("?%s", name);
    for (size_t i = 0; i < NB_COUNT(names); i++) {
        if (strcmp(name, names[i][0]) != 0)
            continue;
        target.name = nb_name_of("%s", names[i][1]);
        if (nb_adapter_place(self->adapter, target.layer, names[i][1]).tensor)
            break;
    }
    return target;
}

static bool is_named(const nb_target *target, const char *name) {
    return strcmp(target->name.text, name) == 0;
}

/* ---- A module's tensors ---- */

typedef struct module {
    nb_change change;
    nb_rows embedding_a; /* [rank][tokens] */
    nb_rows embedding_b; /* [columns][rank] */
    nb_rows replaced;    /* by a module in modules_to_save, and never run */
} module;

/* The first that ends a tensor's name leaves the module's. */
static const struct {
    const char *suffix;
    size_t field;
} parts[] = {
    {".lora_A.weight", offsetof(module, change.a)},
    {".lora_B.weight", offsetof(module, change.b)},
    {".lora_B.bias", offsetof(module, change.b_bias)},
    {".lora_embedding_A", offsetof(module, embedding_a)},
    {".lora_embedding_B", offsetof(module, embedding_b)},
    {".lora_magnitude_vector", offsetof(module, change.magnitudes)},
    {".lora_magnitude_vector.weight", offsetof(module, change.magnitudes)},
    {".base_layer.weight", offsetof(module, change.weight)},
    {".base_layer.bias", offsetof(module, change.bias)},
    {".original_module.weight", offsetof(module, replaced)},
    {".modules_to_save.weight", offsetof(module, change.weight)},
    {".weight", offsetof(module, change.weight)},
    {".bias", offsetof(module, change.bias)},
};

static nb_status take_parts(const peft *self, const char *stem, module *found) {
    const nb_store *tensors = &self->adapter->tensors;
    for (size_t i = 0; i < NB_COUNT(parts); i++) {
        const nb_tensor *tensor = nb_store_find(tensors, nb_name_of("%s%s", stem, parts[i].suffix).text);
        if (!tensor)
            continue;
        if (!tensor->supported || !tensor->bytes || tensor->rank < 1 || tensor->rank > 2)
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s is not a vector or matrix of F32, F16 or BF16",
                           tensor->name);
        self->taken[tensor - nb_store_at(tensors, 0)] = true;
        *(nb_rows *)((char *)found + parts[i].field) = tensor->rows;
    }
    return NB_OK;
}

static nb_rows transposed(nb_rows rows) {
    nb_rows result = nb_plain_rows(rows.type, rows.columns, rows.rows, rows.data, rows.column_stride);
    result.column_stride = rows.row_stride;
    return result;
}

/* With target_parameters, A is [expert][rank][input] and B is [output][rank][expert]. PEFT names the changes
 * of a module's two parameters only by how they nest, so the shapes say which this is. */
static nb_status view_experts(const peft *self, nb_target *target, nb_change *change,
                              const char **parameter) {
    const nb_tensor *down = nb_adapter_find(self->adapter, target->layer, "ffn_down_exps", "weight");
    if (!down || !change->b.data || change->b.columns % down->rows.experts ||
        change->a.rows != change->b.columns)
        return NB_OK; /* and the base is found to lack it */
    uint32_t experts = down->rows.experts;
    const uint8_t **starts = nb_arena_array(self->adapter->arena, experts, sizeof *starts);
    if (!starts)
        return NB_ERROR_MEMORY;
    for (uint32_t i = 0; i < experts; i++)
        starts[i] = change->b.data + i * change->b.column_stride;
    change->b.expert_data = starts;
    change->b.column_stride *= experts;
    change->a.rows = change->b.columns /= experts;
    change->a.experts = change->b.experts = experts;
    bool is_down = change->b.rows == down->rows.rows && change->a.columns == down->rows.columns;
    target->name = nb_name_of(is_down ? "ffn_down_exps" : "ffn_gate_up_exps");
    *parameter = is_down ? ".down_proj" : ".gate_up_proj";
    change->alternating = !is_down && nb_text_is(self->adapter->architecture, "gpt-oss");
    return NB_OK;
}

static nb_status complete_product(const peft *self, const char *name, nb_target *target, module *found) {
    nb_change *change = &found->change;
    bool is_embedding = found->embedding_a.data || found->embedding_b.data;
    if (is_embedding) {
        change->a = transposed(found->embedding_b);
        change->b = transposed(found->embedding_a);
    }
    if (!change->a.data && !change->b.data && !change->magnitudes.data && !change->b_bias.data)
        return NB_OK;
    if (!change->a.data || !change->b.data)
        return NB_FAIL(NB_ERROR_FORMAT, "%s lacks its A or its B matrix", name);
    if (self->config.dora && is_embedding)
        return NB_FAIL(
            NB_ERROR_UNSUPPORTED,
            "use_dora is not supported for the embedding %s; merge the adapter with PEFT, and save that",
            name);
    if (self->config.dora != (change->magnitudes.data != NULL))
        return NB_FAIL(NB_ERROR_FORMAT, "the tensors of %s disagree with use_dora", name);
    const char *parameter = "";
    size_t length = strlen(name);
    const char *in_layer = after(after(target->name.text, "?"), "mlp.");
    if (strcmp(in_layer, "experts") == 0 || strcmp(in_layer, "experts.base_layer") == 0) {
        length -= nb_ends_with(name, ".base_layer") ? strlen(".base_layer") : 0;
        NB_TRY(view_experts(self, target, change, &parameter));
    }
    nb_name key = nb_name_of("%.*s%s", (int)length, name, parameter);
    return nb_peft_scale(&self->config, key.text, change->b.columns, &change->scale);
}

/* ---- From transformers' layout to the base's ---- */

static uint32_t setting(const peft *self, const char *key) {
    nb_text architecture = self->adapter->architecture;
    nb_name full = nb_name_of("%.*s.%s", (int)architecture.length, architecture.data, key);
    const nb_value *value = nb_metadata_find(&self->adapter->base->metadata, full.text);
    double number = value && value->count && value->type != NB_VALUE_STRING ? nb_value_number(value, 0) : 0;
    return nb_is_u32(number) ? (uint32_t)number : 0;
}

/* Only for a layer with a delta net, whose settings the loader has checked. */
static void find_value_heads(const peft *self, const nb_target *target, nb_change *change) {
    uint32_t key_heads = setting(self, "ssm.group_count");
    uint32_t value_heads = setting(self, "ssm.time_step_rank");
    nb_value_heads heads = {key_heads, value_heads / key_heads,
                            .size = setting(self, "ssm.inner_size") / value_heads};
    if (is_named(target, "attn_qkv"))
        heads.first = 2 * key_heads * setting(self, "ssm.state_size");
    bool has_row_a_head = is_named(target, "ssm_alpha") || is_named(target, "ssm_beta");
    if (has_row_a_head)
        heads.size = 1;
    if (is_named(target, "ssm_out"))
        change->column_heads = heads;
    else if (has_row_a_head || is_named(target, "attn_qkv") || is_named(target, "attn_gate"))
        change->row_heads = heads;
}

static void fit_layout(const peft *self, const nb_target *target, nb_change *change) {
    nb_text architecture = self->adapter->architecture;
    if (nb_text_is(architecture, "gemma") || nb_text_is(architecture, "gemma2") ||
        nb_text_is(architecture, "gemma3") || (self->adapter->is_qwen35 && !is_named(target, "ssm_norm")))
        change->weight_offset = 1; /* their norms multiply by 1 + weight, and GGUF holds that sum */
    if (nb_adapter_find(self->adapter, target->layer, "ssm_out", "weight"))
        find_value_heads(self, target, change);
    uint32_t heads = setting(self, "attention.head_count");
    if (self->adapter->pairs_rows && heads)
        change->pair_size = nb_adapter_place(self->adapter, target->layer, "attn_q").rows / heads;
}

/* Early versions of transformers gave K and V to the layers that use another's cache, and never ran them. */
static bool is_unused(const peft *self, const nb_target *target) {
    bool is_kv = is_named(target, "attn_k") || is_named(target, "attn_v");
    return is_kv && setting(self, "attention.shared_kv_layers") &&
           nb_adapter_find(self->adapter, target->layer, "attn_q", "weight") &&
           !nb_adapter_find(self->adapter, target->layer, "attn_k", "weight");
}

static nb_status apply_module(peft *self, const char *stem) {
    module found = {0};
    const char *name = after(stem, "base_model.model.");
    nb_target target = target_of(self, name);
    if (nb_ends_with(name, "linear_attn.conv1d"))
        return NB_FAIL(
            NB_ERROR_UNSUPPORTED,
            "a change to the convolution %s is not supported; merge the adapter with PEFT, and save that",
            name);
    NB_TRY(take_parts(self, stem, &found));
    if (is_unused(self, &target))
        return NB_OK;
    NB_TRY(complete_product(self, name, &target, &found));
    fit_layout(self, &target, &found.change);
    if (found.change.b.data && target.layer > self->last.layer)
        self->last = target;
    if (is_named(&target, "token_embd") || is_named(&target, "output")) {
        self->changed_ends[is_named(&target, "output")] = true;
        if (!found.change.weight.data)
            found.change.weight = self->tied_weight;
    }
    return nb_adapter_apply(self->adapter, name, target, &found.change);
}

/* PEFT loads a saved base layer into the model's own parameter, which in a tied model serves both ends. A
 * module in modules_to_save is a copy, unless ensure_weight_tying is set. */
static void find_tied_weight(peft *self) {
    const nb_store *tensors = &self->adapter->tensors;
    for (size_t i = 0; self->adapter->is_tied && i < nb_store_count(tensors); i++) {
        const nb_tensor *tensor = nb_store_at(tensors, i);
        bool is_shared = nb_ends_with(tensor->name, "embed_tokens.base_layer.weight") ||
                         nb_ends_with(tensor->name, "lm_head.base_layer.weight") ||
                         (self->config.keeps_tying && nb_ends_with(tensor->name, "embed_tokens.weight"));
        if (is_shared && tensor->supported && tensor->bytes)
            self->tied_weight = tensor->rows;
    }
}

static nb_status apply_tied_weight(const peft *self) {
    static const char *const ends[] = {"token_embd", "output"};
    for (size_t i = 0; self->tied_weight.data && i < NB_COUNT(ends); i++) {
        nb_target target = {NB_NO_LAYER, nb_name_of("%s", ends[i]), NB_ALL_EXPERTS};
        if (!self->changed_ends[i])
            NB_TRY(nb_adapter_apply(self->adapter, "the saved embedding", target,
                                    &(nb_change){.weight = self->tied_weight}));
    }
    return NB_OK;
}

/* Models of one width and different depths have no shape that tells them apart. */
static nb_status check_depth(const peft *self) {
    const nb_target *last = &self->last;
    bool is_sparse = last->expert != NB_ALL_EXPERTS;
    if (self->config.every_layer && last->layer != NB_NO_LAYER && !is_sparse &&
        nb_adapter_place(self->adapter, last->layer + 1, last->name.text).tensor)
        return NB_FAIL(NB_ERROR_FORMAT, "it ends at layer %d, and the model has more" NB_OTHER_MODEL,
                       last->layer);
    return NB_OK;
}

static nb_status apply_all(peft *self) {
    nb_store *tensors = &self->adapter->tensors;
    self->taken = nb_arena_array(&tensors->metadata.arena, nb_store_count(tensors), sizeof(bool));
    if (!self->taken)
        return NB_ERROR_MEMORY;
    find_tied_weight(self);
    for (size_t i = 0; i < nb_store_count(tensors); i++) {
        const char *name = nb_store_at(tensors, i)->name;
        if (self->taken[i] || nb_is_vision_or_audio(after(name, "base_model.model.")) ||
            nb_predicts_ahead(name))
            continue;
        size_t part = 0;
        while (part < NB_COUNT(parts) && !nb_ends_with(name, parts[part].suffix))
            part++;
        if (part == NB_COUNT(parts) || strlen(name) >= NB_NAME_BYTES)
            return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s is no part of a LoRA adapter", name);
        NB_TRY(apply_module(self,
                            nb_name_of("%.*s", (int)(strlen(name) - strlen(parts[part].suffix)), name).text));
    }
    NB_TRY(apply_tied_weight(self));
    return check_depth(self);
}

static nb_status read_adapter(const char *folder, peft *self) {
    nb_store *tensors = &self->adapter->tensors;
    NB_TRY(nb_peft_config_read(folder, &self->config));
    const char *path = nb_arena_format(&tensors->metadata.arena, "%s/" NB_ADAPTER_WEIGHTS_FILE, folder);
    const char *pickle = nb_arena_format(&tensors->metadata.arena, "%s/adapter_model.bin", folder);
    if (!path || !pickle)
        return NB_ERROR_MEMORY;
    if (access(path, F_OK) != 0 && access(pickle, F_OK) == 0)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "%s is a PyTorch pickle; save the adapter as safetensors",
                       pickle);
    NB_TRY(nb_safetensors_read(path, tensors));
    return nb_in_file(folder, apply_all(self));
}

nb_status nb_adapter_read_peft(const char *folder, nb_adapter *adapter) {
    peft self = {.adapter = adapter, .last = {.layer = NB_NO_LAYER}};
    nb_status status = read_adapter(folder, &self);
    nb_peft_config_free(&self.config);
    return status;
}
