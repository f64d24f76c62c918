/* The forward pass of every family, written as a list of operations. */
#include "model/transformer.h"

#include <math.h>

enum { MAX_OPS_PER_LAYER = 18, MAX_OTHER_OPS = 14 };

/* The values that the layers before `end` keep in one page of a pool. */
static uint64_t page_values(const nb_transformer *model, nb_kv_pool pool, uint32_t end) {
    uint64_t values = 0;
    for (const nb_layer *layer = model->layers; layer < model->layers + end; layer++)
        if (layer->pool == pool && layer->key.weight.rows)
            values += (uint64_t)layer->kv_heads * 2 * NB_PAGE_TOKENS * nb_padded_head_size(layer->head_size);
    return values;
}

uint64_t nb_kv_page_bytes(const nb_transformer *model, nb_kv_pool pool) {
    return page_values(model, pool, model->layer_count) * sizeof(uint16_t);
}

size_t nb_max_forward_ops(const nb_transformer *model) {
    return (size_t)model->layer_count * MAX_OPS_PER_LAYER + MAX_OTHER_OPS;
}

typedef struct writer {
    const nb_transformer *model;
    nb_activations state;
    nb_op *next;
    bool outputs_only;
} writer;

static nb_op *add(writer *list, nb_op_kind kind) {
    *list->next = (nb_op){.kind = kind, .outputs_only = list->outputs_only};
    return list->next++;
}

static void project(nb_product_op *product, nb_linear linear, float *output) {
    if (linear.weight.rows)
        product->projections[product->projection_count++] =
            (nb_projection){linear.weight, linear.bias, output};
}

static nb_product_op product_of(const writer *list, const float *input, const float *norm, nb_linear linear,
                                float *output) {
    nb_product_op product = {.input = {input, NB_F32, norm, list->model->epsilon, NB_8_BIT}, .alpha = 1};
    project(&product, linear, output);
    return product;
}

static void add_to_residual(writer *list, const float *input, nb_linear linear, const float *post_norm,
                            float scale) {
    const nb_activations *state = &list->state;
    nb_product_op product =
        product_of(list, input, NULL, linear, post_norm ? state->branch : state->residual);
    product.accumulate = !post_norm;
    add(list, NB_OP_LINEAR)->product = product;
    if (post_norm)
        add(list, NB_OP_NORM)->norm = (nb_norm_op){
            state->branch, post_norm, list->model->epsilon, list->model->width, 1, 1, scale, state->residual};
}

static void add_angles(writer *list) {
    for (int pool = 0; pool < NB_POOLS; pool++) {
        nb_rotation rotation = list->model->rotations[pool];
        if (rotation.pairs)
            add(list, NB_OP_ANGLES)->angles = (nb_angles_op){rotation.frequencies, rotation.pairs,
                                                             rotation.magnitude, list->state.angles[pool]};
    }
}

static void add_inputs(writer *list) {
    const nb_transformer *model = list->model;
    const nb_activations *state = &list->state;
    add(list, NB_OP_EMBED)->embed = (nb_embed_op){model->embedding, model->embedding_scale, state->residual};
    add_angles(list);
    if (!model->layer_embedding_width)
        return;
    nb_product_op projection =
        product_of(list, state->residual, NULL, model->layer_embedding_projection, state->branch);
    projection.alpha = 1 / sqrtf((float)model->width);
    add(list, NB_OP_LINEAR)->product = projection;
    add(list, NB_OP_NORM)->norm = (nb_norm_op){.input = state->branch,
                                               .weight = model->layer_embedding_norm,
                                               .epsilon = model->epsilon,
                                               .width = model->layer_embedding_width,
                                               .parts = model->layer_count,
                                               .kept = sqrtf((float)model->layer_embedding_width),
                                               .scale = sqrtf(0.5F),
                                               .output = state->layer_embeddings};
}

static void add_attention(writer *list, const nb_layer *layer) {
    const nb_transformer *model = list->model;
    const nb_activations *state = &list->state;
    nb_product_op qkv =
        product_of(list, state->residual, layer->attention_norm, layer->query, state->queries);
    project(&qkv, layer->key, state->keys);
    project(&qkv, layer->value, state->values);
    add(list, NB_OP_LINEAR)->product = qkv;
    nb_attention_op attention = {.heads = model->heads,
                                 .kv_heads = layer->kv_heads,
                                 .head_size = layer->head_size,
                                 .window = layer->pool == NB_POOL_WINDOW ? model->window : 0,
                                 .scale = layer->attention_scale,
                                 .angles = state->angles[layer->pool],
                                 .queries = state->queries,
                                 .keys = layer->key.weight.rows ? state->keys : NULL,
                                 .values = layer->value.weight.rows ? state->values : state->keys,
                                 .cache = state->caches[layer->pool] +
                                          page_values(model, layer->pool, layer->kv_layer),
                                 .page_stride = page_values(model, layer->pool, model->layer_count),
                                 .output = state->attended,
                                 .split_halves = model->split_halves,
                                 .query_norm = layer->query_norm,
                                 .key_norm = layer->key_norm,
                                 .normalizes_values = model->normalizes_values,
                                 .epsilon = model->epsilon,
                                 .sinks = layer->sinks,
                                 .overflow = state->overflow};
    add(list, NB_OP_ROPE_STORE)->attention = attention;
    add(list, NB_OP_ATTENTION)->attention = attention;
}

