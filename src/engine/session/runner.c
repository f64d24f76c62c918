#include "engine/session/runner.h"

#include "base/error.h"

/* The whole vocabulary's logits are held for this many rows. The head takes a step's other outputs in turns.
 */
enum { HOST_LOGIT_ROWS = 64, GPU_LOGIT_ROWS = 128 };

static nb_status create_step_buffer(nb_runner *runner, nb_arena *arena, const nb_session_options *settings) {
    uint64_t batch = runner->batch;
    uint64_t pages = NB_POOLS * NB_MIN(batch, settings->sequences) * nb_page_count(settings->context);
    uint64_t bytes = batch * (sizeof(nb_step_token) + sizeof(nb_span)) + (batch + pages) * sizeof(uint32_t);
    runner->tokens = nb_arena_array(arena, batch, sizeof *runner->tokens);
    runner->spans = nb_arena_array(arena, batch, sizeof *runner->spans);
    runner->output_rows = nb_arena_array(arena, batch, sizeof *runner->output_rows);
    runner->pages = nb_arena_array(arena, pages, sizeof *runner->pages);
    runner->packed = nb_arena_array(arena, bytes, 1);
    if (!runner->tokens || !runner->spans || !runner->output_rows || !runner->pages || !runner->packed)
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
    runner->head_program = (nb_program){.ops = ops + forward.count - NB_HEAD_OPS,
                                        .count = NB_HEAD_OPS,
                                        .workspace = runner->workspace.data,
                                        .repeats = true};
    return NB_OK;
}

/* Where the head leaves its results. */
static nb_status create_outputs(nb_runner *runner, nb_arena *arena, nb_activations *activations) {
    nb_device *device = runner->model->device;
    uint64_t vocabulary = runner->model->transformer.vocabulary;
    uint64_t rows =
        NB_MIN(runner->batch, device->backend->uses_host_memory ? HOST_LOGIT_ROWS : GPU_LOGIT_ROWS);
    uint64_t result_bytes =
        NB_MAX(rows * NB_MAX_CANDIDATES * sizeof(nb_candidate), vocabulary * sizeof(float));
    runner->logit_capacity = rows * NB_MAX(vocabulary, 2);
    NB_TRY(nb_device_allocate(device, runner->logit_capacity * sizeof(float), &runner->logits));
    NB_TRY(nb_device_allocate(device, vocabulary * sizeof(uint32_t), &runner->selected));
    NB_TRY(nb_device_allocate(device, sizeof(nb_step_report) + result_bytes, &runner->report));
    NB_TRY(nb_device_allocate(device, runner->batch * sizeof(nb_draw), &runner->draws));
    nb_step_report *report = runner->report.data;
    activations->logits = runner->logits.data;
    activations->candidates = (nb_candidate *)report->results;
    activations->logprobs = (float *)report->results;
    activations->draws = runner->draws.data;
    activations->overflow = &report->overflow;
    runner->host_report = nb_arena_array(arena, runner->report.bytes, 1);
    return runner->host_report ? NB_OK : NB_ERROR_MEMORY;
}

