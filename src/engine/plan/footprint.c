#include "engine/plan/footprint.h"

#include "engine/session/runner.h"

enum { BOOKKEEPING_BYTES_PER_TOKEN = 5 }; /* of each sequence's context: ids, page tables and hashes */

/* Operations that are only measured never follow their pointers, but some depend on which are set. */
static nb_forward_setup setup_for_measuring(const nb_model *model, const nb_footprint *footprint,
                                            void *anywhere) {
    nb_forward_setup setup = {.models = {&model->transformer, &model->transformer},
                              .split = model->placement.split,
                              .context = footprint->settings.context,
                              .cache_type = footprint->room.cache_type};
    for (nb_side side = 0; side < NB_SIDES; side++) {
        setup.activations[side] = (nb_activations){.caches = {anywhere, anywhere}, .states = anywhere};
        nb_place_activations(&model->transformer, 0, anywhere, &setup.activations[side]);
    }
    return setup;
}

static uint32_t count_waits(const nb_forward *forward) {
    uint32_t waits = 0;
    for (const nb_segment *segment = forward->segments; segment < forward->segments + forward->segment_count;
         segment++)
        waits += segment->handover_count && segment->handovers[0].to_side == NB_HOST;
    return waits;
}

static void measure_workspaces(const nb_model *model, nb_forward *forward, nb_footprint *footprint,
                               uint64_t bytes[NB_SIDES]) {
    nb_forward_setup setup = setup_for_measuring(model, footprint, forward->ops);
    for (int streams = model->placement.stream_tokens != 0; streams >= 0; streams--) {
        setup.streams = streams;
        nb_forward_write(forward, &setup);
        for (nb_side side = 0; side < nb_side_count(model); side++) {
            uint64_t needed = nb_workspace_bytes(model, forward, side, footprint->settings.batch);
            bytes[side] = NB_MAX(bytes[side], needed);
        }
    }
    footprint->handover_waits = count_waits(forward);
}

static nb_side_footprint measure_side(const nb_model *model, nb_side side, const nb_footprint *whole,
                                      uint64_t workspace) {
    nb_share share = {&model->loader, &model->transformer, model->placement.split, side,
                      nb_side_device(model, side)};
    nb_side_memory sizes = nb_side_sizes(model, side, whole->room, whole->settings.batch);
    nb_side_footprint own = {
        .weights = nb_measure_share(share),
        .caches = nb_size_add(sizes.caches[NB_POOL_FULL].bytes, sizes.caches[NB_POOL_WINDOW].bytes),
        .states = sizes.states.bytes,
        .step = sizes.activations.bytes + workspace,
    };
    const uint64_t allocations[] = {sizes.caches[NB_POOL_FULL].bytes, sizes.caches[NB_POOL_WINDOW].bytes,
                                    sizes.states.bytes, sizes.activations.bytes, workspace};
    for (size_t i = 0; i < NB_COUNT(allocations); i++)
        own.largest_allocation = NB_MAX(own.largest_allocation, allocations[i]);
    return own;
}

nb_status nb_measure_footprint(const nb_model *model, uint32_t batch, uint32_t scorers, nb_forward *scratch,
                               nb_footprint *footprint) {
    *footprint = (nb_footprint){.settings = {.size = sizeof footprint->settings,
                                             .sequences = model->placement.session.sequences,
                                             .batch = batch}};
    NB_TRY(nb_settle_session(model, &footprint->settings, scorers, &footprint->room));
    uint64_t workspaces[NB_SIDES] = {0};
    measure_workspaces(model, scratch, footprint, workspaces);
    for (nb_side side = 0; side < nb_side_count(model); side++)
        footprint->sides[side] = measure_side(model, side, footprint, workspaces[side]);

    nb_session_options with_scorers = footprint->settings;
    with_scorers.sequences += scorers;
    uint64_t step_buffer = nb_step_buffer_bytes(&with_scorers);
    nb_side_footprint *main_side = &footprint->sides[NB_MAIN];
    main_side->step += step_buffer + nb_results_bytes(model, with_scorers.batch);
    main_side->streamed = model->placement.stream_tokens ? main_side->weights.streamed : 0;
    uint64_t tokens = (uint64_t)with_scorers.sequences * with_scorers.context;
    footprint->bookkeeping = 2 * step_buffer + tokens * BOOKKEEPING_BYTES_PER_TOKEN;
    return NB_OK;
}
