/* GGUF has one tensor for all the experts' gates, one for their ups and one for their downs. These are views
 * of a checkpoint's layouts in that form. */
#include "model/checkpoint/checkpoint.h"

#include "format/computed.h"

/* Of `count` parts that share a stored tensor, which one this is. */
typedef struct part {
    const char *name;
    const char *fused_name; /* inside the experts' module */
    uint32_t index;
    uint32_t count;
    const char *mixtral_name;
    const char *granite_name; /* fused too */
} part;

static const part parts[] = {
    {"gate", "gate_up_proj", 0, 2, "w1", "block_sparse_moe.input_linear.weight"},
    {"up", "gate_up_proj", 1, 2, "w3", "block_sparse_moe.input_linear.weight"},
    {"down", "down_proj", 0, 1, "w2", "block_sparse_moe.output_linear.weight"},
};

/* How a tensor holds the parts of all experts. */
typedef enum fusion {
    BY_OUTPUTS,  /* [expert][output][input], part after part */
    BY_INPUTS,   /* [expert][input][output], part after part */
    ALTERNATING, /* [expert][input][output], with the parts taking turns */
} fusion;

static nb_status refuse_shape(const nb_tensor *stored, const char *wanted) {
    return NB_FAIL(NB_ERROR_FORMAT, "tensor %s does not have %s", stored->name, wanted);
}

/* Starts a view, whose `*runs` the caller fills. */
static nb_status start_view(nb_checkpoint *checkpoint, nb_tensor *view, nb_type type, uint32_t run_count,
                            nb_mapping **runs) {
    view->runs = *runs = nb_arena_array(&checkpoint->store->metadata.arena, run_count, sizeof **runs);
    view->run_count = run_count;
    uint64_t row_bytes = nb_row_bytes(type, view->shape[0]);
    view->bytes = row_bytes * nb_tensor_row_count(view);
    return *runs ? nb_tensor_set_rows(view, type, row_bytes) : NB_ERROR_MEMORY;
}

static nb_mapping run_of(const nb_tensor *stored) {
    return (nb_mapping){stored->data, stored->bytes};
}

static nb_status add_view(nb_checkpoint *checkpoint, int layer, part which, const char *suffix,
                          nb_tensor view) {
    return nb_checkpoint_add(checkpoint, layer, nb_name_of("ffn_%s_exps.%s", which.name, suffix).text, view);
}

static nb_status place_experts(nb_checkpoint *checkpoint, nb_tensor *view, const uint8_t ***starts) {
    view->rows.expert_data = *starts =
        nb_arena_array(&checkpoint->store->metadata.arena, view->rows.experts, sizeof **starts);
    return *starts ? NB_OK : NB_ERROR_MEMORY;
}

static nb_status view_experts(nb_checkpoint *checkpoint, const nb_tensor *experts, uint32_t count,
                              nb_tensor *view) {
    nb_mapping *runs;
    const uint8_t **starts;
    *view = experts[0];
    view->rank = 3;
    view->shape[2] = count;
    NB_TRY(start_view(checkpoint, view, experts[0].rows.type, count, &runs));
    NB_TRY(place_experts(checkpoint, view, &starts));
    for (uint32_t i = 0; i < count; i++) {
        if (experts[i].rows.type != view->rows.type)
            return refuse_shape(&experts[i], "the type of the first expert");
        runs[i] = run_of(&experts[i]);
        starts[i] = experts[i].data;
    }
    return NB_OK;
}

static nb_status take_separate(nb_checkpoint *checkpoint, int layer, part which, const char *module) {
    uint32_t count = checkpoint->plan.experts;
    if (count > nb_store_count(&checkpoint->stored))
        return NB_FAIL(NB_ERROR_FORMAT, "num_experts is %u, more than there are tensors", count);
    nb_arena *arena = &checkpoint->store->metadata.arena;
    nb_tensor *experts = nb_arena_array(arena, count, sizeof *experts);
    if (!experts)
        return NB_ERROR_MEMORY;
    bool is_mixtral = nb_checkpoint_claim(checkpoint, layer, "block_sparse_moe.experts.0.w1.weight");
    bool any_computed = false;
    for (uint32_t i = 0; i < count; i++) {
        const nb_tensor *stored;
        nb_name name = is_mixtral ? nb_name_of("block_sparse_moe.experts.%u.%s.weight", i, which.mixtral_name)
                                  : nb_name_of("%s.%u.%s_proj.weight", module, i, which.name);
        NB_TRY(nb_checkpoint_need(checkpoint, layer, name.text, false, &stored));
        experts[i] = *stored;
        if (stored->rank != 2 || memcmp(stored->shape, experts[0].shape, sizeof stored->shape) != 0)
            return refuse_shape(stored, "two dimensions, with the shape of the first expert");
        any_computed = any_computed || stored->recipe;
    }
    nb_tensor view;
    NB_TRY(any_computed ? nb_tensor_stack(experts, count, arena, &view)
                        : view_experts(checkpoint, experts, count, &view));
    return add_view(checkpoint, layer, which, "weight", view);
}

