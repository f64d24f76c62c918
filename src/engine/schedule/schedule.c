/* The prompts' common start runs once, in sequence 0. Each prompt then gets a lane, a sequence forked from
 * that, as soon as a step has room. When the prompt has run, its branches go to further lanes forked from its
 * own, if any are free, and to its own. A prompt that is alone, or fits no lane, runs in sequence 0 itself.
 */
#include "engine/schedule/schedule.h"

#include "base/error.h"
#include "engine/session/pages.h"
#include "engine/session/session.h"

enum { MOST_OUTPUT_VALUES = 1 << 22 };

typedef struct lane {
    bool busy;
    size_t pages; /* promised to it */
    size_t prompt;
    uint32_t home; /* the prompt's own lane */

    /* It has still to run tokens[at] to tokens[end - 1], with outputs from tokens[first_output] on. */
    const int32_t *tokens;
    size_t at, end, first_output;
    const nb_branch *branch; /* NULL while the tokens are the prompt's */

    size_t branches_begun, branches_ended; /* in a prompt's own lane */
} lane;

typedef struct scheduler {
    nb_session *session;
    const nb_session_options *settings;
    const nb_prompts *prompts;
    const nb_plan *plan;
    nb_output_visitor *visit;
    void *user;

    size_t common; /* tokens */
    size_t prompts_begun, prompts_ended;
    size_t spare_pages;
    lane *lanes;

    nb_batch batch;
    nb_input *inputs;
    size_t most_outputs;
    size_t tokens, outputs; /* in the batch */
} scheduler;

/* The tokens of a prompt before the plan's lead: where its branches start. */
static size_t trunk_length(const scheduler *work, size_t prompt) {
    return work->prompts->items[prompt].count - work->plan->lead;
}

/* ---- Lanes ---- */

/* 0 if there is none. */
static uint32_t claim_lane(scheduler *work, size_t pages) {
    for (uint32_t i = 1; i < work->settings->sequences && pages <= work->spare_pages; i++) {
        if (!work->lanes[i].busy) {
            work->lanes[i] = (lane){.busy = true, .pages = pages};
            work->spare_pages -= pages;
            return i;
        }
    }
    return 0;
}

static nb_status release_lane(scheduler *work, uint32_t index) {
    work->lanes[index].busy = false;
    work->spare_pages += work->lanes[index].pages;
    if (index == 0 && work->prompts->count == 1) /* the next prompt may go on from this one */
        return NB_OK;
    return nb_session_truncate(work->session, index, index ? 0 : work->common);
}

/* Sets `*index` to the lane, or leaves it if the prompt must wait. */
static nb_status begin_prompt(scheduler *work, uint32_t *index) {
    nb_tokens prompt = work->prompts->items[work->prompts_begun];
    size_t trunk = trunk_length(work, work->prompts_begun);
    /* Going back over a long branch may cost a lane the pages that it shares. */
    size_t shared = work->plan->reach > NB_REWIND_TOKENS ? 0 : work->common;
    size_t pages = nb_pages_for_branch(shared, trunk - shared + work->plan->reach);
    uint32_t home = work->prompts->count == 1 ? 0 : claim_lane(work, pages);
    if (home) {
        NB_TRY(nb_session_fork(work->session, 0, home));
    } else if (work->prompts_begun == work->prompts_ended) {
        work->lanes[0] = (lane){.busy = true, .pages = NB_MIN(pages, work->spare_pages)};
        work->spare_pages -= work->lanes[0].pages;
    } else {
        return NB_OK;
    }
    lane *own = &work->lanes[home];
    own->prompt = work->prompts_begun++;
    own->home = *index = home;
    own->tokens = prompt.ids;
    own->at = work->common;
    own->end = prompt.count;
    own->first_output = trunk - 1;
    return NB_OK;
}

static void begin_branch(scheduler *work, lane *own, lane *taker) {
    const nb_branch *branch = &work->plan->branches[own->branches_begun++];
    taker->prompt = own->prompt;
    taker->home = own->home;
    taker->branch = branch;
    taker->tokens = branch->tokens;
    taker->at = work->plan->stem;
    taker->end = branch->last_depth;
    taker->first_output = branch->first_depth - 1;
}

/* The prompt's own lane has nothing left to run. */
static nb_status hand_out_branches(scheduler *work, uint32_t home) {
    const nb_plan *plan = work->plan;
    lane *own = &work->lanes[home];
    size_t length = trunk_length(work, own->prompt);
    NB_TRY(nb_session_truncate(work->session, home, length));
    while (own->branches_begun + 1 < plan->branch_count) {
        size_t added = plan->branches[own->branches_begun].last_depth - plan->stem;
        uint32_t index = claim_lane(work, nb_pages_for_branch(length, added));
        if (!index)
            break;
        NB_TRY(nb_session_fork(work->session, home, index));
        begin_branch(work, own, &work->lanes[index]);
    }
    if (own->branches_begun < plan->branch_count)
        begin_branch(work, own, own);
    return NB_OK;
}

static nb_status finish_run(scheduler *work, uint32_t index) {
    uint32_t home = work->lanes[index].home;
    lane *own = &work->lanes[home];
    own->branches_ended += work->lanes[index].branch != NULL;
    NB_TRY(index == home ? hand_out_branches(work, home) : release_lane(work, index));
    if (own->branches_ended < work->plan->branch_count)
        return NB_OK;
    work->prompts_ended++;
    return release_lane(work, home);
}

/* ---- Steps ---- */

static bool has_room(const scheduler *work) {
    return work->tokens < work->settings->batch && work->outputs < work->most_outputs;
}

