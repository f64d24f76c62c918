/* Which weights go to the host. */
#include "engine/plan/trial.h"

/* Streaming a matrix is taken to cost as much as one thread's multiplying this many tokens by it. */
enum { STREAMED_TOKENS_PER_THREAD = 4 };

static void set_split(nb_trial *plan, uint32_t feed_forwards, uint32_t layers, bool streams) {
    const nb_transformer *transformer = &plan->model->transformer;
    nb_placement *placement = &plan->model->placement;
    layers = nb_separable_layers(transformer, layers);
    placement->split = (nb_split){.embedding = transformer->output.rows != 0,
                                  .layers = layers,
                                  .feed_forwards = NB_MAX(feed_forwards, layers)};
    placement->stream_tokens = 0;
    if (!streams || !placement->split.feed_forwards)
        return;
    const nb_footprint *footprint = nb_trial_measure(plan);
    double tokens = plan->threads * STREAMED_TOKENS_PER_THREAD / nb_used_expert_share(transformer);
    if (!footprint->sides[NB_HOST].weights.is_computed && tokens <= footprint->settings.batch)
        placement->stream_tokens = (uint32_t)tokens;
}

/* Each move takes one more layer's feed-forward branch, and after the last of those one more whole layer. */
static void make_moves(nb_trial *plan, uint32_t moves, bool whole_layers, bool streams) {
    uint32_t layers = plan->model->transformer.layer_count;
    if (whole_layers)
        set_split(plan, 0, moves, streams);
    else
        set_split(plan, NB_MIN(moves, layers), moves - NB_MIN(moves, layers), streams);
}

/* Makes the fewest moves with which the rest fits the main device. */
static bool move_enough(nb_trial *plan, bool whole_layers, bool streams) {
    uint32_t too_few = 0, enough = (whole_layers ? 1 : 2) * plan->model->transformer.layer_count;
    while (enough - too_few > 1) {
        uint32_t moves = (too_few + enough) / 2;
        make_moves(plan, moves, whole_layers, streams);
        *(nb_trial_fits_main_device(plan) ? &enough : &too_few) = moves;
    }
    make_moves(plan, enough, whole_layers, streams);
    return nb_trial_fits(plan);
}

/* Moving only branches keeps attention on the GPU, but the host must wait for it in each such layer. */
bool nb_try_moving_weights(nb_trial *plan, bool must_be_quicker) {
    for (int whole_layers = 0; whole_layers < 2; whole_layers++)
        for (int streams = 1; streams >= 0; streams--)
            if (move_enough(plan, whole_layers, streams) &&
                (!must_be_quicker || nb_trial_beats_the_cpu(plan)))
                return true;
    return false;
}

bool nb_is_fixed_split(const nb_trial *plan) {
    const nb_model_options *options = plan->options;
    bool moves_experts = options->cpu_moe_layers && nb_used_expert_share(&plan->model->transformer) < 1;
    return plan->may_split && (options->gpu_layers > 0 || moves_experts);
}

bool nb_try_given_split(nb_trial *plan, bool may_move_embedding) {
    const nb_transformer *transformer = &plan->model->transformer;
    const nb_model_options *options = plan->options;
    uint32_t all = transformer->layer_count;
    uint32_t layers = options->gpu_layers > 0 ? all - NB_MIN((uint32_t)options->gpu_layers, all) : 0;
    uint32_t experts = nb_used_expert_share(transformer) < 1 ? NB_MIN(options->cpu_moe_layers, all) : 0;
    if (!plan->may_split || (!may_move_embedding && !layers && !experts))
        return nb_trial_fits(plan);
    set_split(plan, experts, layers, true);
    if (nb_trial_fits(plan))
        return true;
    set_split(plan, experts, layers, false);
    return nb_trial_fits(plan);
}
