#include "engine/session/runner.h"

#include "base/error.h"

static nb_status create_step_buffer(nb_runner *runner, nb_arena *arena, const nb_session_options *settings) {
    uint64_t batch = runner->batch;
    uint64_t pages = NB_POOLS * NB_MIN(batch, settings->sequences) * nb_page_count(settings->context);
    uint64_t bytes =
        batch * (sizeof(nb_step_token) + sizeof(nb_span)) + (2 * batch + 1 + pages) * sizeof(uint32_t);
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

static nb_status create_programs(nb_runner *runner, const nb_op *ops, nb_forward forward) {
    nb_device *device = runner->model->device;
    uint64_t bytes =
        nb_program_workspace_bytes(device, &(nb_program){.ops = ops, .count = forward.count}, runner->batch);
    NB_TRY(nb_device_allocate(device, bytes, &runner->workspace));
    for (size_t headless = 0; headless < 2; headless++) {
        for (nb_pass pass = 0; pass < NB_PASSES; pass++) {
            size_t first = pass == NB_SECOND_PART ? forward.split : 0;
            size_t end = pass == NB_FIRST_PART ? forward.split : forward.count - headless * NB_HEAD_OPS;
            runner->programs[headless][pass] = (nb_program){.ops = ops + first,
                                                            .count = end - first,
                                                            .workspace = runner->workspace.data,
                                                            .repeats = true};
        }
    }
    return NB_OK;
}

/* A turn's states are copied to where it reads them. That is apart from all the states, lest the two overlap.
 */
static nb_status create_head_program(nb_runner *runner, nb_arena *arena, const float *input) {
    const nb_program *whole = &runner->programs[0][NB_WHOLE_PASS];
    nb_op *ops = nb_arena_array(arena, NB_HEAD_OPS, sizeof *ops);
    if (!ops)
        return NB_ERROR_MEMORY;
    memcpy(ops, whole->ops + whole->count - NB_HEAD_OPS, NB_HEAD_OPS * sizeof *ops);
    ops[0].product.input.data = runner->head_states = input;
    runner->head_program =
        (nb_program){.ops = ops, .count = NB_HEAD_OPS, .workspace = runner->workspace.data, .repeats = true};
    return NB_OK;
}

/* What sequences keep between steps. */
static nb_status create_caches(nb_runner *runner, const nb_session_options *settings, const nb_pages *pages) {
    const nb_transformer *transformer = &runner->model->transformer;
    nb_device *device = runner->model->device;
    for (int pool = 0; pool < NB_POOLS; pool++) {
        uint64_t bytes =
            nb_size_mul(pages->pools[pool].size, nb_kv_page_bytes(transformer, (nb_kv_pool)pool));
        nb_status status = nb_device_allocate(device, bytes, &runner->caches[pool]);
        if (status != NB_OK) {
            nb_prefix_error("a KV cache of %llu tokens", (unsigned long long)settings->cache_tokens);
            return status;
        }
    }
    uint64_t bytes = nb_size_mul(pages->states.size, nb_state_bytes(transformer));
    nb_status status = nb_device_allocate(device, bytes, &runner->delta_states);
    if (status != NB_OK)
        nb_prefix_error("the states of %u sequences and %u snapshots", settings->sequences,
                        pages->snapshots.room.snapshots);
    return status;
}

nb_status nb_runner_create(nb_runner *runner, nb_arena *arena, const nb_model *model,
                           const nb_session_options *settings, const nb_pages *pages) {
    const nb_transformer *transformer = &model->transformer;
    nb_device *device = model->device;
    *runner = (nb_runner){.model = model, .batch = settings->batch};
    NB_TRY(create_caches(runner, settings, pages));
    nb_activations activations = {.states = runner->delta_states.data};
    for (int pool = 0; pool < NB_POOLS; pool++)
        activations.caches[pool] = runner->caches[pool].data;
    NB_TRY(nb_device_allocate(device, nb_place_activations(transformer, runner->batch, NULL, &activations),
                              &runner->activations));
    nb_place_activations(transformer, runner->batch, runner->activations.data, &activations);
    NB_TRY(nb_results_create(&runner->results, arena, model, runner->batch, &activations));
    uint64_t table_values = (uint64_t)runner->batch * model->layer_table.width;
    runner->layer_embeddings = nb_on_device(activations.layer_embeddings, table_values * sizeof(float));
    runner->table_rows = nb_arena_array(arena, table_values, sizeof(float));

    nb_op *ops = nb_arena_array(arena, nb_max_forward_ops(transformer), sizeof *ops);
    if (!ops || !runner->table_rows)
        return NB_ERROR_MEMORY;
    NB_TRY(create_programs(runner, ops,
                           nb_write_forward_ops(transformer, settings->context, &activations, ops)));
    runner->states = activations.picked_residual;
    NB_TRY(create_head_program(runner, arena, activations.residual));
    return create_step_buffer(runner, arena, settings);
}

void nb_runner_free(nb_runner *runner) {
    if (!runner->model)
        return;
    for (size_t headless = 0; headless < 2; headless++)
        for (nb_pass pass = 0; pass < NB_PASSES; pass++)
            nb_device_forget(runner->model->device, &runner->programs[headless][pass]);
    nb_device_forget(runner->model->device, &runner->head_program);
    nb_results_free(&runner->results);
    nb_memory owned[] = {runner->caches[NB_POOL_FULL],
                         runner->caches[NB_POOL_WINDOW],
                         runner->delta_states,
                         runner->activations,
                         runner->workspace,
                         runner->step_buffer};
    for (size_t i = 0; i < NB_COUNT(owned); i++)
        nb_device_deallocate(runner->model->device, owned[i]);
}

/* ---- Submitting ---- */

static nb_status copy_within(const nb_runner *runner, nb_memory pool, uint32_t pool_size, nb_page_copy copy) {
    if (copy.from == copy.to)
        return NB_OK;
    uint64_t bytes = pool.bytes / pool_size;
    const char *start = pool.data;
    return nb_device_copy(runner->model->device, nb_on_device(start + copy.to * bytes, bytes),
                          nb_on_device(start + copy.from * bytes, bytes));
}

static nb_status extend(const nb_runner *runner, nb_pages *pages, nb_sequence *sequence, uint32_t tokens) {
    nb_copies copies = nb_sequence_extend(pages, sequence, tokens);
    for (int pool = 0; pool < NB_POOLS; pool++)
        NB_TRY(copy_within(runner, runner->caches[pool], pages->pools[pool].size, copies.pages[pool]));
    return copy_within(runner, runner->delta_states, pages->states.size, copies.state);
}

/* A table starts at page 0, but only the pages that are held are sent. */
static void add_page_tables(nb_runner *runner, const nb_sequence *sequence, int32_t tables[NB_POOLS]) {
    for (int pool = 0; pool < NB_POOLS; pool++) {
        uint32_t skipped = sequence->first_page[pool], held = nb_page_count(sequence->cached) - skipped;
        tables[pool] = (int32_t)runner->page_count - (int32_t)skipped;
        if (runner->caches[pool].bytes) {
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

static const void *pack(nb_runner *runner, size_t *used, const void *items, size_t bytes) {
    memcpy(runner->packed + *used, items, bytes);
    *used += bytes;
    return (const char *)runner->step_buffer.data + *used - bytes;
}

/* The arrays go end to end, so a small step is a small copy, and their places depend on the shape alone. */
static nb_status run_pass(nb_runner *runner, nb_program *program) {
    nb_step step = {
        .shape = runner->shape, .selected = runner->results.selected.data, .host_spans = runner->spans};
    size_t used = 0;
    step.tokens = pack(runner, &used, runner->tokens, step.shape.tokens * sizeof *step.tokens);
    step.spans = pack(runner, &used, runner->spans, step.shape.spans * sizeof *step.spans);
    step.output_rows = pack(runner, &used, runner->output_rows, step.shape.outputs * sizeof(uint32_t));
    if (runner->delta_states.bytes)
        step.first_spans =
            pack(runner, &used, runner->first_spans, (step.shape.sequences + 1) * sizeof(uint32_t));
    step.pages = pack(runner, &used, runner->pages, runner->page_count * sizeof(uint32_t));
    NB_TRY(nb_device_copy(runner->model->device, runner->step_buffer, nb_host(runner->packed, used)));
    return nb_device_run(runner->model->device, program, &step);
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

static nb_status run_forward(nb_runner *runner, bool headless) {
    nb_program *programs = runner->programs[headless];
    if (!programs[NB_FIRST_PART].count || runner->shape.outputs == runner->shape.tokens)
        return run_pass(runner, &programs[NB_WHOLE_PASS]);
    NB_TRY(run_pass(runner, &programs[NB_FIRST_PART]));
    keep_outputs(runner);
    return runner->shape.tokens ? run_pass(runner, &programs[NB_SECOND_PART]) : NB_OK;
}

/* Has no rows unless it takes all the step's outputs. */
static nb_turn find_only_turn(const nb_runner *runner, const nb_step_plan *plan) {
    if (plan->readout_count != 1 || plan->readouts->head == NB_HEAD_NONE)
        return (nb_turn){0};
    nb_turn turn = nb_results_plan_turn(&runner->results, plan->readouts, 0);
    return turn.rows && turn.rows == plan->readouts->rows ? turn : (nb_turn){0};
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
