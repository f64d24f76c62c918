/* Seeded histories of batches, forks, cuts and failures on tiny models. Whatever a sequence has been
 * through, it must give the logits of its tokens run alone from scratch. */
#include "engine/session/session.h"
#include "tiny_model.h"

#include <pthread.h>

enum { SEQUENCES = 4, MAX_SELECTED = 9, MOVES = 120 };

static nb_model *open_with(const family *kind, nb_model_options options) {
    model_file saved = save_model(kind);
    nb_model *model;
    nb_status status = nb_model_open(saved.path, &options, &model);
    unlink(saved.path);
    assert_ok(status);
    return model;
}

static nb_model *open_model(const family *kind, void **state) {
    nb_device_close(open_or_skip(state));
    return open_with(kind,
                     (nb_model_options){.size = sizeof(nb_model_options), .device = *state, .threads = 2});
}

/* ---- A history. cmocka's assertions belong to one thread, so it notes its first fault instead. ---- */

typedef struct history {
    const nb_model *model;
    float tolerance; /* 0 for the same bits */
    unsigned seed;
    int moves;
    uint32_t batch;
    uint32_t cache_tokens;
    uint64_t snapshot_bytes;

    nb_session *session;
    nb_session *alone;
    int32_t tokens[SEQUENCES][CONTEXT];
    size_t lengths[SEQUENCES];
    float logits[SEQUENCES * CONTEXT * VOCABULARY];
    float expected[CONTEXT * VOCABULARY];
    int reports_left; /* before it cancels; negative for never */

    char fault[400];
    uint64_t digest; /* of every logit */
    unsigned outcomes[NB_ERROR_CACHE_FULL + 1];
} history;

static bool note(history *story, bool holds, const char *claim, int line) {
    if (!holds && !*story->fault)
        snprintf(story->fault, sizeof story->fault, "line %d: %s (last error: %.200s)", line, claim,
                 nb_error_message());
    return holds;
}
#define EXPECT(claim) note(story, claim, #claim, __LINE__)

static bool count_down(void *user, const char *stage, uint64_t done, uint64_t total) {
    history *story = user;
    EXPECT(strcmp(stage, "reading") == 0 && done <= total);
    return story->reports_left-- != 0;
}

/* Compares an input's rows with those of its whole sequence run alone, and returns the rows after them. */
static const float *compare(history *story, const nb_batch *batch, const nb_input *input, const float *got) {
    nb_input whole = {0, story->tokens[input->sequence], story->lengths[input->sequence], input->outputs};
    nb_batch lone = {.size = sizeof lone,
                     .inputs = &whole,
                     .input_count = 1,
                     .logits = story->expected,
                     .logits_capacity = NB_COUNT(story->expected)};
    EXPECT(nb_session_truncate(story->alone, 0, 0) == NB_OK && nb_session_run(story->alone, &lone) == NB_OK);
    for (size_t row = 0; row < input->outputs; row++) {
        for (size_t i = 0; i < (batch->select ? batch->select_count : VOCABULARY); i++, got++) {
            float wanted = story->expected[row * VOCABULARY + (batch->select ? (size_t)batch->select[i] : i)];
            EXPECT(nb_float_bits(*got) == nb_float_bits(wanted) || fabsf(*got - wanted) < story->tolerance);
            story->digest = story->digest * 1000003 + nb_float_bits(*got);
        }
    }
    return got;
}

/* The new tokens go after each sequence's own, and count only if the run succeeds. */
static size_t draw_inputs(history *story, nb_input inputs[SEQUENCES]) {
    unsigned *seed = &story->seed;
    size_t count = 1 + below(seed, SEQUENCES), first = below(seed, SEQUENCES);
    for (size_t i = 0; i < count; i++) {
        uint32_t sequence = (first + 3 * i) % SEQUENCES;
        size_t length = story->lengths[sequence], longest = (size_t[]){1, 8, 40, 130}[below(seed, 4)];
        size_t added = below(seed, NB_MIN(longest, CONTEXT - length) + 1);
        for (size_t j = 0; j < added; j++)
            story->tokens[sequence][length + j] = (int32_t)below(seed, VOCABULARY);
        inputs[i] = (nb_input){sequence, story->tokens[sequence] + length, added, below(seed, added + 1)};
    }
    return count;
}

