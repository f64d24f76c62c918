/* A model that does not fit gives way in the order of what costs least speed: first the sizes of its session
 * that the user left open, then its weights, and last the GPU itself. What room is left lengthens the
 * context. */
#include "engine/plan/trial.h"

#include "base/cores.h"
#include "base/memory.h"

#include <stdio.h>

enum {
    SHORT_CONTEXT = 4096, /* rather than go below this, weights leave the GPU */
    MIN_CONTEXT = 512,    /* rather than refuse the model */
    /* Left free for what the plan does not count: code, recorded launches and other programs. */
    GPU_RESERVE_BYTES = 192 << 20,
    MAX_HOST_RESERVE_BYTES = 1 << 30,
    HOST_RESERVE_SHARE = 16,
};

/* ---- The order of giving way ---- */

/* Without `longest_context`, programs count on the usual one. */
static uint32_t short_context(const nb_trial *plan) {
    uint32_t usual = plan->usual.default_context;
    return plan->options->longest_context ? NB_MIN(usual, SHORT_CONTEXT) : usual;
}

static bool try_smaller_sessions(nb_trial *plan) {
    uint32_t usual = plan->usual.default_context;
    nb_size_session(plan, NB_NO_THRIFT, usual);
    if (nb_try_given_split(plan, false) || nb_try_given_split(plan, true))
        return true;
    const struct {
        nb_thrift share;
        uint32_t context;
    } attempts[] = {{NB_MILD_THRIFT, usual},
                    {NB_MILD_THRIFT, short_context(plan)},
                    {NB_HARD_THRIFT, short_context(plan)}};
    for (size_t i = 0; i < NB_COUNT(attempts); i++) {
        nb_size_session(plan, attempts[i].share, attempts[i].context);
        if (nb_try_given_split(plan, true))
            return true;
    }
    return false;
}

static bool try_split(nb_trial *plan, nb_thrift share, bool must_be_quicker) {
    uint32_t context = plan->usual.default_context;
    uint64_t cache_bytes = context * plan->model->info.kv_bytes_per_token;
    if (share == NB_HARD_THRIFT || cache_bytes > plan->decision->budget.main / share)
        context = short_context(plan);
    nb_size_session(plan, share, context);
    return nb_try_moving_weights(plan, must_be_quicker);
}

/* Once weights must move, the roomier session is kept if it costs little more time. */
static bool try_splits(nb_trial *plan, bool must_be_quicker) {
    const double max_slowdown = 1.25;
    if (!try_split(plan, NB_HARD_THRIFT, must_be_quicker))
        return try_split(plan, NB_MILD_THRIFT, must_be_quicker);
    double seconds = nb_trial_decode_seconds(plan);
    if (try_split(plan, NB_MILD_THRIFT, must_be_quicker) &&
        nb_trial_decode_seconds(plan) <= seconds * max_slowdown)
        return true;
    return try_split(plan, NB_HARD_THRIFT, must_be_quicker);
}

/* Swaps the two devices, so that the CPU is the main one; or swaps them back. */
static void swap_devices(nb_trial *plan, nb_budget budget) {
    nb_model *model = plan->model;
    nb_device *other = model->host.device;
    model->host.device = model->device;
    model->device = other;
    plan->may_split = !plan->may_split;
    plan->decision->budget = budget;
}

static nb_budget cpu_budget(const nb_trial *plan) {
    uint64_t bytes = plan->decision->budget.host;
    return (nb_budget){bytes, bytes, true};
}

static bool try_the_cpu_alone(nb_trial *plan, bool (*try_sessions)(nb_trial *), nb_gpu_verdict verdict) {
    nb_decision *decision = plan->decision;
    nb_budget both = decision->budget;
    nb_placement before = plan->model->placement; /* which a refusal describes */
    swap_devices(plan, cpu_budget(plan));
    if (!try_sessions(plan)) {
        swap_devices(plan, both);
        plan->model->placement = before;
        return false;
    }
    decision->verdict = verdict;
    decision->unused_gpu_bytes = both.main;
    snprintf(decision->unused_gpu, sizeof decision->unused_gpu, "%s", plan->model->host.device->description);
    return true;
}

static bool is_split_open(const nb_trial *plan) {
    return plan->may_split && !nb_is_fixed_split(plan);
}

/* The least session that has some context, from the short one down. */
static bool try_least_sessions(nb_trial *plan) {
    uint32_t context = short_context(plan);
    do {
        nb_size_session(plan, NB_UTMOST_THRIFT, context);
        if (nb_try_given_split(plan, true) || (is_split_open(plan) && nb_try_moving_weights(plan, false)))
            return true;
        context /= 2;
    } while (context >= MIN_CONTEXT);
    return false;
}

