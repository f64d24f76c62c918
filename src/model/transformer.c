#include "model/transformer.h"

#include "backend/backend.h"

enum { OPS_PER_LAYER = 6, OTHER_OPS = 5 };

uint64_t nb_place_activations(const nb_transformer *model, uint32_t tokens, void *memory,
                              nb_activations *activations) {
    uint64_t query_width = (uint64_t)model->heads * model->head_size;
    uint64_t kv_width = (uint64_t)model->kv_heads * model->head_size;
    const struct {
        float **array;
        uint64_t width;
    } arrays[] = {
        {&activations->residual, model->width},
        {&activations->queries, query_width},
        {&activations->keys, kv_width},
        {&activations->values, kv_width},
        {&activations->attended, query_width},
        {&activations->gate, model->mlp_width},
        {&activations->up, model->mlp_width},
        {&activations->angles, model->head_size},
        {&activations->picked_residual, model->width},
        {&activations->picked_attended, query_width},
    };
    uint64_t bytes = 0;
    for (size_t i = 0; i < NB_COUNT(arrays); i++) {
        *arrays[i].array = memory ? (float *)((char *)memory + bytes) : NULL;
        bytes += nb_round_up(tokens * arrays[i].width * sizeof(float), NB_DEVICE_ALIGNMENT);
    }
    return bytes;
}

static uint64_t layer_page_values(const nb_transformer *model) {
    return (uint64_t)model->kv_heads * 2 * NB_PAGE_TOKENS * nb_padded_head_size(model->head_size);
}

uint64_t nb_kv_page_bytes(const nb_transformer *model) {
    return model->layer_count * layer_page_values(model) * sizeof(uint16_t);
}

size_t nb_most_forward_ops(const nb_transformer *model) {
    return (size_t)model->layer_count * OPS_PER_LAYER + OTHER_OPS;
}

typedef struct writer {
    const nb_transformer *model;
    nb_op *next;
    bool outputs_only;
} writer;

static nb_op *add(writer *list, nb_op_kind kind) {
    *list->next = (nb_op){.kind = kind, .outputs_only = list->outputs_only};
    return list->next++;
}

static nb_product_op *add_product(writer *list, nb_op_kind kind, const float *input, const float *norm) {
    nb_product_op *product = &add(list, kind)->product;
    *product = (nb_product_op){.input = {input, NB_F32, norm, list->model->epsilon, true}, .alpha = 1};
    return product;
}

static void project(nb_product_op *product, nb_linear linear, float *output) {
    product->projections[product->projection_count++] = (nb_projection){linear.weight, linear.bias, output};
}

static void add_to_residual(writer *list, const float *input, nb_linear linear, float *residual) {
    nb_product_op *product = add_product(list, NB_OP_LINEAR, input, NULL);
    project(product, linear, residual);
    product->accumulate = true;
}

static void add_attention(writer *list, uint32_t index, const nb_activations *state) {
    const nb_transformer *model = list->model;
    const nb_layer *layer = &model->layers[index];
    nb_product_op *qkv = add_product(list, NB_OP_LINEAR, state->residual, layer->attention_norm);
    project(qkv, layer->query, state->queries);
    project(qkv, layer->key, state->keys);
    project(qkv, layer->value, state->values);
    nb_attention_op attention = {.heads = model->heads,
                                 .kv_heads = model->kv_heads,
                                 .head_size = model->head_size,
                                 .window = layer->window,
                                 .scale = 1 / __builtin_sqrtf((float)model->head_size),
                                 .angles = state->angles,
                                 .queries = state->queries,
                                 .keys = state->keys,
                                 .values = state->values,
                                 .cache = state->cache + index * layer_page_values(model),
                                 .page_stride = model->layer_count * layer_page_values(model),
                                 .output = state->attended};
    add(list, NB_OP_ROPE_STORE)->attention = attention;
    add(list, NB_OP_ATTENTION)->attention = attention;
}

size_t nb_write_forward_ops(const nb_transformer *model, const nb_activations *activations, nb_op *ops) {
    nb_activations state = *activations;
    writer list = {model, ops, false};
    add(&list, NB_OP_EMBED)->embed = (nb_embed_op){model->embedding, state.residual};
    add(&list, NB_OP_ANGLES)->angles = (nb_angles_op){model->frequencies, model->head_size / 2, state.angles};
    for (uint32_t i = 0; i < model->layer_count; i++) {
        const nb_layer *layer = &model->layers[i];
        add_attention(&list, i, &state);
        if (i + 1 == model->layer_count) { /* the cache is complete: only the outputs' rows go on */
            list.outputs_only = true;
            add(&list, NB_OP_PICK_ROWS)->pick =
                (nb_pick_op){state.residual, state.picked_residual, model->width};
            add(&list, NB_OP_PICK_ROWS)->pick =
                (nb_pick_op){state.attended, state.picked_attended, model->heads * model->head_size};
            state.residual = state.picked_residual;
            state.attended = state.picked_attended;
        }
        add_to_residual(&list, state.attended, layer->attention_output, state.residual);
        nb_product_op *glu = add_product(&list, NB_OP_GLU, state.residual, layer->mlp_norm);
        project(glu, layer->gate, state.gate);
        project(glu, layer->up, state.up);
        add_to_residual(&list, state.gate, layer->down, state.residual);
    }
    nb_linear output = {model->output.data ? model->output : model->embedding, NULL};
    project(add_product(&list, NB_OP_LOGITS, state.residual, model->output_norm), output, state.logits);
    return (size_t)(list.next - ops);
}