/* Makes the end of a batch wrong, and returns the status that this deserves. */
static nb_status spoil(history *story, nb_batch *batch, nb_input *last) {
    static const int32_t outside[] = {VOCABULARY, -1}, zeros[CONTEXT + 1];
    const int32_t *bad_id = &outside[below(&story->seed, 2)];
    size_t room = CONTEXT - story->lengths[last->sequence];
    switch (below(&story->seed, 7)) {
    case 0: last->sequence = SEQUENCES; break;
    case 1: last->sequence = batch->input_count > 1 ? batch->inputs[0].sequence : UINT32_MAX; break;
    case 2: last->outputs = last->count + 1; break;
    case 3: batch->select = bad_id, batch->select_count = 1; break;
    case 4: *last = (nb_input){last->sequence, zeros, room + 1, 0}; return NB_ERROR_CONTEXT;
    case 5:
        *last = (nb_input){last->sequence, bad_id, 1, 0};
        return room ? NB_ERROR_ARGUMENT : NB_ERROR_CONTEXT;
    default:
        *last = (nb_input){last->sequence, zeros, 1, 1};
        batch->logits_capacity = 0;
        return room ? NB_ERROR_ARGUMENT : NB_ERROR_CONTEXT;
    }
    return NB_ERROR_ARGUMENT;
}

static void run_batch(history *story) {
    unsigned *seed = &story->seed;
    nb_input inputs[SEQUENCES];
    int32_t selected[MAX_SELECTED];
    for (size_t i = 0; i < MAX_SELECTED; i++)
        selected[i] = (int32_t)below(seed, VOCABULARY);
    nb_batch batch = {.size = sizeof batch,
                      .inputs = inputs,
                      .input_count = draw_inputs(story, inputs),
                      .logits = story->logits,
                      .logits_capacity = NB_COUNT(story->logits)};
    if (below(seed, 2))
        batch.select = selected, batch.select_count = 1 + below(seed, MAX_SELECTED);
    nb_status deserved = below(seed, 6) ? NB_OK : spoil(story, &batch, &inputs[batch.input_count - 1]);
    int reports = story->reports_left = below(seed, 4) ? -1 : (int)below(seed, 6);
    nb_status status = nb_session_run(story->session, &batch);
    if (reports >= 0 && story->reports_left < 0)
        deserved = NB_ERROR_CANCELLED;
    story->reports_left = -1;
    story->outcomes[status]++;
    size_t held = 0;
    for (size_t i = 0; i < SEQUENCES; i++)
        held += story->lengths[i] + (i < batch.input_count ? inputs[i].count : 0);
    EXPECT(status == deserved ||
           (deserved == NB_OK && status == NB_ERROR_CACHE_FULL && held > story->cache_tokens));
    const float *got = story->logits;
    for (size_t i = 0; status == NB_OK && !*story->fault && i < batch.input_count; i++) {
        story->lengths[inputs[i].sequence] += inputs[i].count;
        got = compare(story, &batch, &inputs[i], got);
    }
}

static void fork_sequence(history *story) {
    uint32_t from = below(&story->seed, SEQUENCES), to = below(&story->seed, SEQUENCES);
    EXPECT(nb_session_fork(story->session, from, SEQUENCES) == NB_ERROR_ARGUMENT);
    nb_status status = nb_session_fork(story->session, from, to);
    /* A sequence that was cut to before its window or its state needs its pages again. */
    EXPECT(status == NB_OK || (status == NB_ERROR_CACHE_FULL && story->cache_tokens < SEQUENCES * CONTEXT));
    if (status != NB_OK)
        return;
    memmove(story->tokens[to], story->tokens[from], sizeof story->tokens[to]);
    story->lengths[to] = story->lengths[from];
}

static void cut_sequence(history *story) {
    uint32_t sequence = below(&story->seed, SEQUENCES);
    size_t *length = &story->lengths[sequence], kept = below(&story->seed, *length + 4);
    EXPECT(nb_session_truncate(story->session, SEQUENCES, 0) == NB_ERROR_ARGUMENT);
    EXPECT(nb_session_truncate(story->session, sequence, kept) == NB_OK);
    *length = NB_MIN(*length, kept);
}

