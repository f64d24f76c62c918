#include "engine/runner.h"

#include "base/error.h"

/* A step ends early rather than hold the whole vocabulary's logits for more rows than this. */
enum { FULL_LOGIT_ROWS = 64 };

static nb_status create_step_buffer(nb_runner *runner, nb_arena *arena, const nb_session_options *settings) {
    uint64_t batch = runner->batch;
    uint64_t spans = batch * sizeof(nb_step_token), output_rows = spans + batch * sizeof(nb_span);
    uint64_t pages = output_rows + batch * sizeof(uint32_t);
    uint64_t bytes =
        pages + NB_MIN(batch, settings->sequences) * nb_page_count(settings->context) * sizeof(uint32_t);
    char *host = nb_arena_array(arena, bytes, 1);
    if (!host)
        return NB_ERROR_MEMORY;
    runner->tokens = (nb_step_token *)host;
    runner->spans = (nb_span *)(host + spans);
    runner->output_rows = (uint32_t *)(host + output_rows);
    runner->pages = (uint32_t *)(host + pages);

    NB_TRY(nb_device_allocate(runner->model->device, bytes, &runner->step_buffer));
    const char *device = runner->step_buffer.data;
    runner->step = (nb_step){.tokens = (const nb_step_token *)device,
                             .spans = (const nb_span *)(device + spans),
                             .output_rows = (const uint32_t *)(device + output_rows),
                             .pages = (const uint32_t *)(device + pages),
                             .selected = runner->selected.data};
    return NB_OK;
}

nb_status nb_runner_create(nb_runner *runner, nb_arena *arena, const nb_model *model,
                           const nb_session_options *settings, uint32_t pages) {
    const nb_transformer *transformer = &model->transformer;
    nb_device *device = model->device;
    *runner = (nb_runner){.model = model, .batch = settings->batch};
    runner->logit_capacity = (uint64_t)NB_MIN(runner->batch, FULL_LOGIT_ROWS) * transformer->vocabulary;
    nb_status status =
        nb_device_allocate(device, nb_size_mul(pages, nb_kv_page_bytes(transformer)), &runner->cache);
    if (status != NB_OK) {
        nb_prefix_error("a KV cache of %llu tokens", (unsigned long long)settings->cache_tokens);
        return status;
    }
    nb_activations activations;
    NB_TRY(nb_device_allocate(device, nb_place_activations(transformer, runner->batch, NULL, &activations),
                              &runner->activations));
    NB_TRY(nb_device_allocate(device, runner->logit_capacity * sizeof(float), &runner->logits));
    NB_TRY(nb_device_allocate(device, transformer->vocabulary * sizeof(uint32_t), &runner->selected));
    nb_place_activations(transformer, runner->batch, runner->activations.data, &activations);
    activations.logits = runner->logits.data;
    activations.cache = runner->cache.data;

    nb_op *ops = nb_arena_array(arena, nb_most_forward_ops(transformer), sizeof *ops);
    if (!ops)
        return NB_ERROR_MEMORY;
    runner->program = (nb_program){
        .ops = ops, .count = nb_write_forward_ops(transformer, &activations, ops), .repeats = true};
    NB_TRY(nb_device_allocate(device, nb_program_workspace_bytes(device, &runner->program, runner->batch),
                              &runner->workspace));
    runner->program.workspace = runner->workspace.data;
    return create_step_buffer(runner, arena, settings);
}

void nb_runner_free(nb_runner *runner) {
    if (!runner->model)
        return;
    nb_device_forget(runner->model->device, &runner->program);
    nb_memory owned[] = {runner->cache,     runner->activations, runner->logits,
                         runner->workspace, runner->selected,    runner->step_buffer};
    for (size_t i = 0; i < NB_COUNT(owned); i++)
        nb_device_free(runner->model->device, owned[i]);
}

nb_status nb_runner_copy_page(nb_runner *runner, nb_page_copy copy) {
    if (copy.from == copy.to)
        return NB_OK;
    uint64_t bytes = nb_kv_page_bytes(&runner->model->transformer);
    const char *cache = runner->cache.data;
    return nb_device_copy(runner->model->device, nb_on_device(cache + copy.to * bytes, bytes),
                          nb_on_device(cache + copy.from * bytes, bytes));
}

static void start_step(nb_runner *runner, uint32_t selected) {
    runner->step.shape = (nb_step_shape){.selected = selected};
    runner->page_count = 0;
}

nb_status nb_runner_select(nb_runner *runner, const int32_t *ids, size_t count) {
    start_step(runner, (uint32_t)count);
    return nb_device_copy(runner->model->device, runner->selected, nb_host(ids, count * sizeof *ids));
}

static uint64_t logit_width(const nb_runner *runner) {
    return runner->step.shape.selected ? runner->step.shape.selected : runner->model->transformer.vocabulary;
}

uint32_t nb_runner_add(nb_runner *runner, const nb_sequence *sequence, uint32_t first,
                       uint32_t first_output) {
    nb_step_shape *shape = &runner->step.shape;
    uint64_t most_outputs = runner->logit_capacity / logit_width(runner);
    uint32_t position = first;
    for (; position < sequence->length && shape->tokens < runner->batch; position++) {
        if (position >= first_output) {
            if (shape->outputs == most_outputs)
                break;
            runner->output_rows[shape->outputs++] = shape->tokens;
        }
        if ((position - first) % NB_SPAN_TOKENS == 0)
            runner->spans[shape->spans++] =
                (nb_span){shape->tokens, 0, position, (uint32_t)runner->page_count};
        uint32_t span_tokens = ++runner->spans[shape->spans - 1].tokens;
        shape->longest_span = NB_MAX(shape->longest_span, span_tokens);
        runner->tokens[shape->tokens++] = (nb_step_token){(uint32_t)sequence->tokens[position], position,
                                                          sequence->pages[position / NB_PAGE_TOKENS]};
    }
    if (position > first) {
        memcpy(runner->pages + runner->page_count, sequence->pages,
               nb_page_count(position) * sizeof(uint32_t));
        runner->page_count += nb_page_count(position);
    }
    return position - first;
}

nb_status nb_runner_step(nb_runner *runner, float **logits) {
    nb_device *device = runner->model->device;
    uint64_t used = (uint64_t)((char *)(runner->pages + runner->page_count) - (char *)runner->tokens);
    NB_TRY(nb_device_copy(device, runner->step_buffer, nb_host(runner->tokens, used)));
    NB_TRY(nb_device_run(device, &runner->program, &runner->step));
    uint64_t values = runner->step.shape.outputs * logit_width(runner), bytes = values * sizeof(float);
    start_step(runner, runner->step.shape.selected);
    if (!values)
        return nb_device_wait(device); /* so that progress is real and a failure belongs to this step */
    NB_TRY(nb_device_copy(device, nb_host(*logits, bytes), nb_on_device(runner->logits.data, bytes)));
    *logits += values;
    return NB_OK;
}
