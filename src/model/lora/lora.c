/* Finds the rows of the base that each change of an adapter is for, and checks that the two fit. */
#include "model/lora/lora.h"

#include "format/identify.h"
#include "model/gguf/ollama.h"
#include "model/lora/adapter.h"
#include "model/model.h"

enum { MAX_PARTS = 3 };

/* Modules that a file may hold as one tensor. */
static const struct {
    const char *name;
    const char *stored_name;
    const char *parts[MAX_PARTS];
} fusions[] = {
    {"attn_qkv", "attn_qkv", {"attn_q", "attn_k", "attn_v"}},
    {"ffn_gate_up", "ffn_up", {"ffn_gate", "ffn_up"}},
    {"ffn_gate_up_exps", "ffn_gate_up_exps", {"ffn_gate_exps", "ffn_up_exps"}},
};

static nb_name full_name(int layer, const char *name, const char *suffix) {
    return layer == NB_NO_LAYER ? nb_name_of("%s.%s", name, suffix)
                                : nb_name_of("blk.%d.%s.%s", layer, name, suffix);
}

const nb_tensor *nb_adapter_find(const nb_adapter *adapter, int layer, const char *name, const char *suffix) {
    return nb_store_find(adapter->base, full_name(layer, name, suffix).text);
}

/* A delta net's "attn_qkv" is a single module. */
static bool has_parts(const nb_adapter *adapter, int layer, const char *fused_name) {
    return strcmp(fused_name, "attn_qkv") != 0 || !nb_adapter_find(adapter, layer, "ssm_out", "weight");
}

/* With a gate, each head of Q has twice the rows. */
static uint32_t query_rows(const nb_adapter *adapter, int layer) {
    uint32_t mixed = nb_adapter_find(adapter, layer, "attn_output", "weight")->rows.columns;
    return adapter->is_qwen35 ? 2 * mixed : mixed;
}

/* The loader has checked the base. K is as large as V, and gate as up. */
static void narrow_to_part(const nb_adapter *adapter, int layer, uint32_t part, nb_place *place) {
    uint32_t total = place->rows;
    bool is_attention = strcmp(place->stored_name, "attn_qkv") == 0;
    uint32_t leading = is_attention ? query_rows(adapter, layer) : total / 2;
    uint32_t other_rows = is_attention ? (total - leading) / 2 : total - leading;
    place->rows = part == 0 ? leading : other_rows;
    place->first = part == 0 ? 0 : leading + (part - 1) * other_rows;
}

static nb_place whole_place(const nb_adapter *adapter, int layer, const char *name, const char *stored_name) {
    const nb_tensor *tensor = nb_adapter_find(adapter, layer, stored_name, "weight");
    return (nb_place){tensor, name, stored_name, 0, tensor ? tensor->rows.rows : 0};
}

nb_place nb_adapter_place(const nb_adapter *adapter, int layer, const char *name) {
    for (size_t i = 0; i < NB_COUNT(fusions); i++) {
        for (uint32_t part = 0; part < MAX_PARTS && fusions[i].parts[part]; part++) {
            if (strcmp(name, fusions[i].parts[part]) != 0 || !has_parts(adapter, layer, fusions[i].name) ||
                nb_adapter_find(adapter, layer, fusions[i].parts[0], "weight"))
                continue;
            nb_place place = whole_place(adapter, layer, name, fusions[i].stored_name);
            if (place.tensor)
                narrow_to_part(adapter, layer, part, &place);
            return place;
        }
    }
    return whole_place(adapter, layer, name, name);
}

/* Returns how many places the module's rows go to, one after another, or 0. */
static uint32_t find_places(const nb_adapter *adapter, const nb_target *target, nb_place places[MAX_PARTS]) {
    for (size_t i = 0; i < NB_COUNT(fusions); i++) {
        if (strcmp(target->name.text, fusions[i].name) != 0 ||
            !has_parts(adapter, target->layer, fusions[i].name))
            continue;
        uint32_t count = 0;
        for (; count < MAX_PARTS && fusions[i].parts[count]; count++) {
            places[count] = nb_adapter_place(adapter, target->layer, fusions[i].parts[count]);
            if (!places[count].tensor)
                return 0;
        }
        return count;
    }
    places[0] = nb_adapter_place(adapter, target->layer, target->name.text);
    return places[0].tensor ? 1 : 0;
}

/* ---- Vectors, which are small enough to change at once ---- */

