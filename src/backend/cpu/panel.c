#include "backend/cpu/panel.h"

static const uint32_t EACH_BYTE = 0x01010101;

/* Scales that are halves stay halves, to be converted 16 at a time; other header bytes go in words. */
NB_INLINE size_t field_bytes(nb_type type, size_t offset) {
    switch (type) {
    case NB_Q4_K:
    case NB_Q5_K: return offset < offsetof(nb_k_header, groups) ? 2 : 4;
    case NB_Q6_K: return offset < 16 ? 4 : 2;
    case NB_MXFP4: return 1;
    default: return 2;
    }
}

typedef uint32_t four_words __attribute__((vector_size(16)));

/* Writes a lane's word in each line of a group, from the two halves of its codes. */
NB_INLINE void codes_to_lines(uint32_t bits, four_words first, four_words second, uint8_t *to) {
    four_words low = bits == 8 ? first : (first & 15 * EACH_BYTE) | (second & 15 * EACH_BYTE) << 4;
    uint32_t extra = bits - 4, lines[NB_GROUP_WORDS] = {low[0], low[1], low[2], low[3]};
    UNROLL for (uint32_t i = 0; i < NB_GROUP_WORDS; i++) {
        if (bits == 8 && i >= 4)
            lines[i] = second[i % 4];
        if (bits == 5 || bits == 6)
            lines[4 + i * extra / 8] |= ((i < 4 ? first : second) >> 4 & 3 * EACH_BYTE)[i % 4]
                                        << i * extra % 8;
    }
    UNROLL for (size_t i = 0; i < bits; i++) {
        memcpy(to + i * NB_LINE_BYTES, &lines[i], 4);
    }
}

static void lines_to_codes(uint32_t bits, const uint32_t *lines, uint32_t *codes) {
    uint32_t extra = bits - 4;
    for (uint32_t i = 0; i < NB_GROUP_WORDS; i++) {
        codes[i] = bits == 8 ? lines[i] : lines[i % 4] >> i / 4 * 4 & 15 * EACH_BYTE;
        if (bits == 5 || bits == 6)
            codes[i] |= (lines[4 + i * extra / 8] >> i * extra % 8 & (2 * extra - 1) * EACH_BYTE) << 4;
    }
}

/* Unrolled, so that each group finds its bits with constant shifts. */
NB_INLINE void pack_block(const nb_rows *source, uint64_t row, uint64_t block, size_t lane,
                          uint8_t *restrict to) {
    nb_type type = source->type;
    nb_type_facts facts = nb_facts(type);
    const uint8_t *header = nb_block_header(source, row, block);
    UNROLL for (size_t at = 0; at < facts.header_bytes; at++) {
        if (at % field_bytes(type, at) == 0)
            memcpy(to + at * NB_PANEL_ROWS + lane * field_bytes(type, at), header + at,
                   field_bytes(type, at));
    }
    to += (size_t)facts.header_bytes * NB_PANEL_ROWS + lane * 4;
    UNROLL for (size_t i = 0; i < facts.block_values / NB_GROUP; i++) {
        uint64_t group = block * (facts.block_values / NB_GROUP) + i;
        if (group >= nb_group_count(source->columns))
            break;
        four_words codes[2];
        nb_group_codes(source, row, group, (uint8_t *)codes);
        codes_to_lines(facts.code_bits, codes[0], codes[1], to + i * facts.code_bits * NB_LINE_BYTES);
    }
}

NB_INLINE void pack_codes(nb_type type, nb_rows source, uint64_t first_row, size_t rows, uint8_t *to) {
    source.type = type; /* now a constant, so each type gets its own straight code */
    nb_type_facts facts = nb_facts(type);
    const uint8_t *later = nb_row_data(&source, first_row + rows - 1) + source.row_stride;
    for (uint64_t block = 0; block < nb_ceil_div(source.columns, facts.block_values); block++) {
        for (size_t lane = 0; lane < rows; lane++, later += facts.block_bytes) {
            UNROLL for (size_t at = 0; at < facts.block_bytes; at += NB_LINE_BYTES) {
                __builtin_prefetch(later + at, 0, 2); /* the next panel's rows, in the order of memory */
            }
            pack_block(&source, first_row + lane, block, lane, to);
        }
        to += (size_t)facts.block_bytes * NB_PANEL_ROWS;
    }
}

NB_INLINE void pack_floats(size_t value_bytes, nb_rows source, uint64_t first_row, size_t rows, uint8_t *to) {
    const uint8_t *from[NB_PANEL_ROWS];
    for (size_t lane = 0; lane < rows; lane++)
        from[lane] = nb_row_data(&source, first_row + lane);
    for (size_t column = 0; column < source.columns; column++)
        for (size_t lane = 0; lane < rows; lane++)
            memcpy(to + (column * NB_PANEL_ROWS + lane) * value_bytes,
                   from[lane] + column * source.column_stride, value_bytes);
}

void nb_pack_panel(const nb_rows *source, const nb_packed *matrix, uint64_t panel) {
    uint64_t panels = nb_panel_count(matrix->rows), row = panel % panels * NB_PANEL_ROWS;
    uint64_t first = panel / panels * matrix->rows + row;
    size_t rows = NB_MIN(matrix->rows - row, NB_PANEL_ROWS);
    uint8_t *to = nb_panel(matrix, panel);
    switch (matrix->type) {
    case NB_F32: pack_floats(4, *source, first, rows, to); break;
    case NB_F16:
    case NB_BF16: pack_floats(2, *source, first, rows, to); break;
#define PACK(type)                                                                                           \
    case type: pack_codes(type, *source, first, rows, to); break;
        NB_FOR_QUANTIZED_TYPES(PACK)
#undef PACK
    }
}

void nb_unpack_row(const nb_packed *matrix, uint32_t row, float *values) {
    const uint8_t *from = nb_panel(matrix, row / NB_PANEL_ROWS);
    size_t lane = row % NB_PANEL_ROWS;
    nb_type type = matrix->type;
    if (nb_is_float(type)) {
        for (size_t column = 0; column < matrix->columns; column++)
            values[column] = nb_load_float(type, from, column * NB_PANEL_ROWS + lane);
        return;
    }
    nb_type_facts facts = nb_facts(type);
    uint8_t header[NB_MAX_HEADER_BYTES] = {0};
    for (uint32_t first = 0; first < matrix->columns; first += NB_GROUP) {
        if (first % facts.block_values == 0) {
            for (size_t at = 0; at < facts.header_bytes; at += field_bytes(type, at))
                memcpy(header + at, from + at * NB_PANEL_ROWS + lane * field_bytes(type, at),
                       field_bytes(type, at));
            from += (size_t)facts.header_bytes * NB_PANEL_ROWS;
        }
        uint32_t codes[NB_GROUP_WORDS], lines[NB_GROUP_WORDS] = {0};
        for (size_t i = 0; i < facts.code_bits; i++, from += NB_LINE_BYTES)
            memcpy(&lines[i], from + lane * 4, 4);
        lines_to_codes(facts.code_bits, lines, codes);
        for (uint32_t j = 0; j < NB_GROUP && first + j < matrix->columns; j++)
            values[first + j] = nb_code_value(type, header, (int)(first % facts.block_values + j),
                                              (int)(codes[j / 4] >> j % 4 * 8 & 255));
    }
}
