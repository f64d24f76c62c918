#include "engine/schedule/roster.h"

/* A group of answers gives up sequences only if it has more than one in this many of them. Brief answers, and
 * guests, borrow them only until they have that share. */
enum { FAIR_SHARE = 4 };
/* One in this many of the sequences for scoring is kept for jobs to come. */
enum { NEWCOMERS_SHARE = 8 };

nb_status nb_roster_create(nb_roster *roster, nb_session *session, uint32_t answers, uint32_t scorers,
                           nb_arena *arena) {
    *roster = (nb_roster){
        .session = session, .batch = nb_session_settings(session)->batch, .places = {answers, scorers}};
    TAILQ_INIT(&roster->running);
    TAILQ_INIT(&roster->waiting);
    return nb_cache_create(&roster->cache, session, answers, scorers, arena);
}

void nb_roster_free(nb_roster *roster) {
    nb_cache_free(&roster->cache);
}

static nb_queue queue_of(const nb_run *run) {
    return run->job->kind->queue;
}

static uint32_t unread_tokens(const nb_roster *roster, const nb_run *run) {
    return nb_unread_tokens(nb_session_sequence(roster->session, run->sequence));
}

static bool is_much_longer(size_t tokens, size_t than) {
    return tokens > 2 * than;
}

/* ---- Pages ---- */

/* For up to that many of its unread tokens. */
static size_t pages_to_read(const nb_roster *roster, const nb_run *run, uint32_t max_tokens) {
    const nb_sequence *sequence = nb_session_sequence(roster->session, run->sequence);
    return nb_pages_for_branch(sequence->cached, NB_MIN(nb_unread_tokens(sequence), max_tokens));
}

/* The pages that a run of that many tokens must leave to the running ones. */
static size_t pages_spoken_for(const nb_roster *roster, size_t tokens) {
    if (tokens <= roster->batch)
        return roster->pages_for_step;
    size_t pages = 0;
    for (const nb_run *run = TAILQ_FIRST(&roster->running); run; run = TAILQ_NEXT(run, link))
        pages +=
            pages_to_read(roster, run, is_much_longer(run->backlog, tokens) ? roster->batch : UINT32_MAX);
    return pages;
}

static void count_needs(nb_roster *roster, nb_run *run) {
    uint32_t unread = unread_tokens(roster, run);
    roster->pages_for_step += pages_to_read(roster, run, roster->batch);
    run->backlog = unread - (queue_of(run) == NB_GENERATING && unread > 0);
    run->job->backlog += run->backlog;
}

void nb_roster_recount(nb_roster *roster) {
    roster->pages_for_step = 0;
    for (nb_run *run = TAILQ_FIRST(&roster->running); run; run = TAILQ_NEXT(run, link))
        run->job->backlog = 0;
    for (nb_run *run = TAILQ_FIRST(&roster->running); run; run = TAILQ_NEXT(run, link))
        count_needs(roster, run);
}

/* Empties idle sequences until that many runs can be sure of that many pages. */
static bool find_pages(nb_roster *roster, size_t pages, size_t runs) {
    while (!nb_pages_suffice(nb_session_pages(roster->session), pages, runs, roster->batch))
        if (!nb_cache_evict(&roster->cache))
            return false;
    return true;
}

/* ---- Starting and stopping ---- */

static void insert_by_age(nb_run_list *list, nb_run *run) {
    nb_run *older = TAILQ_LAST(list, nb_run_list);
    while (older && older->arrival > run->arrival)
        older = TAILQ_PREV(older, nb_run_list, link);
    if (older)
        TAILQ_INSERT_AFTER(list, older, run, link);
    else
        TAILQ_INSERT_HEAD(list, run, link);
}

void nb_roster_add(nb_roster *roster, nb_run *run) {
    run->job->arrival = run->arrival = ++roster->arrivals;
    insert_by_age(&roster->waiting, run);
}

/* The run has been given a sequence. */
static void start_run(nb_roster *roster, nb_run *run) {
    insert_by_age(&roster->running, run);
    roster->running_count++;
    if (run->job->running++ == 0) {
        roster->jobs[queue_of(run)]++;
        run->job->backlog = 0;
    }
    if (!run->tokens_read)
        run->reused = nb_session_sequence(roster->session, run->sequence)->cached;
    count_needs(roster, run);
}

