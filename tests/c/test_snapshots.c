/* The bookkeeping of pages, states and snapshots, with no device. In place of its contents, each place holds
 * a hash of the tokens that led to it, so a sequence can be checked against its own tokens. */
#include "devices.h"
#include "engine/session/pages.h"

enum { SEQUENCES = 5, CONTEXT = 6000, BATCH = 700, MAX_PLACES = 1200, ROUNDS = 150 };

typedef struct world {
    nb_arena arena;
    nb_capacity room;
    nb_pages pages;
    nb_sequence sequences[SEQUENCES];
    uint64_t hashes[SEQUENCES][CONTEXT + 1]; /* of each start of a sequence's tokens */
    uint64_t cache[NB_POOLS][MAX_PLACES][NB_PAGE_TOKENS];
    uint64_t states[MAX_PLACES];
    unsigned seed;
} world;

static uint32_t below(world *all, size_t limit) {
    return (uint32_t)((size_t)rand_r(&all->seed) % limit);
}

/* The budget has room for that many whole snapshots. */
static world *create(uint32_t window, bool has_states, uint32_t snapshots, uint64_t cache_tokens) {
    nb_linear present = {.weight.rows = 1};
    nb_layer layers[] = {
        {.mixer.attention = {.pool = window ? NB_POOL_WINDOW : NB_POOL_FULL, .kv_heads = 1, .key = present}},
        {.mixer = {.kind = NB_MIXER_DELTA, .delta = {.key_heads = 1, .value_heads = 1}}},
    };
    nb_transformer model = {.layers = layers, .layer_count = 1 + has_states, .window = window};
    nb_layers all_layers = nb_all_layers(&model);
    uint64_t window_bytes =
        window < CONTEXT
            ? nb_page_count(window) * nb_kv_page_bytes(&model, all_layers, NB_POOL_WINDOW, NB_CACHE_F16)
            : 0;
    nb_session_options settings = {.context = CONTEXT,
                                   .sequences = SEQUENCES,
                                   .cache_tokens = cache_tokens,
                                   .batch = BATCH,
                                   .snapshot_bytes =
                                       snapshots * (nb_state_bytes(&model, all_layers) + window_bytes) + 1};
    world *all = test_calloc(1, sizeof *all);
    all->room = nb_capacity_for(&model, &settings, 0, NB_CACHE_F16, UINT64_MAX);
    assert_true(all->room.pages[NB_POOL_FULL] <= MAX_PLACES && all->room.states <= MAX_PLACES);
    assert_ok(nb_pages_create(&all->pages, &all->arena, all->room));
    for (uint32_t i = 0; i < SEQUENCES; i++)
        assert_ok(nb_sequence_create(&all->sequences[i], &all->arena, i, CONTEXT));
    return all;
}

static void destroy(world *all) {
    for (uint32_t i = 0; i < SEQUENCES; i++)
        nb_sequence_truncate(&all->pages, &all->sequences[i], 0);
    for (int pool = 0; pool < NB_POOLS; pool++)
        assert_int_equal(all->pages.pools[pool].free_count, all->room.pages[pool]);
    assert_int_equal(all->pages.states.free_count, all->room.states);
    assert_int_equal(all->pages.snapshots.count + all->pages.snapshots.pinned_pages, 0);
    nb_arena_free(&all->arena);
    test_free(all);
}

static void append(world *all, uint32_t index, uint32_t count) {
    nb_token_list *tokens = &all->sequences[index].tokens;
    for (uint32_t i = 0; i < count; i++) {
        int32_t token = rand_r(&all->seed);
        all->hashes[index][tokens->length + 1] =
            all->hashes[index][tokens->length] * 1000003 + (uint32_t)token;
        nb_token_list_append(tokens, (nb_tokens){&token, 1});
    }
}

static uint64_t *cached_hash(world *all, const nb_sequence *sequence, int pool, uint32_t position) {
    return &all->cache[pool][sequence->pages[pool][position / NB_PAGE_TOKENS]][position % NB_PAGE_TOKENS];
}

/* What a device does for an input: it reads what came before, and writes the rest. */
static void run_input(world *all, nb_step_input input) {
    const nb_sequence *sequence = &all->sequences[input.sequence];
    const uint64_t *hashes = all->hashes[input.sequence];
    uint32_t first = sequence->cached - input.tokens;
    for (int pool = 0; pool < (all->room.window ? NB_POOLS : 1); pool++) {
        uint32_t seen = pool == NB_POOL_WINDOW ? NB_MIN(first, all->room.window - 1) : first;
        assert_true((first - seen) / NB_PAGE_TOKENS >= sequence->first_page[pool]);
        bool is_right = true;
        for (uint32_t position = first - seen; position < first; position++)
            is_right &= *cached_hash(all, sequence, pool, position) == hashes[position + 1];
        assert_true(is_right);
        for (uint32_t position = first; position < sequence->cached; position++)
            *cached_hash(all, sequence, pool, position) = hashes[position + 1];
    }
    if (!all->room.states)
        return;
    assert_true(first == 0 || all->states[sequence->state] == hashes[first]);
    all->states[sequence->state] = hashes[sequence->cached];
    const nb_snapshot *each = nb_snapshot_within(&all->pages.snapshots, input.sequence, sequence->cached - 1);
    for (; each && each->position > first; each = each->parent)
        all->states[each->state] = hashes[each->position];
}

