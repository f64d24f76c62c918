#include "model/quantize/quantize.h"

#include "base/error.h"
#include "base/progress.h"
#include "format/computed.h"
#include "format/gguf.h"
#include "format/gguf_writer.h"
#include "quant/quantize.h"

#include <math.h>

enum { SLICE_VALUES = 2 << 20, MAX_SLICE_ROWS = 1 << 14 };

typedef struct writer {
    nb_store *source;
    nb_progress progress;
    const nb_draft *draft;
    nb_reader reader; /* whose pool quantizes too */
    nb_arena arena;
    nb_tensor_plan *plans;
    nb_gguf_entry *entries;
    nb_buffer bytes;  /* of a slice */
    nb_buffer floats; /* a survey, and its outcome */
    uint32_t width;   /* of the residual stream; 0 if nothing was seen to write to it */
    float *stream_importance;
    nb_squares *row_squares; /* NULL unless the error is wanted */
    nb_squares squares;
    uint64_t done; /* weights */
    uint64_t total;
} writer;

/* A slice stays inside one expert. */
static nb_status read_slice(writer *out, const nb_tensor *tensor, uint64_t first, nb_rows *slice) {
    const nb_rows *rows = &tensor->rows;
    uint64_t max_rows = NB_MIN(nb_ceil_div(SLICE_VALUES, rows->columns), MAX_SLICE_ROWS);
    uint64_t count = NB_MIN(max_rows, rows->rows - first % rows->rows);
    nb_status status = nb_tensor_read(tensor, first, count, &out->reader, slice);
    if (status != NB_OK)
        nb_prefix_error("tensor %s", tensor->name);
    return status;
}

/* Where each expert has runs of its own, releasing them all after each would take quadratic time. */
static nb_status end_slice(const writer *out, const nb_tensor *tensor, uint64_t first) {
    uint64_t runs = nb_tensor_run_count(tensor);
    uint64_t experts = tensor->rows.experts;
    uint64_t expert = first / tensor->rows.rows;
    bool by_expert = (tensor->rows.expert_data || tensor->recipe) && runs >= experts && expert + 1 < experts;
    uint64_t end = by_expert ? (expert + 1) * runs / experts : runs;
    for (uint64_t i = by_expert ? expert * runs / experts : 0; i < end; i++) {
        nb_mapping run = nb_tensor_run(tensor, (uint32_t)i);
        nb_store_release_bytes(out->source, run.data, run.bytes);
    }
    /* So as to stop soon. All the files are checked at the end. */
    NB_TRY(nb_mapping_check(nb_tensor_run(tensor, 0).data));
    return nb_report(out->progress, "quantizing", out->done, out->total);
}

static nb_status zeroed_floats(writer *out, size_t count, float **floats) {
    NB_TRY(nb_buffer_reserve(&out->floats, count * sizeof **floats));
    *floats = memset(out->floats.data, 0, count * sizeof **floats);
    return NB_OK;
}

static nb_status survey_matrix(writer *out, const nb_tensor *tensor, uint64_t first, nb_survey survey) {
    for (uint64_t end = first + tensor->rows.rows; first < end;) {
        nb_rows rows;
        NB_TRY(read_slice(out, tensor, first, &rows));
        nb_survey_slice(out->reader.pool, (nb_slice){&rows, 0, rows.rows}, survey);
        NB_TRY(end_slice(out, tensor, first));
        first += rows.rows;
        if (!survey.peaks) /* then it has a sum for each row */
            survey.squares += rows.rows;
    }
    return NB_OK;
}

static bool is_searched(nb_type type) {
    return !nb_is_float(type) && type != NB_Q8_0 && type != NB_MXFP4;
}