nb_status nb_runner_create(nb_runner *runner, nb_arena *arena, const nb_model *model,
                           const nb_session_options *settings, const nb_pages *pages) {
    const nb_transformer *transformer = &model->transformer;
    nb_device *device = model->device;
    *runner = (nb_runner){.model = model, .batch = settings->batch};
    nb_activations activations;
    for (int pool = 0; pool < NB_POOLS; pool++) {
        uint64_t bytes =
            nb_size_mul(pages->pools[pool].size, nb_kv_page_bytes(transformer, (nb_kv_pool)pool));
        nb_status status = nb_device_allocate(device, bytes, &runner->caches[pool]);
        if (status != NB_OK) {
            nb_prefix_error("a KV cache of %llu tokens", (unsigned long long)settings->cache_tokens);
            return status;
        }
        activations.caches[pool] = runner->caches[pool].data;
    }
    NB_TRY(nb_device_allocate(device, nb_place_activations(transformer, runner->batch, NULL, &activations),
                              &runner->activations));
    nb_place_activations(transformer, runner->batch, runner->activations.data, &activations);
    NB_TRY(create_outputs(runner, arena, &activations));
    uint64_t table_values = (uint64_t)runner->batch * model->layer_table.width;
    runner->layer_embeddings = nb_on_device(activations.layer_embeddings, table_values * sizeof(float));
    runner->table_rows = nb_arena_array(arena, table_values, sizeof(float));

    nb_op *ops = nb_arena_array(arena, nb_max_forward_ops(transformer), sizeof *ops);
    if (!ops || !runner->table_rows)
        return NB_ERROR_MEMORY;
    NB_TRY(create_programs(runner, ops, nb_write_forward_ops(transformer, &activations, ops)));
    runner->states = activations.picked_residual;
    return create_step_buffer(runner, arena, settings);
}

void nb_runner_free(nb_runner *runner) {
    if (!runner->model)
        return;
    for (size_t headless = 0; headless < 2; headless++)
        for (nb_pass pass = 0; pass < NB_PASSES; pass++)
            nb_device_forget(runner->model->device, &runner->programs[headless][pass]);
    nb_device_forget(runner->model->device, &runner->head_program);
    nb_memory owned[] = {runner->caches[NB_POOL_FULL],
                         runner->caches[NB_POOL_WINDOW],
                         runner->activations,
                         runner->logits,
                         runner->report,
                         runner->workspace,
                         runner->selected,
                         runner->draws,
                         runner->step_buffer};
    for (size_t i = 0; i < NB_COUNT(owned); i++)
        nb_device_deallocate(runner->model->device, owned[i]);
}

static nb_status copy_page(nb_runner *runner, nb_kv_pool pool, nb_page_copy copy) {
    if (copy.from == copy.to)
        return NB_OK;
    uint64_t bytes = nb_kv_page_bytes(&runner->model->transformer, pool);
    const char *cache = runner->caches[pool].data;
    return nb_device_copy(runner->model->device, nb_on_device(cache + copy.to * bytes, bytes),
                          nb_on_device(cache + copy.from * bytes, bytes));
}

/* What a step asks of the head, with no tokens yet. */
static nb_step_shape empty_shape(const nb_step_shape *shape) {
    return (nb_step_shape){.selected = shape->selected,
                           .candidates = shape->candidates,
                           .logprobs = shape->logprobs,
                           .draws = shape->draws};
}

nb_status nb_runner_begin(nb_runner *runner, const nb_batch *batch, nb_head head, const nb_draw *draws) {
    runner->head = head;
    runner->shape = (nb_step_shape){.selected = (uint32_t)batch->select_count,
                                    .candidates = batch->top,
                                    .logprobs = batch->logprobs,
                                    .draws = draws != NULL};
    runner->next_draw = draws;
    runner->page_count = 0;
    runner->next_logit = batch->logits;
    runner->next_id = batch->top_ids;
    return nb_device_copy(runner->model->device, runner->selected,
                          nb_host(batch->select, batch->select_count * sizeof *batch->select));
}

static uint64_t logit_width(const nb_runner *runner) {
    return runner->shape.selected ? runner->shape.selected
                                  : nb_head_width(&runner->model->transformer, runner->head);
}

/* How many outputs the head can take at once. */
static uint32_t head_rows(const nb_runner *runner) {
    if (runner->head == NB_HEAD_NONE)
        return runner->batch;
    if (!runner->shape.logprobs)
        return (uint32_t)NB_MIN(runner->logit_capacity / logit_width(runner), runner->batch);
    uint64_t results = (runner->report.bytes - sizeof(nb_step_report)) / sizeof(float);
    return (uint32_t)NB_MIN(runner->logit_capacity / runner->model->transformer.vocabulary,
                            results / runner->shape.selected);
}