static nb_status take_computed(nb_checkpoint *checkpoint, int layer, part which, nb_tensor view) {
    nb_arena *arena = &checkpoint->store->metadata.arena;
    uint32_t count = view.rows.rows / which.count;
    uint32_t *rows = nb_arena_array(arena, count, sizeof *rows);
    if (!rows)
        return NB_ERROR_MEMORY;
    for (uint32_t i = 0; i < count; i++)
        rows[i] = which.index * count + i;
    NB_TRY(nb_tensor_select_rows(&view, rows, count, arena));
    return add_view(checkpoint, layer, which, "weight", view);
}

static nb_status take_fused(nb_checkpoint *checkpoint, int layer, part which, const char *name, fusion kind) {
    const nb_tensor *stored;
    NB_TRY(nb_checkpoint_need(checkpoint, layer, name, false, &stored));
    bool transposed = kind != BY_OUTPUTS;
    uint64_t inputs = stored->shape[transposed], outputs = stored->shape[!transposed];
    if (stored->rank != 3 || outputs % which.count)
        return refuse_shape(stored, "three dimensions, with as many outputs for gate as for up");
    if (stored->recipe && transposed)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "tensor %s is both quantized and transposed, which is not supported", stored->name);
    if (stored->recipe)
        return take_computed(checkpoint, layer, which, *stored);
    nb_tensor view = *stored;
    view.shape[0] = inputs;
    view.shape[1] = outputs / which.count;
    nb_mapping *run;
    const uint8_t **starts;
    NB_TRY(start_view(checkpoint, &view, stored->rows.type, 1, &run));
    NB_TRY(place_experts(checkpoint, &view, &starts));
    *run = run_of(stored);
    uint64_t expert_bytes = stored->bytes / view.rows.experts;
    uint64_t output_bytes = transposed ? stored->rows.column_stride : stored->rows.row_stride;
    uint64_t part_bytes = kind == ALTERNATING ? output_bytes : view.shape[1] * output_bytes;
    for (uint32_t expert = 0; expert < view.rows.experts; expert++)
        starts[expert] = stored->data + expert * expert_bytes + which.index * part_bytes;
    view.rows.row_stride = kind == ALTERNATING ? which.count * output_bytes : output_bytes;
    if (transposed)
        view.rows.column_stride = stored->rows.row_stride;
    return add_view(checkpoint, layer, which, "weight", view);
}

/* MLX stacks the experts as GGUF does. */
static nb_status take_stacked(nb_checkpoint *checkpoint, int layer, part which, const char *module,
                              const char *suffix) {
    const nb_tensor *stored;
    nb_name name = nb_name_of("%s.%s_proj.%s", module, which.name, suffix);
    NB_TRY(nb_checkpoint_need(checkpoint, layer, name.text, false, &stored));
    return add_view(checkpoint, layer, which, suffix, *stored);
}

static nb_status take_part(nb_checkpoint *checkpoint, int layer, part which, const char *module) {
    nb_name fused_name = nb_name_of("%s.%s", module, which.fused_name);
    const nb_tensor *fused = nb_checkpoint_claim(checkpoint, layer, fused_name.text);
    if (fused) { /* Qwen3-VL's are published transposed, and transformers too goes by the shape */
        uint64_t usual_width = fused->shape[which.count > 1 ? 0 : 1];
        fusion kind = usual_width == checkpoint->decoder.width ? BY_OUTPUTS : BY_INPUTS;
        return take_fused(checkpoint, layer, which, fused_name.text, kind);
    }
    const nb_tensor *packed =
        nb_checkpoint_claim(checkpoint, layer, nb_name_of("%s_packed", fused_name.text).text);
    if (packed)
        return NB_FAIL(
            NB_ERROR_UNSUPPORTED,
            "tensor %s packs all experts together, which is not supported; use a checkpoint that packs "
            "each expert by itself, or a GGUF file",
            packed->name);
    if (nb_checkpoint_claim(checkpoint, layer, which.granite_name))
        return take_fused(checkpoint, layer, which, which.granite_name, BY_OUTPUTS);
    static const char *const stacks[] = {"mlp.switch_mlp", "block_sparse_moe.switch_mlp",
                                         "experts.switch_glu"};
    for (size_t i = 0; i < NB_COUNT(stacks); i++)
        if (nb_checkpoint_claim(checkpoint, layer, nb_name_of("%s.gate_proj.weight", stacks[i]).text))
            return take_stacked(checkpoint, layer, which, stacks[i], "weight");
    return take_separate(checkpoint, layer, which, module);
}

