/* Continuous batching. Each running request has a sequence, which keeps its tokens afterwards for a later
 * request to go on from. No pages are set aside for answers, as most end far short of their limit. When they
 * run out, idle sequences are emptied, and then the youngest request goes back to wait, and later reads its
 * tokens again. The oldest therefore always goes on. */
#include "base/error.h"
#include "engine/schedule/request.h"
#include "engine/session/pages.h"
#include "engine/session/session.h"

#include <pthread.h>
#include <stdlib.h>

/* Whole rows of logits that a step holds for prompts' log-probabilities, beyond one for each sequence. */
enum { PROMPT_ROWS = 63 };

typedef TAILQ_HEAD(request_list, nb_pending) request_list;

typedef struct slot {
    bool busy;
    uint64_t last_use;
    nb_origin *origin; /* of its tokens; NULL until it is first used */
} slot;

struct nb_batcher {
    nb_session *session;
    const nb_session_options *settings;
    nb_arena arena;
    nb_sampler sampler;

    pthread_mutex_t lock;
    request_list arrived; /* the only thing that the lock guards */
    request_list waiting, running;

    slot *slots; /* one for each sequence */
    uint64_t clock;
    nb_input *inputs; /* one for each running request, in order */
    nb_batch batch;
    nb_draw *draws; /* one for each of its outputs, if it has a `top` */
    bool has_draws;
    float *spare_row;
};

static nb_status build(nb_batcher *batcher, const nb_model *model, const nb_session_options *options) {
    NB_TRY(nb_session_create(model, options, &batcher->session));
    const nb_session_options *settings = batcher->settings = nb_session_settings(batcher->session);
    NB_REQUIRE(settings->cache_tokens >= settings->context,
               "a cache of %llu tokens does not hold the context of %u",
               (unsigned long long)settings->cache_tokens, settings->context);
    nb_arena *arena = &batcher->arena;
    uint32_t vocabulary = nb_session_vocabulary(batcher->session);
    size_t sequences = settings->sequences, values = (sequences + PROMPT_ROWS) * vocabulary;
    batcher->slots = nb_arena_array(arena, sequences, sizeof *batcher->slots);
    batcher->inputs = nb_arena_array(arena, sequences, sizeof *batcher->inputs);
    batcher->draws = nb_arena_array(arena, sequences, sizeof *batcher->draws);
    batcher->spare_row = nb_arena_array(arena, vocabulary, sizeof(float));
    batcher->batch =
        (nb_batch){.size = sizeof(nb_batch),
                   .inputs = batcher->inputs,
                   .logits = nb_arena_array(arena, values, sizeof(float)),
                   .logits_capacity = values,
                   .top_ids = nb_arena_array(arena, sequences * NB_MAX_CANDIDATES, sizeof(int32_t))};
    if (!batcher->slots || !batcher->inputs || !batcher->draws || !batcher->spare_row ||
        !batcher->batch.logits || !batcher->batch.top_ids)
        return NB_ERROR_MEMORY;
    return nb_sampler_init(&batcher->sampler, &(nb_generate_options){0}, vocabulary, arena);
}

nb_status nb_batcher_create(const nb_model *model, const nb_session_options *options, nb_batcher **batcher) {
    NB_REQUIRE(model && batcher, "model or batcher is NULL");
    *batcher = NULL;
    nb_batcher *made = calloc(1, sizeof *made);
    if (!made)
        return NB_FAIL_MEMORY();
    pthread_mutex_init(&made->lock, NULL);
    TAILQ_INIT(&made->arrived);
    TAILQ_INIT(&made->waiting);
    TAILQ_INIT(&made->running);
    nb_status status = build(made, model, options);
    if (status == NB_OK)
        *batcher = made;
    else
        nb_batcher_free(made);
    return status;
}

void nb_batcher_free(nb_batcher *batcher) {
    if (!batcher)
        return;
    TAILQ_CONCAT(&batcher->running, &batcher->waiting, link);
    TAILQ_CONCAT(&batcher->running, &batcher->arrived, link);
    for (nb_pending *at = TAILQ_FIRST(&batcher->running), *next; at; at = next) {
        next = TAILQ_NEXT(at, link);
        nb_pending_free(at);
    }
    for (uint32_t i = 0; batcher->slots && i < batcher->settings->sequences; i++)
        nb_origin_release(batcher->slots[i].origin);
    pthread_mutex_destroy(&batcher->lock);
    nb_session_free(batcher->session);
    nb_arena_free(&batcher->arena);
    free(batcher);
}

