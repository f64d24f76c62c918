#include "engine/session/results.h"

#include "backend/sample.h"
#include "base/error.h"

enum {
    HOST_LOGIT_ROWS = 64,
    MAX_LOGIT_ROWS = 128,
    USUAL_EDITS_PER_ROW = 64, /* as for the repeat penalty */
};

/* What the SAMPLE operation is told, side by side so that one copy sends it. */
typedef struct nb_sample_orders {
    nb_sampling samplings[MAX_LOGIT_ROWS];
    nb_logit_edit edits[];
} nb_sample_orders;

/* What a step has to tell the host, side by side so that one copy brings it. */
typedef struct nb_step_report {
    float log_totals[MAX_LOGIT_ROWS]; /* these two are left out of the copy unless tokens were picked */
    nb_candidate picks[MAX_LOGIT_ROWS];
    _Alignas(8) uint32_t overflow;
    _Alignas(8) char values[]; /* candidates or logprobs */
} nb_step_report;

/* Results with their sizes, and no memory yet. */
static nb_results sizes_of(const nb_model *model, uint32_t batch) {
    uint64_t vocabulary = model->transformer.vocabulary;
    uint64_t rows = NB_MIN(batch, nb_device_is_gpu(model->device) ? MAX_LOGIT_ROWS : HOST_LOGIT_ROWS);
    uint64_t edits = vocabulary + rows * USUAL_EDITS_PER_ROW;
    uint64_t value_bytes =
        NB_MAX(rows * NB_MAX_CANDIDATES * sizeof(nb_candidate), vocabulary * sizeof(float));
    return (nb_results){.model = model,
                        .logit_rows = (uint32_t)rows,
                        .edit_capacity = edits,
                        .logits.bytes = rows * NB_MAX(vocabulary, 2) * sizeof(float),
                        .selected.bytes = vocabulary * sizeof(uint32_t),
                        .orders.bytes = sizeof(nb_sample_orders) + edits * sizeof(nb_logit_edit),
                        .masks.bytes = rows * nb_mask_words((uint32_t)vocabulary) * sizeof(uint32_t),
                        .report.bytes = sizeof(nb_step_report) + value_bytes};
}

uint64_t nb_results_bytes(const nb_model *model, uint32_t batch) {
    nb_results sizes = sizes_of(model, batch);
    return sizes.logits.bytes + sizes.selected.bytes + sizes.orders.bytes + sizes.masks.bytes +
           sizes.report.bytes;
}

nb_status nb_results_create(nb_results *results, nb_arena *arena, const nb_model *model, uint32_t batch,
                            nb_activations *activations) {
    *results = sizes_of(model, batch);
    nb_memory *owned[] = {&results->logits, &results->selected, &results->orders, &results->masks,
                          &results->report};
    for (size_t i = 0; i < NB_COUNT(owned); i++)
        NB_TRY(nb_device_allocate(model->device, owned[i]->bytes, owned[i]));

    nb_sample_orders *orders = results->orders.data;
    nb_step_report *report = results->report.data;
    activations->logits = results->logits.data;
    activations->candidates = (nb_candidate *)report->values;
    activations->logprobs = (float *)report->values;
    activations->overflow = &report->overflow;
    activations->sample = (nb_sample_op){.samplings = orders->samplings,
                                         .edits = orders->edits,
                                         .picks = report->picks,
                                         .log_totals = report->log_totals,
                                         .masks = results->masks.data};

    results->host_orders = nb_arena_array(arena, results->orders.bytes, 1);
    results->host_report = nb_arena_array(arena, results->report.bytes, 1);
    results->host_masks = nb_arena_array(arena, results->masks.bytes, 1);
    return results->host_orders && results->host_masks && results->host_report ? NB_OK : NB_ERROR_MEMORY;
}

void nb_results_free(nb_results *results) {
    nb_memory owned[] = {results->logits, results->selected, results->orders, results->masks,
                         results->report};
    for (size_t i = 0; results->model && i < NB_COUNT(owned); i++)
        nb_device_deallocate(results->model->device, owned[i]);
}

/* ---- Before a turn ---- */

/* A row has no more edits than there are tokens, so the first always fits. */
static void plan_samples(const nb_results *results, nb_turn *turn) {
    uint32_t max_rows = NB_MIN(turn->readout->rows - turn->first, results->logit_rows);
    uint64_t edits = 0;
    for (; turn->rows < max_rows; turn->rows++) {
        const nb_sample_request *request = &turn->readout->requests[turn->first + turn->rows];
        edits += request->sampling.edit_count;
        if (edits > results->edit_capacity)
            break;
        nb_sampling sampling = request->sampling;
        sampling.mask = request->mask ? ++turn->masks : 0;
        nb_shape_add_sampling(&turn->shape, &sampling);
        turn->shape.candidates = NB_MAX(turn->shape.candidates, request->top);
    }
}

static uint64_t max_value_rows(const nb_results *results, const nb_readout *readout) {
    const nb_transformer *model = &results->model->transformer;
    if (readout->logprobs) {
        uint64_t reported = (results->report.bytes - sizeof(nb_step_report)) / sizeof(float);
        return NB_MIN(results->logit_rows, reported / readout->select_count);
    }
    if (readout->top)
        return results->logit_rows;
    return results->logits.bytes / sizeof(float) / nb_readout_width(model, readout);
}

