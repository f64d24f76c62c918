#include "engine/plan/trial.h"

const nb_footprint *nb_trial_measure(nb_trial *plan) {
    const nb_model *model = plan->model;
    uint32_t scorers = plan->options->use == NB_USE_BATCHER ? model->info.table_sequences : 0;
    NB_STEP(plan, nb_measure_footprint(model, plan->asked.batch, scorers, &plan->scratch,
                                       &plan->decision->footprint));
    return &plan->decision->footprint;
}

bool nb_trial_fits_main_device(nb_trial *plan) {
    const nb_side_footprint *side = &nb_trial_measure(plan)->sides[NB_MAIN];
    return plan->status == NB_OK && nb_peak_bytes(side) <= plan->decision->budget.main &&
           side->largest_allocation <= nb_device_max_allocation(plan->model->device);
}

/* Streaming reads the file, so the system must have room to keep that cached. */
uint64_t nb_trial_host_bytes(const nb_trial *plan) {
    const nb_footprint *footprint = &plan->decision->footprint;
    const nb_side_footprint *host = &footprint->sides[NB_HOST];
    uint64_t cached_file = plan->model->placement.stream_tokens ? host->weights.stored : 0;
    uint64_t bytes = nb_size_add(nb_peak_bytes(host), footprint->bookkeeping + cached_file);
    return nb_size_add(bytes,
                       plan->decision->budget.is_one_memory ? nb_peak_bytes(&footprint->sides[NB_MAIN]) : 0);
}

bool nb_trial_fits(nb_trial *plan) {
    return nb_trial_fits_main_device(plan) && nb_trial_host_bytes(plan) <= plan->decision->budget.host;
}

double nb_decode_seconds(const nb_model *model, const nb_footprint *footprint, const double rates[NB_SIDES]) {
    const double read_share = 0.9, layer_seconds = 10e-6, wait_seconds = 60e-6;
    double seconds = model->info.layers * layer_seconds + footprint->handover_waits * wait_seconds;
    for (nb_side side = 0; side < nb_side_count(model); side++)
        seconds += (double)footprint->sides[side].weights.decoded / (rates[side] * read_share);
    return seconds;
}

/* Measuring the rates would slow every start, so these take a modest card beside a quick host. */
static double assumed_host_rate(const nb_trial *plan) {
    const double thread_rate = 8e9, max_rate = 100e9;
    return NB_MIN(plan->threads * thread_rate, max_rate);
}

double nb_trial_decode_seconds(nb_trial *plan) {
    const double card_rate = 200e9;
    return nb_decode_seconds(plan->model, nb_trial_measure(plan),
                             (double[]){card_rate, assumed_host_rate(plan)});
}

bool nb_trial_beats_the_cpu(nb_trial *plan) {
    double seconds = nb_trial_decode_seconds(plan), host_rate = assumed_host_rate(plan);
    nb_footprint unmoved = plan->decision->footprint;
    unmoved.handover_waits = 0;
    return seconds < nb_decode_seconds(plan->model, &unmoved, (double[]){host_rate, host_rate});
}