static nb_status add_to_base(nb_adapter *adapter, nb_name name, nb_tensor tensor) {
    tensor.name = nb_arena_format(adapter->arena, "%s", name.text);
    NB_TRY(tensor.name ? nb_store_add(adapter->base, tensor) : NB_ERROR_MEMORY);
    return nb_store_index(adapter->base);
}

/* Gives the base's vector as floats that may be changed. An absent one starts as zeros. */
static nb_status open_vector(nb_adapter *adapter, nb_name name, uint32_t length, float **values) {
    const nb_tensor *old = nb_store_find(adapter->base, name.text);
    if (old && (old->recipe || old->rows.columns != length || nb_tensor_row_count(old) != 1))
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "an adapter cannot change tensor %s", name.text);
    *values = nb_arena_array(adapter->arena, length, sizeof **values);
    if (!*values)
        return NB_ERROR_MEMORY;
    nb_tensor vector = {.name = old ? old->name : name.text,
                        .rank = 1,
                        .shape = {length, 1, 1, 1, 1, 1, 1, 1},
                        .data = (const uint8_t *)*values,
                        .bytes = length * sizeof **values};
    NB_TRY(nb_tensor_set_rows(&vector, NB_F32, vector.bytes));
    if (!old)
        return add_to_base(adapter, name, vector);
    nb_decode_row(&old->rows, 0, *values);
    *nb_store_change(adapter->base, old) = vector;
    return NB_OK;
}

static nb_status change_norm(nb_adapter *adapter, nb_name name, const nb_change *change) {
    float *values;
    NB_TRY(open_vector(adapter, name, change->weight.columns, &values));
    nb_decode_row(&change->weight, 0, values);
    for (uint32_t i = 0; i < change->weight.columns; i++)
        values[i] += change->weight_offset;
    return NB_OK;
}

/* A fused matrix's parts may have biases of their own. */
static nb_status change_bias(nb_adapter *adapter, int layer, const nb_place *place, const nb_patch *patch) {
    const nb_change *change = &patch->change;
    const nb_rows *matrix = &nb_adapter_find(adapter, layer, place->stored_name, "weight")->rows;
    if (matrix->experts > 1 || layer == NB_NO_LAYER)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "an adapter cannot change the bias of %s", place->name);
    const nb_tensor *own = nb_adapter_find(adapter, layer, place->name, "bias");
    bool is_apart = own && own->shape[0] == place->rows;
    nb_name name = full_name(layer, is_apart ? place->name : place->stored_name, "bias");
    float *values;
    NB_TRY(open_vector(adapter, name, is_apart ? place->rows : matrix->rows, &values));
    values += is_apart ? 0 : place->first;
    for (uint32_t i = 0; i < patch->count; i++) {
        uint32_t source = nb_patch_source_row(patch, i);
        if (change->bias.data)
            values[i] = nb_load_float(change->bias.type, change->bias.data, source);
        if (change->b_bias.data)
            values[i] += change->scale * nb_load_float(change->b_bias.type, change->b_bias.data, source);
    }
    return NB_OK;
}

/* ---- Matrices ---- */

/* An adapter often moves a weight by less than a step of the base's own grid, and rounding to that grid would
 * put the weight back. */
static nb_type merged_type(const nb_adapter *adapter, const nb_tensor *base) {
    bool is_router = strstr(base->name, ".ffn_gate_inp");
    if (is_router || base->rows.type == NB_F32 || adapter->type == NB_F32)
        return NB_F32;
    return nb_is_float(base->rows.type) || base->rows.type == NB_Q8_0 ? NB_F16 : adapter->type;
}

/* The tensor is found anew, since a new bias moves them all. */
static nb_status change_matrix(nb_adapter *adapter, int layer, const nb_place *place, const nb_patch *patch) {
    nb_tensor *matrix =
        nb_store_change(adapter->base, nb_adapter_find(adapter, layer, place->stored_name, "weight"));
    return nb_patch_matrix(matrix, merged_type(adapter, matrix), *patch, adapter->arena);
}

static bool has_shape(const nb_rows *rows, uint32_t experts, uint32_t count, uint32_t columns) {
    return !rows->data || (rows->experts == experts && rows->rows == count && rows->columns == columns);
}

static bool fits(const nb_change *change, int expert, const nb_rows *base, uint32_t rows) {
    uint32_t experts = expert == NB_ALL_EXPERTS ? base->experts : 1;
    uint32_t rank = change->b.columns;
    bool a_fits = change->a_is_transposed ? has_shape(&change->a, experts, base->columns, rank)
                                          : has_shape(&change->a, experts, rank, base->columns);
    return (expert == NB_ALL_EXPERTS || (uint32_t)expert < base->experts) && a_fits &&
           has_shape(&change->b, experts, rows, rank) &&
           has_shape(&change->weight, experts, rows, base->columns) &&
           has_shape(&change->magnitudes, experts, 1, rows) && has_shape(&change->bias, 1, 1, rows) &&
           has_shape(&change->b_bias, 1, 1, rows);
}