void nb_roster_stop(nb_roster *roster, nb_run *run, size_t kept) {
    TAILQ_REMOVE(&roster->running, run, link);
    roster->running_count--;
    if (--run->job->running == 0)
        roster->jobs[queue_of(run)]--;
    nb_cache_release(&roster->cache, run, kept);
}

static void preempt(nb_roster *roster, nb_run *run) {
    run->expected_tokens = unread_tokens(roster, run);
    nb_roster_stop(roster, run, SIZE_MAX);
    nb_cache_favour(&roster->cache, run->sequence);
    insert_by_age(&roster->waiting, run);
    nb_roster_recount(roster);
}

/* A run that is alone goes on regardless. The session refuses its step if even that does not fit. */
bool nb_roster_make_room(nb_roster *roster) {
    bool all_fit = true;
    while (!find_pages(roster, roster->pages_for_step, roster->running_count) && roster->running_count > 1) {
        preempt(roster, TAILQ_LAST(&roster->running, nb_run_list));
        all_fit = false;
    }
    return all_fit;
}

size_t nb_roster_continue(nb_roster *roster, nb_run *run, size_t kept) {
    nb_cache_refill(&roster->cache, run, kept);
    count_needs(roster, run);
    return unread_tokens(roster, run);
}

/* In a batcher, where another job may come at any time, even a lone one leaves some sequences free. */
static bool has_its_sequences(const nb_roster *roster, const nb_job *job) {
    size_t places = roster->places[NB_SCORING];
    size_t kept_free = roster->places[NB_GENERATING] ? nb_ceil_div(places, NEWCOMERS_SHARE) : 0;
    return job->running * roster->jobs[NB_SCORING] + kept_free >= places;
}

bool nb_roster_fork(nb_roster *roster, const nb_run *parent, nb_run *child) {
    if (has_its_sequences(roster, child->job))
        return false;
    size_t shared = nb_run_length(parent), added = nb_run_length(child) - shared;
    size_t pages = pages_spoken_for(roster, added) + nb_pages_for_branch(shared, added);
    if (!find_pages(roster, pages, roster->running_count + 1) ||
        !nb_cache_fork(&roster->cache, parent, child))
        return false;
    child->arrival = ++roster->arrivals;
    start_run(roster, child);
    return true;
}

bool nb_roster_has_room(const nb_roster *roster, const nb_job *job) {
    return job->backlog * roster->jobs[job->kind->queue] < roster->batch;
}

/* ---- Groups of answers ---- */

typedef struct group {
    const void *name;
    size_t running;
    nb_run *youngest;
} group;

static group count_group(const nb_roster *roster, const void *name) {
    group found = {.name = name};
    for (nb_run *run = TAILQ_FIRST(&roster->running); run && name; run = TAILQ_NEXT(run, link)) {
        if (run->job->group == name) {
            found.running++;
            found.youngest = run;
        }
    }
    return found;
}

/* Has no runs unless it is large. A group's runs mostly come together, which spares counting it again. */
static group find_large_group(const nb_roster *roster) {
    group largest = {0}, last = {0};
    for (nb_run *run = TAILQ_FIRST(&roster->running); run; run = TAILQ_NEXT(run, link)) {
        if (run->job->group != last.name)
            last = count_group(roster, run->job->group);
        if (last.running > largest.running)
            largest = last;
    }
    return largest.running * FAIR_SHARE > roster->places[NB_GENERATING] ? largest : (group){0};
}

/* ---- Admitting ---- */

/* When callers' answers have every sequence, a short request may borrow one. A brief answer surely is one.
 * Any other may be, so it is a guest for as long as a brief one would take, and then the first to give way.
 */
typedef struct lending {
    nb_run *lender; /* the youngest answer that is neither */
    size_t brief, guests;
} lending;

static lending count_loans(const nb_roster *roster) {
    lending found = {0};
    for (nb_run *run = TAILQ_FIRST(&roster->running); run; run = TAILQ_NEXT(run, link)) {
        if (run->is_brief)
            found.brief++;
        else if (nb_run_length(run) < run->guest_until)
            found.guests++;
        else if (queue_of(run) == NB_GENERATING)
            found.lender = run;
    }
    return found;
}

