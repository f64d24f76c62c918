#include "engine/session/runner.h"

#include "base/error.h"

static uint64_t max_step_pages(const nb_session_options *settings) {
    return (uint64_t)NB_POOLS * NB_MIN(settings->batch, settings->sequences) *
           nb_page_count(settings->context);
}

uint64_t nb_step_buffer_bytes(const nb_session_options *settings) {
    uint64_t batch = settings->batch;
    uint64_t numbers = 2 * batch + 1 + max_step_pages(settings);
    return batch * (sizeof(nb_step_token) + sizeof(nb_span)) + numbers * sizeof(uint32_t);
}

static nb_status create_step_buffer(nb_runner *runner, nb_arena *arena, const nb_session_options *settings) {
    uint64_t batch = runner->batch, pages = max_step_pages(settings), bytes = nb_step_buffer_bytes(settings);
    runner->tokens = nb_arena_array(arena, batch, sizeof *runner->tokens);
    runner->spans = nb_arena_array(arena, batch, sizeof *runner->spans);
    runner->output_rows = nb_arena_array(arena, batch, sizeof *runner->output_rows);
    runner->first_spans = nb_arena_array(arena, batch + 1, sizeof *runner->first_spans);
    runner->pages = nb_arena_array(arena, pages, sizeof *runner->pages);
    runner->packed = nb_arena_array(arena, bytes, 1);
    if (!runner->tokens || !runner->spans || !runner->output_rows || !runner->first_spans || !runner->pages ||
        !runner->packed)
        return NB_ERROR_MEMORY;
    return nb_device_allocate(runner->model->device, bytes, &runner->step_buffer);
}

static nb_status create_passes(nb_runner *runner, nb_arena *arena, const nb_forward *forward,
                               nb_pass passes[2][NB_PARTS]) {
    void *workspaces[NB_SIDES] = {runner->sides[NB_MAIN].workspace.data,
                                  runner->sides[NB_HOST].workspace.data};
    for (size_t headless = 0; headless < 2; headless++) {
        for (nb_part part = 0; part < (runner->has_second_part ? NB_PARTS : 1); part++) {
            size_t first = part == NB_SECOND_PART ? forward->second_part : 0;
            size_t end =
                part == NB_FIRST_PART ? forward->second_part : forward->count - headless * NB_HEAD_OPS;
            NB_TRY(nb_pass_create(&passes[headless][part], arena, runner->model, forward, first, end,
                                  workspaces));
        }
    }
    return NB_OK;
}

/* A turn's states are copied to where it reads them. That is apart from all the states, lest the two overlap.
 */
static nb_status create_head_program(nb_runner *runner, nb_arena *arena, const nb_forward *forward,
                                     const float *input) {
    nb_op *ops = nb_arena_array(arena, NB_HEAD_OPS, sizeof *ops);
    if (!ops)
        return NB_ERROR_MEMORY;
    memcpy(ops, forward->ops + forward->count - NB_HEAD_OPS, NB_HEAD_OPS * sizeof *ops);
    ops[0].product.input.data = runner->head_states = input;
    runner->head_program = (nb_program){.ops = ops,
                                        .count = NB_HEAD_OPS,
                                        .workspace = runner->sides[NB_MAIN].workspace.data,
                                        .repeats = true};
    return NB_OK;
}

static nb_status create_programs(nb_runner *runner, nb_arena *arena, nb_forward_setup *setup) {
    const nb_model *model = runner->model;
    nb_forward forwards[NB_STEP_LENGTHS] = {0};
    nb_step_length lengths = model->placement.stream_tokens ? NB_STEP_LENGTHS : 1;
    for (nb_step_length length = 0; length < lengths; length++) {
        NB_TRY(nb_forward_create(&forwards[length], arena, &model->transformer));
        setup->streams = length == NB_STREAMED_STEP;
        nb_forward_write(&forwards[length], setup);
    }
    for (nb_side side = 0; side < nb_side_count(model); side++) {
        uint64_t usual = nb_workspace_bytes(model, &forwards[NB_ANY_STEP], side, runner->batch);
        uint64_t streamed = nb_workspace_bytes(model, &forwards[NB_STREAMED_STEP], side, runner->batch);
        NB_TRY(nb_device_allocate(nb_side_device(model, side), NB_MAX(usual, streamed),
                                  &runner->sides[side].workspace));
    }
    runner->has_second_part = forwards[NB_ANY_STEP].second_part != 0;
    for (nb_step_length length = 0; length < lengths; length++)
        NB_TRY(create_passes(runner, arena, &forwards[length], runner->passes[length]));
    return create_head_program(runner, arena, &forwards[NB_ANY_STEP], setup->activations[NB_MAIN].residual);
}