/* Experts are left out: they would be most of the model, read twice. */
static nb_status survey_stream(writer *out) {
    float *loudness = NULL;
    for (size_t i = 0; i < nb_store_count(out->source); i++) {
        const nb_tensor *tensor = nb_store_at(out->source, i);
        if (out->plans[i].use != NB_STREAM_WRITES || !is_searched(out->plans[i].type) || tensor->rank != 2 ||
            (loudness && tensor->rows.rows != out->width))
            continue;
        out->width = tensor->rows.rows;
        if (!loudness)
            loudness = nb_arena_array(&out->arena, out->width, 2 * sizeof *loudness);
        float *squares;
        NB_TRY(loudness ? zeroed_floats(out, out->width, &squares) : NB_ERROR_MEMORY);
        NB_TRY(survey_matrix(out, tensor, 0, (nb_survey){squares, NULL}));
        out->stream_importance = loudness + out->width;
        nb_note_loudness(squares, out->width, out->stream_importance, loudness);
    }
    if (loudness)
        nb_importance_from_loudness(loudness, out->width, out->stream_importance);
    return NB_OK;
}

/* For the matrix, or the expert, that starts at row `first`. */
static nb_status find_importance(writer *out, const nb_tensor *tensor, nb_tensor_plan plan, uint64_t first,
                                 const float **importance) {
    size_t columns = tensor->rows.columns;
    *importance = plan.use == NB_STREAM_READS && columns == out->width ? out->stream_importance : NULL;
    if (plan.use != NB_STREAM_WRITES || !is_searched(plan.type))
        return NB_OK;
    float *floats;
    NB_TRY(zeroed_floats(out, 3 * columns, &floats));
    nb_survey survey = {floats + columns, floats + 2 * columns};
    NB_TRY(survey_matrix(out, tensor, first, survey));
    nb_importance_from_peaks(survey, tensor->rows.columns, floats);
    *importance = floats;
    return NB_OK;
}

/* Parts Q4_0 rows into two's complement nibbles and their scales. `room` takes as many bytes as the rows. */
static nb_status put_table_slice(const writer *out, uint64_t first, size_t count,
                                 const nb_gguf_entry *entries, const nb_block_q4_0 *blocks, uint8_t *room) {
    size_t row_bytes = entries[0].shape[0];
    size_t groups = entries[1].shape[0];
    nb_half_bytes *scales = (nb_half_bytes *)(room + count * row_bytes);
    uint8_t *nibbles = room;
    for (size_t block = 0; block < count * groups; block++) {
        uint8_t codes[NB_GROUP];
        nb_split_nibbles(blocks[block].codes, codes);
        for (size_t j = 0; j < NB_MIN(16, row_bytes - block % groups * 16); j++)
            *nibbles++ = (uint8_t)((codes[2 * j] | codes[2 * j + 1] << 4) ^ 0x88);
        memcpy(scales[block], blocks[block].scale, sizeof *scales);
    }
    NB_TRY(nb_draft_write(out->draft, entries[0].offset + first * row_bytes, room, count * row_bytes));
    return nb_draft_write(out->draft, entries[1].offset + first * groups * sizeof *scales, scales,
                          count * groups * sizeof *scales);
}

static nb_status put_tensor(writer *out, const nb_tensor *tensor, nb_tensor_plan plan,
                            const nb_gguf_entry *entry) {
    uint64_t row_bytes = nb_trimmed_row_bytes(plan.type, tensor->rows.columns);
    const float *importance = NULL;
    for (uint64_t first = 0; first < nb_tensor_row_count(tensor);) {
        if (first % tensor->rows.rows == 0)
            NB_TRY(find_importance(out, tensor, plan, first, &importance));
        nb_rows rows;
        NB_TRY(read_slice(out, tensor, first, &rows));
        nb_slice slice = {&rows, 0, rows.rows};
        size_t bytes = slice.count * row_bytes;
        NB_TRY(nb_buffer_reserve(&out->bytes, plan.int4_table ? 2 * bytes : bytes));
        uint8_t *data = (uint8_t *)out->bytes.data;
        nb_status status =
            nb_quantize_rows(out->reader.pool, slice, plan.type, importance, data, out->row_squares);
        if (status != NB_OK) {
            nb_prefix_error("cannot quantize tensor %s", tensor->name);
            return status;
        }
        NB_TRY(plan.int4_table
                   ? put_table_slice(out, first, slice.count, entry, (nb_block_q4_0 *)data, data + bytes)
                   : nb_draft_write(out->draft, entry->offset + first * row_bytes, data, bytes));
        /* Norms are near 1 and never change: counting them would only flatter the error. */
        for (size_t i = 0; out->row_squares && plan.type != NB_F32 && i < slice.count; i++) {
            out->squares.error += out->row_squares[i].error;
            out->squares.weights += out->row_squares[i].weights;
        }
        out->done += slice.count * tensor->rows.columns;
        NB_TRY(end_slice(out, tensor, first));
        first += slice.count;
    }
    return NB_OK;
}