static float *pick(writer *list, const float *input, nb_picked picked, uint32_t width, uint32_t stride,
                   float *output) {
    add(list, NB_OP_PICK_ROWS)->pick = (nb_pick_op){input, output, width, stride, picked};
    return output;
}

static nb_product_op glu_of(const writer *list, const nb_layer *layer, const nb_mlp *mlp,
                            const float *input) {
    nb_product_op glu = product_of(list, input, layer->mlp_norm, mlp->gate, list->state.gate);
    project(&glu, mlp->up, list->state.up);
    glu.glu = list->model->glu;
    return glu;
}

static void add_experts(writer *list, const nb_layer *layer, const nb_mlp *mlp, const float *input) {
    const nb_activations *state = &list->state;
    uint32_t *routes = (uint32_t *)state->routes;
    nb_product_op router = product_of(list, input, layer->mlp_norm, mlp->router, state->router_logits);
    router.input.precision = NB_16_BIT; /* a small error here would choose another expert */
    add(list, NB_OP_LINEAR)->product = router;
    add(list, NB_OP_ROUTE)->route = (nb_route_op){
        state->router_logits, mlp->router.weight.rows, mlp->slots, mlp->gating, routes, state->route_weights};
    add(list, NB_OP_EXPERTS)->experts =
        (nb_experts_op){glu_of(list, layer, mlp, input), mlp->slots, routes, NULL, false};
    nb_product_op down = product_of(list, state->gate, NULL, mlp->down, state->residual);
    down.accumulate = true;
    add(list, NB_OP_EXPERTS)->experts = (nb_experts_op){down, mlp->slots, routes, state->route_weights, true};
}

static void add_mlp(writer *list, const nb_layer *layer) {
    const nb_activations *state = &list->state;
    const float *input = state->residual;
    if (layer->shared_expert.slots) { /* both mixtures read the state from before either adds to it */
        input =
            pick(list, state->residual, NB_ALL_ROWS, list->model->width, list->model->width, state->branch);
        add_experts(list, layer, &layer->shared_expert, input);
    }
    if (layer->mlp.slots) {
        add_experts(list, layer, &layer->mlp, input);
        return;
    }
    add(list, NB_OP_LINEAR)->product = glu_of(list, layer, &layer->mlp, input);
    add_to_residual(list, state->gate, layer->mlp.down, layer->post_mlp_norm,
                    layer->post_embedding_norm ? 1 : layer->output_scale);
}

static void add_layer_embedding(writer *list, const nb_layer *layer, uint32_t index) {
    const nb_activations *state = &list->state;
    uint32_t width = list->model->layer_embedding_width, stride = width * list->model->layer_count;
    nb_product_op gate = product_of(list, state->residual, NULL, layer->embedding_gate, state->gate);
    gate.glu =
        (nb_glu){list->model->glu.activation, 0, state->layer_embeddings + (size_t)index * width, stride};
    add(list, NB_OP_LINEAR)->product = gate;
    add_to_residual(list, state->gate, layer->embedding_output, layer->post_embedding_norm,
                    layer->output_scale);
}

/* The cache is complete: only the outputs' rows go on. */
static void pick_outputs(writer *list, const nb_layer *layer) {
    nb_activations *state = &list->state;
    uint32_t width = list->model->width, queries = layer->query.weight.rows;
    uint32_t embeddings = list->model->layer_embedding_width * list->model->layer_count;
    list->outputs_only = true;
    state->residual = pick(list, state->residual, NB_OUTPUT_ROWS, width, width, state->picked_residual);
    state->attended = pick(list, state->attended, NB_OUTPUT_ROWS, queries, queries, state->picked_attended);
    if (embeddings)
        state->layer_embeddings = pick(list, state->layer_embeddings, NB_OUTPUT_ROWS, embeddings, embeddings,
                                       state->picked_embeddings);
}

nb_forward nb_write_forward_ops(const nb_transformer *model, const nb_activations *activations, nb_op *ops) {
    writer list = {model, *activations, ops, false};
    nb_activations *state = &list.state;
    nb_forward forward = {0};
    uint32_t caching_layers = model->layer_count;
    while (!model->layers[caching_layers - 1].key.weight.rows)
        caching_layers--;
    add_inputs(&list);
    for (uint32_t i = 0; i < model->layer_count; i++) {
        const nb_layer *layer = &model->layers[i];
        if (i == caching_layers) {
            forward.split = (size_t)(list.next - ops);
            add_angles(&list);
        }
        add_attention(&list, layer);
        if (i + 1 == caching_layers)
            pick_outputs(&list, layer);
        add_to_residual(&list, state->attended, layer->attention_output, layer->post_attention_norm, 1);
        add_mlp(&list, layer);
        if (model->layer_embedding_width)
            add_layer_embedding(&list, layer, i);
    }
    nb_linear output = {model->output.rows ? model->output : model->embedding, NULL};
    nb_product_op logits = product_of(&list, state->residual, model->output_norm, output, state->logits);
    logits.softcap = model->softcap;
    add(&list, NB_OP_LOGITS)->product = logits;
    add(&list, NB_OP_TOP_K)->top = (nb_top_op){state->logits, output.weight.rows, state->candidates};
    add(&list, NB_OP_LOGPROBS)->logprobs =
        (nb_logprobs_op){state->logits, output.weight.rows, state->logprobs};
    add(&list, NB_OP_DRAW)->draw =
        (nb_draw_op){state->logits, output.weight.rows, state->draws, state->candidates};
    forward.count = (size_t)(list.next - ops);
    return forward;
}