static void run_step(world *all, const nb_step_input *inputs, size_t count) {
    nb_pages *pages = &all->pages;
    for (const nb_step_input *input = inputs; input < inputs + count; input++) {
        nb_copies copies = nb_sequence_extend(pages, &all->sequences[input->sequence], input->tokens);
        for (int pool = 0; pool < NB_POOLS; pool++) {
            assert_true(pages->pools[pool].free_count <= pages->pools[pool].size);
            memmove(all->cache[pool][copies.pages[pool].to], all->cache[pool][copies.pages[pool].from],
                    sizeof **all->cache);
        }
        assert_true(pages->states.free_count <= pages->states.size);
        all->states[copies.state.to] = all->states[copies.state.from];
    }
    for (size_t i = 0; i < count; i++)
        run_input(all, inputs[i]);
    for (size_t i = 0; i < count; i++)
        nb_sequence_slide(pages, &all->sequences[inputs[i].sequence]);
    assert_true(pages->snapshots.count <= all->room.snapshots);
    assert_true(pages->snapshots.pinned_pages <= all->room.snapshot_pages);
}

/* Returns how many tokens ran. */
static uint32_t read_all(world *all, uint32_t index) {
    uint32_t unread = nb_unread_tokens(&all->sequences[index]);
    for (uint32_t left = unread; left; left -= NB_MIN(left, BATCH))
        run_step(all, &(nb_step_input){index, NB_MIN(left, BATCH), 0}, 1);
    return unread;
}

static void fork_into(world *all, uint32_t from, uint32_t to) {
    nb_sequence_fork(&all->pages, &all->sequences[from], &all->sequences[to]);
    memmove(all->hashes[to], all->hashes[from], sizeof *all->hashes);
}

/* ---- Any history ---- */

static void run_some(world *all) {
    nb_step_input inputs[SEQUENCES];
    size_t count = 0;
    uint32_t room = BATCH;
    for (uint32_t i = 0; i < SEQUENCES; i++) {
        nb_sequence *sequence = &all->sequences[i];
        uint32_t longest = (uint32_t[]){0, 1, 40, BATCH}[below(all, 4)];
        append(all, i, below(all, NB_MIN(longest, CONTEXT - sequence->tokens.length) + 1));
        if (below(all, 3) == 0)
            sequence->resume_point =
                sequence->tokens.length - below(all, NB_MIN(sequence->tokens.length, 50) + 1);
        uint32_t tokens = NB_MIN(nb_unread_tokens(sequence), room);
        if (tokens)
            inputs[count++] = (nb_step_input){i, tokens, 0};
        room -= tokens;
    }
    if (nb_pages_to_run(&all->pages, all->sequences, inputs, count) <=
        all->pages.pools[NB_POOL_FULL].free_count)
        run_step(all, inputs, count);
}

static void cut_some(world *all) {
    nb_sequence *sequence = &all->sequences[below(all, SEQUENCES)];
    uint32_t longest = (uint32_t[]){3, 100, 500, CONTEXT}[below(all, 4)];
    uint32_t length = sequence->tokens.length - below(all, NB_MIN(longest, sequence->tokens.length) + 1);
    uint32_t promised = nb_sequence_kept(&all->pages, sequence, length);
    nb_sequence_truncate(&all->pages, sequence, length);
    assert_int_equal(sequence->cached, promised);
}

static void test_any_history_finds_its_own_tokens(void **state) {
    (void)state;
    static const uint32_t windows[] = {0, 1, 100, 1024, CONTEXT}, budgets[] = {0, 1, 3, 200};
    for (unsigned seed = 0; seed < NB_COUNT(windows) * NB_COUNT(budgets) * 4; seed++) {
        uint64_t cache_tokens = seed & 2 ? SEQUENCES * CONTEXT : 2000;
        world *all = create(windows[seed / 16], seed & 1, budgets[seed / 4 % 4], cache_tokens);
        all->seed = seed;
        for (int round = 0; round < ROUNDS; round++) {
            for (int i = 0; i < 3; i++)
                run_some(all);
            cut_some(all);
            uint32_t from = below(all, SEQUENCES);
            fork_into(all, from, below(all, 2) ? from : below(all, SEQUENCES));
        }
        destroy(all);
    }
}