nb_status nb_batcher_add(nb_batcher *batcher, const nb_prompt *prompt, const nb_generate_options *options,
                         const nb_request *request) {
    NB_REQUIRE(batcher, "batcher is NULL");
    nb_pending *pending;
    NB_TRY(nb_pending_create(batcher->session, &batcher->sampler, prompt, options, request, &pending));
    pthread_mutex_lock(&batcher->lock);
    TAILQ_INSERT_TAIL(&batcher->arrived, pending, link);
    pthread_mutex_unlock(&batcher->lock);
    return NB_OK;
}

/* ---- Sequences and pages ---- */

static size_t held(const nb_batcher *batcher, uint32_t sequence) {
    return nb_session_cached(batcher->session, sequence);
}

static size_t unread(const nb_batcher *batcher, const nb_pending *pending) {
    return nb_id_count(&pending->ids) - held(batcher, pending->sequence);
}

/* A cut can cost a sliding window its pages. The tokens then go too, so that they run again in chunks. */
static void cut(nb_batcher *batcher, uint32_t sequence, size_t length) {
    nb_session_truncate(batcher->session, sequence, length);
    nb_session_truncate(batcher->session, sequence, held(batcher, sequence));
}

/* The idle sequence that was used longest ago, of those with `least` tokens or more; -1 if there is none. */
static int64_t stalest(const nb_batcher *batcher, size_t least) {
    const slot *slots = batcher->slots;
    int64_t found = -1;
    for (uint32_t i = 0; i < batcher->settings->sequences; i++)
        if (!slots[i].busy && held(batcher, i) >= least &&
            (found < 0 || slots[i].last_use < slots[found].last_use))
            found = i;
    return found;
}

static size_t reusable(const nb_batcher *batcher, const nb_pending *pending, uint32_t sequence) {
    const nb_origin *cached = batcher->slots[sequence].origin;
    if (!cached || !nb_same_scope(cached, pending->origin))
        return 0;
    nb_tokens wanted = nb_tokens_of(&pending->ids);
    size_t common = nb_session_common_prefix(batcher->session, sequence, wanted.ids, wanted.count);
    size_t allowed = nb_reusable_tokens(cached, pending->decoder.tokenizer, wanted, common);
    return NB_MIN(allowed, pending->rows_read); /* a token whose logits are wanted must run */
}

/* Gives the request the sequence of which it can reuse the most: that one itself, if it is idle and loses
 * little, or else `vacant` as a fork of it. */
static void seat(nb_batcher *batcher, nb_pending *pending, uint32_t vacant) {
    uint32_t source = vacant;
    size_t shared = 0;
    for (uint32_t i = 0; i < batcher->settings->sequences; i++) {
        size_t same = reusable(batcher, pending, i);
        if (same > shared || (same && same == shared && held(batcher, i) < held(batcher, source))) {
            source = i;
            shared = same;
        }
    }
    bool in_place = !batcher->slots[source].busy && held(batcher, source) - shared <= NB_PAGE_TOKENS;
    pending->sequence = in_place ? source : vacant;
    nb_session_fork(batcher->session, source, pending->sequence); /* cannot fail: all of it has pages */
    cut(batcher, pending->sequence, shared);
    if (!pending->has_run)
        pending->cached_tokens = held(batcher, pending->sequence);
    slot *taken = &batcher->slots[pending->sequence];
    nb_origin_release(taken->origin);
    taken->origin = nb_origin_share(pending->origin);
    taken->busy = true;
    TAILQ_REMOVE(&batcher->waiting, pending, link);
    TAILQ_INSERT_TAIL(&batcher->running, pending, link);
}

static void unseat(nb_batcher *batcher, nb_pending *pending) {
    slot *left = &batcher->slots[pending->sequence];
    left->busy = false;
    left->last_use = ++batcher->clock;
    TAILQ_REMOVE(&batcher->running, pending, link);
}

static void send_youngest_back(nb_batcher *batcher) {
    nb_pending *youngest = TAILQ_LAST(&batcher->running, request_list);
    unseat(batcher, youngest);
    TAILQ_INSERT_HEAD(&batcher->waiting, youngest, link);
}

/* Empties idle sequences until there are pages for all the tokens that the running requests now have. */
static bool find_pages(nb_batcher *batcher) {
    size_t pages = 0;
    for (nb_pending *at = TAILQ_FIRST(&batcher->running); at; at = TAILQ_NEXT(at, link))
        pages += nb_pages_for_branch(held(batcher, at->sequence), unread(batcher, at));
    while (pages > nb_session_free_pages(batcher->session)) {
        int64_t idle = stalest(batcher, 1);
        if (idle < 0)
            return false;
        cut(batcher, (uint32_t)idle, 0);
    }
    return true;
}