static bool is_end(const nb_target *target) {
    return strcmp(target->name.text, "token_embd") == 0 || strcmp(target->name.text, "output") == 0;
}

/* PEFT keeps the changes of a tied embedding and output layer apart, so the two can no longer be one. */
static nb_status untie(nb_adapter *adapter, const nb_target *target) {
    if (!is_end(target) || !adapter->is_tied || nb_store_find(adapter->base, "output.weight"))
        return NB_OK;
    return add_to_base(adapter, nb_name_of("output.weight"),
                       *nb_store_find(adapter->base, "token_embd.weight"));
}

static nb_status refuse_shape(const char *source, const nb_target *target, const nb_rows *base,
                              uint32_t rows) {
    return NB_FAIL(NB_ERROR_FORMAT, "%s does not fit the model's %s, which is %u x %u" NB_OTHER_MODEL "%s",
                   source, target->name.text, rows, base->columns,
                   is_end(target) ? ", or adds tokens: then merge it with PEFT, and save that" : "");
}

nb_status nb_adapter_apply(nb_adapter *adapter, const char *source, nb_target target,
                           const nb_change *change) {
    NB_TRY(untie(adapter, &target));
    nb_place places[MAX_PARTS];
    uint32_t count = find_places(adapter, &target, places);
    if (!count)
        return NB_FAIL(NB_ERROR_FORMAT, "%s is no part of the model" NB_OTHER_MODEL, source);
    const nb_tensor *base = places[0].tensor;
    if (!base->supported)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "an adapter cannot change tensor %s, which is %s", base->name,
                       base->type_name);
    uint32_t rows = 0;
    for (uint32_t i = 0; i < count; i++)
        rows += places[i].rows;
    if (!fits(change, target.expert, &base->rows, rows))
        return refuse_shape(source, &target, &base->rows, rows);
    if (base->rank == 1 && change->weight.data && !change->b.data && !change->bias.data)
        return change_norm(adapter, full_name(target.layer, target.name.text, "weight"), change);

    nb_patch patch = {.change = *change, .expert = target.expert, .step = change->alternating ? count : 1};
    for (uint32_t i = 0; i < count; i++) {
        patch.first = places[i].first;
        patch.count = places[i].rows;
        bool is_rotated = strcmp(places[i].name, "attn_q") == 0 || strcmp(places[i].name, "attn_k") == 0;
        patch.change.pair_size = is_rotated ? change->pair_size : 0;
        if (change->weight.data || change->b.data)
            NB_TRY(change_matrix(adapter, target.layer, &places[i], &patch));
        if (change->bias.data || change->b_bias.data)
            NB_TRY(change_bias(adapter, target.layer, &places[i], &patch));
        patch.source_first += change->alternating ? 1 : patch.count;
    }
    return NB_OK;
}

static nb_status merge(const char *path, nb_adapter *adapter) {
    nb_store *base = adapter->base;
    NB_TRY(nb_model_pairs_rows(base, &adapter->pairs_rows));
    NB_TRY(nb_metadata_get_text(&base->metadata, "general.architecture", &adapter->architecture));
    adapter->is_qwen35 = nb_is_qwen35(nb_architecture_of(&base->metadata).text);
    nb_name key =
        nb_name_of("%.*s.has_output", (int)adapter->architecture.length, adapter->architecture.data);
    const nb_value *has_output = nb_metadata_find(&base->metadata, key.text);
    bool is_headless = has_output && has_output->count && nb_value_number(has_output, 0) == 0;
    adapter->is_tied = !is_headless && !nb_store_find(base, "output.weight");
    NB_TRY(nb_is_folder(path) ? nb_adapter_read_peft(path, adapter) : nb_adapter_read_gguf(path, adapter));
    if (!nb_store_count(&adapter->tensors))
        return NB_FAIL(NB_ERROR_FORMAT, "%s: the adapter has no tensors", path);
    return nb_store_take_files(adapter->base, &adapter->tensors);
}

nb_status nb_lora_merge(const char *path, nb_type type, nb_store *store) {
    nb_adapter adapter = {.base = store, .arena = &store->metadata.arena, .type = type};
    nb_status status = merge(path, &adapter);
    nb_store_close(&adapter.tensors);
    return status;
}