nb_status nb_checkpoint_take_experts(nb_checkpoint *checkpoint, int layer, const char *module) {
    for (size_t i = 0; i < NB_COUNT(parts); i++)
        NB_TRY(take_part(checkpoint, layer, parts[i], module));
    return NB_OK;
}

/* Codes are [expert][output][group][16 bytes], and scales [expert][output][group]. */
static nb_status take_packed(nb_checkpoint *checkpoint, int layer, part which, const char *name) {
    const nb_tensor *codes, *scales;
    NB_TRY(nb_checkpoint_need(checkpoint, layer, nb_name_of("%s_blocks", name).text, true, &codes));
    NB_TRY(nb_checkpoint_need(checkpoint, layer, nb_name_of("%s_scales", name).text, true, &scales));
    if (codes->rank != 4 || codes->shape[0] != NB_GROUP / 2 || codes->shape[2] % which.count)
        return refuse_shape(codes, "the shape of MXFP4 blocks, [experts, rows, groups, 16]");
    if (scales->rank != 3 || memcmp(scales->shape, codes->shape + 1, 3 * sizeof *codes->shape) != 0)
        return refuse_shape(scales, "one scale for each block");
    if (nb_tensor_row_count(scales) > UINT32_MAX)
        return NB_FAIL(NB_ERROR_LIMIT, "tensor %s has more than %u rows", codes->name, UINT32_MAX);
    nb_tensor view = {
        .name = codes->name,
        .rank = 3,
        .shape = {scales->shape[0] * NB_GROUP, scales->shape[1] / which.count, scales->shape[2]},
        .data = codes->data};
    nb_mapping *runs;
    NB_TRY(start_view(checkpoint, &view, NB_MXFP4, 2, &runs));
    runs[0] = run_of(codes);
    runs[1] = run_of(scales);
    view.rows.row_stride = view.shape[0] / 2;
    view.rows.scales = scales->data;
    if (which.count > 1) {
        uint64_t rows = nb_tensor_row_count(&view);
        uint32_t *order = nb_arena_array(&checkpoint->store->metadata.arena, rows, sizeof *order);
        if (!order)
            return NB_ERROR_MEMORY;
        for (uint32_t row = 0; row < rows; row++)
            order[row] = row * which.count + which.index;
        view.rows.order = order;
    }
    return add_view(checkpoint, layer, which, "weight", view);
}

static nb_status take_bias(nb_checkpoint *checkpoint, int layer, part which, const char *name) {
    const nb_tensor *stored;
    NB_TRY(nb_checkpoint_need(checkpoint, layer, nb_name_of("%s_bias", name).text, false, &stored));
    if (stored->rank != 2 || stored->shape[0] % which.count)
        return refuse_shape(stored, "two dimensions, with as many outputs for gate as for up");
    nb_tensor view = *stored;
    view.shape[0] /= which.count;
    view.data += which.index * stored->rows.column_stride;
    nb_mapping *run;
    NB_TRY(start_view(checkpoint, &view, stored->rows.type, 1, &run));
    *run = run_of(stored);
    view.rows.row_stride *= which.count;
    view.rows.column_stride *= which.count;
    return add_view(checkpoint, layer, which, "bias", view);
}

nb_status nb_checkpoint_take_interleaved_experts(nb_checkpoint *checkpoint, int layer) {
    for (size_t i = 0; i < NB_COUNT(parts); i++) {
        if (nb_checkpoint_claim(checkpoint, layer, "mlp.experts.gate_proj.weight")) {
            NB_TRY(take_stacked(checkpoint, layer, parts[i], "mlp.experts", "weight"));
            NB_TRY(take_stacked(checkpoint, layer, parts[i], "mlp.experts", "bias"));
            continue;
        }
        nb_name name = nb_name_of("mlp.experts.%s", parts[i].fused_name);
        bool packed = nb_checkpoint_claim(checkpoint, layer, nb_name_of("%s_blocks", name.text).text);
        NB_TRY(packed ? take_packed(checkpoint, layer, parts[i], name.text)
                      : take_fused(checkpoint, layer, parts[i], name.text, ALTERNATING));
        NB_TRY(take_bias(checkpoint, layer, parts[i], name.text));
    }
    return NB_OK;
}
