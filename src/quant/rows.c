#include "quant/rows.h"

#include "quant/grid_points.h"

NB_INLINE void read_codes(nb_type type, const nb_rows *rows, uint64_t row, uint32_t first,
                          const uint8_t *header, uint8_t *codes) {
    nb_layout layout = nb_facts(type).layout;
    if (!nb_has_grid(layout)) {
        nb_group_codes(type, rows, row, first / NB_GROUP, codes);
        return;
    }
    uint32_t words[NB_MAX_GRID_WORDS];
    nb_grid_words(type, rows, row, first / NB_GROUP, words);
    for (uint32_t j = 0; j < NB_GROUP; j++)
        codes[j] = (uint8_t)nb_grid_code(layout, nb_grid_points, header, words, first % NB_SUPER_BLOCK + j);
}

/* `type` is a constant, and no scale changes within half a group, so the inner loop vectorises. */
NB_INLINE void decode_codes(nb_type type, const nb_rows *rows, uint64_t row, float *values) {
    enum { HALF = NB_GROUP / 2 };
    nb_layout layout = nb_facts(type).layout;
    uint32_t block_values = nb_block_values(layout);
    uint8_t header[NB_MAX_HEADER_BYTES] = {0};
    for (uint32_t first = 0; first < rows->columns; first += NB_GROUP) {
        uint32_t in_block = first % block_values;
        if (!in_block)
            nb_read_header(type, rows, row, first / block_values, header);
        uint8_t codes[NB_GROUP];
        read_codes(type, rows, row, first, header, codes);
        float group[NB_GROUP];
        for (uint32_t half = 0; half < NB_GROUP; half += HALF) {
            _Pragma("GCC unroll 1") for (size_t j = 0; j < HALF; j++) {
                group[half + j] = nb_code_value(layout, header, in_block + half, codes[half + j]);
            }
        }
        memcpy(values + first, group, NB_MIN(rows->columns - first, NB_GROUP) * sizeof(float));
    }
}

static void decode_floats(const nb_rows *rows, uint64_t row, float *values) {
    const uint8_t *data = nb_row_data(rows, row);
    for (uint64_t column = 0; column < rows->columns; column++)
        values[column] = nb_load_float(rows->type, data + column * rows->column_stride, 0);
}

void nb_decode_row(const nb_rows *rows, uint64_t row, float *values) {
    switch (rows->type) {
    case NB_F32:
    case NB_F16:
    case NB_BF16: decode_floats(rows, row, values); break;
#define DECODE(type, ...)                                                                                    \
    case NB_##type: decode_codes(NB_##type, rows, row, values); break;
        NB_FOR_QUANTIZED_TYPES(DECODE)
#undef DECODE
    }
}
