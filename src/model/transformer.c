/* The forward pass of every family, written as a list of operations. nb_write_forward_ops, at the end, is its
 * outline. */
#include "model/transformer.h"

#include <math.h>

/* The most operations that each part writes. */
enum {
    MAX_LINEAR_OPS = 1 + 2 * NB_MAX_PROJECTIONS, /* a norm, then an ordered input and a launch for each */
    MAX_OUTPUT_OPS = MAX_LINEAR_OPS + 1,         /* with a post-norm */
    MAX_MIXER_OPS = MAX_LINEAR_OPS + 2 + MAX_OUTPUT_OPS,
    MAX_BRANCH_OPS = 2 * MAX_LINEAR_OPS + 1,                     /* with a post-norm */
    MAX_FEED_FORWARD_OPS = 1 + NB_MAX_BRANCHES * MAX_BRANCH_OPS, /* with a copy or a post-norm */
    MAX_LAYER_EMBEDDING_OPS = MAX_LINEAR_OPS + MAX_OUTPUT_OPS,
    MAX_OPS_PER_LAYER = MAX_MIXER_OPS + MAX_FEED_FORWARD_OPS + MAX_LAYER_EMBEDDING_OPS,
    MAX_INPUT_OPS = 2 + MAX_LINEAR_OPS + NB_ROTATIONS,
    MAX_SPLIT_OPS = 3 + NB_ROTATIONS, /* picking the outputs' rows, and their angles */
};

size_t nb_max_forward_ops(const nb_transformer *model) {
    return MAX_INPUT_OPS + (size_t)model->layer_count * MAX_OPS_PER_LAYER + MAX_SPLIT_OPS + NB_HEAD_OPS;
}

/* ---- What layers keep between steps ---- */

/* Whether later steps depend on what it computes, so that it must run on every token. */
static bool keeps_state(const nb_mixer *mixer) {
    switch (mixer->kind) {
    case NB_MIXER_ATTENTION: return nb_is_present(&mixer->attention.key);
    case NB_MIXER_DELTA: break;
    }
    return true;
}

/* The values that a mixer keeps in one page of a pool. */
static uint64_t mixer_page_values(const nb_mixer *mixer, nb_kv_pool pool) {
    if (mixer->kind != NB_MIXER_ATTENTION || !keeps_state(mixer) || mixer->attention.pool != pool)
        return 0;
    uint64_t head_values = (uint64_t)2 * NB_PAGE_TOKENS * nb_padded_head_size(mixer->attention.head_size);
    return mixer->attention.kv_heads * head_values;
}

/* The same for all layers before `end`. */
static uint64_t page_values(const nb_transformer *model, nb_kv_pool pool, uint32_t end) {
    uint64_t values = 0;
    for (uint32_t i = 0; i < end; i++)
        values += mixer_page_values(&model->layers[i].mixer, pool);
    return values;
}

uint64_t nb_kv_page_bytes(const nb_transformer *model, nb_kv_pool pool) {
    return page_values(model, pool, model->layer_count) * sizeof(uint16_t);
}

static nb_delta_op delta_sizes(const nb_delta_net *net) {
    return (nb_delta_op){
        .key_heads = net->key_heads,
        .value_heads = net->value_heads,
        .key_size = net->key_size,
        .value_size = net->value_size,
    };
}

/* The values of a sequence's state that belong to the layers before `end`. */
static uint64_t state_values(const nb_transformer *model, uint32_t end) {
    uint64_t values = 0;
    for (const nb_layer *layer = model->layers; layer < model->layers + end; layer++) {
        if (layer->mixer.kind != NB_MIXER_DELTA)
            continue;
        nb_delta_op sizes = delta_sizes(&layer->mixer.delta);
        values += nb_delta_state_values(&sizes);
    }
    return values;
}

uint64_t nb_state_bytes(const nb_transformer *model) {
    return state_values(model, model->layer_count) * sizeof(float);
}

/* ---- Writing operations ---- */

/* The list while it is written. */
typedef struct writer {
    const nb_transformer *model;
    uint32_t context;     /* of the session */
    nb_activations state; /* the arrays in use, which change when the outputs' rows are picked */
    nb_op *ops;
    size_t count;      /* of `ops`, so far */
    bool outputs_only; /* for each operation from now on */
} writer;

