/* All that reads stored weights. A matrix is "packed" by decoding it to f32 [experts][rows][columns], so the
 * other files know no weight type. */
#include "backend/reference/reference.h"

uint64_t nb_reference_packed_bytes(const nb_packed *matrix) {
    return (uint64_t)matrix->experts * matrix->rows * matrix->columns * sizeof(float);
}

nb_status nb_reference_pack(void *state, const nb_rows *source, const nb_packed *matrix) {
    (void)state;
    for (uint64_t row = 0; row < (uint64_t)matrix->experts * matrix->rows; row++)
        nb_decode_row(source, row, (float *)matrix->data + row * matrix->columns);
    return NB_OK;
}

const float *nb_reference_weights(const nb_packed *matrix, uint64_t expert, uint64_t row) {
    return (const float *)matrix->data + (expert * matrix->rows + row) * matrix->columns;
}

void nb_reference_expand(const nb_expand_op *op, uint64_t row) {
    for (uint64_t group = 0; group < op->source.columns / NB_GROUP; group++) {
        uint8_t codes[NB_GROUP];
        nb_group_codes(NB_MXFP4, &op->source, row, group, codes);
        float scale = nb_mxfp4_scale(*nb_block_header(&op->source, row, group), op->ocp_scales);
        for (uint64_t j = 0; j < NB_GROUP; j++)
            nb_store_float(op->output_type, op->output, row * op->source.columns + group * NB_GROUP + j,
                           nb_mxfp4_value(codes[j]) * scale);
    }
}

void nb_reference_gather(const nb_gather_op *op, uint64_t row) {
    uint32_t id = op->ids[row];
    for (uint32_t column = 0; column < op->columns; column++) {
        float value = id < op->rows ? nb_gather_value(op, id, op->first_column + column) : 0;
        nb_store_float(op->output_type, op->output, row * op->columns + column, value);
    }
}