static void add_to_batch(scheduler *work, uint32_t index) {
    const lane *from = &work->lanes[index];
    size_t first_output = NB_MAX(from->at, from->first_output);
    size_t end = NB_MIN(from->end, first_output + work->most_outputs - work->outputs);
    if (work->prompts->total) /* otherwise the session cuts a long prompt, and reports on it */
        end = NB_MIN(end, from->at + work->settings->batch - work->tokens);
    nb_input input = {index, from->tokens + from->at, end - from->at, end - NB_MIN(end, first_output)};
    work->inputs[work->batch.input_count++] = input;
    work->tokens += input.count;
    work->outputs += input.outputs;
}

static nb_status fill_batch(scheduler *work) {
    work->batch.input_count = work->tokens = work->outputs = 0;
    for (uint32_t i = 0; i < work->settings->sequences && has_room(work); i++)
        if (work->lanes[i].busy && work->lanes[i].at < work->lanes[i].end)
            add_to_batch(work, i);
    while (has_room(work) && work->prompts_begun < work->prompts->count && !work->lanes[0].busy) {
        uint32_t index = UINT32_MAX;
        NB_TRY(begin_prompt(work, &index));
        if (index == UINT32_MAX)
            break;
        add_to_batch(work, index);
    }
    return NB_OK;
}

/* `row` is the output after the lane's first `length` tokens. */
static nb_status visit_output(const scheduler *work, const lane *ran, size_t length, const float *row) {
    if (ran->branch)
        return work->visit(work->user, ran->prompt, ran->branch->path, length, row);
    size_t into_lead = length - trunk_length(work, ran->prompt);
    size_t path = into_lead ? work->plan->lead_path : 0;
    return work->visit(work->user, ran->prompt, path, work->plan->stem + into_lead, row);
}

static nb_status run_batch(scheduler *work) {
    NB_TRY(nb_session_read(work->session, &work->batch, work->plan->head));
    const float *row = work->batch.logits;
    for (const nb_input *input = work->inputs; input < work->inputs + work->batch.input_count; input++) {
        lane *ran = &work->lanes[input->sequence];
        ran->at += input->count;
        for (size_t length = ran->at + 1 - input->outputs; length <= ran->at; length++) {
            NB_TRY(visit_output(work, ran, length, row));
            row += work->plan->width;
        }
        if (ran->at == ran->end)
            NB_TRY(finish_run(work, input->sequence));
    }
    const nb_prompts *prompts = work->prompts;
    return prompts->total ? nb_session_report(work->session, "scoring",
                                              prompts->done_before + work->prompts_ended, prompts->total)
                          : NB_OK;
}

/* Every prompt keeps the tokens whose outputs are needed. A lone prompt's steps need no such break. */
static nb_status read_common_start(scheduler *work) {
    nb_tokens common = work->prompts->items[0];
    for (size_t i = 0; i < work->prompts->count; i++) {
        nb_tokens prompt = work->prompts->items[i];
        common.count = nb_common_tokens(common, (nb_tokens){prompt.ids, trunk_length(work, i) - 1});
    }
    size_t held = nb_session_common_prefix(work->session, 0, common.ids, common.count);
    NB_TRY(nb_session_truncate(work->session, 0, held));
    bool alone = work->prompts->count == 1;
    nb_input input = {.tokens = common.ids + held, .count = alone ? 0 : common.count - held};
    NB_TRY(nb_session_run(work->session,
                          &(nb_batch){.size = sizeof(nb_batch), .inputs = &input, .input_count = 1}));
    work->common = held + input.count;
    work->spare_pages = nb_session_free_pages(work->session);
    return NB_OK;
}

static nb_status run_all(scheduler *work, nb_arena *arena) {
    const nb_plan *plan = work->plan;
    uint64_t outputs = 1 + plan->lead + plan->branch_count * plan->reach;
    outputs = NB_MIN(nb_size_mul(outputs, work->prompts->count), work->settings->batch);
    work->most_outputs = NB_MAX(NB_MIN(outputs, MOST_OUTPUT_VALUES / plan->width), 1);
    work->lanes = nb_arena_array(arena, work->settings->sequences, sizeof *work->lanes);
    work->inputs = nb_arena_array(arena, work->settings->sequences, sizeof *work->inputs);
    work->batch = (nb_batch){.size = sizeof(nb_batch),
                             .inputs = work->inputs,
                             .select = plan->select,
                             .select_count = plan->select ? plan->width : 0,
                             .logits = nb_arena_array(arena, work->most_outputs * plan->width, sizeof(float)),
                             .logits_capacity = work->most_outputs * plan->width,
                             .logprobs = plan->logprobs};
    if (!work->lanes || !work->inputs || !work->batch.logits)
        return NB_ERROR_MEMORY;
    NB_TRY(read_common_start(work));
    while (work->prompts_ended < work->prompts->count) {
        NB_TRY(fill_batch(work));
        NB_TRY(run_batch(work));
    }
    return NB_OK;
}

nb_status nb_run_prompts(nb_session *session, const nb_prompts *prompts, const nb_plan *plan,
                         nb_output_visitor *visit, void *user) {
    scheduler work = {.session = session,
                      .settings = nb_session_settings(session),
                      .prompts = prompts,
                      .plan = plan,
                      .visit = visit,
                      .user = user};
    nb_arena arena = {0};
    nb_session_clear_others(session);
    nb_status status = prompts->count ? run_all(&work, &arena) : NB_OK;
    nb_session_clear_others(session);
    nb_arena_free(&arena);
    return status;
}
