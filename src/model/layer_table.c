#include "model/layer_table.h"

enum { INT4_SCALE_BLOCK = 32 };

static bool has_shape(const nb_tensor *tensor, uint64_t rows, uint64_t columns) {
    return tensor->shape[0] == columns && nb_tensor_row_count(tensor) == rows;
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
    if (scales ? strcmp(values->type_name, "I8") != 0 || strcmp(scales->type_name, "F16") != 0
               : !values->supported)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s has type %s, which is not supported", name,
                       values->type_name);
    if (!has_shape(values, model->vocabulary, scales ? (width + 1) / 2 : width) ||
        (scales && !has_shape(scales, model->vocabulary, nb_ceil_div(width, INT4_SCALE_BLOCK))))
        return NB_FAIL(NB_ERROR_FORMAT,
                       "tensor %s does not hold %u x %u values, as the model's settings need", name,
                       model->vocabulary, width);
    nb_leave_tensor(loader, values);
    nb_leave_tensor(loader, scales);
    *table = (nb_layer_table){
        .width = width, .bytes = values->bytes + (scales ? scales->bytes : 0), .rows = values->rows};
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

nb_status nb_layer_table_read(const nb_layer_table *table, uint32_t id, float *row) {
    if (!table->host) {
        nb_decode_row(&table->rows, id, row);
        return NB_OK;
    }
    nb_gather gather = {.size = sizeof gather,
                        .ids = nb_host(&id, sizeof id),
                        .count = 1,
                        .columns = table->width,
                        .output = nb_host(row, table->width * sizeof *row)};
    return nb_int4_gather(table->host, &table->int4, &gather);
}
