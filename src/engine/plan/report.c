/* Tells users what a plan decided, or why there is none. */
#include "engine/plan/planner.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>

static_assert(sizeof((nb_plan_part *)NULL)->device == NB_DESCRIPTION_BYTES, "a part holds any description");

typedef struct size_text {
    char text[24];
} size_text;

static size_text size_of(uint64_t bytes) {
    size_text size;
    if (bytes >= 1000000000)
        snprintf(size.text, sizeof size.text, "%.1f GB", (double)bytes / 1e9);
    else
        snprintf(size.text, sizeof size.text, "%.*f MB", bytes < 10000000, (double)bytes / 1e6);
    return size;
}

__attribute__((format(printf, 2, 3))) static void say(nb_plan *plan, const char *format, ...) {
    size_t length = strlen(plan->summary);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(plan->summary + length, sizeof plan->summary - length, format, arguments);
    va_end(arguments);
}

static void say_split(nb_plan *plan, const nb_model *model) {
    nb_split split = model->placement.split;
    uint32_t branches = split.feed_forwards - split.layers;
    const char *joint = " and the CPU, which has";
    if (split.embedding) {
        say(plan, "%s the embedding table", joint);
        joint = split.layers && branches ? "," : " and";
    }
    if (split.layers) {
        say(plan, "%s %u of %u layers", joint, split.layers, plan->layers);
        joint = " and";
    }
    const char *part = nb_used_expert_share(&model->transformer) < 1 ? "experts" : "MLPs";
    if (branches && split.layers)
        say(plan, "%s the %s of %u more", joint, part, branches);
    else if (branches)
        say(plan, "%s the %s of %u of %u layers", joint, part, branches, plan->layers);
}

static void summarize(nb_plan *plan, const nb_model *model, const nb_decision *decision) {
    say(plan, "%s", model->device->description);
    say_split(plan, model);
    if (decision->verdict != NB_GPU_IS_USED)
        say(plan, "; the %s that %s can give are too %s", size_of(decision->unused_gpu_bytes).text,
            decision->unused_gpu,
            decision->verdict == NB_GPU_IS_SLOWER ? "little to be quicker"
                                                  : "little for any part of the model");
    if (*nb_device_passed_over(model->device))
        say(plan, "; %s", nb_device_passed_over(model->device));
}

void nb_report_plan(nb_model *model, const nb_decision *decision) {
    const nb_footprint *footprint = &decision->footprint;
    nb_split split = model->placement.split;
    bool is_all_host = !nb_is_split(split) && !nb_device_is_gpu(model->device);
    uint32_t layers = model->info.layers;
    nb_plan *plan = &model->plan;
    *plan = (nb_plan){.size = sizeof *plan,
                      .layers = layers,
                      .host_embedding = is_all_host || split.embedding,
                      .host_layers = is_all_host ? layers : split.layers,
                      .host_feed_forwards = is_all_host ? layers : split.feed_forwards,
                      .stream_tokens = model->placement.stream_tokens,
                      .session = footprint->settings};
    plan->session.snapshot_bytes = footprint->room.snapshot_bytes;
    for (nb_side side = 0; side < nb_side_count(model); side++) {
        const nb_side_footprint *own = &footprint->sides[side];
        nb_plan_part *part = side == NB_HOST || is_all_host ? &plan->host : &plan->gpu;
        *part = (nb_plan_part){.free_bytes = side == NB_HOST ? decision->budget.host : decision->budget.main,
                               .weight_bytes = own->weights.placed,
                               .cache_bytes = own->caches,
                               .state_bytes = own->states,
                               .work_bytes = own->step + own->streamed,
                               .decode_bytes = own->weights.decoded};
        memcpy(part->device, nb_side_device(model, side)->description, sizeof part->device);
    }
    summarize(plan, model, decision);
}

nb_status nb_refuse_plan(const nb_model *model, const nb_decision *decision, const nb_session_options *asked,
                         bool is_fixed_split) {
    const nb_footprint *footprint = &decision->footprint;
    const nb_side_footprint *main_side = &footprint->sides[NB_MAIN], *host = &footprint->sides[NB_HOST];
    nb_budget budget = decision->budget;
    uint64_t largest = nb_device_max_allocation(model->device);
    if (main_side->largest_allocation > largest)
        return NB_FAIL(
            NB_ERROR_MEMORY,
            "the session needs %s in one buffer, and %s allows %s; use a shorter context or fewer sequences",
            size_of(main_side->largest_allocation).text, model->device->description, size_of(largest).text);
    if (is_fixed_split && nb_peak_bytes(main_side) > budget.main)
        return NB_FAIL(
            NB_ERROR_MEMORY,
            "that split needs %s on %s, which has %s free; give it fewer layers, or leave the split open",
            size_of(nb_peak_bytes(main_side)).text, model->device->description, size_of(budget.main).text);

    uint64_t weights = nb_size_add(main_side->weights.placed, host->weights.placed);
    uint64_t total =
        nb_size_add(nb_size_add(nb_peak_bytes(main_side), nb_peak_bytes(host)), footprint->bookkeeping);
    uint64_t available = nb_size_add(budget.host, budget.is_one_memory ? 0 : budget.main);
    /* The sizes that were left open are at their least by now. */
    bool can_shrink = asked->context || asked->cache_tokens || asked->sequences > 1 || asked->batch ||
                      asked->snapshot_bytes;
    const char *way_out = weights < available && can_shrink
                              ? "use a shorter context, fewer sequences or a smaller cache type"
                              : "use a smaller model, or a file with fewer bits";
    char card[64] = "";
    if (!budget.is_one_memory)
        snprintf(card, sizeof card, "%s on the GPU and ", size_of(budget.main).text);
    return NB_FAIL(NB_ERROR_MEMORY,
                   "the model does not fit: its weights take %s, and a session with a context of %u takes %s "
                   "more, but only %s%s "
                   "on the host are free; %s",
                   size_of(weights).text, footprint->settings.context, size_of(total - weights).text, card,
                   size_of(budget.host).text, way_out);
}