/* The sequences hold the history's tokens, and their hashes find what any two share. */
static void check_tokens(history *story) {
    for (uint32_t i = 0; i < SEQUENCES; i++) {
        const nb_token_list *held = &nb_session_sequence(story->session, i)->tokens;
        nb_tokens own = {story->tokens[i], story->lengths[i]};
        EXPECT(held->length == own.count && nb_common_tokens(nb_listed_tokens(held), own) == own.count);
        for (uint32_t j = 0; j < SEQUENCES; j++)
            EXPECT(nb_hashed_prefix(held, &nb_session_sequence(story->session, j)->tokens) ==
                   nb_common_tokens(own, (nb_tokens){story->tokens[j], story->lengths[j]}));
    }
}

static void make_moves(history *story) {
    static void (*const moves[])(history *) = {run_batch,     run_batch,    run_batch,
                                               fork_sequence, cut_sequence, cut_sequence};
    for (int move = 0; move < story->moves && !*story->fault; move++) {
        moves[below(&story->seed, NB_COUNT(moves))](story);
        check_tokens(story);
    }
    for (uint32_t i = 0; i < SEQUENCES; i++)
        EXPECT(nb_session_truncate(story->session, i, 0) == NB_OK);
    const nb_pages *pages = nb_session_pages(story->session);
    for (int pool = 0; pool < NB_POOLS; pool++)
        EXPECT(pages->pools[pool].free_count == pages->pools[pool].size);
    EXPECT(pages->states.free_count == pages->states.size);
}

static void *play(void *argument) {
    history *story = argument;
    nb_session_options lone = {.size = sizeof lone, .context = CONTEXT, .sequences = 1};
    nb_session_options options = {.size = sizeof options,
                                  .context = CONTEXT,
                                  .sequences = SEQUENCES,
                                  .cache_tokens = story->cache_tokens,
                                  .batch = story->batch,
                                  .progress = {count_down, story},
                                  .snapshot_bytes = story->snapshot_bytes};
    if (EXPECT(nb_session_create(story->model, &options, &story->session) == NB_OK) &&
        EXPECT(nb_session_create(story->model, &lone, &story->alone) == NB_OK))
        make_moves(story);
    nb_session_free(story->session);
    nb_session_free(story->alone);
    return NULL;
}

static history *begin(const nb_model *model, void **state, unsigned seed, uint32_t batch,
                      uint32_t cache_tokens) {
    history *story = test_calloc(1, sizeof *story);
    story->model = model;
    story->tolerance = strncmp(*state, "cpu", 3) == 0 ? 0 : 1e-2F;
    story->seed = seed;
    story->moves = MOVES;
    story->batch = batch;
    story->cache_tokens = cache_tokens;
    story->reports_left = -1;
    return story;
}

/* Returns the digest. */
static uint64_t finish(history *story) {
    if (*story->fault)
        fail_msg("%s, batch %u, cache %u: %s", nb_model_get_info(story->model)->architecture, story->batch,
                 story->cache_tokens, story->fault);
    uint64_t digest = story->digest;
    assert_true(story->outcomes[NB_OK] && digest);
    test_free(story);
    return digest;
}

static void test_histories_match_lone_runs(void **state) {
    static const uint32_t batches[] = {1, 7, 64, 512}, caches[] = {SEQUENCES * CONTEXT, 32};
    static const uint64_t snapshot_bytes[] = {0, 1, 100000}; /* the default, none, and a few */
    for (size_t kind = 0; kind < NB_COUNT(families); kind++) {
        nb_model *model = open_model(&families[kind], state);
        unsigned seen[NB_ERROR_CACHE_FULL + 1] = {0};
        for (unsigned i = 0; i < NB_COUNT(batches) * NB_COUNT(caches); i++) {
            history *story = begin(model, state, i + 1, batches[i / 2], caches[i % 2]);
            story->snapshot_bytes = snapshot_bytes[i % 3];
            play(story);
            for (size_t status = 0; status < NB_COUNT(seen); status++)
                seen[status] += story->outcomes[status];
            finish(story);
        }
        assert_true(seen[NB_ERROR_ARGUMENT] && seen[NB_ERROR_CACHE_FULL]);
        assert_true(seen[NB_ERROR_CONTEXT] && seen[NB_ERROR_CANCELLED]);
        nb_model_close(model);
    }
}

