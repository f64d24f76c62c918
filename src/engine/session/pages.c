#include "engine/session/pages.h"

#include "base/error.h"

size_t nb_pages_for_branch(size_t length, size_t added) {
    return added ? nb_page_count(length + added) - length / NB_PAGE_TOKENS : 0;
}

nb_status nb_pages_create(nb_pages *pages, nb_arena *arena, nb_capacity room) {
    pages->window = room.window;
    for (int pool = 0; pool < NB_POOLS; pool++)
        NB_TRY(nb_page_pool_create(&pages->pools[pool], arena, room.pages[pool]));
    NB_TRY(nb_page_pool_create(&pages->states, arena, room.states));
    return nb_snapshots_create(&pages->snapshots, arena, room, &pages->pools[NB_POOL_WINDOW], &pages->states);
}

nb_status nb_sequence_create(nb_sequence *sequence, nb_arena *arena, uint32_t index, uint32_t context) {
    *sequence = (nb_sequence){.index = index};
    for (int pool = 0; pool < NB_POOLS; pool++)
        if (!(sequence->pages[pool] = nb_arena_array(arena, nb_page_count(context), sizeof(uint32_t))))
            return NB_ERROR_MEMORY;
    return nb_token_list_create(&sequence->tokens, arena, context);
}

static int pools_in_use(const nb_pages *pages) {
    return pages->window ? NB_POOLS : 1;
}

static bool has_states(const nb_pages *pages) {
    return pages->states.size > 0;
}

/* The first page that a token at `position` reads, if it sees `reach` tokens before itself. */
static uint32_t first_page_within(uint32_t position, uint32_t reach) {
    return (position - NB_MIN(position, reach)) / NB_PAGE_TOKENS;
}

static bool holds_window_at(const nb_pages *pages, const nb_sequence *sequence, uint32_t position) {
    return !pages->window ||
           first_page_within(position, pages->window - 1) >= sequence->first_page[NB_POOL_WINDOW];
}

/* ---- Counting what a step needs ---- */

/* Of the page that an input's first new token goes to. NULL if it needs none, or starts a page. */
static uint32_t *references_of_last_page(nb_pages *pages, const nb_sequence *sequence,
                                         const nb_step_input *input) {
    if (input->tokens == 0 || sequence->cached % NB_PAGE_TOKENS == 0)
        return NULL;
    uint32_t page = sequence->pages[NB_POOL_FULL][sequence->cached / NB_PAGE_TOKENS];
    return &pages->pools[NB_POOL_FULL].references[page];
}

/* When all who share a page write to it, the last needs no copy. To see that, each writer lends its reference
 * while they are counted. */
uint64_t nb_pages_to_run(nb_pages *pages, const nb_sequence *sequences, const nb_step_input *inputs,
                         size_t count) {
    uint64_t needed = 0;
    for (size_t i = 0; i < count; i++) {
        const nb_sequence *sequence = &sequences[inputs[i].sequence];
        needed += nb_page_count(sequence->cached + inputs[i].tokens) - nb_page_count(sequence->cached);
        uint32_t *references = references_of_last_page(pages, sequence, &inputs[i]);
        if (references && --*references > 0)
            needed++;
    }
    for (size_t i = 0; i < count; i++) {
        uint32_t *references = references_of_last_page(pages, &sequences[inputs[i].sequence], &inputs[i]);
        if (references)
            ++*references;
    }
    return needed;
}

/* A window gives pages back after each step, so its pool needs room for only the next one. */
bool nb_pages_suffice(const nb_pages *pages, size_t needed, size_t sequences, uint32_t batch) {
    size_t needed_by_a_step = NB_MIN(needed, nb_page_count(batch) + NB_SPARE_PAGES * sequences);
    bool window_suffices = !pages->window || needed_by_a_step <= pages->pools[NB_POOL_WINDOW].free_count;
    return window_suffices && needed <= pages->pools[NB_POOL_FULL].free_count;
}

/* ---- Taking snapshots ---- */

/* A snapshot holds only whole pages of a window. Nobody writes to those, so sharing them costs no copy. */
static uint32_t snapshot_position(const nb_pages *pages, uint32_t wanted) {
    return pages->window ? wanted - wanted % NB_PAGE_TOKENS : wanted;
}