static size_t expected_tokens(nb_roster *roster, nb_run *run) {
    if (!run->expected_tokens)
        run->expected_tokens = nb_cache_tokens_to_read(&roster->cache, run);
    return run->expected_tokens;
}

/* What one pass over the waiting runs has found so far. */
typedef struct admission {
    bool lacks_pages[NB_QUEUES]; /* a short run does, so younger ones wait */
    size_t blocked_tokens; /* those of a long run that does, so that only much shorter ones pass it; or 0 */

    /* Who could give up a sequence. */
    bool knows_donors;
    group large_group, last_group;
    lending loans;
} admission;

/* The answer whose sequence a waiting one may have, or NULL. */
static nb_run *find_run_to_displace(nb_roster *roster, admission *pass, nb_run *run) {
    if (!pass->knows_donors) {
        pass->large_group = find_large_group(roster);
        pass->last_group = (group){0};
        pass->loans = count_loans(roster);
        pass->knows_donors = true;
    }
    if (run->job->group != pass->last_group.name)
        pass->last_group = count_group(roster, run->job->group);
    if (pass->large_group.running > pass->last_group.running + 1)
        return pass->large_group.youngest;
    size_t borrowers = run->is_brief ? pass->loans.brief : pass->loans.guests;
    bool is_new = run->tokens_read == 0 && pass->last_group.running == 0;
    bool may_borrow = is_new && borrowers < roster->places[NB_GENERATING] / FAIR_SHARE;
    return may_borrow && expected_tokens(roster, run) <= roster->batch ? pass->loans.lender : NULL;
}

/* A run gets a sequence only when a step has room for it, as by then it may find more to share. But it does
 * not wait for a much longer job. */
static bool has_turn(nb_roster *roster, const admission *pass, nb_run *run) {
    size_t tokens = expected_tokens(roster, run);
    if (pass->blocked_tokens && !is_much_longer(pass->blocked_tokens, tokens))
        return false;
    size_t ahead = 0;
    for (const nb_run *other = TAILQ_FIRST(&roster->running); other; other = TAILQ_NEXT(other, link))
        if (queue_of(other) == queue_of(run) && !is_much_longer(other->job->backlog, tokens))
            ahead += other->backlog;
    return ahead < roster->batch;
}

/* A long run that has become the oldest stays, and takes the pages of those that passed it. */
static void admit(nb_roster *roster, admission *pass, nb_run *run) {
    TAILQ_REMOVE(&roster->waiting, run, link);
    start_run(roster, run);
    size_t tokens = unread_tokens(roster, run);
    bool needs_all_pages = tokens > roster->batch && run != TAILQ_FIRST(&roster->running);
    if (needs_all_pages && !find_pages(roster, pages_spoken_for(roster, tokens), roster->running_count)) {
        preempt(roster, run);
        pass->blocked_tokens = tokens;
    } else if (!nb_roster_make_room(roster)) {
        /* Scoring may pass an answer, since it soon gives its pages back. */
        pass->lacks_pages[queue_of(run)] = pass->lacks_pages[NB_GENERATING] = true;
    }
}

void nb_roster_admit(nb_roster *roster) {
    admission pass = {0};
    for (nb_run *run = TAILQ_FIRST(&roster->waiting), *next; run; run = next) {
        next = TAILQ_NEXT(run, link);
        nb_queue queue = queue_of(run);
        bool is_full = roster->cache.room[queue] == 0;
        nb_run *displaced =
            is_full && queue == NB_GENERATING ? find_run_to_displace(roster, &pass, run) : NULL;
        if (pass.lacks_pages[queue] || (is_full && !displaced) || !has_turn(roster, &pass, run))
            continue;
        pass.knows_donors = false;
        if (displaced) {
            preempt(roster, displaced);
            run->guest_until = nb_run_length(run) + NB_BRIEF_ANSWER_TOKENS;
        }
        if (nb_cache_acquire(&roster->cache, run))
            admit(roster, &pass, run);
    }
}