/* ---- Which snapshots are kept ---- */

static const struct {
    uint32_t window;
    bool has_states;
} forgetful[] = {{0, true}, {128, false}, {1024, false}};

static void test_a_cut_goes_back_less_than_an_interval(void **state) {
    (void)state;
    for (size_t kind = 0; kind < NB_COUNT(forgetful); kind++) {
        world *all = create(forgetful[kind].window, forgetful[kind].has_states, 30, CONTEXT);
        append(all, 0, CONTEXT);
        read_all(all, 0);
        for (uint32_t length = CONTEXT; length > 77; length -= 77) {
            nb_sequence_truncate(&all->pages, &all->sequences[0], length);
            assert_true(read_all(all, 0) < NB_SNAPSHOT_INTERVAL);
        }
        destroy(all);
    }
}

static void test_few_snapshots_thin_out_towards_the_start(void **state) {
    (void)state;
    world *all = create(0, true, 6, CONTEXT);
    append(all, 0, CONTEXT);
    read_all(all, 0);
    for (uint32_t cut = 1; cut < CONTEXT; cut++) {
        uint32_t lost = CONTEXT - cut - nb_sequence_kept(&all->pages, &all->sequences[0], CONTEXT - cut);
        assert_true(lost <= 2 * cut + NB_SNAPSHOT_INTERVAL);
    }
    destroy(all);
}

/* With room for little more than one snapshot each, and a long document read between turns. */
static void test_chats_keep_their_resume_points(void **state) {
    (void)state;
    enum {
        CHATS = SEQUENCES - 1,
        DOCUMENT = CHATS,
        QUESTION = 70,
        OPENING = 5,
        REASONING = 900,
        ANSWER = 90
    };
    for (size_t kind = 0; kind < NB_COUNT(forgetful); kind++) {
        world *all =
            create(forgetful[kind].window, forgetful[kind].has_states, CHATS + 1, SEQUENCES * CONTEXT);
        for (uint32_t turn = 0; turn < 30 * CHATS; turn++) {
            uint32_t index = turn % CHATS;
            nb_sequence *chat = &all->sequences[index];
            nb_sequence_truncate(&all->pages, chat, chat->resume_point);
            append(all, index, ANSWER + QUESTION + OPENING);
            chat->resume_point = chat->tokens.length - OPENING;
            assert_true(read_all(all, index) < ANSWER + QUESTION + OPENING + NB_PAGE_TOKENS);
            append(all, index, REASONING);
            read_all(all, index);

            nb_sequence_truncate(&all->pages, &all->sequences[DOCUMENT], 0);
            append(all, DOCUMENT, 3000);
            read_all(all, DOCUMENT);
        }
        destroy(all);
    }
}

static void test_a_branch_point_is_read_again_only_once(void **state) {
    (void)state;
    enum { SHARED = 1000 };
    for (size_t kind = 0; kind < NB_COUNT(forgetful); kind++) {
        world *all = create(forgetful[kind].window, forgetful[kind].has_states, 2, CONTEXT);
        append(all, 0, SHARED);
        for (int request = 0; request < 5; request++) {
            append(all, 0, 4000);
            uint32_t read_again = read_all(all, 0) - 4000;
            assert_true(request < 2 || read_again < NB_PAGE_TOKENS);
            nb_sequence_truncate(&all->pages, &all->sequences[0], SHARED);
        }
        destroy(all);
    }
}

static void test_finished_requests_leave_room_for_an_edit(void **state) {
    (void)state;
    enum { LENGTH = 1000, ROOM = 4 };
    static_assert((int)SEQUENCES >= ROOM, "their resume points could fill the room");
    for (size_t kind = 0; kind < NB_COUNT(forgetful); kind++) {
        world *all = create(forgetful[kind].window, forgetful[kind].has_states, ROOM, SEQUENCES * LENGTH);
        for (uint32_t i = 0; i < SEQUENCES; i++) {
            append(all, i, LENGTH);
            all->sequences[i].resume_point = LENGTH;
            read_all(all, i);
        }
        assert_true(nb_sequence_kept(&all->pages, &all->sequences[SEQUENCES - 1], LENGTH - 200) > 0);
        destroy(all);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_any_history_finds_its_own_tokens),
        cmocka_unit_test(test_a_cut_goes_back_less_than_an_interval),
        cmocka_unit_test(test_few_snapshots_thin_out_towards_the_start),
        cmocka_unit_test(test_chats_keep_their_resume_points),
        cmocka_unit_test(test_finished_requests_leave_room_for_an_edit),
        cmocka_unit_test(test_a_branch_point_is_read_again_only_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
