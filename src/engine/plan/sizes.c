/* The sizes of a session that the user left open. */
#include "engine/plan/trial.h"

enum { CPU_BATCH = 512, GPU_BATCH = 2048, MIN_BATCH = 256, CONTEXT_STEP = 256, BATCHER_CONTEXTS = 4 };

static void set_context(nb_trial *plan, uint32_t context) {
    nb_session_options *session = &plan->model->placement.session;
    /* Each of a batcher's answers may fill its context. */
    if (plan->options->use == NB_USE_BATCHER && plan->asked.cache_tokens)
        context = (uint32_t)NB_MIN(context, plan->asked.cache_tokens);
    session->context = plan->asked.context ? plan->asked.context : context;
    session->cache_tokens = plan->asked.cache_tokens ? plan->asked.cache_tokens : session->context;
}

static void set_sequences(nb_trial *plan, uint32_t max_sequences) {
    nb_model_info *info = &plan->model->info;
    info->default_sequences =
        plan->asked.sequences ? plan->asked.sequences : NB_MIN(plan->usual.default_sequences, max_sequences);
    info->table_sequences = NB_MIN(plan->usual.table_sequences, max_sequences);
    bool is_table = plan->options->use == NB_USE_TABLE && !plan->asked.sequences;
    plan->model->placement.session.sequences = is_table ? info->table_sequences : info->default_sequences;
}

/* What the sequences cost by themselves: their states, windows and spare pages. */
static uint64_t sequence_bytes(nb_trial *plan) {
    nb_session_options *session = &plan->model->placement.session;
    const nb_side_footprint *side = &nb_trial_measure(plan)->sides[NB_MAIN];
    uint64_t tokens_bytes = session->cache_tokens * plan->model->info.kv_bytes_per_token;
    return nb_size_add(side->states, side->caches - NB_MIN(side->caches, tokens_bytes));
}

void nb_size_session(nb_trial *plan, nb_thrift share, uint32_t context) {
    nb_placement *placement = &plan->model->placement;
    nb_session_options *session = &placement->session;
    *placement = (nb_placement){.use = plan->options->use, .session = plan->asked};
    if (!session->batch)
        session->batch = nb_device_is_gpu(plan->model->device) ? GPU_BATCH : CPU_BATCH;
    set_context(plan, context);
    uint32_t sequences = plan->usual.table_sequences;
    set_sequences(plan, sequences);
    if (share == NB_NO_THRIFT)
        return;

    uint64_t buffer = nb_device_max_allocation(plan->model->device); /* each pool lies in one */
    uint64_t allowed = NB_MIN(plan->decision->budget.main / share, buffer / 4);
    /* However little is allowed, a chat needs one snapshot. */
    if (!session->snapshot_bytes && nb_trial_measure(plan)->room.snapshot_bytes > allowed)
        session->snapshot_bytes = NB_MAX(allowed, plan->decision->footprint.room.bytes_per_snapshot);
    while (sequences > NB_MIN_DEFAULT_SEQUENCES && sequence_bytes(plan) > 2 * allowed)
        set_sequences(plan, sequences = NB_MAX(sequences / 2, NB_MIN_DEFAULT_SEQUENCES));
    while (!plan->asked.batch && session->batch > MIN_BATCH &&
           nb_trial_measure(plan)->sides[NB_MAIN].step > allowed)
        session->batch /= 2;
}

/* The cache's tokens, of which the context is as many as the model can use. */
static void set_cache(nb_trial *plan, uint64_t tokens, uint32_t max_context) {
    set_context(plan, (uint32_t)NB_MIN(tokens, max_context));
    if (!plan->asked.cache_tokens)
        plan->model->placement.session.cache_tokens = NB_MAX(tokens, plan->model->placement.session.context);
}

/* The present cache fits. Makes it the largest that does, up to `max_tokens`. */
static void grow_cache(nb_trial *plan, uint64_t max_tokens, uint32_t max_context) {
    uint64_t fitting = plan->model->placement.session.context, too_large = max_tokens;
    if (!plan->asked.cache_tokens)
        fitting = plan->model->placement.session.cache_tokens;
    if (max_tokens <= fitting)
        return;
    set_cache(plan, max_tokens, max_context);
    if (nb_trial_fits(plan))
        return;
    for (;;) {
        uint64_t middle = (fitting + too_large) / 2 / CONTEXT_STEP * CONTEXT_STEP;
        if (middle <= fitting)
            break;
        set_cache(plan, middle, max_context);
        *(nb_trial_fits(plan) ? &fitting : &too_large) = middle;
    }
    set_cache(plan, fitting, max_context);
}

/* Up to the usual sizes the cache may take all that is left. Past them it takes half, for other programs'
 * sake. */
void nb_use_spare_memory(nb_trial *plan) {
    const nb_transformer *transformer = &plan->model->transformer;
    uint64_t contexts = 1;
    if (plan->options->use == NB_USE_BATCHER)
        contexts = NB_MIN(plan->model->placement.session.sequences, BATCHER_CONTEXTS);
    uint32_t usual = plan->asked.context ? plan->asked.context : plan->usual.default_context;
    grow_cache(plan, contexts * usual, usual);

    /* A longer context would give a model with LongRoPE other results. */
    if (!plan->options->longest_context || plan->asked.context || transformer->short_context)
        return;
    nb_budget *budget = &plan->decision->budget, whole = *budget;
    budget->main -= (whole.main - nb_peak_bytes(&nb_trial_measure(plan)->sides[NB_MAIN])) / 2;
    budget->host -= (whole.host - nb_trial_host_bytes(plan)) / 2;
    uint32_t longest = NB_MIN(transformer->trained_context, NB_MAX_CONTEXT);
    grow_cache(plan, contexts * longest, longest);
    *budget = whole;
}