nb_status nb_runner_create(nb_runner *runner, nb_arena *arena, const nb_model *model,
                           const nb_session_options *settings, nb_capacity room) {
    *runner = (nb_runner){.model = model, .batch = settings->batch};
    nb_forward_setup setup = {.models = {&model->transformer, &model->host.transformer},
                              .split = model->placement.split,
                              .context = settings->context,
                              .cache_type = room.cache_type};
    for (nb_side side = 0; side < nb_side_count(model); side++)
        NB_TRY(nb_side_allocate(&runner->sides[side], model, side, room, settings, &setup.activations[side]));
    nb_activations *activations = &setup.activations[NB_MAIN];
    NB_TRY(nb_results_create(&runner->results, arena, model, runner->batch, activations));
    setup.activations[NB_HOST].overflow = &runner->results.host_overflow;
    runner->states = activations->picked_residual;

    uint64_t table_values = (uint64_t)runner->batch * model->layer_table.width;
    runner->layer_embeddings = nb_on_device(activations->layer_embeddings, table_values * sizeof(float));
    runner->table_rows = nb_arena_array(arena, table_values, sizeof(float));
    if (!runner->table_rows)
        return NB_ERROR_MEMORY;
    NB_TRY(create_programs(runner, arena, &setup));
    return create_step_buffer(runner, arena, settings);
}

void nb_runner_free(nb_runner *runner) {
    const nb_model *model = runner->model;
    if (!model)
        return;
    for (nb_step_length length = 0; length < NB_STEP_LENGTHS; length++)
        for (size_t headless = 0; headless < 2; headless++)
            for (nb_part part = 0; part < NB_PARTS; part++)
                nb_pass_free(&runner->passes[length][headless][part], model);
    nb_device_forget(model->device, &runner->head_program);
    nb_results_free(&runner->results);
    nb_device_deallocate(model->device, runner->step_buffer);
    for (nb_side side = 0; side < NB_SIDES; side++)
        nb_side_free(&runner->sides[side], nb_side_device(model, side));
}

/* ---- Submitting ---- */

static nb_status extend(const nb_runner *runner, nb_pages *pages, nb_sequence *sequence, uint32_t tokens) {
    nb_copies copies = nb_sequence_extend(pages, sequence, tokens);
    for (nb_side side = 0; side < nb_side_count(runner->model); side++)
        NB_TRY(nb_side_copy(&runner->sides[side], nb_side_device(runner->model, side), pages, copies));
    return NB_OK;
}

/* A table starts at page 0, but only the pages that are held are sent. */
static void add_page_tables(nb_runner *runner, const nb_sequence *sequence, int32_t tables[NB_POOLS]) {
    for (int pool = 0; pool < NB_POOLS; pool++) {
        uint32_t skipped = sequence->first_page[pool], held = nb_page_count(sequence->cached) - skipped;
        tables[pool] = (int32_t)runner->page_count - (int32_t)skipped;
        if (runner->sides[NB_MAIN].caches[pool].bytes || runner->sides[NB_HOST].caches[pool].bytes) {
            memcpy(runner->pages + runner->page_count, sequence->pages[pool] + skipped,
                   held * sizeof(uint32_t));
            runner->page_count += held;
        }
    }
}

/* The first snapshot past `position` whose state the step must fill, or NULL. */
static const nb_snapshot *next_to_fill(const nb_pages *pages, const nb_sequence *sequence,
                                       uint32_t position) {
    const nb_snapshot *found = NULL;
    const nb_snapshot *each = nb_snapshot_within(&pages->snapshots, sequence->index, sequence->cached - 1);
    for (; each && each->has_state && each->position > position; each = each->parent)
        found = each;
    return found;
}

/* A span ends early at such a snapshot. */
static void add_spans(nb_runner *runner, const nb_pages *pages, const nb_sequence *sequence,
                      uint32_t tokens) {
    nb_step_shape *shape = &runner->shape;
    nb_span span = {
        .first_token = shape->tokens, .first_position = sequence->cached - tokens, .state = sequence->state};
    add_page_tables(runner, sequence, span.page_tables);
    runner->first_spans[shape->sequences++] = shape->spans;
    shape->longest_span = NB_MAX(shape->longest_span, NB_MIN(tokens, NB_SPAN_TOKENS));
    while (span.first_position < sequence->cached) {
        const nb_snapshot *snapshot = next_to_fill(pages, sequence, span.first_position);
        uint32_t left = (snapshot ? snapshot->position : sequence->cached) - span.first_position;
        span.tokens = NB_MIN(left, NB_SPAN_TOKENS);
        span.saved_state = snapshot && span.tokens == left ? snapshot->state : span.state;
        runner->spans[shape->spans++] = span;
        span.first_token += span.tokens;
        span.first_position += span.tokens;
    }
    runner->first_spans[shape->sequences] = shape->spans;
}

