/* The public kernels that only decode: each checks its arguments and runs one operation. */
#include "backend/matrix.h"
#include "base/error.h"
#include "base/mapping.h"

#include <inttypes.h>

static const float DEFAULT_INT4_SCALE = 0.0625F;

static nb_status expand(nb_call *call, nb_checked_weights weights, const nb_expansion *expansion) {
    nb_rows rows = weights.rows;
    NB_REQUIRE(rows.type == NB_MXFP4, "the weights are %s, not MXFP4", nb_facts(rows.type).name);
    NB_REQUIRE(rows.columns % NB_GROUP == 0, "%u columns are not whole groups of 32", rows.columns);
    NB_REQUIRE(expansion->expert < rows.experts, "expert %" PRIu64 " was asked for, but there are only %u",
               expansion->expert, rows.experts);
    NB_REQUIRE(nb_is_float(expansion->output_type), "the type of the output must be F32, F16 or BF16");
    size_t value_bytes = nb_float_bytes(expansion->output_type);
    uint64_t output_bytes = (uint64_t)rows.rows * rows.columns * value_bytes;
    NB_TRY(nb_check_memory(expansion->output, output_bytes, value_bytes, "the output"));

    uint64_t first_row = expansion->expert * rows.rows;
    if (rows.scales)
        rows.scales = nb_block_header(&rows, first_row, 0);
    rows.data = nb_row_data(&rows, first_row);
    rows.experts = 1;
    if (!weights.on_device)
        NB_TRY(nb_call_upload_rows(call, &rows));
    nb_op op = {.kind = NB_OP_EXPAND, .expand = {rows, expansion->ocp_scales, expansion->output_type, NULL}};
    NB_TRY(nb_call_output(call, expansion->output, output_bytes, &op.expand.output));
    return nb_call_run(call, &op, &(nb_step){.shape.tokens = rows.rows});
}

nb_status nb_mxfp4_expert(nb_device *device, const nb_weights *weights, const nb_expansion *given) {
    NB_REQUIRE(device, "device is NULL");
    nb_checked_weights checked;
    nb_expansion expansion;
    NB_TRY(nb_check_weights(weights, &checked));
    NB_TRY(NB_READ_SIZED(expansion, given));
    nb_call call = nb_call_begin(device);
    return nb_call_end(&call, expand(&call, checked, &expansion));
}

static nb_status take_scales(nb_call *call, const nb_int4_table *table, nb_gather_op *op) {
    op->scale = DEFAULT_INT4_SCALE;
    if (!table->scales.data && !table->scale_block)
        return NB_OK;
    NB_REQUIRE(table->scale_type == NB_F32 || table->scale_type == NB_F16, "the scales must be F32 or F16");
    uint64_t count = table->scale_block ? table->rows * nb_ceil_div(table->width, table->scale_block) : 1;
    uint64_t bytes = count * nb_float_bytes(table->scale_type);
    NB_TRY(nb_check_memory(table->scales, bytes, 1, "table.scales"));
    if (!table->scale_block) {
        uint8_t stored[sizeof(float)];
        NB_TRY(nb_call_read(call, table->scales, bytes, stored));
        op->scale = nb_load_float(table->scale_type, stored, 0);
        return NB_OK;
    }
    op->scale_type = table->scale_type;
    op->scale_block = (uint32_t)NB_MIN(table->scale_block, table->width);
    return nb_call_input(call, table->scales, bytes, &op->scales);
}

static nb_status gather_rows(nb_call *call, const nb_int4_table *table, const nb_gather *gather) {
    NB_TRY(nb_check_extent(table->rows, 1, "table.rows"));
    NB_TRY(nb_check_extent(table->width, 1, "table.width"));
    NB_TRY(nb_check_extent(gather->count, 0, "gather.count"));
    NB_REQUIRE(nb_size_add(gather->first_column, gather->columns) <= table->width,
               "%" PRIu64 " columns from column %" PRIu64 " pass the table's width of %" PRIu64,
               gather->columns, gather->first_column, table->width);
    NB_REQUIRE(gather->output_type == NB_F32 || gather->output_type == NB_F16,
               "the type of the output must be F32 or F16");
    size_t value_bytes = nb_float_bytes(gather->output_type);
    uint64_t table_bytes = table->rows * ((table->width + 1) / 2);
    uint64_t id_bytes = nb_size_mul(nb_size_add(gather->index_offset, gather->count), sizeof(uint32_t));
    uint64_t output_bytes = gather->count * gather->columns * value_bytes;
    NB_TRY(nb_check_memory(table->data, table_bytes, 1, "table.data"));
    NB_TRY(nb_check_memory(gather->ids, id_bytes, sizeof(uint32_t), "ids"));
    NB_TRY(nb_check_memory(gather->output, output_bytes, value_bytes, "the output"));

    nb_op op = {.kind = NB_OP_GATHER,
                .gather = {.rows = (uint32_t)table->rows,
                           .width = (uint32_t)table->width,
                           .flip = table->offset_binary ? 0 : 8,
                           .first_column = (uint32_t)gather->first_column,
                           .columns = (uint32_t)gather->columns,
                           .output_type = gather->output_type}};
    NB_TRY(take_scales(call, table, &op.gather));
    if (!output_bytes)
        return NB_OK;
    NB_TRY(nb_call_input(call, table->data, table_bytes, (const void **)&op.gather.table));
    NB_TRY(nb_call_input(call, gather->ids, id_bytes, (const void **)&op.gather.ids));
    op.gather.ids += gather->index_offset;
    NB_TRY(nb_call_output(call, gather->output, output_bytes, &op.gather.output));
    return nb_call_run(call, &op, &(nb_step){.shape.tokens = (uint32_t)gather->count});
}

nb_status nb_int4_gather(nb_device *device, const nb_int4_table *given_table, const nb_gather *given_gather) {
    NB_REQUIRE(device, "device is NULL");
    nb_int4_table table;
    nb_gather gather;
    NB_TRY(NB_READ_SIZED(table, given_table));
    NB_TRY(NB_READ_SIZED(gather, given_gather));
    NB_TRY(nb_mapping_check(table.data.data)); /* a LiteRT table lies in its file */
    nb_call call = nb_call_begin(device);
    NB_TRY(nb_call_end(&call, gather_rows(&call, &table, &gather)));
    return nb_mapping_check(table.data.data);
}
