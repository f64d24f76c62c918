/* The forward pass of every family. nb_forward_write, at the end, is its outline. */
#include "model/forward/caches.h"
#include "model/forward/writer.h"

#include <assert.h>
#include <math.h>

/* The most that each part writes. */
enum {
    MAX_OUTPUT_OPS = NB_MAX_LINEAR_OPS + 1, /* with a post-norm */
    MAX_MIXER_OPS = NB_MAX_LINEAR_OPS + 2 + MAX_OUTPUT_OPS,
    MAX_BRANCH_OPS = 2 * NB_MAX_LINEAR_OPS + 1,                  /* with a post-norm */
    MAX_FEED_FORWARD_OPS = 1 + NB_MAX_BRANCHES * MAX_BRANCH_OPS, /* with a copy or a post-norm */
    MAX_LAYER_EMBEDDING_OPS = NB_MAX_LINEAR_OPS + MAX_OUTPUT_OPS,
    MAX_OPS_PER_LAYER = MAX_MIXER_OPS + MAX_FEED_FORWARD_OPS + MAX_LAYER_EMBEDDING_OPS,
    MAX_INPUT_OPS = 2 + NB_MAX_LINEAR_OPS,
    MAX_ANGLE_OPS = 2 * NB_SIDES * NB_ROTATIONS, /* for all tokens, and for the outputs */
    MAX_PICK_OPS = 3,
    MAX_SEGMENTS_PER_LAYER = 4,
    MAX_OTHER_SEGMENTS = 5, /* for the inputs, for picking the outputs' rows, and for the head */
};

nb_status nb_forward_create(nb_forward *forward, nb_arena *arena, const nb_transformer *model) {
    size_t layers = model->layer_count;
    size_t ops = MAX_INPUT_OPS + MAX_ANGLE_OPS + layers * MAX_OPS_PER_LAYER + MAX_PICK_OPS + NB_HEAD_OPS;
    size_t segments = layers * MAX_SEGMENTS_PER_LAYER + MAX_OTHER_SEGMENTS;
    *forward = (nb_forward){.ops = nb_arena_array(arena, ops, sizeof *forward->ops),
                            .segments = nb_arena_array(arena, segments, sizeof *forward->segments)};
    return forward->ops && forward->segments ? NB_OK : NB_ERROR_MEMORY;
}

/* ---- The residual stream ---- */

/* Enters a side, and brings the residual there. */
static void work_on(nb_writer *list, nb_side side) {
    const nb_activations *arrays = list->setup.activations;
    nb_enter_side(list, side);
    if (list->residual_side != side)
        nb_hand_over(list, side, arrays[list->residual_side].residual, arrays[side].residual,
                     list->model->width);
    list->residual_side = side;
}

/* residual = (residual + post_norm(aside)) * scale. */
static void add_post_norm(nb_writer *list, const float *post_norm, float scale) {
    nb_write_norm(list, list->state->aside, post_norm, 1, scale, list->state->residual);
}

/* residual += linear(input), through the post-norm if there is one. Only that can apply `scale`. */
static void add_to_residual(nb_writer *list, const float *input, const nb_linear *linear,
                            const float *post_norm, float scale) {
    float *output = post_norm ? list->state->aside : list->state->residual;
    nb_linear_draft back = nb_product_of(list, input, NULL, linear, output);
    back.op.accumulate = !post_norm;
    nb_write_linear(list, back);
    if (post_norm)
        add_post_norm(list, post_norm, scale);
}

/* ---- The inputs ---- */

/* Cached keys must all have turned alike, so LongRoPE goes by the session's context and not by how long a
 * sequence is so far. */
