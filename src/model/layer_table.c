#include "model/layer_table.h"

#include "format/computed.h"

enum { INT4_SCALE_BLOCK = 32 };
/* A row is read onto the stack in pieces of whole blocks. One piece holds a published model's row. */
enum { PIECE_VALUES = 12288 };

static bool has_shape(const nb_tensor *tensor, uint64_t rows, uint64_t columns) {
    return tensor->shape[0] == columns && nb_tensor_row_count(tensor) == rows;
}

static bool has_int4_types(const nb_tensor *values, const nb_tensor *scales) {
    return strcmp(values->type_name, "I8") == 0 && strcmp(scales->type_name, "F16") == 0;
}

nb_status nb_layer_table_open(nb_loader *loader, const nb_transformer *model, nb_layer_table *table) {
    NB_TRY(loader->status);
    uint32_t width = model->layer_embedding_projection.weight.rows;
    if (!width)
        return NB_OK;
    const char *name = "per_layer_token_embd.weight";
    const nb_tensor *values = nb_store_find(loader->store, name);
    const nb_tensor *scales = nb_store_find(loader->store, "per_layer_token_embd.scales");
    if (!values)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is missing", name);
    if (scales ? !has_int4_types(values, scales) : !values->supported)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s has type %s, which is not supported", name,
                       values->type_name);
    uint32_t stored_width = scales ? (width + 1) / 2 : width;
    bool scales_fit = !scales || has_shape(scales, model->vocabulary, nb_ceil_div(width, INT4_SCALE_BLOCK));
    if (!has_shape(values, model->vocabulary, stored_width) || !scales_fit)
        return NB_FAIL(NB_ERROR_FORMAT,
                       "tensor %s does not hold %u x %u values, as the model's settings need", name,
                       model->vocabulary, width);
    nb_leave_tensor(loader, values);
    nb_leave_tensor(loader, scales);
    *table = (nb_layer_table){
        .width = width, .bytes = values->bytes + (scales ? scales->bytes : 0), .tensor = values};
    if (!scales)
        return NB_OK;
    table->int4 = (nb_int4_table){.size = sizeof table->int4,
                                  .rows = model->vocabulary,
                                  .width = width,
                                  .data = nb_host(values->data, values->bytes),
                                  .scales = nb_host(scales->data, scales->bytes),
                                  .scale_type = NB_F16,
                                  .scale_block = INT4_SCALE_BLOCK};
    return nb_device_open("cpu", 1, &table->host);
}

void nb_layer_table_close(nb_layer_table *table) {
    nb_device_close(table->host);
}

static nb_status read_stored(const nb_layer_table *table, uint32_t id, uint32_t first, uint32_t count,
                             float *values) {
    uint8_t bytes[PIECE_VALUES * sizeof(float)];
    nb_type type = table->tensor->rows.type;
    const uint8_t *stored = nb_row_data(&table->tensor->rows, id) + nb_row_bytes(type, first);
    NB_TRY(nb_mapping_copy(bytes, stored, nb_trimmed_row_bytes(type, count)));
    nb_rows piece = nb_plain_rows(type, 1, count, bytes, sizeof bytes);
    nb_decode_row(&piece, 0, values);
    return NB_OK;
}

static nb_status read_int4(const nb_layer_table *table, uint64_t id, uint32_t first, uint32_t count,
                           float *values) {
    uint8_t codes[PIECE_VALUES / 2];
    uint16_t scales[PIECE_VALUES / INT4_SCALE_BLOCK];
    uint64_t first_code = id * nb_ceil_div(table->width, 2) + first / 2;
    uint64_t first_scale = id * nb_ceil_div(table->width, INT4_SCALE_BLOCK) + first / INT4_SCALE_BLOCK;
    nb_int4_table piece = table->int4;
    piece.rows = 1;
    piece.width = count;
    piece.data = nb_host(codes, nb_ceil_div(count, 2));
    piece.scales = nb_host(scales, nb_ceil_div(count, INT4_SCALE_BLOCK) * sizeof *scales);
    NB_TRY(nb_mapping_copy(codes, (const uint8_t *)table->int4.data.data + first_code, piece.data.bytes));
    NB_TRY(nb_mapping_copy(scales, (const uint8_t *)table->int4.scales.data + first_scale * sizeof *scales,
                           piece.scales.bytes));
    uint32_t only_row = 0;
    nb_gather gather = {.size = sizeof gather,
                        .ids = nb_host(&only_row, sizeof only_row),
                        .count = 1,
                        .columns = count,
                        .output = nb_host(values, count * sizeof *values)};
    return nb_int4_gather(table->host, &piece, &gather);
}

static nb_status check_sources(const nb_tensor *tensor) {
    for (uint32_t i = 0; i < tensor->run_count; i++)
        NB_TRY(nb_mapping_check(tensor->runs[i].data));
    return NB_OK;
}

/* A recipe reads the mappings themselves, so the files are checked before it runs as well. */
static nb_status read_computed(const nb_tensor *tensor, uint32_t id, float *row) {
    NB_TRY(check_sources(tensor));
    nb_reader reader = {0};
    nb_rows rows;
    nb_status status = nb_tensor_read(tensor, id, 1, &reader, &rows);
    if (status == NB_OK)
        nb_decode_row(&rows, 0, row);
    nb_buffer_free(&reader.room);
    NB_TRY(check_sources(tensor));
    return status;
}

nb_status nb_layer_table_read(const nb_layer_table *table, uint32_t id, float *row) {
    if (table->tensor->recipe)
        return read_computed(table->tensor, id, row);
    for (uint32_t first = 0; first < table->width; first += PIECE_VALUES) {
        uint32_t count = NB_MIN(table->width - first, PIECE_VALUES);
        NB_TRY(table->host ? read_int4(table, id, first, count, row + first)
                           : read_stored(table, id, first, count, row + first));
    }
    return NB_OK;
}