static void add_snapshot(nb_pages *pages, nb_sequence *sequence, uint32_t position, nb_snapshot_use use) {
    nb_snapshots *snapshots = &pages->snapshots;
    nb_snapshot *latest = snapshots->latest[sequence->index];
    if (latest && latest->position == position && use > latest->use)
        nb_snapshot_set_use(latest, use);
    if (position <= (latest ? latest->position : 0) || !holds_window_at(pages, sequence, position))
        return;

    uint32_t tokens_since = sequence->cached - position;
    nb_snapshot wanted = {.position = position, .use = use, .last_use = snapshots->clock - tokens_since};
    if (snapshots->room.pages_per_snapshot) {
        uint32_t first_page = first_page_within(position, pages->window - 1);
        wanted.pages = sequence->pages[NB_POOL_WINDOW] + first_page;
        wanted.page_count = nb_page_count(position) - first_page;
    }
    nb_snapshot *added = nb_snapshots_add(snapshots, sequence->index, wanted);
    if (added && has_states(pages)) {
        added->has_state = true;
        added->state =
            tokens_since ? nb_take_page(&pages->states) : nb_share_page(&pages->states, sequence->state);
    }
}

/* Adds those that the sequence wants from `first` to the end of its cached tokens, in order. */
static void add_snapshots(nb_pages *pages, nb_sequence *sequence, uint32_t first) {
    if (!pages->snapshots.room.snapshots)
        return;
    uint32_t resume_point = snapshot_position(pages, sequence->resume_point);
    uint32_t branch_point = snapshot_position(pages, sequence->branch_point);
    for (uint32_t position = first; position <= sequence->cached; position++) {
        if (position == resume_point)
            add_snapshot(pages, sequence, position, NB_RESUME_POINT);
        else if (position == branch_point)
            add_snapshot(pages, sequence, position, NB_BRANCH_POINT);
        else if (position % NB_SNAPSHOT_INTERVAL == 0 && !sequence->skips_intervals)
            add_snapshot(pages, sequence, position, NB_ON_THE_WAY);
    }
}

/* ---- Going on ---- */

/* Gives the caller's reference a page that nothing else refers to. */
static nb_page_copy unshare(nb_page_pool *pool, uint32_t *page) {
    uint32_t from = *page;
    if (pool->references[from] > 1) {
        *page = nb_take_page(pool);
        nb_drop_page(pool, from);
    }
    return (nb_page_copy){from, *page};
}

nb_copies nb_sequence_extend(nb_pages *pages, nb_sequence *sequence, uint32_t count) {
    nb_copies copies = {0};
    if (!count)
        return copies;
    uint32_t first = sequence->cached;
    /* It may have come to want a snapshot where it already stands. */
    add_snapshots(pages, sequence, has_states(pages) ? first : snapshot_position(pages, first));

    for (int i = 0; i < pools_in_use(pages); i++) {
        if (first % NB_PAGE_TOKENS)
            copies.pages[i] = unshare(&pages->pools[i], &sequence->pages[i][first / NB_PAGE_TOKENS]);
        for (uint32_t page = nb_page_count(first); page < nb_page_count(first + count); page++)
            sequence->pages[i][page] = nb_take_page(&pages->pools[i]);
    }
    if (has_states(pages) && first)
        copies.state = unshare(&pages->states, &sequence->state);
    else if (has_states(pages))
        sequence->state = nb_take_page(&pages->states);

    sequence->cached += count;
    pages->snapshots.clock += count;
    add_snapshots(pages, sequence, first + 1);
    return copies;
}

void nb_sequence_slide(nb_pages *pages, nb_sequence *sequence) {
    uint32_t *first = &sequence->first_page[NB_POOL_WINDOW];
    while (pages->window &&
           *first < first_page_within(sequence->cached, pages->window - 1 + NB_REWIND_TOKENS))
        nb_drop_page(&pages->pools[NB_POOL_WINDOW], sequence->pages[NB_POOL_WINDOW][(*first)++]);
}

/* ---- Going back ---- */

/* Whether a cut to `length`, of the cached tokens, needs a snapshot. */
static bool has_forgotten(const nb_pages *pages, const nb_sequence *sequence, uint32_t length) {
    return length < sequence->cached && (has_states(pages) || !holds_window_at(pages, sequence, length));
}