static void add_tokens(nb_runner *runner, const nb_sequence *sequence, nb_step_input input) {
    nb_step_shape *shape = &runner->shape;
    for (uint32_t position = sequence->cached - input.tokens; position < sequence->cached; position++) {
        if (position >= sequence->cached - input.outputs)
            runner->output_rows[shape->outputs++] = shape->tokens;
        uint32_t page = position / NB_PAGE_TOKENS;
        runner->tokens[shape->tokens++] =
            (nb_step_token){(uint32_t)sequence->tokens.ids[position],
                            position,
                            {sequence->pages[NB_POOL_FULL][page], sequence->pages[NB_POOL_WINDOW][page]}};
    }
}

static nb_status send_table_rows(nb_runner *runner) {
    const nb_layer_table *table = &runner->model->layer_table;
    size_t tokens = table->width ? runner->shape.tokens : 0;
    for (size_t i = 0; i < tokens; i++)
        NB_TRY(nb_layer_table_read(table, runner->tokens[i].id, runner->table_rows + i * table->width));
    return nb_device_copy(runner->model->device, runner->layer_embeddings,
                          nb_host(runner->table_rows, tokens * table->width * sizeof(float)));
}

/* Returns where they start. */
static size_t pack(nb_runner *runner, size_t *used, const void *items, size_t bytes) {
    memcpy(runner->packed + *used, items, bytes);
    *used += bytes;
    return *used - bytes;
}

/* The arrays go end to end, so a small step is a small copy, and their places depend on the shape alone. */
static nb_status run_pass(nb_runner *runner, nb_pass *pass) {
    nb_step_shape shape = runner->shape;
    size_t used = 0, first_span_count = runner->model->info.state_bytes ? shape.sequences + 1 : 0;
    size_t tokens = pack(runner, &used, runner->tokens, shape.tokens * sizeof(nb_step_token));
    size_t spans = pack(runner, &used, runner->spans, shape.spans * sizeof(nb_span));
    size_t output_rows = pack(runner, &used, runner->output_rows, shape.outputs * sizeof(uint32_t));
    size_t first_spans = pack(runner, &used, runner->first_spans, first_span_count * sizeof(uint32_t));
    size_t pages = pack(runner, &used, runner->pages, runner->page_count * sizeof(uint32_t));
    NB_TRY(nb_device_copy(runner->model->device, runner->step_buffer, nb_host(runner->packed, used)));

    nb_step steps[NB_SIDES];
    for (nb_side side = 0; side < NB_SIDES; side++) {
        const char *start = side == NB_HOST ? runner->packed : runner->step_buffer.data;
        steps[side] = (nb_step){.shape = shape,
                                .tokens = (const void *)(start + tokens),
                                .spans = (const void *)(start + spans),
                                .pages = (const void *)(start + pages),
                                .output_rows = (const void *)(start + output_rows),
                                .selected = runner->results.selected.data,
                                .host_spans = runner->spans,
                                .first_spans = first_span_count ? (const void *)(start + first_spans) : NULL};
    }
    return nb_pass_run(pass, runner->model, steps);
}

/* Leaves the step with only its outputs' tokens. In each span those are the last. */
static void keep_outputs(nb_runner *runner) {
    nb_step_shape all = runner->shape, *kept = &runner->shape;
    kept->tokens = kept->spans = kept->longest_span = 0;
    for (uint32_t i = 0; i < all.spans; i++) {
        nb_span span = runner->spans[i];
        uint32_t first = kept->tokens, end = span.first_token + span.tokens;
        for (; kept->tokens < all.outputs && runner->output_rows[kept->tokens] < end; kept->tokens++) {
            runner->tokens[kept->tokens] = runner->tokens[runner->output_rows[kept->tokens]];
            runner->output_rows[kept->tokens] = kept->tokens;
        }
        if (kept->tokens == first)
            continue;
        span.first_token = first;
        span.tokens = kept->tokens - first;
        span.first_position = runner->tokens[first].position;
        runner->spans[kept->spans++] = span;
        kept->longest_span = NB_MAX(kept->longest_span, span.tokens);
    }
}

/* Another session or program may have taken it. A pass cannot turn back once it has begun. */
static bool has_room_to_stream(const nb_model *model) {
    uint64_t bytes = NB_MIN(model->placement.stream_bytes, nb_device_max_allocation(model->device));
    nb_memory trial;
    if (nb_device_allocate(model->device, bytes, &trial) != NB_OK)
        return false;
    nb_device_deallocate(model->device, trial);
    return true;
}

/* Otherwise, as when the model's file has changed, the host runs its part from its own copy. */
static bool should_stream(const nb_runner *runner) {
    const nb_model *model = runner->model;
    uint32_t min_tokens = model->placement.stream_tokens;
    bool pays = min_tokens && runner->shape.tokens >= min_tokens;
    return pays && nb_store_check(&model->store, NB_OK) == NB_OK && has_room_to_stream(model);
}