/* Forks and cuts must reach the pages and states of both sides. Steps of 8 tokens or more are streamed. */
static void test_histories_on_two_devices(void **state) {
    nb_device_close(open_or_skip(state));
    for (size_t kind = 0; kind < NB_COUNT(families); kind++) {
        nb_model_options options = {.size = sizeof options, .device = *state, .threads = 2, .gpu_layers = 1};
        nb_model *model = open_with(&families[kind], options);
        assert_int_equal(nb_model_get_plan(model)->host_layers, layer_count(&families[kind]) - 1);
        history *story = begin(model, state, 30, 20, SEQUENCES * CONTEXT);
        story->moves = MOVES / 3;
        play(story);
        finish(story);
        nb_model_close(model);
    }
}

static void test_threads_repeat_the_same_bits(void **state) {
    for (size_t kind = 0; kind < NB_COUNT(families); kind++) {
        nb_model *model = open_model(&families[kind], state);
        history *together[2];
        pthread_t threads[2];
        for (unsigned i = 0; i < 2; i++) {
            together[i] = begin(model, state, 20 + i, 48, CONTEXT);
            assert_int_equal(pthread_create(&threads[i], NULL, play, together[i]), 0);
        }
        for (unsigned i = 0; i < 2; i++)
            assert_int_equal(pthread_join(threads[i], NULL), 0);
        for (unsigned i = 0; i < 2; i++) {
            history *again = begin(model, state, 20 + i, 48, CONTEXT);
            play(again);
            assert_int_equal(finish(together[i]), finish(again));
        }
        nb_model_close(model);
    }
}

/* More rows than one step holds logits for. */
static void test_top_logits_are_the_largest_of_all(void **state) {
    enum { TOKENS = 150, TOP = 7 };
    static float all[TOKENS][VOCABULARY], top[TOKENS][TOP];
    static int32_t tokens[TOKENS], ids[TOKENS][TOP];
    nb_model *model = open_model(families, state);
    nb_session *session;
    assert_ok(nb_session_create(model, NULL, &session));
    for (int i = 0; i < TOKENS; i++)
        tokens[i] = i * i % VOCABULARY;
    nb_input input = {0, tokens, TOKENS, TOKENS};
    nb_batch batch = {sizeof batch, &input, 1, NULL, 0, *all, (size_t)TOKENS * VOCABULARY, .top = 0};
    assert_ok(nb_session_run(session, &batch));
    input.sequence = 1;
    batch = (nb_batch){sizeof batch,          &input,         1, NULL, 0, *top, (size_t)TOKENS * TOP,
                       .top = VOCABULARY + 1, .top_ids = *ids};
    assert_int_equal(nb_session_run(session, &batch), NB_ERROR_LIMIT);
    batch.top = TOP;
    assert_ok(nb_session_run(session, &batch));
    for (int row = 0; row < TOKENS; row++)
        for (int place = 0; place < TOP; place++) {
            int above = 0;
            for (int token = 0; token < VOCABULARY; token++)
                above += all[row][token] > top[row][place];
            assert_int_equal(above, place);
            assert_true(all[row][ids[row][place]] == top[row][place]);
        }
    nb_session_free(session);
    nb_model_close(model);
}

/* More outputs than the head takes at once, in one step and in many. */
static void test_logprobs_are_the_log_softmax_of_all_logits(void **state) {
    enum { TOKENS = 140, SELECTED = 3 };
    static const int32_t selected[SELECTED] = {VOCABULARY - 1, 0, 17};
    static float all[TOKENS][VOCABULARY], got[2][TOKENS][SELECTED];
    int32_t tokens[TOKENS];
    for (int i = 0; i < TOKENS; i++)
        tokens[i] = i * i % VOCABULARY;
    nb_model *model = open_model(&families[0], state);
    nb_input input = {.tokens = tokens, .count = TOKENS, .outputs = TOKENS};
    for (size_t run = 0; run < 2; run++) {
        nb_session *session;
        nb_session_options options = {.size = sizeof options, .sequences = 1, .batch = run ? 50 : TOKENS};
        assert_ok(nb_session_create(model, &options, &session));
        nb_batch batch = {sizeof batch,    &input, 1, NULL, 0, *all, (size_t)TOKENS * VOCABULARY,
                          .logprobs = true};
        assert_int_equal(nb_session_run(session, &batch), NB_ERROR_ARGUMENT);
        batch.logprobs = false;
        assert_ok(nb_session_run(session, &batch));
        assert_ok(nb_session_truncate(session, 0, 0));
        batch =
            (nb_batch){sizeof batch,    &input, 1, selected, SELECTED, *got[run], (size_t)TOKENS * SELECTED,
                       .logprobs = true};
        assert_ok(nb_session_run(session, &batch));
        for (int row = 0; row < TOKENS; row++) {
            double total = 0;
            for (int token = 0; token < VOCABULARY; token++)
                total += exp((double)all[row][token]);
            for (int i = 0; i < SELECTED; i++)
                assert_true(fabs(got[run][row][i] - (all[row][selected[i]] - log(total))) <= 1e-5);
        }
        nb_session_free(session);
    }
    if (strcmp(*state, "cpu") == 0)
        assert_memory_equal(got[0], got[1], sizeof got[0]);
    nb_model_close(model);
}