nb_turn nb_results_plan_turn(const nb_results *results, const nb_readout *readout, uint32_t first) {
    nb_turn turn = {.readout = readout, .first = first};
    if (readout->requests) {
        plan_samples(results, &turn);
        return turn;
    }
    turn.rows = (uint32_t)NB_MIN(readout->rows - first, max_value_rows(results, readout));
    turn.shape = (nb_step_shape){
        .selected = readout->select_count, .candidates = readout->top, .logprobs = readout->logprobs};
    return turn;
}

static nb_status send_samplings(nb_results *results, const nb_turn *turn) {
    nb_sample_orders *orders = results->host_orders;
    size_t words = nb_mask_words(results->model->transformer.vocabulary);
    uint32_t edits = 0, masks = 0;
    for (uint32_t row = 0; row < turn->rows; row++) {
        const nb_sample_request *request = &turn->readout->requests[turn->first + row];
        orders->samplings[row] = request->sampling;
        orders->samplings[row].first_edit = edits;
        for (uint32_t i = 0; i < request->sampling.edit_count; i++)
            orders->edits[edits++] = request->edits[i];
        if (request->mask) {
            memcpy(results->host_masks + masks * words, request->mask, words * sizeof(uint32_t));
            orders->samplings[row].mask = ++masks;
        }
    }
    NB_TRY(nb_device_copy(results->model->device, results->masks,
                          nb_host(results->host_masks, masks * words * sizeof(uint32_t))));
    uint64_t bytes = sizeof *orders + edits * sizeof *orders->edits;
    return nb_device_copy(results->model->device, results->orders, nb_host(orders, bytes));
}

nb_status nb_results_prepare(nb_results *results, const nb_turn *turn) {
    const nb_readout *readout = turn->readout;
    if (turn->shape.draws)
        return send_samplings(results, turn);
    uint64_t bytes = turn->first == 0 ? readout->select_count * sizeof *readout->select : 0;
    return nb_device_copy(results->model->device, results->selected, nb_host(readout->select, bytes));
}

/* ---- After a turn ---- */

static nb_status read_report(nb_results *results, bool with_picks, uint64_t value_bytes) {
    nb_device *device = results->model->device;
    nb_step_report *report = results->host_report, *on_device = results->report.data;
    size_t start = with_picks ? 0 : offsetof(nb_step_report, overflow);
    uint64_t bytes = sizeof *report + value_bytes - start;
    NB_TRY(nb_device_copy(device, nb_host((char *)report + start, bytes),
                          nb_on_device((char *)on_device + start, bytes)));
    if (!report->overflow && !results->host_overflow)
        return NB_OK;
    report->overflow = results->host_overflow = 0;
    NB_TRY(nb_device_copy(device, nb_on_device(&on_device->overflow, sizeof report->overflow),
                          nb_host(&report->overflow, sizeof report->overflow)));
    return NB_FAIL(NB_ERROR_LIMIT,
                   "a key, value or query of the model's attention is outside the range of f16, -65504 to "
                   "65504, which the KV cache holds: the model needs an engine with a cache of f32 or bf16");
}

nb_status nb_results_wait(nb_results *results) {
    return read_report(results, false, 0);
}

static nb_status read_samples(nb_results *results, const nb_turn *turn) {
    const nb_step_report *report = results->host_report;
    size_t top_bytes = turn->shape.candidates * sizeof(nb_candidate);
    NB_TRY(read_report(results, true, turn->rows * top_bytes));
    for (uint32_t row = 0; row < turn->rows; row++) {
        nb_sample *sample = &turn->readout->samples[turn->first + row];
        sample->pick = report->picks[row];
        sample->log_total = report->log_totals[row];
        memcpy(sample->top, report->values + row * top_bytes, top_bytes);
    }
    return NB_OK;
}

nb_status nb_results_read(nb_results *results, const nb_turn *turn) {
    const nb_readout *readout = turn->readout;
    if (readout->requests)
        return read_samples(results, turn);
    size_t width = nb_readout_width(&results->model->transformer, readout);
    size_t start = turn->first * width, count = turn->rows * width;
    size_t bytes = count * sizeof(float);
    if (readout->top) {
        NB_TRY(read_report(results, false, count * sizeof(nb_candidate)));
        const nb_candidate *candidates = (const nb_candidate *)results->host_report->values;
        for (size_t i = 0; i < count; i++) {
            readout->values[start + i] = candidates[i].logit;
            readout->top_ids[start + i] = candidates[i].token;
        }
        return NB_OK;
    }
    if (readout->logprobs) {
        NB_TRY(read_report(results, false, bytes));
        memcpy(readout->values + start, results->host_report->values, bytes);
        return NB_OK;
    }
    NB_TRY(nb_results_wait(results));
    return nb_device_copy(results->model->device, nb_host(readout->values + start, bytes),
                          nb_on_device(results->logits.data, bytes));
}

nb_status nb_check_logits(const float *logits, size_t count) {
    if (nb_any_outranks(logits, count, FLT_MAX))
        return NB_FAIL(NB_ERROR_FORMAT,
                       "the model gave a logit that is not finite; are its weights damaged?");
    return NB_OK;
}
