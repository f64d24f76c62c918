/* Plans for a mock card: the reference back end, with a limit on its memory. Whatever the limit, loading and
 * a session take no more than the plan says. */
#include "engine/plan/planner.h"
#include "tiny_model.h"

enum { CARD_RESERVE = 192 << 20 };

static struct {
    nb_backend backend;
    uint64_t capacity, used, peak;
    bool has_own_memory; /* without that, a split is taken however slow it is */
} card;

static nb_status allocate(void *state, uint64_t bytes, void **memory) {
    if (card.used + bytes > card.capacity)
        return NB_FAIL(NB_ERROR_MEMORY, "the mock card is full");
    card.used += bytes;
    card.peak = NB_MAX(card.peak, card.used);
    return nb_reference_backend.allocate(state, bytes, memory);
}

static void release(void *state, void *memory, uint64_t bytes) {
    card.used -= bytes;
    nb_reference_backend.free(state, memory, bytes);
}

static nb_status free_memory(void *state, nb_free_memory *memory) {
    (void)state;
    *memory = (nb_free_memory){card.capacity + CARD_RESERVE, !card.has_own_memory};
    return NB_OK;
}

static nb_status plan_for_card(const char *path, nb_model_options options, uint64_t capacity,
                               bool has_own_memory, nb_model **result) {
    card.backend = nb_reference_backend;
    card.backend.uses_host_memory = false;
    card.backend.allocate = allocate;
    card.backend.free = release;
    card.backend.free_memory = free_memory;
    card.has_own_memory = has_own_memory;
    card.capacity = capacity;
    card.used = card.peak = 0;
    options.device = "reference";
    options.threads = 1;
    options.gpu_bytes = has_own_memory ? 0 : capacity;
    nb_model *model = *result = calloc(1, sizeof *model);
    assert_ok(nb_model_read(model, path, &options, false));
    model->device->backend = &card.backend;
    nb_decision decision;
    NB_TRY(nb_choose_placement(model, &options, &decision));
    nb_report_plan(model, &decision);
    return NB_OK;
}

static uint64_t total_of(const nb_plan_part *part) {
    return part->weight_bytes + part->cache_bytes + part->state_bytes + part->work_bytes;
}

static void run_a_prompt(nb_model *model) {
    static const int32_t tokens[20];
    nb_session *session;
    assert_ok(nb_model_load(model, (nb_progress){0}));
    assert_ok(nb_session_create(model, NULL, &session));
    if (*model->plan.gpu.device && !model->plan.stream_tokens)
        assert_int_equal(card.used, total_of(&model->plan.gpu));
    nb_input input = {.tokens = tokens, .count = NB_COUNT(tokens)};
    nb_batch batch = {.size = sizeof batch, .inputs = &input, .input_count = 1};
    assert_ok(nb_session_run(session, &batch));

    card.capacity = card.used; /* another program takes the rest, so nothing can be streamed */
    assert_ok(nb_session_truncate(session, 0, 0));
    assert_ok(nb_session_run(session, &batch));
    nb_session_free(session);
}

static void test_every_budget_runs_within_its_plan(void **state) {
    (void)state;
    nb_session_options small = {.size = sizeof small, .context = 32, .sequences = 1, .batch = 16};
    for (const family *kind = families; kind < families + NB_COUNT(families); kind++) {
        model_file saved = save_model(kind);
        uint32_t whole = 0, with_branches = 0, with_layers = 0, on_the_cpu = 0;
        uint64_t decoded_on_host = 0;
        for (uint64_t capacity = 1500000; capacity > 20000; capacity -= capacity / 16) {
            nb_model *model;
            assert_ok(
                plan_for_card(saved.path, (nb_model_options){.session = &small}, capacity, false, &model));
            const nb_plan *plan = &model->plan;
            assert_true(total_of(&plan->gpu) <= capacity);
            assert_true(plan->host.decode_bytes >= decoded_on_host || !plan->stream_tokens);
            decoded_on_host = plan->stream_tokens ? plan->host.decode_bytes : decoded_on_host;
            whole += !*plan->host.device;
            on_the_cpu += !*plan->gpu.device;
            with_branches += *plan->gpu.device && plan->host_feed_forwards > plan->host_layers;
            with_layers += *plan->gpu.device && plan->host_layers;
            run_a_prompt(model);
            nb_model_close(model);
            assert_int_equal(card.used, 0);
        }
        assert_true(whole && with_branches && with_layers && on_the_cpu);
        unlink(saved.path);
    }
}

/* So small a model is read sooner than the host could wait for a card. */
static void test_a_split_that_is_slower_gives_way_to_the_cpu(void **state) {
    (void)state;
    nb_session_options small = {.size = sizeof small, .context = 32, .sequences = 1, .batch = 16};
    model_file saved = save_model(families);
    nb_model *model;
    assert_ok(plan_for_card(saved.path, (nb_model_options){.session = &small}, 10 << 20, true, &model));
    uint64_t needed = total_of(&model->plan.gpu);
    assert_string_equal(model->plan.host.device, "");
    nb_model_close(model);

    assert_ok(plan_for_card(saved.path, (nb_model_options){.session = &small}, needed - 1, true, &model));
    assert_string_equal(model->plan.gpu.device, "");
    assert_non_null(strstr(model->plan.summary, "too little to be quicker"));
    run_a_prompt(model);
    nb_model_close(model);

    /* Unless the host has no room for it all. */
    nb_model_options cramped = {.session = &small, .host_bytes = needed - needed / 8};
    assert_ok(plan_for_card(saved.path, cramped, needed - 1, true, &model));
    assert_true(*model->plan.gpu.device && *model->plan.host.device);
    nb_model_close(model);

    cramped.host_bytes = needed / 4;
    assert_int_equal(plan_for_card(saved.path, cramped, needed / 4, true, &model), NB_ERROR_MEMORY);
    assert_non_null(strstr(nb_error_message(), "MB on the GPU and "));
    assert_int_equal(card.peak, 0);
    nb_model_close(model);
    unlink(saved.path);
}

/* The card has room for a long step, but the host has none for its half of one. */
static void test_the_batch_gives_way_to_a_full_host(void **state) {
    (void)state;
    nb_session_options session = {.size = sizeof session, .sequences = 1, .cache_tokens = 2048, .batch = 256};
    nb_model_options options = {.session = &session, .gpu_layers = 1};
    model_file saved = save_model(families);
    nb_model *model;
    assert_ok(plan_for_card(saved.path, options, 1 << 30, true, &model));
    options.host_bytes = 2 * total_of(&model->plan.host);
    nb_model_close(model);

    session.batch = 0;
    assert_ok(plan_for_card(saved.path, options, 1 << 30, true, &model));
    assert_int_equal(model->plan.session.batch, 256);
    assert_int_equal(model->plan.session.context, CONTEXT);
    run_a_prompt(model);
    nb_model_close(model);
    unlink(saved.path);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_budget_runs_within_its_plan),
        cmocka_unit_test(test_a_split_that_is_slower_gives_way_to_the_cpu),
        cmocka_unit_test(test_the_batch_gives_way_to_a_full_host),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