/* One step whose outputs are sampled, selected and left as states. The samples are more than the head takes
 * at once. */
static void test_a_step_reads_each_output_in_its_own_way(void **state) {
    enum { SELECTED = 3, SAMPLED = 150, STATES = 5, TOKENS = SELECTED + SAMPLED + STATES, TOP = 2 };
    static float all[TOKENS][VOCABULARY], selected[SELECTED], states[2][STATES][WIDTH];
    static nb_logit_edit bans[SAMPLED][VOCABULARY - 1];
    static nb_sample_request requests[SAMPLED];
    static nb_sample samples[SAMPLED];
    int32_t tokens[TOKENS];
    for (int i = 0; i < TOKENS; i++)
        tokens[i] = i * i % VOCABULARY;
    for (int row = 0; row < SAMPLED; row++) { /* all but token `row % VOCABULARY` */
        for (int i = 0; i < VOCABULARY - 1; i++)
            bans[row][i] = (nb_logit_edit){(row + 1 + i) % VOCABULARY, NB_BANNED, 1, 0, 0};
        nb_sampling sampling = {.edit_count = VOCABULARY - 1, .top_k = 1, .top_p = 1, .given_token = -1};
        requests[row] = (nb_sample_request){sampling, bans[row], NULL, TOP};
    }
    nb_model *model = open_model(&families[0], state);
    nb_session *session;
    nb_session_options options = {.size = sizeof options, .cache_tokens = 3 * TOKENS};
    assert_ok(nb_session_create(model, &options, &session));
    nb_input input = {.tokens = tokens, .count = TOKENS, .outputs = TOKENS};
    nb_batch batch = {sizeof batch, &input, 1, NULL, 0, *all, (size_t)TOKENS * VOCABULARY, .top = 0};
    assert_ok(nb_session_run(session, &batch));

    const nb_readout readouts[] = {
        {.rows = SELECTED, .select = (int32_t[]){17}, .select_count = 1, .values = selected},
        {.rows = SAMPLED, .requests = requests, .samples = samples},
        {.rows = STATES, .head = NB_HEAD_NONE, .values = *states[0]},
        {.rows = STATES, .head = NB_HEAD_NONE, .values = *states[1]}};
    const nb_step_plan plans[] = {{&(nb_step_input){1, TOKENS, TOKENS}, 1, readouts, 3},
                                  {&(nb_step_input){2, TOKENS, STATES}, 1, readouts + 3, 1}};
    for (const nb_step_plan *plan = plans; plan < plans + NB_COUNT(plans); plan++) {
        nb_sequence *sequence = nb_session_sequence(session, plan->inputs->sequence);
        nb_token_list_append(&sequence->tokens, (nb_tokens){tokens, TOKENS});
        assert_ok(nb_session_submit(session, plan));
        assert_ok(nb_session_collect(session));
    }

    float tolerance = strcmp(*state, "cpu") == 0 ? 0 : 1e-2F;
    for (int row = 0; row < SELECTED; row++)
        assert_true(fabsf(selected[row] - all[row][17]) <= tolerance);
    for (int row = 0; row < SAMPLED; row++) {
        const float *logits = all[SELECTED + row];
        assert_int_equal(samples[row].pick.token, row % VOCABULARY);
        assert_true(fabsf(samples[row].pick.logit - logits[row % VOCABULARY]) <= tolerance);
        for (int token = 0; token < VOCABULARY; token++)
            assert_true(token == samples[row].top[0].token ||
                        logits[token] <= samples[row].top[1].logit + tolerance);
    }
    for (int i = 0; i < STATES * WIDTH; i++) {
        float mixed = states[0][i / WIDTH][i % WIDTH], alone = states[1][i / WIDTH][i % WIDTH];
        assert_true(alone != 0 && fabsf(mixed - alone) <= tolerance);
    }
    nb_session_free(session);
    nb_model_close(model);
}

