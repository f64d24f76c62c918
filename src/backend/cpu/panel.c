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

/* A lane's word in each line of a group, from its codes, four to a word. */
NB_INLINE void codes_to_lines(uint32_t bits, const uint32_t *codes, uint32_t *lines) {
    if (bits == 8) {
        memcpy(lines, codes, NB_GROUP);
        return;
    }
    uint32_t extra = bits - 4;
    for (uint32_t i = 0; i < bits; i++)
        lines[i] = i < 4 ? (codes[i] & 15 * EACH_BYTE) | (codes[i + 4] & 15 * EACH_BYTE) << 4 : 0;
    for (uint32_t i = 0; extra && i < NB_GROUP_WORDS; i++)
        lines[4 + i * extra / 8] |= (codes[i] >> 4 & 3 * EACH_BYTE) << i * extra % 8;
}

static void lines_to_codes(uint32_t bits, const uint32_t *lines, uint32_t *codes) {
    uint32_t extra = bits - 4;
    for (uint32_t i = 0; i < NB_GROUP_WORDS; i++) {
        codes[i] = bits == 8 ? lines[i] : lines[i % 4] >> i / 4 * 4 & 15 * EACH_BYTE;
        if (bits == 5 || bits == 6)
            codes[i] |= (lines[4 + i * extra / 8] >> i * extra % 8 & (2 * extra - 1) * EACH_BYTE) << 4;
    }
}

NB_INLINE void pack_codes(nb_type type, nb_rows source, uint64_t first_row, size_t rows, uint8_t *to) {
    source.type = type; /* now a constant, so each type gets its own straight code */
    nb_type_facts facts = nb_facts(type);
    uint32_t block_groups = facts.block_values / NB_GROUP;
    for (uint32_t group = 0; group < nb_group_count(source.columns); group++) {
        if (group % block_groups == 0) {
            for (size_t lane = 0; lane < rows; lane++) {
                const uint8_t *header = nb_block_header(&source, first_row + lane, group / block_groups);
                for (size_t at = 0; at < facts.header_bytes; at += field_bytes(type, at))
                    memcpy(to + at * NB_PANEL_ROWS + lane * field_bytes(type, at), header + at,
                           field_bytes(type, at));
            }
            to += (size_t)facts.header_bytes * NB_PANEL_ROWS;
        }
        for (size_t lane = 0; lane < rows; lane++) {
            uint32_t codes[NB_GROUP_WORDS] = {0}, lines[NB_GROUP_WORDS] = {0};
            nb_group_codes(&source, first_row + lane, group, (uint8_t *)codes);
            codes_to_lines(facts.code_bits, codes, lines);
            for (size_t i = 0; i < facts.code_bits; i++)
                memcpy(to + i * NB_LINE_BYTES + lane * 4, &lines[i], 4);
        }
        to += (size_t)facts.code_bits * NB_LINE_BYTES;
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
    uint8_t header[sizeof(nb_k_header) + 2] = {0};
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