static nb_op *add(writer *list, nb_op_kind kind) {
    nb_op *op = &list->ops[list->count++];
    *op = (nb_op){.kind = kind, .outputs_only = list->outputs_only};
    return op;
}

/* A product, and the order in which each of its matrices reads the input. */
typedef struct product {
    nb_product_op op;
    const uint32_t *orders[NB_MAX_PROJECTIONS];
} product;

/* Does nothing for a matrix that is absent. */
static void add_projection(product *to, const nb_linear *linear, float *output) {
    if (!nb_is_present(linear))
        return;
    nb_projection projection = {.matrix = linear->weight, .bias = linear->bias, .output = output};
    to->orders[to->op.projection_count] = linear->input_order;
    to->op.projections[to->op.projection_count++] = projection;
}

/* output = linear(norm(input)). `norm` may be NULL. */
static product product_of(const writer *list, const float *input, const float *norm, const nb_linear *linear,
                          float *output) {
    nb_operand operand = {
        .data = input,
        .type = NB_F32,
        .norm = norm,
        .epsilon = list->model->epsilon,
        .precision = NB_8_BIT,
    };
    product result = {.op = {.input = operand, .output_type = NB_F32, .alpha = 1}};
    add_projection(&result, linear, output);
    return result;
}

/* output = (output * kept + norm(input)) * scale, over the model's width. */
static void add_norm(writer *list, const float *input, const float *norm, float kept, float scale,
                     float *output) {
    add(list, NB_OP_NORM)->norm = (nb_norm_op){
        .input = input,
        .weight = norm,
        .epsilon = list->model->epsilon,
        .width = list->model->width,
        .parts = 1,
        .kept = kept,
        .scale = scale,
        .output = output,
    };
}

/* The norm's weights are in the input's own order, so it must come before the columns move. */
static void add_input_norm(writer *list, nb_operand *input) {
    add_norm(list, input->data, input->norm, 0, 1, list->state.normed);
    input->data = list->state.normed;
    input->norm = NULL;
}

/* `order` may be NULL. */
static void add_launch(writer *list, nb_product_op op, const uint32_t *order) {
    if (order) {
        uint32_t width = op.projections[0].matrix.columns;
        add(list, NB_OP_PICK_ROWS)->pick = (nb_pick_op){
            .input = op.input.data,
            .output = list->state.ordered,
            .width = width,
            .input_stride = width,
            .picked = NB_ALL_ROWS,
            .columns = order,
        };
        op.input.data = list->state.ordered;
    }
    add(list, NB_OP_LINEAR)->product = op;
}

/* A launch for each matrix. The first goes last, since a gate needs its ups. */
static void add_separate_launches(writer *list, const product *whole) {
    for (uint32_t i = whole->op.projection_count; i-- > 0;) {
        nb_product_op op = whole->op;
        op.projections[0] = whole->op.projections[i];
        op.projection_count = 1;
        if (i > 0) {
            op.glu = (nb_glu){0};
        } else if (op.glu.activation) {
            op.glu.ups = whole->op.projections[1].output;
            op.glu.up_stride = whole->op.projections[1].matrix.rows;
        }
        add_launch(list, op, whole->orders[i]);
    }
}

static void add_linear(writer *list, product whole) {
    bool orders_differ = false;
    for (uint32_t i = 1; i < whole.op.projection_count; i++)
        orders_differ |= whole.orders[i] != whole.orders[0];
    if (whole.op.input.norm && (whole.orders[0] || orders_differ))
        add_input_norm(list, &whole.op.input);
    if (orders_differ)
        add_separate_launches(list, &whole);
    else
        add_launch(list, whole.op, whole.orders[0]);
}

/* Copies rows, and returns `output`. */
static float *add_pick(writer *list, const float *input, nb_picked picked, uint32_t width, float *output) {
    add(list, NB_OP_PICK_ROWS)->pick = (nb_pick_op){
        .input = input,
        .output = output,
        .width = width,
        .input_stride = width,
        .picked = picked,
    };
    return output;
}

/* residual = (residual + post_norm(aside)) * scale. */
static void add_post_norm(writer *list, const float *post_norm, float scale) {
    add_norm(list, list->state.aside, post_norm, 1, scale, list->state.residual);
}

/* residual += linear(input), through the post-norm if there is one. Only that can apply `scale`. */
static void add_to_residual(writer *list, const float *input, const nb_linear *linear, const float *post_norm,
                            float scale) {
    float *output = post_norm ? list->state.aside : list->state.residual;
    product back = product_of(list, input, NULL, linear, output);
    back.op.accumulate = !post_norm;
    add_linear(list, back);
    if (post_norm)
        add_post_norm(list, post_norm, scale);
}