static void test_a_cache_that_does_not_fit_is_refused_with_sizes(void **state) {
    nb_model *model = open_model(&(family){"llama", {LLAMA, LLAMA, LLAMA, LLAMA, LLAMA, LLAMA}, 0}, state);
    nb_session *session;
    nb_session_options vast = {.size = sizeof vast, .cache_tokens = 1 << 28}; /* over 200 GB */
    assert_int_equal(nb_session_create(model, &vast, &session), NB_ERROR_MEMORY);
    assert_non_null(strstr(nb_error_message(), "a KV cache of 268435456 tokens"));
    assert_non_null(strstr(nb_error_message(), "MB are needed"));
    assert_ok(nb_session_create(model, NULL, &session));
    nb_input input = {.tokens = (int32_t[]){1, 2}, .count = 2};
    assert_ok(
        nb_session_run(session, &(nb_batch){.size = sizeof(nb_batch), .inputs = &input, .input_count = 1}));
    nb_session_free(session);
    nb_model_close(model);
}

static void test_a_batcher_lends_its_session_only_for_scoring(void **state) {
    nb_model *model = open_model(families, state);
    nb_batcher *batcher;
    nb_session *session;
    nb_generation *generation;
    nb_prompt prompt = {.size = sizeof prompt, .ids = (int32_t[]){1}, .id_count = 1};
    assert_ok(nb_batcher_create(model, NULL, &batcher));
    assert_ok(nb_batcher_lend_session(batcher, NULL, &session));
    assert_int_equal(nb_session_run(session, &(nb_batch){.size = sizeof(nb_batch)}), NB_ERROR_ARGUMENT);
    assert_int_equal(nb_session_truncate(session, 0, 0), NB_ERROR_ARGUMENT);
    assert_int_equal(nb_session_fork(session, 0, 1), NB_ERROR_ARGUMENT);
    assert_int_equal(nb_generation_create(session, &prompt, NULL, &generation), NB_ERROR_ARGUMENT);
    assert_non_null(strstr(nb_error_message(), "a batcher's session"));
    nb_batcher_return_session(session);
    nb_batcher_free(batcher);
    nb_model_close(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_DEVICE(test_histories_match_lone_runs, "cpu"),
        ON_DEVICE(test_histories_match_lone_runs, "cuda"),
        ON_DEVICE(test_histories_match_lone_runs, WEBGPU_HARDWARE),
        ON_DEVICE(test_histories_on_two_devices, "reference"),
        ON_DEVICE(test_histories_on_two_devices, "cuda"),
        ON_DEVICE(test_histories_on_two_devices, WEBGPU_HARDWARE),
        ON_DEVICE(test_threads_repeat_the_same_bits, "cpu"),
        ON_DEVICE(test_threads_repeat_the_same_bits, "cuda"),
        ON_DEVICE(test_threads_repeat_the_same_bits, WEBGPU_HARDWARE),
        ON_DEVICE(test_a_batcher_lends_its_session_only_for_scoring, "cpu"),
        ON_DEVICE(test_top_logits_are_the_largest_of_all, "cpu"),
        ON_DEVICE(test_top_logits_are_the_largest_of_all, "cuda"),
        ON_DEVICE(test_logprobs_are_the_log_softmax_of_all_logits, "cpu"),
        ON_DEVICE(test_logprobs_are_the_log_softmax_of_all_logits, "cuda"),
        ON_DEVICE(test_logprobs_are_the_log_softmax_of_all_logits, "webgpu"),
        ON_DEVICE(test_a_step_reads_each_output_in_its_own_way, "cpu"),
        ON_DEVICE(test_a_step_reads_each_output_in_its_own_way, "cuda"),
        ON_DEVICE(test_a_step_reads_each_output_in_its_own_way, WEBGPU_HARDWARE),
        ON_DEVICE(test_a_cache_that_does_not_fit_is_refused_with_sizes, "cuda"),
        ON_DEVICE(test_top_logits_are_the_largest_of_all, WEBGPU_HARDWARE),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