static nb_status run_forward(nb_runner *runner, bool headless) {
    nb_pass *parts = runner->passes[should_stream(runner) ? NB_STREAMED_STEP : NB_ANY_STEP][headless];
    if (!runner->has_second_part || runner->shape.outputs == runner->shape.tokens)
        return run_pass(runner, &parts[NB_WHOLE_PASS]);
    NB_TRY(run_pass(runner, &parts[NB_FIRST_PART]));
    keep_outputs(runner);
    return runner->shape.tokens ? run_pass(runner, &parts[NB_SECOND_PART]) : NB_OK;
}

/* Has no rows unless it takes all the step's outputs, and can be sent before any mask is made. */
static nb_turn find_only_turn(const nb_runner *runner, const nb_step_plan *plan) {
    if (plan->readout_count != 1 || plan->readouts->head == NB_HEAD_NONE)
        return (nb_turn){0};
    nb_turn turn = nb_results_plan_turn(&runner->results, plan->readouts, 0);
    return turn.rows && turn.rows == plan->readouts->rows && !turn.masks ? turn : (nb_turn){0};
}

nb_status nb_runner_submit(nb_runner *runner, nb_pages *pages, nb_sequence *sequences,
                           const nb_step_plan *plan) {
    runner->plan = *plan;
    runner->only_turn = find_only_turn(runner, plan);
    runner->shape = runner->only_turn.shape;
    runner->page_count = 0;
    const nb_step_input *end = plan->inputs + plan->input_count;
    for (const nb_step_input *input = plan->inputs; input < end; input++)
        NB_TRY(extend(runner, pages, &sequences[input->sequence], input->tokens));
    /* Only now is it known which of the new snapshots stay. */
    for (const nb_step_input *input = plan->inputs; input < end; input++) {
        add_spans(runner, pages, &sequences[input->sequence], input->tokens);
        add_tokens(runner, &sequences[input->sequence], *input);
    }
    NB_TRY(send_table_rows(runner));
    bool headless = runner->only_turn.rows == 0;
    NB_TRY(headless ? NB_OK : nb_results_prepare(&runner->results, &runner->only_turn));
    NB_TRY(run_forward(runner, headless));
    /* The device keeps its order, so these pages are read before a later step writes to them. */
    for (const nb_step_input *input = plan->inputs; input < end; input++)
        nb_sequence_slide(pages, &sequences[input->sequence]);
    return NB_OK;
}

/* ---- Collecting ---- */

/* The states of some of the step's outputs. */
static nb_memory states_of(const nb_runner *runner, uint64_t first, uint64_t rows) {
    uint64_t width = runner->model->transformer.width;
    return nb_on_device(runner->states + first * width, rows * width * sizeof(float));
}

static nb_status run_turn(nb_runner *runner, const nb_turn *turn, uint32_t first_output) {
    nb_device *device = runner->model->device;
    nb_memory states = states_of(runner, first_output + turn->first, turn->rows);
    NB_TRY(nb_device_copy(device, nb_on_device(runner->head_states, states.bytes), states));
    NB_TRY(nb_results_prepare(&runner->results, turn));
    nb_step step = {.shape = turn->shape, .selected = runner->results.selected.data};
    step.shape.tokens = step.shape.outputs = turn->rows;
    NB_TRY(nb_device_run(device, &runner->head_program, &step));
    return nb_results_read(&runner->results, turn);
}

static nb_status read_in_turns(nb_runner *runner, const nb_readout *readout, uint32_t first_output) {
    for (uint32_t first = 0; first < readout->rows;) {
        nb_turn turn = nb_results_plan_turn(&runner->results, readout, first);
        NB_TRY(run_turn(runner, &turn, first_output));
        first += turn.rows;
    }
    return NB_OK;
}

static nb_status read_states(nb_runner *runner, const nb_readout *readout, uint32_t first_output) {
    nb_memory states = states_of(runner, first_output, readout->rows);
    NB_TRY(nb_results_wait(&runner->results));
    return nb_device_copy(runner->model->device, nb_host(readout->values, states.bytes), states);
}

nb_status nb_runner_collect(nb_runner *runner) {
    if (runner->only_turn.rows)
        return nb_results_read(&runner->results, &runner->only_turn);
    uint32_t outputs = 0;
    for (size_t i = 0; i < runner->plan.readout_count; i++) {
        const nb_readout *readout = &runner->plan.readouts[i];
        NB_TRY((readout->head == NB_HEAD_NONE ? read_states : read_in_turns)(runner, readout, outputs));
        outputs += readout->rows;
    }
    /* So that progress is real, and a failure belongs to this step. */
    return outputs ? NB_OK : nb_results_wait(&runner->results);
}