static void add_tokens(nb_runner *runner, const nb_sequence *sequence, uint32_t first,
                       uint32_t first_output) {
    nb_step_shape *shape = &runner->shape;
    nb_span span = {0};
    for (int pool = 0; pool < NB_POOLS; pool++) { /* a table starts at page 0, but only held pages are sent */
        uint32_t skipped = sequence->first_page[pool], held = nb_page_count(sequence->cached) - skipped;
        span.page_tables[pool] = (int32_t)runner->page_count - (int32_t)skipped;
        if (runner->caches[pool].bytes) {
            memcpy(runner->pages + runner->page_count, sequence->pages[pool] + skipped,
                   held * sizeof(uint32_t));
            runner->page_count += held;
        }
    }
    for (uint32_t position = first; position < sequence->cached; position++) {
        if (position >= first_output)
            runner->output_rows[shape->outputs++] = shape->tokens;
        if ((position - first) % NB_SPAN_TOKENS == 0) {
            span.first_token = shape->tokens;
            span.tokens = NB_MIN(sequence->cached - position, NB_SPAN_TOKENS);
            span.first_position = position;
            runner->spans[shape->spans++] = span;
            shape->longest_span = NB_MAX(shape->longest_span, span.tokens);
        }
        uint32_t page = position / NB_PAGE_TOKENS;
        runner->tokens[shape->tokens++] =
            (nb_step_token){(uint32_t)sequence->tokens[position],
                            position,
                            {sequence->pages[NB_POOL_FULL][page], sequence->pages[NB_POOL_WINDOW][page]}};
    }
}

nb_status nb_runner_add(nb_runner *runner, nb_pages *pages, nb_sequence *sequence, uint32_t first_output) {
    uint32_t first = sequence->cached;
    uint32_t end = NB_MIN(sequence->length, first + runner->batch - runner->shape.tokens);
    if (end == first)
        return NB_OK;
    nb_page_copy copies[NB_POOLS];
    nb_sequence_extend(pages, sequence, end - first, copies);
    add_tokens(runner, sequence, first, first_output);
    NB_TRY(copy_page(runner, NB_POOL_FULL, copies[NB_POOL_FULL]));
    return copy_page(runner, NB_POOL_WINDOW, copies[NB_POOL_WINDOW]);
}

static nb_status send_table_rows(nb_runner *runner) {
    const nb_layer_table *table = &runner->model->layer_table;
    size_t tokens = table->width ? runner->shape.tokens : 0;
    for (size_t i = 0; i < tokens; i++)
        NB_TRY(nb_layer_table_read(table, runner->tokens[i].id, runner->table_rows + i * table->width));
    return nb_device_copy(runner->model->device, runner->layer_embeddings,
                          nb_host(runner->table_rows, tokens * table->width * sizeof(float)));
}

static nb_status send_draws(nb_runner *runner, uint32_t rows) {
    const nb_draw *draws = runner->next_draw;
    if (!draws)
        return NB_OK;
    runner->next_draw += rows;
    return nb_device_copy(runner->model->device, runner->draws, nb_host(draws, rows * sizeof *draws));
}

static const void *pack(nb_runner *runner, size_t *used, const void *items, size_t bytes) {
    memcpy(runner->packed + *used, items, bytes);
    *used += bytes;
    return (const char *)runner->step_buffer.data + *used - bytes;
}