/* ---- The inputs ---- */

/* Cached keys must all have turned alike, so LongRoPE goes by the session's context and not by how long a
 * sequence is so far. */
static void add_angles(writer *list) {
    for (int i = 0; i < NB_ROTATIONS; i++) {
        const nb_rotation *rotation = &list->model->rotations[i];
        if (!rotation->pairs)
            continue;
        bool is_long = rotation->long_frequencies && list->context > list->model->short_context;
        add(list, NB_OP_ANGLES)->angles = (nb_angles_op){
            .frequencies = is_long ? rotation->long_frequencies : rotation->frequencies,
            .pairs = rotation->pairs,
            .magnitude = rotation->magnitude,
            .output = list->state.angles[i],
        };
    }
}

/* Mixes each token's row of the per-layer table with a projection of its embedding. */
static void add_layer_embedding_inputs(writer *list) {
    const nb_transformer *model = list->model;
    const nb_activations *state = &list->state;
    product projection =
        product_of(list, state->residual, NULL, &model->layer_embedding_projection, state->aside);
    projection.op.alpha = 1 / sqrtf((float)model->width);
    add_linear(list, projection);
    add(list, NB_OP_NORM)->norm = (nb_norm_op){
        .input = state->aside,
        .weight = model->layer_embedding_norm,
        .epsilon = model->epsilon,
        .width = model->layer_embedding_width,
        .parts = model->layer_count,
        .kept = sqrtf((float)model->layer_embedding_width),
        .scale = sqrtf(0.5F),
        .output = state->layer_embeddings,
    };
}

static void add_inputs(writer *list) {
    add(list, NB_OP_EMBED)->embed = (nb_embed_op){
        .table = list->model->embedding,
        .scale = list->model->embedding_scale,
        .output = list->state.residual,
    };
    add_angles(list);
    if (list->model->layer_embedding_width)
        add_layer_embedding_inputs(list);
}

/* ---- Mixers: each reads the residual, and writes `mixed` ---- */

static void add_attention(writer *list, const float *norm, const nb_attention *attention) {
    const nb_transformer *model = list->model;
    const nb_activations *state = &list->state;
    product qkv = product_of(list, state->residual, norm, &attention->query, state->queries);
    add_projection(&qkv, &attention->key, state->keys);
    add_projection(&qkv, &attention->value, state->values);
    add_projection(&qkv, &attention->gate, state->mixer_gates);
    add_linear(list, qkv);

    nb_kv_pool pool = attention->pool;
    nb_attention_op op = {
        .heads = model->heads,
        .kv_heads = attention->kv_heads,
        .head_size = attention->head_size,
        .window = pool == NB_POOL_WINDOW ? model->window : 0,
        .scale = attention->scale,
        .query_growth = model->query_growth,
        .growth_period = model->growth_period,
        .softcap = attention->softcap,
        .angles = state->angles[attention->unrotated ? NB_NO_ROTATION : (int)pool],
        .queries = state->queries,
        .keys = nb_is_present(&attention->key) ? state->keys : NULL,
        .values = nb_is_present(&attention->value) ? state->values : state->keys,
        .cache = state->caches[pool] + page_values(model, pool, attention->kv_layer),
        .page_stride = page_values(model, pool, model->layer_count),
        .output = state->mixed,
        .split_halves = model->split_halves,
        .query_norm = attention->query_norm,
        .key_norm = attention->key_norm,
        .normalizes_values = model->normalizes_values,
        .epsilon = model->epsilon,
        .sinks = attention->sinks,
        .overflow = state->overflow,
        .gates = nb_is_present(&attention->gate) ? state->mixer_gates : NULL,
    };
    add(list, NB_OP_ROPE_STORE)->attention = op;
    add(list, NB_OP_ATTENTION)->attention = op;
}