static void add_missing_angles(nb_writer *list) {
    if (list->has_angles[list->side])
        return;
    list->has_angles[list->side] = true;
    for (int i = 0; i < NB_ROTATIONS; i++) {
        const nb_rotation *rotation = &list->model->rotations[i];
        if (!rotation->pairs)
            continue;
        bool is_long = rotation->long_frequencies && list->setup.context > list->model->short_context;
        nb_write_op(list, NB_OP_ANGLES)->angles = (nb_angles_op){
            .frequencies = is_long ? rotation->long_frequencies : rotation->frequencies,
            .pairs = rotation->pairs,
            .magnitude = rotation->magnitude,
            .output = list->state->angles[i],
        };
    }
}

/* Mixes each token's row of the per-layer table with a projection of its embedding. */
static void add_layer_embedding_inputs(nb_writer *list) {
    const nb_transformer *model = list->model;
    const nb_activations *state = list->state;
    nb_linear_draft projection =
        nb_product_of(list, state->residual, NULL, &model->layer_embedding_projection, state->aside);
    projection.op.alpha = 1 / sqrtf((float)model->width);
    nb_write_linear(list, projection);
    nb_write_op(list, NB_OP_NORM)->norm = (nb_norm_op){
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

static void add_inputs(nb_writer *list) {
    list->residual_side = list->setup.split.embedding ? NB_HOST : NB_MAIN;
    nb_enter_side(list, list->residual_side);
    nb_write_op(list, NB_OP_EMBED)->embed = (nb_embed_op){
        .table = list->model->embedding,
        .scale = list->model->embedding_scale,
        .output = list->state->residual,
    };
    if (list->model->layer_embedding_width) {
        work_on(list, NB_MAIN);
        add_missing_angles(list);
        add_layer_embedding_inputs(list);
    }
}

/* ---- Mixers: each reads the residual, and writes `mixed` ---- */

/* Those that share this side's pages and states. */
static nb_layers own_layers(const nb_writer *list) {
    return nb_layers_on(list->model, list->setup.split, list->side);
}

/* Where a layer's part of this side's pages starts, in the units of nb_attention_op. */
static uint64_t page_offset(const nb_writer *list, nb_kv_pool pool, uint32_t layer) {
    nb_layers before = {own_layers(list).first, layer};
    return nb_kv_page_bytes(list->model, before, pool, list->setup.cache_type) / sizeof(uint16_t);
}

static uint64_t state_offset(const nb_writer *list, uint32_t layer) {
    return nb_state_bytes(list->model, (nb_layers){own_layers(list).first, layer}) / sizeof(float);
}

static void add_attention(nb_writer *list, const float *norm, const nb_attention *attention) {
    const nb_transformer *model = list->model;
    const nb_activations *state = list->state;
    nb_linear_draft qkv = nb_product_of(list, state->residual, norm, &attention->query, state->queries);
    nb_add_projection(&qkv, &attention->key, state->keys);
    nb_add_projection(&qkv, &attention->value, state->values);
    nb_add_projection(&qkv, &attention->gate, state->mixer_gates);
    nb_write_linear(list, qkv);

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
        .cache_type = list->setup.cache_type,
        .cache = state->caches[pool] + page_offset(list, pool, attention->kv_layer),
        .page_stride = page_offset(list, pool, own_layers(list).end),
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
    nb_write_op(list, NB_OP_ROPE_STORE)->attention = op;
    nb_write_op(list, NB_OP_ATTENTION)->attention = op;
}

static void add_delta_net(nb_writer *list, const float *norm, const nb_delta_net *net, uint32_t index) {
    const nb_transformer *model = list->model;
    const nb_activations *state = list->state;
    nb_linear_draft inputs = nb_product_of(list, state->residual, norm, &net->inputs, state->delta_inputs);
    nb_add_projection(&inputs, &net->gate, state->mixer_gates);
    nb_add_projection(&inputs, &net->decay, state->decays);
    nb_add_projection(&inputs, &net->strength, state->strengths);
    nb_write_linear(list, inputs);

    nb_delta_op op = nb_delta_sizes(net);
    op.inputs = state->delta_inputs;
    op.gates = state->mixer_gates;
    op.decays = state->decays;
    op.strengths = state->strengths;
    op.taps = net->taps;
    op.decay_rates = net->decay_rates;
    op.decay_biases = net->decay_biases;
    op.norm = net->head_norm;
    op.epsilon = model->epsilon;
    op.state = state->states + state_offset(list, index);
    op.state_stride = state_offset(list, own_layers(list).end);
    op.output = state->mixed;
    nb_write_op(list, NB_OP_DELTA)->delta = op;
}

static void add_mixer(nb_writer *list, uint32_t index) {
    const nb_mixer *mixer = &list->model->layers[index].mixer;
    switch (mixer->kind) {
    case NB_MIXER_ATTENTION: add_attention(list, mixer->norm, &mixer->attention); break;
    case NB_MIXER_DELTA: add_delta_net(list, mixer->norm, &mixer->delta, index); break;
    }
}

/* ---- Feed-forward branches ---- */

/* Where a branch's result goes. */
typedef struct branch_sum {
    float *output;
    bool accumulate; /* adds to what the output holds */
} branch_sum;

/* Does nothing for a dense branch. */
static void add_routing(nb_writer *list, const nb_ffn_branch *branch, const float *input) {
    const nb_activations *state = list->state;
    const nb_router *router = &branch->router;
    if (branch->kind != NB_BRANCH_ROUTED)
        return;
    const float *router_norm = router->norm ? router->norm : branch->norm;
    nb_linear_draft logits = nb_product_of(list, input, router_norm, &router->logits, state->router_logits);
    logits.op.input.precision = NB_16_BIT; /* a small error here would choose another expert */
    nb_write_linear(list, logits);
    nb_write_op(list, NB_OP_ROUTE)->route = (nb_route_op){
        .logits = state->router_logits,
        .count = router->logits.weight.rows,
        .slots = router->slots,
        .gating = router->gating,
        .experts = (uint32_t *)state->routes,
        .weights = state->route_weights,
        .scales = router->scales,
    };
}

/* One of a branch's two products. Its second has an input for each slot, and sums them. */
static void add_branch_product(nb_writer *list, const nb_ffn_branch *branch, nb_linear_draft whole,
                               bool is_second) {
    switch (branch->kind) {
    case NB_BRANCH_DENSE: nb_write_linear(list, whole); break;
    case NB_BRANCH_ROUTED:
        nb_write_op(list, NB_OP_EXPERTS)->experts = (nb_experts_op){
            .product = whole.op,
            .slots = branch->router.slots,
            .experts = (const uint32_t *)list->state->routes,
            .weights = is_second ? list->state->route_weights : NULL,
            .input_per_slot = is_second,
        };
        break;
    }
}

static void add_gate_and_up(nb_writer *list, const nb_ffn_branch *branch, const float *input) {
    nb_linear_draft both = nb_product_of(list, input, branch->norm, &branch->gate, list->state->gate);
    nb_add_projection(&both, &branch->up, list->state->up);
    both.op.glu = list->model->glu;
    add_branch_product(list, branch, both, false);
}

static void add_down(nb_writer *list, const nb_ffn_branch *branch, branch_sum sum) {
    float *output = branch->post_norm ? list->state->branch_result : sum.output;
    nb_linear_draft back = nb_product_of(list, list->state->gate, NULL, &branch->down, output);
    back.op.accumulate = sum.accumulate && !branch->post_norm;
    add_branch_product(list, branch, back, true);
    if (branch->post_norm)
        nb_write_norm(list, output, branch->post_norm, sum.accumulate ? 1 : 0, 1, sum.output);
}

/* For the first branch. With a post-norm they are summed aside, and otherwise straight into the residual. */
static branch_sum start_of_sum(const nb_activations *state, const nb_feed_forward *feed_forward) {
    return feed_forward->post_norm ? (branch_sum){state->aside, false} : (branch_sum){state->residual, true};
}

static void add_branches(nb_writer *list, const nb_feed_forward *feed_forward) {
    const nb_activations *state = list->state;
    branch_sum sum = start_of_sum(state, feed_forward);
    const float *input = state->residual;
    if (sum.output == input && feed_forward->branch_count > 1)
        input = nb_write_pick(list, input, NB_ALL_ROWS, list->model->width, state->aside);
    for (uint32_t i = 0; i < feed_forward->branch_count; i++) {
        const nb_ffn_branch *branch = &feed_forward->branches[i];
        add_routing(list, branch, input);
        add_gate_and_up(list, branch, input);
        add_down(list, branch, sum);
        sum.accumulate = true;
    }
}

/* The host runs the last branch, and starts the sum. Meanwhile the main device begins the other one. */
static void add_branches_on_both_sides(nb_writer *list, uint32_t index) {
    static_assert(NB_MAX_BRANCHES == 2, "only one branch can keep its hidden values while the host works");
    const nb_activations *own = &list->setup.activations[NB_MAIN], *host = &list->setup.activations[NB_HOST];
    const nb_feed_forward *feed_forward = &list->model->layers[index].feed_forward;
    const nb_ffn_branch *last = nb_last_branch(feed_forward);
    const nb_ffn_branch *other = feed_forward->branch_count > 1 ? feed_forward->branches : NULL;
    uint32_t width = list->model->width;

    add_routing(list, last, own->residual);
    nb_hand_over(list, NB_HOST, own->residual, host->residual, width);
    if (last->kind == NB_BRANCH_ROUTED) {
        nb_hand_over(list, NB_HOST, own->routes, host->routes, last->router.slots);
        nb_hand_over(list, NB_HOST, own->route_weights, host->route_weights, last->router.slots);
    }
    if (other) {
        add_routing(list, other, own->residual);
        add_gate_and_up(list, other, own->residual);
    }

    nb_enter_side(list, NB_HOST);
    const nb_ffn_branch *hosts = nb_last_branch(&list->model->layers[index].feed_forward);
    branch_sum begun = start_of_sum(host, feed_forward);
    add_gate_and_up(list, hosts, host->residual);
    add_down(list, hosts, begun);

    nb_enter_side(list, NB_MAIN);
    branch_sum sum = {start_of_sum(own, feed_forward).output, true};
    nb_hand_over(list, NB_MAIN, begun.output, sum.output, width);
    if (other)
        add_down(list, other, sum);
}

static void add_feed_forward(nb_writer *list, uint32_t index, float scale) {
    nb_split split = list->setup.split;
    bool streams = list->setup.streams && !list->outputs_only; /* outputs are usually too few to pay for it */
    work_on(list, streams ? NB_MAIN : nb_mixer_side(split, index));
    const nb_feed_forward *feed_forward = &list->model->layers[index].feed_forward;
    if (!streams && index >= split.layers && index < split.feed_forwards)
        add_branches_on_both_sides(list, index);
    else
        add_branches(list, feed_forward);
    if (feed_forward->post_norm)
        add_post_norm(list, feed_forward->post_norm, scale);
}

/* ---- Layers ---- */

static void add_layer_embedding(nb_writer *list, uint32_t index) {
    work_on(list, NB_MAIN);
    const nb_transformer *model = list->model;
    const nb_layer *layer = &model->layers[index];
    const nb_activations *state = list->state;
    nb_linear_draft gate = nb_product_of(list, state->residual, NULL, &layer->embedding.gate, state->gate);
    gate.op.glu = (nb_glu){
        .activation = model->glu.activation,
        .ups = state->layer_embeddings + (size_t)index * model->layer_embedding_width,
        .up_stride = model->layer_count * model->layer_embedding_width,
    };
    nb_write_linear(list, gate);
    add_to_residual(list, state->gate, &layer->embedding.output, layer->embedding.post_norm,
                    layer->output_scale);
}

/* From here on, only the outputs' rows are computed. */
static void pick_outputs(nb_writer *list, const nb_mixer *mixer) {
    const nb_transformer *model = list->model;
    nb_activations *state = list->state;
    uint32_t mixed_width = mixer->output.weight.columns;
    uint32_t embeddings_width = model->layer_count * model->layer_embedding_width;
    list->outputs_only = true;
    nb_write_pick(list, state->residual, NB_OUTPUT_ROWS, model->width, state->picked_residual);
    state->mixed = nb_write_pick(list, state->mixed, NB_OUTPUT_ROWS, mixed_width, state->picked_mixed);
    for (nb_side side = 0; side < NB_SIDES; side++)
        list->setup.activations[side].residual = list->setup.activations[side].picked_residual;
    if (!embeddings_width)
        return;
    nb_enter_side(list, NB_MAIN);
    nb_activations *own = list->state;
    own->layer_embeddings =
        nb_write_pick(list, own->layer_embeddings, NB_OUTPUT_ROWS, embeddings_width, own->picked_embeddings);
    nb_enter_side(list, list->residual_side);
}

static void add_layer(nb_writer *list, uint32_t index, bool is_last_with_state) {
    work_on(list, nb_mixer_side(list->setup.split, index));
    const nb_layer *layer = &list->model->layers[index];
    const nb_mixer *mixer = &layer->mixer;
    add_missing_angles(list);
    add_mixer(list, index);
    if (is_last_with_state)
        pick_outputs(list, mixer);
    add_to_residual(list, list->state->mixed, &mixer->output, mixer->post_norm, 1);
    if (list->model->layer_embedding_width) {
        add_feed_forward(list, index, 1);
        add_layer_embedding(list, index);
    } else {
        add_feed_forward(list, index, layer->output_scale);
    }
}

/* ---- The whole pass ---- */

/* Writes NB_HEAD_OPS operations. */
static void add_head(nb_writer *list) {
    work_on(list, NB_MAIN);
    const nb_transformer *model = list->model;
    const nb_activations *state = list->state;
    nb_linear output = {.weight = model->output.rows ? model->output : model->embedding};
    uint32_t width = output.weight.rows;
    nb_product_op logits =
        nb_product_of(list, state->residual, model->output_norm, &output, state->logits).op;
    logits.alpha = model->logit_scale;
    logits.softcap = model->softcap;
    nb_write_op(list, NB_OP_LOGITS)->product = logits;
    nb_write_op(list, NB_OP_TOP_K)->top = (nb_top_op){
        .logits = state->logits,
        .width = width,
        .output = state->candidates,
    };
    nb_write_op(list, NB_OP_LOGPROBS)->logprobs = (nb_logprobs_op){
        .logits = state->logits,
        .width = width,
        .output = state->logprobs,
    };
    nb_sample_op sample = state->sample;
    sample.logits = state->logits;
    sample.width = width;
    nb_write_op(list, NB_OP_SAMPLE)->sample = sample;
}

void nb_forward_write(nb_forward *forward, const nb_forward_setup *setup) {
    const nb_transformer *model = setup->models[NB_MAIN];
    uint32_t last_with_state = model->layer_count - 1;
    while (!nb_keeps_state(&model->layers[last_with_state].mixer))
        last_with_state--;

    forward->count = forward->segment_count = forward->second_part = 0;
    nb_writer list = {.setup = *setup, .forward = forward};
    add_inputs(&list);
    for (uint32_t i = 0; i < model->layer_count; i++) {
        if (i == last_with_state + 1) {
            forward->second_part = forward->count;
            memset(list.has_angles, 0, sizeof list.has_angles); /* they are needed for the outputs' rows */
        }
        add_layer(&list, i, i == last_with_state);
    }
    add_head(&list);
}
