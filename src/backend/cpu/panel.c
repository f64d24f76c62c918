#include "backend/cpu/panel.h"

#include "quant/grid_points.h"

static const uint32_t EACH_BYTE = 0x01010101;

/* Scales that are halves stay halves, to be converted 16 at a time; other header bytes go in words. */
NB_INLINE size_t field_bytes(nb_layout layout, size_t offset) {
    switch (nb_scale_format_of(layout)) {
    case NB_SCALE_NONE:
    case NB_SCALE_E8M0: break;
    case NB_SCALE_F16:
    case NB_SCALE_ZERO: return 2;
    case NB_SCALE_U6: return offset < offsetof(nb_k_header, groups) ? 2 : 4;
    case NB_SCALE_I8:
    case NB_SCALE_U4:
    case NB_SCALE_ODD: return offset < nb_byte_scales(layout) ? 4 : 2;
    }
    return 1;
}

typedef uint32_t four_words __attribute__((vector_size(16)));

NB_INLINE void store_line_word(uint8_t *lane, size_t line, uint32_t word) {
    memcpy(lane + line * NB_LINE_BYTES, &word, sizeof word);
}

NB_INLINE void three_bit_codes_to_lines(four_words first, four_words second, uint8_t *lane) {
    uint32_t top_bits = (second[2] & 4 * EACH_BYTE) >> 2 | (second[3] & 4 * EACH_BYTE) >> 1;
    store_line_word(lane, 0, first[0] | first[1] << 3 | (second[2] & 3 * EACH_BYTE) << 6);
    store_line_word(lane, 1, first[2] | first[3] << 3 | (second[3] & 3 * EACH_BYTE) << 6);
    store_line_word(lane, 2, second[0] | second[1] << 3 | top_bits << 6);
}

NB_INLINE void six_bit_codes_to_lines(four_words codes, size_t first_line, uint8_t *lane) {
    UNROLL for (size_t i = 0; i < 3; i++) {
        store_line_word(lane, first_line + i, codes[i] | (codes[3] >> 2 * i & 3 * EACH_BYTE) << 6);
    }
}

/* Writes a lane's word in each line of a group, from the two halves of its codes. */
NB_INLINE void codes_to_lines(uint32_t bits, four_words first, four_words second, uint8_t *lane) {
    if (bits == 2) {
        store_line_word(lane, 0, first[0] | first[1] << 2 | first[2] << 4 | first[3] << 6);
        store_line_word(lane, 1, second[0] | second[1] << 2 | second[2] << 4 | second[3] << 6);
        return;
    }
    if (bits == 3) {
        three_bit_codes_to_lines(first, second, lane);
        return;
    }
    if (bits == 6) {
        six_bit_codes_to_lines(first, 0, lane);
        six_bit_codes_to_lines(second, 3, lane);
        return;
    }
    four_words low = bits == 8 ? first : (first & 15 * EACH_BYTE) | (second & 15 * EACH_BYTE) << 4;
    uint32_t lines[NB_GROUP_WORDS] = {low[0], low[1], low[2], low[3]};
    UNROLL for (uint32_t i = 0; i < NB_GROUP_WORDS; i++) {
        if (bits == 8 && i >= 4)
            lines[i] = second[i % 4];
        if (bits == 5)
            lines[4] |= ((i < 4 ? first : second) >> 4 & EACH_BYTE)[i % 4] << i;
    }
    UNROLL for (size_t i = 0; i < bits; i++) {
        store_line_word(lane, i, lines[i]);
    }
}

/* Codes 4i to 4i + 3 of a group, from a lane's word of each line. */
static uint32_t codes_in_lines(uint32_t bits, const uint32_t *lines, uint32_t i) {
    if (bits == 8)
        return lines[i];
    if (bits == 2)
        return lines[i / 4] >> i % 4 * 2 & 3 * EACH_BYTE;
    if (bits == 3 && i < 6)
        return lines[i / 2] >> i % 2 * 3 & 7 * EACH_BYTE;
    if (bits == 3)
        return (lines[i - 6] >> 6 & 3 * EACH_BYTE) | (lines[2] >> i & EACH_BYTE) << 2;
    if (bits == 6) {
        const uint32_t *three = lines + (size_t)i / 4 * 3, top = 0xc0 * EACH_BYTE;
        return i % 4 < 3 ? three[i % 4] & ~top
                         : (three[0] & top) >> 6 | (three[1] & top) >> 4 | (three[2] & top) >> 2;
    }
    uint32_t low = lines[i % 4] >> i / 4 * 4 & 15 * EACH_BYTE;
    return bits == 5 ? low | (lines[4] >> i & EACH_BYTE) << 4 : low;
}

NB_INLINE void pack_header(nb_layout layout, const uint8_t *header, size_t lane, uint8_t *restrict to) {
    UNROLL for (size_t at = 0; at < nb_header_bytes(layout); at++) {
        size_t bytes = field_bytes(layout, at);
        if (at % bytes == 0)
            memcpy(to + at * NB_PANEL_ROWS + lane * bytes, header + at, bytes);
    }
}

