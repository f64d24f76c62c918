#include "engine/schedule/cache.h"

enum { NONE = -1, FAVOURED_RELEASES = 1000 };

nb_status nb_cache_create(nb_cache *cache, nb_session *session, uint32_t answers, uint32_t scorers,
                          nb_arena *arena) {
    *cache = (nb_cache){.session = session,
                        .entries = nb_arena_array(arena, answers + scorers, sizeof *cache->entries),
                        .count = answers + scorers,
                        .first_for_answers = scorers > 0,
                        .room = {answers, scorers}};
    if (!cache->entries)
        return NB_ERROR_MEMORY;
    return nb_token_list_create(&cache->wanted, arena, nb_session_settings(session)->context);
}

void nb_cache_free(nb_cache *cache) {
    for (uint32_t i = 0; cache->entries && i < cache->count; i++)
        nb_origin_release(cache->entries[i].origin);
}

static uint32_t cached(const nb_cache *cache, uint32_t sequence) {
    return nb_session_sequence(cache->session, sequence)->cached;
}

static void cut(nb_cache *cache, uint32_t sequence, size_t length) {
    nb_sequence_truncate(nb_session_pages(cache->session), nb_session_sequence(cache->session, sequence),
                         length);
}

/* The idle sequence that was used longest ago, of those from `first` on with `min_tokens` or more. */
static int64_t find_stalest(const nb_cache *cache, uint32_t first, uint32_t min_tokens) {
    const nb_cache_entry *entries = cache->entries;
    int64_t found = NONE;
    for (uint32_t i = first; i < cache->count && (found == NONE || entries[found].last_use > 0); i++) {
        bool qualifies = !entries[i].run && cached(cache, i) >= min_tokens;
        if (qualifies && (found == NONE || entries[i].last_use < entries[found].last_use))
            found = i;
    }
    return found;
}

static int64_t find_vacant(const nb_cache *cache, const nb_run *run) {
    nb_queue queue = run->job->kind->queue;
    uint32_t first = queue == NB_GENERATING ? cache->first_for_answers : 0;
    return cache->room[queue] ? find_stalest(cache, first, 0) : NONE;
}

static void append_from(nb_token_list *list, const nb_run *run, size_t start) {
    size_t in_prefix = NB_MIN(start, run->prefix.count);
    nb_token_list_append(list, nb_tokens_from(run->prefix, in_prefix));
    nb_token_list_append(list, nb_tokens_from(run->suffix, start - in_prefix));
}

void nb_cache_refill(nb_cache *cache, const nb_run *run, size_t kept) {
    cut(cache, run->sequence, kept);
    nb_sequence *sequence = nb_session_sequence(cache->session, run->sequence);
    append_from(&sequence->tokens, run, kept);
    sequence->resume_point = (uint32_t)run->resume_point;
    sequence->skips_intervals = run->is_throwaway;
}

static void assign(nb_cache *cache, nb_run *run, uint32_t sequence, uint32_t source, size_t shared) {
    nb_sequence_fork(nb_session_pages(cache->session), nb_session_sequence(cache->session, source),
                     nb_session_sequence(cache->session, sequence));
    run->sequence = sequence;
    nb_cache_refill(cache, run, shared);
    nb_cache_entry *entry = &cache->entries[sequence];
    nb_origin_release(entry->origin);
    entry->origin = nb_origin_share(run->job->origin);
    entry->run = run;
    entry->queue = run->job->kind->queue;
    cache->room[entry->queue]--;
}

/* How many of a sequence's tokens the run may take, if the first `common` are its own too. */
static size_t reusable(const nb_cache *cache, const nb_run *run, uint32_t sequence, size_t common) {
    const nb_tokenizer *tokenizer = nb_session_model(cache->session)->tokenizer;
    size_t allowed =
        nb_reusable_tokens(cache->entries[sequence].origin, run->job->origin, tokenizer,
                           nb_listed_tokens(&cache->wanted), NB_MIN(common, cached(cache, sequence)));
    return NB_MIN(allowed, run->next_output); /* a token whose output is wanted must run */
}