/* The arrays go end to end, so a small step is a small copy, and their places depend on the shape alone. */
static nb_status run_pass(nb_runner *runner, nb_program *program) {
    nb_step step = {.shape = runner->shape, .selected = runner->selected.data, .host_spans = runner->spans};
    size_t used = 0;
    step.tokens = pack(runner, &used, runner->tokens, step.shape.tokens * sizeof *step.tokens);
    step.spans = pack(runner, &used, runner->spans, step.shape.spans * sizeof *step.spans);
    step.output_rows = pack(runner, &used, runner->output_rows, step.shape.outputs * sizeof(uint32_t));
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

/* Waits for the device, so that progress is real and a failure belongs to this step. */
static nb_status read_report(nb_runner *runner, uint64_t result_bytes) {
    nb_device *device = runner->model->device;
    uint64_t bytes = sizeof(nb_step_report) + result_bytes;
    NB_TRY(nb_device_copy(device, nb_host(runner->host_report, bytes),
                          nb_on_device(runner->report.data, bytes)));
    if (!runner->host_report->overflow)
        return NB_OK;
    runner->host_report->overflow = 0;
    NB_TRY(nb_device_copy(device, runner->report, nb_host(runner->host_report, sizeof(nb_step_report))));
    return NB_FAIL(NB_ERROR_LIMIT,
                   "a key, value or query of the model's attention is outside the range of f16, -65504 to "
                   "65504, which the KV cache holds: the model needs an engine with a cache of f32 or bf16");
}

static nb_status read_results(nb_runner *runner, uint32_t rows) {
    const nb_step_shape *shape = &runner->shape;
    uint64_t values = rows * (shape->candidates ? shape->candidates : logit_width(runner));
    uint64_t bytes = values * sizeof(float);
    if (shape->candidates) {
        NB_TRY(read_report(runner, values * sizeof(nb_candidate)));
        const nb_candidate *candidates = (const nb_candidate *)runner->host_report->results;
        for (uint64_t i = 0; i < values; i++) {
            runner->next_logit[i] = candidates[i].logit;
            *runner->next_id++ = candidates[i].token;
        }
    } else if (shape->logprobs) {
        NB_TRY(read_report(runner, bytes));
        memcpy(runner->next_logit, runner->host_report->results, bytes);
    } else {
        const void *source = runner->head == NB_HEAD_NONE ? runner->states : runner->logits.data;
        NB_TRY(read_report(runner, 0));
        NB_TRY(nb_device_copy(runner->model->device, nb_host(runner->next_logit, bytes),
                              nb_on_device(source, bytes)));
    }
    runner->next_logit += values;
    return NB_OK;
}

/* The head reads the first states, so each turn's are moved there. */
static nb_status run_head_in_turns(nb_runner *runner, uint32_t most_rows) {
    nb_device *device = runner->model->device;
    uint64_t width = runner->model->transformer.width;
    nb_step step = {.shape = empty_shape(&runner->shape), .selected = runner->selected.data};
    for (uint32_t first = 0; first < runner->shape.outputs; first += most_rows) {
        step.shape.tokens = step.shape.outputs = NB_MIN(runner->shape.outputs - first, most_rows);
        uint64_t bytes = first ? step.shape.outputs * width * sizeof(float) : 0;
        NB_TRY(nb_device_copy(device, nb_on_device(runner->states, bytes),
                              nb_on_device(runner->states + first * width, bytes)));
        NB_TRY(send_draws(runner, step.shape.outputs));
        NB_TRY(nb_device_run(device, &runner->head_program, &step));
        NB_TRY(read_results(runner, step.shape.outputs));
    }
    return NB_OK;
}

nb_status nb_runner_step(nb_runner *runner) {
    uint32_t outputs = runner->shape.outputs, most_rows = head_rows(runner);
    bool in_turns = outputs > most_rows;
    NB_TRY(send_table_rows(runner));
    NB_TRY(send_draws(runner, in_turns ? 0 : outputs));
    NB_TRY(run_forward(runner, in_turns || runner->head == NB_HEAD_NONE));
    NB_TRY(in_turns  ? run_head_in_turns(runner, most_rows)
           : outputs ? read_results(runner, outputs)
                     : read_report(runner, 0));
    runner->shape = empty_shape(&runner->shape);
    runner->page_count = 0;
    return NB_OK;
}