uint32_t nb_sequence_kept(const nb_pages *pages, const nb_sequence *sequence, size_t length) {
    uint32_t wanted = (uint32_t)NB_MIN(length, sequence->cached);
    if (!has_forgotten(pages, sequence, wanted))
        return wanted;
    const nb_snapshot *snapshot = nb_snapshot_within(&pages->snapshots, sequence->index, wanted);
    return snapshot ? snapshot->position : 0;
}

static void drop_pages_after(nb_pages *pages, nb_sequence *sequence, int pool, uint32_t kept) {
    uint32_t end = NB_MAX(nb_page_count(kept), sequence->first_page[pool]);
    for (uint32_t page = nb_page_count(sequence->cached); page > end; page--)
        nb_drop_page(&pages->pools[pool], sequence->pages[pool][page - 1]);
}

/* With no snapshot, goes back to the start. */
static void restore(nb_pages *pages, nb_sequence *sequence, const nb_snapshot *snapshot) {
    uint32_t position = snapshot ? snapshot->position : 0;
    drop_pages_after(pages, sequence, NB_POOL_FULL, position);
    if (has_states(pages))
        nb_drop_page(&pages->states, sequence->state);
    if (has_states(pages) && snapshot)
        sequence->state = nb_share_page(&pages->states, snapshot->state);

    if (pages->snapshots.room.pages_per_snapshot) {
        drop_pages_after(pages, sequence, NB_POOL_WINDOW, 0);
        uint32_t first_page = first_page_within(position, pages->window - 1);
        sequence->first_page[NB_POOL_WINDOW] = first_page;
        for (uint32_t i = 0; snapshot && i < snapshot->page_count; i++)
            sequence->pages[NB_POOL_WINDOW][first_page + i] =
                nb_share_page(&pages->pools[NB_POOL_WINDOW], snapshot->pages[i]);
    } else if (pages->window) { /* it is too wide ever to slide */
        drop_pages_after(pages, sequence, NB_POOL_WINDOW, position);
    }
    sequence->cached = position;
}

/* Where one sequence has gone back, others are likely to: requests that start alike, or rows after a prefix.
 */
static void note_branch(nb_pages *pages, nb_sequence *sequence, nb_snapshot *snapshot, uint32_t wanted) {
    bool is_close = wanted - sequence->cached <= NB_PAGE_TOKENS;
    sequence->branch_point = is_close ? 0 : wanted;
    if (!snapshot)
        return;
    snapshot->last_use = pages->snapshots.clock;
    if (is_close && snapshot->use == NB_ON_THE_WAY)
        nb_snapshot_set_use(snapshot, NB_BRANCH_POINT);
}

void nb_sequence_rewind(nb_pages *pages, nb_sequence *sequence, size_t length) {
    if (length >= sequence->cached)
        return;
    uint32_t wanted = (uint32_t)length;
    nb_snapshot *snapshot = nb_snapshot_within(&pages->snapshots, sequence->index, wanted);
    if (has_forgotten(pages, sequence, wanted)) {
        restore(pages, sequence, snapshot);
        note_branch(pages, sequence, snapshot, wanted);
    } else {
        for (int pool = 0; pool < pools_in_use(pages); pool++)
            drop_pages_after(pages, sequence, pool, wanted);
        sequence->cached = wanted;
    }
    nb_snapshots_set_latest(&pages->snapshots, sequence->index, snapshot);
}

void nb_sequence_truncate(nb_pages *pages, nb_sequence *sequence, size_t length) {
    sequence->tokens.length = (uint32_t)NB_MIN(length, sequence->tokens.length);
    if (sequence->resume_point > length)
        sequence->resume_point = 0;
    if (sequence->branch_point > length)
        sequence->branch_point = 0;
    nb_sequence_rewind(pages, sequence, length);
}

void nb_sequence_fork(nb_pages *pages, const nb_sequence *from, nb_sequence *to) {
    if (from == to)
        return;
    nb_sequence_truncate(pages, to, 0);
    for (int i = 0; i < pools_in_use(pages); i++) {
        to->first_page[i] = from->first_page[i];
        for (uint32_t page = from->first_page[i]; page < nb_page_count(from->cached); page++)
            to->pages[i][page] = nb_share_page(&pages->pools[i], from->pages[i][page]);
    }
    if (has_states(pages) && from->cached)
        to->state = nb_share_page(&pages->states, from->state);
    nb_snapshots_set_latest(&pages->snapshots, to->index, pages->snapshots.latest[from->index]);
    nb_token_list_copy(&to->tokens, &from->tokens);
    to->cached = from->cached;
}