NB_INLINE void pack_group(nb_type type, const nb_rows *source, uint64_t row, uint64_t group,
                          uint8_t *restrict lane) {
    nb_layout layout = nb_facts(type).layout;
    if (nb_has_grid(layout)) {
        uint32_t words[NB_MAX_GRID_WORDS];
        nb_grid_words(type, source, row, group, words);
        for (size_t i = 0; i < nb_code_bits(layout); i++)
            store_line_word(lane, i, words[i]);
    } else {
        four_words codes[2];
        nb_group_codes(type, source, row, group, (uint8_t *)codes);
        codes_to_lines(nb_code_bits(layout), codes[0], codes[1], lane);
    }
}

/* Unrolled, so that each group finds its bits with constant shifts. */
NB_INLINE void pack_block(nb_type type, const nb_rows *source, uint64_t row, uint64_t block, size_t lane,
                          uint8_t *restrict to) {
    nb_layout layout = nb_facts(type).layout;
    uint8_t header[NB_MAX_HEADER_BYTES];
    nb_read_header(type, source, row, block, header);
    pack_header(layout, header, lane, to);
    to += (size_t)nb_header_bytes(layout) * NB_PANEL_ROWS + lane * 4;
    size_t block_groups = nb_block_values(layout) / NB_GROUP;
    UNROLL for (size_t i = 0; i < block_groups; i++) {
        uint64_t group = block * block_groups + i;
        if (group >= nb_group_count(source->columns))
            break;
        pack_group(type, source, row, group, to + i * nb_code_bits(layout) * NB_LINE_BYTES);
    }
}

/* `type` is a constant, so that its reader is compiled into the loop: a call for each 256 weights would make
 * packing a third slower. */
NB_INLINE void pack_codes(nb_type type, nb_rows source, uint64_t first_row, size_t rows, uint8_t *to) {
    nb_type_facts facts = nb_facts(type);
    if (!nb_cpu_has_kernel(facts.layout))
        __builtin_trap(); /* the back end has refused it */
    const uint8_t *later = nb_row_data(&source, first_row + rows - 1) + source.row_stride;
    for (uint64_t block = 0; block < nb_ceil_div(source.columns, facts.block_values); block++) {
        for (size_t lane = 0; lane < rows; lane++, later += facts.block_bytes) {
            UNROLL for (size_t at = 0; at < facts.block_bytes; at += NB_LINE_BYTES) {
                __builtin_prefetch(later + at, 0, 2); /* the next panel's rows, in the order of memory */
            }
            pack_block(type, &source, first_row + lane, block, lane, to);
        }
        to += (size_t)nb_block_bytes(facts.layout) * NB_PANEL_ROWS;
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
    switch (source->type) {
    case NB_F32: pack_floats(4, *source, first, rows, to); break;
    case NB_F16:
    case NB_BF16: pack_floats(2, *source, first, rows, to); break;
#define PACK(type, ...)                                                                                      \
    case NB_##type: pack_codes(NB_##type, *source, first, rows, to); break;
        NB_FOR_QUANTIZED_TYPES(PACK)
#undef PACK
    }
}

static void unpack_header(nb_layout layout, const uint8_t *from, size_t lane, uint8_t *header) {
    for (size_t at = 0; at < nb_header_bytes(layout); at += field_bytes(layout, at)) {
        size_t bytes = field_bytes(layout, at);
        memcpy(header + at, from + at * NB_PANEL_ROWS + lane * bytes, bytes);
    }
}

void nb_unpack_row(const nb_packed *matrix, uint32_t row, float *values) {
    const uint8_t *from = nb_panel(matrix, row / NB_PANEL_ROWS);
    size_t lane = row % NB_PANEL_ROWS;
    nb_layout layout = matrix->layout;
    if (nb_holds_floats(layout)) {
        for (size_t column = 0; column < matrix->columns; column++)
            values[column] = nb_load_float(nb_float_type(layout), from, column * NB_PANEL_ROWS + lane);
        return;
    }
    uint8_t header[NB_MAX_HEADER_BYTES] = {0};
    for (uint32_t first = 0; first < matrix->columns; first += NB_GROUP) {
        uint32_t in_block = first % nb_block_values(layout);
        if (!in_block) {
            unpack_header(layout, from, lane, header);
            from += (size_t)nb_header_bytes(layout) * NB_PANEL_ROWS;
        }
        uint32_t codes[NB_GROUP_WORDS], lines[NB_GROUP_WORDS] = {0};
        for (size_t i = 0; i < nb_code_bits(layout); i++, from += NB_LINE_BYTES)
            memcpy(&lines[i], from + lane * 4, 4);
        for (uint32_t i = 0; i < NB_GROUP_WORDS; i++)
            codes[i] = codes_in_lines(nb_code_bits(layout), lines, i);
        for (uint32_t j = 0; j < NB_GROUP && first + j < matrix->columns; j++) {
            uint32_t code = nb_has_grid(layout)
                                ? nb_grid_code(layout, nb_grid_points, header, lines, in_block + j)
                                : codes[j / 4] >> j % 4 * 8 & 255;
            values[first + j] = nb_code_value(layout, header, in_block + j, code);
        }
    }
}