static void add_delta_net(writer *list, const float *norm, const nb_delta_net *net, uint32_t index) {
    const nb_transformer *model = list->model;
    const nb_activations *state = &list->state;
    product inputs = product_of(list, state->residual, norm, &net->inputs, state->delta_inputs);
    add_projection(&inputs, &net->gate, state->mixer_gates);
    add_projection(&inputs, &net->decay, state->decays);
    add_projection(&inputs, &net->strength, state->strengths);
    add_linear(list, inputs);

    nb_delta_op op = delta_sizes(net);
    op.inputs = state->delta_inputs;
    op.gates = state->mixer_gates;
    op.decays = state->decays;
    op.strengths = state->strengths;
    op.taps = net->taps;
    op.decay_rates = net->decay_rates;
    op.decay_biases = net->decay_biases;
    op.norm = net->head_norm;
    op.epsilon = model->epsilon;
    op.state = state->states + state_values(model, index);
    op.state_stride = state_values(model, model->layer_count);
    op.output = state->mixed;
    add(list, NB_OP_DELTA)->delta = op;
}

static void add_mixer(writer *list, uint32_t index) {
    const nb_mixer *mixer = &list->model->layers[index].mixer;
    switch (mixer->kind) {
    case NB_MIXER_ATTENTION: add_attention(list, mixer->norm, &mixer->attention); break;
    case NB_MIXER_DELTA: add_delta_net(list, mixer->norm, &mixer->delta, index); break;
    }
}

/* ---- Feed-forward branches ---- */

/* Where a branch reads and writes. */
typedef struct branch_ends {
    const float *input;
    float *output;
    bool accumulate; /* adds to what the output holds */
} branch_ends;

static product gate_and_up(const writer *list, const nb_ffn_branch *branch, branch_ends ends) {
    product both = product_of(list, ends.input, branch->norm, &branch->gate, list->state.gate);
    add_projection(&both, &branch->up, list->state.up);
    both.op.glu = list->model->glu;
    return both;
}

static product down(const writer *list, const nb_ffn_branch *branch, branch_ends ends) {
    product back = product_of(list, list->state.gate, NULL, &branch->down, ends.output);
    back.op.accumulate = ends.accumulate;
    return back;
}

static void add_dense_branch(writer *list, const nb_ffn_branch *branch, branch_ends ends) {
    add_linear(list, gate_and_up(list, branch, ends));
    add_linear(list, down(list, branch, ends));
}

static void add_routed_branch(writer *list, const nb_ffn_branch *branch, branch_ends ends) {
    const nb_activations *state = &list->state;
    const nb_router *router = &branch->router;
    uint32_t *routes = (uint32_t *)state->routes;
    const float *router_norm = router->norm ? router->norm : branch->norm;
    product logits = product_of(list, ends.input, router_norm, &router->logits, state->router_logits);
    logits.op.input.precision = NB_16_BIT; /* a small error here would choose another expert */
    add_linear(list, logits);
    add(list, NB_OP_ROUTE)->route = (nb_route_op){
        .logits = state->router_logits,
        .count = router->logits.weight.rows,
        .slots = router->slots,
        .gating = router->gating,
        .experts = routes,
        .weights = state->route_weights,
        .scales = router->scales,
    };
    add(list, NB_OP_EXPERTS)->experts = (nb_experts_op){
        .product = gate_and_up(list, branch, ends).op,
        .slots = router->slots,
        .experts = routes,
    };
    add(list, NB_OP_EXPERTS)->experts = (nb_experts_op){
        .product = down(list, branch, ends).op,
        .slots = router->slots,
        .experts = routes,
        .weights = state->route_weights,
        .input_per_slot = true,
    };
}

static void add_branch(writer *list, const nb_ffn_branch *branch, branch_ends ends) {
    branch_ends own = ends;
    if (branch->post_norm)
        own = (branch_ends){.input = ends.input, .output = list->state.branch_result};
    switch (branch->kind) {
    case NB_BRANCH_DENSE: add_dense_branch(list, branch, own); break;
    case NB_BRANCH_ROUTED: add_routed_branch(list, branch, own); break;
    }
    if (branch->post_norm)
        add_norm(list, own.output, branch->post_norm, ends.accumulate ? 1 : 0, 1, ends.output);
}

/* With a post-norm, the branches are summed aside. Without one they add straight to the residual, so if there
 * are several they read a copy of it. */
