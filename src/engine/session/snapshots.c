#include "engine/session/snapshots.h"

nb_status nb_snapshots_create(nb_snapshots *snapshots, nb_arena *arena, nb_capacity room,
                              nb_page_pool *window_pool, nb_page_pool *states) {
    size_t records = room.snapshots + 1;
    *snapshots = (nb_snapshots){
        .room = room,
        .window_pool = window_pool,
        .states = states,
        .all = nb_arena_array(arena, records, sizeof *snapshots->all),
        .latest = (nb_snapshot **)nb_arena_array(arena, room.sequences, sizeof(nb_snapshot *)),
        .pins = nb_arena_array(arena, room.pages_per_snapshot ? window_pool->size : 0, sizeof(uint32_t)),
    };
    uint32_t *pages = nb_arena_array(arena, records * room.pages_per_snapshot, sizeof *pages);
    if (!snapshots->all || !snapshots->latest || !snapshots->pins || !pages)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < records; i++)
        snapshots->all[i].pages = pages + i * room.pages_per_snapshot;
    return NB_OK;
}

nb_snapshot *nb_snapshot_within(const nb_snapshots *snapshots, uint32_t sequence, size_t length) {
    nb_snapshot *snapshot = snapshots->latest[sequence];
    while (snapshot && snapshot->position > length)
        snapshot = snapshot->parent;
    return snapshot;
}

void nb_snapshot_set_use(nb_snapshot *snapshot, nb_snapshot_use use) {
    snapshot->use = use;
    for (nb_snapshot *earlier = snapshot->parent; earlier && use != NB_ON_THE_WAY; earlier = earlier->parent)
        if (earlier->use == use)
            earlier->use = NB_ON_THE_WAY;
}

/* ---- References ---- */

static void free_snapshot(nb_snapshots *snapshots, nb_snapshot *snapshot) {
    if (snapshot->has_state)
        nb_drop_page(snapshots->states, snapshot->state);
    for (uint32_t i = 0; i < snapshot->page_count; i++) {
        uint32_t page = snapshot->pages[i];
        snapshots->pinned_pages -= --snapshots->pins[page] == 0;
        nb_drop_page(snapshots->window_pool, page);
    }
    *snapshot = (nb_snapshot){.pages = snapshot->pages};
    snapshots->count--;
}

/* Makes `*link`, which is a sequence's latest or a snapshot's parent, name another. */
static void relink(nb_snapshots *snapshots, nb_snapshot **link, nb_snapshot *target) {
    nb_snapshot *released = *link;
    *link = target;
    if (target)
        target->references++;
    while (released && --released->references == 0) {
        nb_snapshot *parent = released->parent;
        free_snapshot(snapshots, released);
        released = parent;
    }
}

void nb_snapshots_set_latest(nb_snapshots *snapshots, uint32_t sequence, nb_snapshot *latest) {
    relink(snapshots, &snapshots->latest[sequence], latest);
}

/* ---- Making room ---- */

/* The tokens that it saves reading, over how long it has been unused. So a sequence's snapshots thin out
 * towards its start. */
static double worth(const nb_snapshots *snapshots, const nb_snapshot *snapshot) {
    uint32_t saved_tokens = snapshot->position - (snapshot->parent ? snapshot->parent->position : 0);
    uint64_t age = snapshots->clock - snapshot->last_use;
    return (double)saved_tokens / (double)(age + NB_SNAPSHOT_INTERVAL);
}

/* Those on the way go first, but for about an eighth of the room. Or finished requests' resume points would
 * fill it, and leave nothing for an edit or for a start that turns out to be shared. */
static bool has_spare_on_the_way(const nb_snapshots *snapshots) {
    uint32_t count = 0;
    for (uint32_t i = 0; i <= snapshots->room.snapshots; i++)
        count += snapshots->all[i].references && snapshots->all[i].use == NB_ON_THE_WAY;
    return count > (snapshots->room.whole_snapshots + 4) / 8;
}

static bool goes_before(const nb_snapshots *snapshots, const nb_snapshot *a, const nb_snapshot *b,
                        bool on_the_way_first) {
    bool a_goes_first = (a->use == NB_ON_THE_WAY) == on_the_way_first;
    bool b_goes_first = (b->use == NB_ON_THE_WAY) == on_the_way_first;
    if (a_goes_first != b_goes_first)
        return a_goes_first;
    return worth(snapshots, a) < worth(snapshots, b);
}

/* Whatever named it gets its parent. */
static void drop_least_worth(nb_snapshots *snapshots, nb_snapshot *newest) {
    nb_snapshot *end = snapshots->all + snapshots->room.snapshots + 1;
    nb_snapshot *least = newest;
    bool on_the_way_first = has_spare_on_the_way(snapshots);
    for (nb_snapshot *each = snapshots->all; each < end; each++)
        if (each->references && goes_before(snapshots, each, least, on_the_way_first))
            least = each;

    for (nb_snapshot *each = snapshots->all; each < end; each++)
        if (each->parent == least)
            relink(snapshots, &each->parent, least->parent);
    for (uint32_t i = 0; i < snapshots->room.sequences; i++)
        if (snapshots->latest[i] == least)
            relink(snapshots, &snapshots->latest[i], least->parent);
}

static bool is_overfull(const nb_snapshots *snapshots) {
    return snapshots->count > snapshots->room.snapshots ||
           snapshots->pinned_pages > snapshots->room.snapshot_pages;
}

nb_snapshot *nb_snapshots_add(nb_snapshots *snapshots, uint32_t sequence, nb_snapshot wanted) {
    nb_snapshot *added = snapshots->all;
    while (added->references)
        added++;
    snapshots->count++;
    added->position = wanted.position;
    added->last_use = wanted.last_use;
    added->page_count = wanted.page_count;
    for (uint32_t i = 0; i < wanted.page_count; i++) {
        uint32_t page = added->pages[i] = nb_share_page(snapshots->window_pool, wanted.pages[i]);
        snapshots->pinned_pages += snapshots->pins[page]++ == 0;
    }
    relink(snapshots, &added->parent, snapshots->latest[sequence]);
    relink(snapshots, &snapshots->latest[sequence], added);
    nb_snapshot_set_use(added, wanted.use);

    while (is_overfull(snapshots)) /* which it cannot be once the new one has gone */
        drop_least_worth(snapshots, added);
    return added->references ? added : NULL;
}