static bool find_placement(nb_trial *plan) {
    if (try_smaller_sessions(plan))
        return true;
    if (!is_split_open(plan))
        return try_least_sessions(plan);
    /* The rates that are assumed for a card say nothing of a GPU in the host's own memory. */
    if (try_splits(plan, !plan->decision->budget.is_one_memory))
        return true;
    nb_gpu_verdict verdict = try_splits(plan, false) ? NB_GPU_IS_SLOWER : NB_GPU_IS_TOO_SMALL;
    return try_the_cpu_alone(plan, try_smaller_sessions, verdict) || try_splits(plan, false) ||
           try_least_sessions(plan) || try_the_cpu_alone(plan, try_least_sessions, NB_GPU_IS_TOO_SMALL);
}

/* ---- What there is to plan with ---- */

static uint64_t less_reserve(uint64_t bytes, uint64_t reserve) {
    return bytes == UINT64_MAX ? bytes : bytes - NB_MIN(bytes, reserve);
}

static nb_status find_budget(nb_trial *plan) {
    const nb_model_options *options = plan->options;
    nb_model *model = plan->model;
    nb_budget *budget = &plan->decision->budget;
    uint64_t usable = nb_usable_memory();
    budget->host = options->host_bytes;
    if (!budget->host)
        budget->host = less_reserve(usable, NB_MIN(usable / HOST_RESERVE_SHARE, MAX_HOST_RESERVE_BYTES));

    nb_free_memory available;
    NB_TRY(nb_device_free_memory(model->device, &available));
    budget->is_one_memory = available.is_hosts;
    budget->main = less_reserve(available.bytes, GPU_RESERVE_BYTES);
    if (available.is_hosts) /* of which a GPU may reach only a part */
        budget->main = options->host_bytes ? budget->host : NB_MIN(budget->host, available.bytes);
    bool is_asked = options->gpu_bytes || options->gpu_layers || options->cpu_moe_layers;
    plan->may_split =
        model->device->backend != &nb_cpu_backend && (is_asked || nb_device_is_gpu(model->device));
    if (!plan->may_split)
        return NB_OK;
    if (options->gpu_bytes)
        budget->main = NB_MIN(budget->main, options->gpu_bytes);
    NB_TRY(nb_device_open("cpu", options->threads, &model->host.device));
    if (options->gpu_layers == NB_NO_GPU_LAYERS)
        swap_devices(plan, cpu_budget(plan));
    return NB_OK;
}

static nb_status choose(nb_trial *plan, nb_arena *arena) {
    nb_model *model = plan->model;
    NB_TRY(nb_forward_create(&plan->scratch, arena, &model->transformer));
    NB_TRY(find_budget(plan));
    bool is_found = find_placement(plan);
    if (is_found)
        nb_use_spare_memory(plan);
    nb_trial_measure(plan);
    NB_TRY(plan->status);
    if (!is_found)
        return nb_refuse_plan(model, plan->decision, &plan->asked, nb_is_fixed_split(plan));

    model->placement.session.cache_type = plan->decision->footprint.settings.cache_type;
    model->placement.stream_bytes = plan->decision->footprint.sides[NB_MAIN].streamed;
    model->info.default_context = model->placement.session.context;
    if (!nb_is_split(model->placement.split)) {
        nb_device_close(model->host.device);
        model->host.device = NULL;
    }
    return NB_OK;
}

nb_status nb_choose_placement(nb_model *model, const nb_model_options *options, nb_decision *decision) {
    NB_REQUIRE(options->use <= NB_USE_BATCHER, "use is %d, which is no nb_use", (int)options->use);
    NB_REQUIRE(options->gpu_layers >= NB_NO_GPU_LAYERS,
               "gpu_layers is %d; give a number of layers, 0 or NB_NO_GPU_LAYERS", options->gpu_layers);
    *decision = (nb_decision){0};
    nb_trial plan = {.model = model,
                     .options = options,
                     .usual = model->info,
                     .threads = options->threads ? options->threads : nb_usable_cores(),
                     .decision = decision};
    if (options->session)
        NB_TRY(nb_read_sized(&plan.asked, sizeof plan.asked, options->session, "session"));
    plan.asked.progress = (nb_progress){0};
    nb_cache_type cache_type;
    NB_TRY(nb_cache_type_find(plan.asked.cache_type, &cache_type));
    const nb_transformer *transformer = &model->transformer;
    model->info.kv_bytes_per_token =
        nb_kv_page_bytes(transformer, nb_all_layers(transformer), NB_POOL_FULL, cache_type) / NB_PAGE_TOKENS;
    nb_arena arena = {0};
    nb_status status = choose(&plan, &arena);
    nb_arena_free(&arena);
    return status;
}