/* What a sequence offers a run. */
typedef struct offer {
    uint32_t sequence;
    size_t kept;   /* the tokens that need not run */
    size_t shared; /* more than that, if the sequence must go back to a snapshot */
    size_t cached;
} offer;

static bool is_better(offer a, offer b) {
    if (a.kept != b.kept)
        return a.kept > b.kept;
    if (a.shared != b.shared)
        return a.shared > b.shared;
    return a.shared > 0 && a.cached < b.cached;
}

/* From the sequence that gives the run the most, and of equals the shortest. It shares nothing if none does.
 */
static offer find_best_offer(nb_cache *cache, const nb_run *run) {
    cache->wanted.length = 0;
    append_from(&cache->wanted, run, 0);
    offer best = {0};
    for (uint32_t i = 0; i < cache->count; i++) {
        const nb_sequence *sequence = nb_session_sequence(cache->session, i);
        size_t shared = reusable(cache, run, i, nb_hashed_prefix(&sequence->tokens, &cache->wanted));
        offer own = {.sequence = i,
                     .kept = nb_sequence_kept(nb_session_pages(cache->session), sequence, shared),
                     .shared = shared,
                     .cached = sequence->cached};
        if (is_better(own, best))
            best = own;
    }
    return best;
}

size_t nb_cache_tokens_to_read(nb_cache *cache, const nb_run *run) {
    return nb_run_length(run) - find_best_offer(cache, run).kept;
}

/* Whether a cut to `shared` loses no more than a page, or a chat's last answer. */
static bool loses_little(const nb_sequence *sequence, size_t shared) {
    bool keeps_resume_point = sequence->resume_point && shared >= sequence->resume_point;
    return keeps_resume_point || sequence->cached - shared <= NB_PAGE_TOKENS;
}

bool nb_cache_acquire(nb_cache *cache, nb_run *run) {
    int64_t vacant = find_vacant(cache, run);
    if (vacant == NONE)
        return false;
    offer best = find_best_offer(cache, run);
    uint32_t source = best.shared ? best.sequence : (uint32_t)vacant;
    nb_tokens held = nb_listed_tokens(&nb_session_sequence(cache->session, source)->tokens);
    size_t shared = reusable(cache, run, source, nb_common_tokens(held, nb_listed_tokens(&cache->wanted)));

    /* It takes the source itself if that loses little, which spares what the vacant one holds. */
    bool may_take = !cache->entries[source].run && cache->entries[source].queue == run->job->kind->queue;
    bool takes_source = may_take && loses_little(nb_session_sequence(cache->session, source), shared);
    assign(cache, run, takes_source ? source : (uint32_t)vacant, source, shared);
    return true;
}

bool nb_cache_fork(nb_cache *cache, const nb_run *parent, nb_run *child) {
    int64_t vacant = find_vacant(cache, child);
    if (vacant != NONE)
        assign(cache, child, (uint32_t)vacant, parent->sequence, nb_run_length(parent));
    return vacant != NONE;
}

void nb_cache_release(nb_cache *cache, const nb_run *run, size_t kept) {
    cut(cache, run->sequence, kept);
    cut(cache, run->sequence, cached(cache, run->sequence));
    nb_session_sequence(cache->session, run->sequence)->skips_intervals = false;
    nb_cache_entry *entry = &cache->entries[run->sequence];
    entry->run = NULL;
    cache->room[entry->queue]++;
    /* A chat is likelier to go on than a scoring call, so it is the last to be evicted. */
    entry->last_use = entry->queue == NB_GENERATING ? ++cache->clock : 0;
}

void nb_cache_favour(nb_cache *cache, uint32_t sequence) {
    if (cache->entries[sequence].queue == NB_GENERATING && cached(cache, sequence))
        cache->entries[sequence].last_use += FAVOURED_RELEASES;
}

bool nb_cache_evict(nb_cache *cache) {
    int64_t idle = find_stalest(cache, 0, 1);
    if (idle == NONE)
        return false;
    cut(cache, (uint32_t)idle, 0);
    cache->entries[idle].last_use = 0;
    return true;
}
