#include "quant/rows.h"

#include "quant/grid_points.h"

static void read_codes(const nb_rows *rows, uint64_t row, uint32_t first, const uint8_t *header,
                       uint8_t *codes) {
    nb_layout layout = nb_facts(rows->type).layout;
    if (!nb_has_grid(layout)) {
        nb_group_codes(rows, row, first / NB_GROUP, codes);
        return;
    }
    uint32_t words[NB_MAX_GRID_WORDS];
    nb_grid_words(rows, row, first / NB_GROUP, words);
    for (uint32_t j = 0; j < NB_GROUP; j++)
        codes[j] = (uint8_t)nb_grid_code(layout, nb_grid_points, header, words, first % NB_SUPER_BLOCK + j);
}

void nb_decode_row(const nb_rows *rows, uint64_t row, float *values) {
    if (nb_is_float(rows->type)) {
        const uint8_t *data = nb_row_data(rows, row);
        for (uint64_t column = 0; column < rows->columns; column++)
            values[column] = nb_load_float(rows->type, data + column * rows->column_stride, 0);
        return;
    }
    nb_layout layout = nb_facts(rows->type).layout;
    uint32_t block_values = nb_block_values(layout);
    uint8_t header[NB_MAX_HEADER_BYTES] = {0};
    for (uint32_t first = 0; first < rows->columns; first += NB_GROUP) {
        uint32_t in_block = first % block_values;
        if (!in_block)
            nb_read_header(rows, row, first / block_values, header);
        uint8_t codes[NB_GROUP];
        read_codes(rows, row, first, header, codes);
        for (uint32_t j = 0; j < NB_GROUP && first + j < rows->columns; j++)
            values[first + j] = nb_code_value(layout, header, in_block + j, codes[j]);
    }
}