/* A request is seated only when the step has room for its prompt, as by then it may find more to share. */
static void admit(nb_batcher *batcher) {
    while (!find_pages(batcher))
        send_youngest_back(batcher);
    size_t backlog = 0;
    for (nb_pending *at = TAILQ_FIRST(&batcher->running); at; at = TAILQ_NEXT(at, link))
        backlog += unread(batcher, at) - 1;
    while (!TAILQ_EMPTY(&batcher->waiting) && backlog < batcher->settings->batch) {
        nb_pending *next = TAILQ_FIRST(&batcher->waiting);
        int64_t vacant = stalest(batcher, 0);
        if (vacant < 0)
            return;
        seat(batcher, next, (uint32_t)vacant);
        if (!find_pages(batcher)) {
            send_youngest_back(batcher);
            return;
        }
        backlog += unread(batcher, next) - 1;
    }
}

/* ---- Steps ---- */

static void end(nb_batcher *batcher, request_list *list, nb_pending *pending, nb_status status) {
    if (list == &batcher->running)
        unseat(batcher, pending);
    else
        TAILQ_REMOVE(list, pending, link);
    if (status != NB_OK)
        pending->request.on_event(pending->request.user, &(nb_event){.status = status});
    nb_pending_free(pending);
}

static void drop_unwanted(nb_batcher *batcher, request_list *list) {
    for (nb_pending *at = TAILQ_FIRST(list), *next; at; at = next) {
        next = TAILQ_NEXT(at, link);
        if (at->request.is_wanted && !at->request.is_wanted(at->request.user))
            end(batcher, list, at, NB_FAIL(NB_ERROR_CANCELLED, "the request was cancelled"));
    }
}

/* Every request runs one token, and the rest of the step goes to the oldest prompts. */
static void fill_batch(nb_batcher *batcher) {
    nb_batch *batch = &batcher->batch;
    size_t tokens = batcher->settings->batch, rows = PROMPT_ROWS;
    for (nb_pending *at = TAILQ_FIRST(&batcher->running); at; at = TAILQ_NEXT(at, link))
        tokens -= tokens > 0;
    batch->input_count = 0;
    batch->top = 1;
    batcher->has_draws = false;
    nb_draw *draw = batcher->draws;
    for (nb_pending *at = TAILQ_FIRST(&batcher->running); at; at = TAILQ_NEXT(at, link)) {
        size_t first = held(batcher, at->sequence);
        size_t extra_tokens = NB_MIN(unread(batcher, at) - 1, tokens);
        size_t end_by_tokens = first + 1 + extra_tokens;
        size_t end_by_logit_rows = at->rows_read + 1 + rows;
        size_t stop = NB_MIN(end_by_tokens, end_by_logit_rows);
        nb_input input = {at->sequence, nb_ids(&at->ids) + first, stop - first,
                          stop - NB_MIN(stop, at->rows_read)};
        batcher->inputs[batch->input_count++] = input;
        tokens -= input.count - 1;
        if (input.outputs) {
            uint32_t top = nb_pending_top(at);
            rows -= input.outputs - 1;
            batch->top = top && batch->top ? NB_MAX(top, batch->top) : 0;
            *draw++ = nb_sampler_next_draw(&at->decoder.sampler);
            batcher->has_draws |= at->decoder.sampler.device_draws;
        }
    }
}

static void run_batch(nb_batcher *batcher) {
    const nb_batch *batch = &batcher->batch;
    nb_status ran = nb_session_draw(batcher->session, batch, batcher->has_draws ? batcher->draws : NULL);
    size_t width = batch->top ? batch->top : batcher->sampler.vocabulary, row = 0;
    const nb_input *input = batch->inputs;
    for (nb_pending *at = TAILQ_FIRST(&batcher->running), *next; at; at = next, row += input++->outputs) {
        next = TAILQ_NEXT(at, link);
        at->has_run = true;
        nb_status status = ran;
        for (size_t i = row; status == NB_OK && i < row + input->outputs; i++)
            status = nb_pending_read(at, batch->logits + i * width,
                                     batch->top ? batch->top_ids + i * width : NULL, batcher->spare_row);
        if (status != NB_OK)
            cut(batcher, at->sequence, 0);
        if (status != NB_OK || at->decoder.piece.finish)
            end(batcher, &batcher->running, at, status);
    }
}

size_t nb_batcher_step(nb_batcher *batcher) {
    if (!batcher)
        return 0;
    pthread_mutex_lock(&batcher->lock);
    TAILQ_CONCAT(&batcher->waiting, &batcher->arrived, link);
    pthread_mutex_unlock(&batcher->lock);
    drop_unwanted(batcher, &batcher->running);
    drop_unwanted(batcher, &batcher->waiting);
    admit(batcher);
    fill_batch(batcher);
    if (batcher->batch.input_count)
        run_batch(batcher);
    return batcher->batch.input_count;
}
