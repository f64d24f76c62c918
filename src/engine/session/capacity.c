#include "engine/session/capacity.h"

enum { MIN_DEFAULT_SNAPSHOTS = 2, MAX_SNAPSHOTS = 1024 };

/* The default has room for each sequence's resume point, and this much for all other snapshots. */
#define SPARE_SNAPSHOT_BYTES ((uint64_t)512 << 20)
#define MAX_DEFAULT_SNAPSHOT_BYTES ((uint64_t)4 << 30)

static uint64_t default_budget(uint32_t sequences, uint64_t snapshot_bytes) {
    uint64_t wanted = sequences * snapshot_bytes + SPARE_SNAPSHOT_BYTES;
    return NB_MAX(NB_MIN(wanted, MAX_DEFAULT_SNAPSHOT_BYTES), MIN_DEFAULT_SNAPSHOTS * snapshot_bytes);
}

static void plan_snapshots(nb_capacity *room, const nb_transformer *model, const nb_session_options *settings,
                           uint64_t max_allocation) {
    bool slides = room->window && room->window < settings->context;
    room->pages_per_snapshot = slides ? nb_page_count(room->window) : 0;
    uint64_t state_bytes = nb_state_bytes(model, nb_all_layers(model));
    uint64_t page_bytes = nb_kv_page_bytes(model, nb_all_layers(model), NB_POOL_WINDOW, room->cache_type);
    uint64_t snapshot_bytes = state_bytes + room->pages_per_snapshot * page_bytes;
    if (!snapshot_bytes)
        return;
    uint64_t budget = settings->snapshot_bytes;
    if (!budget)
        budget = default_budget(room->sequences, snapshot_bytes);
    room->snapshot_bytes = budget;
    room->bytes_per_snapshot = snapshot_bytes;

    uint64_t max_snapshots = NB_MIN(room->pages[NB_POOL_FULL], MAX_SNAPSHOTS);
    uint64_t max_states = max_allocation / NB_MAX(state_bytes, 1);
    max_snapshots = NB_MIN(max_snapshots, max_states - NB_MIN(max_states, room->sequences));
    uint64_t whole_snapshots = NB_MIN(budget / snapshot_bytes, max_snapshots);
    room->whole_snapshots = (uint32_t)whole_snapshots;
    room->snapshot_pages =
        (uint32_t)NB_MIN(whole_snapshots * room->pages_per_snapshot, room->pages[NB_POOL_FULL]);
    /* Windows that overlap share pages, so more of them may fit. */
    room->snapshots = (uint32_t)(state_bytes || !whole_snapshots ? whole_snapshots : max_snapshots);
}

nb_capacity nb_capacity_for(const nb_transformer *model, const nb_session_options *settings, uint32_t scorers,
                            nb_cache_type cache_type, uint64_t max_allocation) {
    nb_layers layers = nb_all_layers(model);
    uint32_t full = nb_page_count(settings->cache_tokens) + NB_SPARE_PAGES * settings->sequences;
    nb_capacity room = {.sequences = settings->sequences + scorers,
                        .window =
                            nb_kv_page_bytes(model, layers, NB_POOL_WINDOW, cache_type) ? model->window : 0,
                        .cache_type = cache_type,
                        .pages[NB_POOL_FULL] = full};
    plan_snapshots(&room, model, settings, max_allocation);
    room.states = nb_state_bytes(model, layers) ? room.sequences + room.snapshots : 0;

    uint64_t window_pages = nb_page_count(room.window + NB_REWIND_TOKENS) + NB_SPARE_PAGES;
    uint64_t step_pages = nb_page_count(settings->batch);
    uint64_t sliding = settings->sequences * window_pages + step_pages + room.snapshot_pages;
    if (scorers) /* their shared prefix, and a step of rows, which leave their pages part empty */
        sliding += window_pages + 2 * step_pages;
    room.pages[NB_POOL_WINDOW] = (uint32_t)NB_MIN(sliding, full);
    return room;
}