static nb_status put_header(writer *out, nb_quantize_result *result) {
    size_t count = 0;
    for (size_t i = 0; i < nb_store_count(out->source); i++) {
        const nb_tensor *tensor = nb_store_at(out->source, i);
        nb_gguf_entry *entry = &out->entries[count++];
        *entry = (nb_gguf_entry){.name = tensor->name, .type = out->plans[i].type, .rank = tensor->rank};
        memcpy(entry->shape, tensor->shape, sizeof entry->shape);
        out->total += tensor->rows.columns * nb_tensor_row_count(tensor);
        if (!out->plans[i].int4_table)
            continue;
        nb_gguf_entry *scales = &out->entries[count++];
        *scales = *entry;
        scales->name = "per_layer_token_embd.scales";
        scales->type = NB_F16;
        scales->shape[0] = nb_ceil_div(tensor->shape[0], NB_GROUP);
        entry->type = (nb_type)NB_GGUF_I8;
        entry->shape[0] = nb_ceil_div(tensor->shape[0], 2);
    }
    NB_TRY(nb_gguf_header(&out->source->metadata, out->entries, count, &out->bytes, &result->file_bytes));
    for (size_t i = 0; i < count; i++)
        result->weight_bytes += out->entries[i].bytes;
    NB_TRY(nb_draft_reserve(out->draft, result->file_bytes));
    NB_TRY(nb_draft_write(out->draft, 0, out->bytes.data, out->bytes.length));
    nb_buffer_free(&out->bytes);
    return NB_OK;
}

/* A file has no place for an order of inputs. */
static nb_status undo_input_orders(nb_store *source) {
    for (size_t i = 0; i < nb_store_count(source); i++) {
        const nb_tensor *tensor = nb_store_at(source, i);
        if (tensor->input_order)
            NB_TRY(nb_tensor_expand(nb_store_change(source, tensor), NB_F32, &source->metadata.arena));
    }
    return NB_OK;
}

static nb_status put_model(writer *out, nb_mix mix, bool measured, nb_quantize_result *result) {
    size_t count = nb_store_count(out->source);
    out->plans = nb_arena_array(&out->arena, count, sizeof *out->plans);
    out->entries = nb_arena_array(&out->arena, 2 * count, sizeof *out->entries);
    if (measured)
        out->row_squares = nb_arena_array(&out->arena, MAX_SLICE_ROWS, sizeof *out->row_squares);
    if (!out->plans || !out->entries || (measured && !out->row_squares))
        return NB_ERROR_MEMORY;
    NB_TRY(undo_input_orders(out->source));
    NB_TRY(nb_mix_plan(mix, out->source, out->plans));
    NB_TRY(put_header(out, result));
    NB_TRY(nb_report(out->progress, "quantizing", 0, out->total));
    NB_TRY(survey_stream(out));
    const nb_gguf_entry *entry = out->entries;
    for (size_t i = 0; i < count; i++) {
        NB_TRY(put_tensor(out, nb_store_at(out->source, i), out->plans[i], entry));
        entry += out->plans[i].int4_table ? 2 : 1;
    }
    result->parameters = out->total;
    result->relative_error = out->squares.weights > 0 ? sqrt(out->squares.error / out->squares.weights) : 0;
    return NB_OK;
}

nb_status nb_write_quantized(nb_store *source, nb_mix mix, uint32_t threads, nb_progress progress,
                             const nb_draft *draft, nb_quantize_result *result) {
    writer out = {.source = source, .progress = progress, .draft = draft};
    NB_TRY(nb_pool_create(threads, &out.reader.pool));
    nb_status status = put_model(&out, mix, result != NULL, result ? result : &(nb_quantize_result){0});
    nb_pool_free(out.reader.pool);
    nb_buffer_free(&out.reader.room);
    nb_buffer_free(&out.bytes);
    nb_buffer_free(&out.floats);
    nb_arena_free(&out.arena);
    return nb_store_check(source, status);
}
