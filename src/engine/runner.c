#include "engine/runner.h"

#include "base/error.h"

/* A step ends early rather than hold the whole vocabulary's logits for more rows than this. */
enum { FULL_LOGIT_ROWS = 64 };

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
    return NB_OK;
}

nb_status nb_runner_create(nb_runner *runner, nb_arena *arena, const nb_model *model,
                           const nb_session_options *settings, const nb_pages *pages) {
    const nb_transformer *transformer = &model->transformer;
    nb_device *device = model->device;
    *runner = (nb_runner){.model = model, .batch = settings->batch};
    runner->logit_capacity =
        (uint64_t)NB_MIN(runner->batch, FULL_LOGIT_ROWS) * NB_MAX(transformer->vocabulary, 2);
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
    NB_TRY(nb_device_allocate(device, runner->logit_capacity * sizeof(float), &runner->logits));
    NB_TRY(nb_device_allocate(device, transformer->vocabulary * sizeof(uint32_t), &runner->selected));
    size_t candidates = (size_t)FULL_LOGIT_ROWS * NB_MAX_CANDIDATES;
    NB_TRY(nb_device_allocate(device, candidates * sizeof(nb_candidate), &runner->candidates));
    runner->host_candidates = nb_arena_array(arena, candidates, sizeof(nb_candidate));
    nb_place_activations(transformer, runner->batch, runner->activations.data, &activations);
    activations.logits = runner->logits.data;
    activations.candidates = runner->candidates.data;
    uint64_t table_values = (uint64_t)runner->batch * model->layer_table.width;
    runner->layer_embeddings = nb_on_device(activations.layer_embeddings, table_values * sizeof(float));
    runner->table_rows = nb_arena_array(arena, table_values, sizeof(float));

    nb_op *ops = nb_arena_array(arena, nb_most_forward_ops(transformer), sizeof *ops);
    if (!ops || !runner->table_rows || !runner->host_candidates)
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
    nb_memory owned[] = {runner->caches[NB_POOL_FULL],
                         runner->caches[NB_POOL_WINDOW],
                         runner->activations,
                         runner->logits,
                         runner->candidates,
                         runner->workspace,
                         runner->selected,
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

static void start_step(nb_runner *runner, uint32_t selected, uint32_t candidates) {
    runner->shape = (nb_step_shape){.selected = selected, .candidates = candidates};
    runner->page_count = 0;
}

nb_status nb_runner_begin(nb_runner *runner, const nb_batch *batch, nb_head head) {
    runner->head = head;
    start_step(runner, (uint32_t)batch->select_count, batch->top);
    runner->next_logit = batch->logits;
    runner->next_id = batch->top_ids;
    return nb_device_copy(runner->model->device, runner->selected,
                          nb_host(batch->select, batch->select_count * sizeof *batch->select));
}

static uint64_t logit_width(const nb_runner *runner) {
    return runner->shape.selected ? runner->shape.selected
                                  : nb_head_width(&runner->model->transformer, runner->head);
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
    const nb_step_shape *shape = &runner->shape;
    uint32_t first = sequence->cached;
    uint64_t rows =
        runner->head == NB_HEAD_NONE ? runner->batch : runner->logit_capacity / logit_width(runner);
    uint64_t end = NB_MAX(first, first_output) + rows - shape->outputs;
    end = NB_MIN(end, NB_MIN(sequence->length, first + runner->batch - shape->tokens));
    if (end == first)
        return NB_OK;
    nb_page_copy copies[NB_POOLS];
    nb_sequence_extend(pages, sequence, (uint32_t)end - first, copies);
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

static nb_status read_candidates(nb_runner *runner, uint64_t count) {
    uint64_t bytes = count * sizeof(nb_candidate);
    NB_TRY(nb_device_copy(runner->model->device, nb_host(runner->host_candidates, bytes),
                          nb_on_device(runner->candidates.data, bytes)));
    for (uint64_t i = 0; i < count; i++) {
        *runner->next_logit++ = runner->host_candidates[i].logit;
        *runner->next_id++ = runner->host_candidates[i].token;
    }
    return NB_OK;
}

static const void *pack(nb_runner *runner, size_t *used, const void *items, size_t bytes) {
    memcpy(runner->packed + *used, items, bytes);
    *used += bytes;
    return (const char *)runner->step_buffer.data + *used - bytes;
}

/* The arrays go end to end, so a small step is a small copy, and their places depend on the shape alone. */
static nb_status run_pass(nb_runner *runner, nb_pass pass) {
    nb_step step = {.shape = runner->shape, .selected = runner->selected.data};
    size_t used = 0;
    step.tokens = pack(runner, &used, runner->tokens, step.shape.tokens * sizeof *step.tokens);
    step.spans = pack(runner, &used, runner->spans, step.shape.spans * sizeof *step.spans);
    step.output_rows = pack(runner, &used, runner->output_rows, step.shape.outputs * sizeof(uint32_t));
    step.pages = pack(runner, &used, runner->pages, runner->page_count * sizeof(uint32_t));
    NB_TRY(nb_device_copy(runner->model->device, runner->step_buffer, nb_host(runner->packed, used)));
    return nb_device_run(runner->model->device, &runner->programs[runner->head == NB_HEAD_NONE][pass], &step);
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

static nb_status run_forward(nb_runner *runner) {
    if (!runner->programs[0][NB_FIRST_PART].count || runner->shape.outputs == runner->shape.tokens)
        return run_pass(runner, NB_WHOLE_PASS);
    NB_TRY(run_pass(runner, NB_FIRST_PART));
    keep_outputs(runner);
    return runner->shape.tokens ? run_pass(runner, NB_SECOND_PART) : NB_OK;
}

nb_status nb_runner_step(nb_runner *runner) {
    nb_device *device = runner->model->device;
    NB_TRY(send_table_rows(runner));
    NB_TRY(run_forward(runner));
    nb_step_shape ran = runner->shape;
    start_step(runner, ran.selected, ran.candidates);
    if (!ran.outputs)
        return nb_device_wait(device); /* so that progress is real and a failure belongs to this step */
    if (ran.candidates)
        return read_candidates(runner, (uint64_t)ran.outputs * ran.candidates);
    uint64_t values = ran.outputs * logit_width(runner), bytes = values * sizeof(float);
    NB_TRY(nb_device_copy(
        device, nb_host(runner->next_logit, bytes),
        nb_on_device(runner->head == NB_HEAD_NONE ? runner->states : runner->logits.data, bytes)));
    runner->next_logit += values;
    return NB_OK;
}