static void add_feed_forward(writer *list, const nb_feed_forward *feed_forward, float scale) {
    const nb_activations *state = &list->state;
    branch_ends ends = {.input = state->residual, .output = state->residual, .accumulate = true};
    if (feed_forward->post_norm) {
        ends.output = state->aside;
        ends.accumulate = false;
    } else if (feed_forward->branch_count > 1) {
        ends.input = add_pick(list, state->residual, NB_ALL_ROWS, list->model->width, state->aside);
    }
    for (uint32_t i = 0; i < feed_forward->branch_count; i++) {
        add_branch(list, &feed_forward->branches[i], ends);
        ends.accumulate = true;
    }
    if (feed_forward->post_norm)
        add_post_norm(list, feed_forward->post_norm, scale);
}

/* ---- Layers ---- */

static void add_layer_embedding(writer *list, uint32_t index) {
    const nb_transformer *model = list->model;
    const nb_layer *layer = &model->layers[index];
    const nb_activations *state = &list->state;
    product gate = product_of(list, state->residual, NULL, &layer->embedding.gate, state->gate);
    gate.op.glu = (nb_glu){
        .activation = model->glu.activation,
        .ups = state->layer_embeddings + (size_t)index * model->layer_embedding_width,
        .up_stride = model->layer_count * model->layer_embedding_width,
    };
    add_linear(list, gate);
    add_to_residual(list, state->gate, &layer->embedding.output, layer->embedding.post_norm,
                    layer->output_scale);
}

/* From here on, only the outputs' rows are computed. */
static void pick_outputs(writer *list, const nb_mixer *mixer) {
    const nb_transformer *model = list->model;
    nb_activations *state = &list->state;
    uint32_t mixed_width = mixer->output.weight.columns;
    uint32_t embeddings_width = model->layer_count * model->layer_embedding_width;
    list->outputs_only = true;
    state->residual = add_pick(list, state->residual, NB_OUTPUT_ROWS, model->width, state->picked_residual);
    state->mixed = add_pick(list, state->mixed, NB_OUTPUT_ROWS, mixed_width, state->picked_mixed);
    if (embeddings_width)
        state->layer_embeddings = add_pick(list, state->layer_embeddings, NB_OUTPUT_ROWS, embeddings_width,
                                           state->picked_embeddings);
}

static void add_layer(writer *list, uint32_t index, bool is_last_with_state) {
    const nb_layer *layer = &list->model->layers[index];
    const nb_mixer *mixer = &layer->mixer;
    add_mixer(list, index);
    if (is_last_with_state)
        pick_outputs(list, mixer);
    add_to_residual(list, list->state.mixed, &mixer->output, mixer->post_norm, 1);
    if (list->model->layer_embedding_width) {
        add_feed_forward(list, &layer->feed_forward, 1);
        add_layer_embedding(list, index);
    } else {
        add_feed_forward(list, &layer->feed_forward, layer->output_scale);
    }
}

/* ---- The whole pass ---- */

/* Writes NB_HEAD_OPS operations. */
static void add_head(writer *list) {
    const nb_transformer *model = list->model;
    const nb_activations *state = &list->state;
    nb_linear output = {.weight = model->output.rows ? model->output : model->embedding};
    uint32_t width = output.weight.rows;
    nb_product_op logits = product_of(list, state->residual, model->output_norm, &output, state->logits).op;
    logits.alpha = model->logit_scale;
    logits.softcap = model->softcap;
    add(list, NB_OP_LOGITS)->product = logits;
    add(list, NB_OP_TOP_K)->top = (nb_top_op){
        .logits = state->logits,
        .width = width,
        .output = state->candidates,
    };
    add(list, NB_OP_LOGPROBS)->logprobs = (nb_logprobs_op){
        .logits = state->logits,
        .width = width,
        .output = state->logprobs,
    };
    nb_sample_op sample = state->sample;
    sample.logits = state->logits;
    sample.width = width;
    add(list, NB_OP_SAMPLE)->sample = sample;
}

nb_forward nb_write_forward_ops(const nb_transformer *model, uint32_t context,
                                const nb_activations *activations, nb_op *ops) {
    uint32_t last_with_state = model->layer_count - 1;
    while (!keeps_state(&model->layers[last_with_state].mixer))
        last_with_state--;

    writer list = {.model = model, .context = context, .state = *activations, .ops = ops};
    size_t split = 0;
    add_inputs(&list);
    for (uint32_t i = 0; i < model->layer_count; i++) {
        if (i == last_with_state + 1) {
            split = list.count;
            add_angles(&list); /* again, for the outputs' rows */
        }
        add_layer(&list, i, i == last_with_state);
    }
    add_head(&list);
    return (nb_forward){.count = list.count, .split = split};
}
