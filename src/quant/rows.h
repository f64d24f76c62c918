/* Turns weights as files store them into the headers and codes of their layout, value for value. Back ends
 * pack through these functions, and so need not know a stored type. */
#ifndef NB_QUANT_ROWS_H
#define NB_QUANT_ROWS_H

#include "quant/types.h"

/* `experts * rows` stored rows. */
typedef struct nb_rows {
    nb_type type;
    uint32_t rows;
    uint32_t columns;
    uint32_t experts;
    const uint8_t *data;
    uint64_t row_stride;
    uint64_t column_stride; /* for floats: bytes from one value to the next */
    const uint8_t *scales;  /* MXFP4 as checkpoints store it: byte j of a group holds values 2j and 2j + 1 */
    const uint32_t *order;  /* if set, row i is stored row order[i] */
    /* If set, where each expert starts, in place of `data`. For floats in host memory only. */
    const uint8_t *const *expert_data;
} nb_rows;

NB_INLINE uint64_t nb_stored_row(const nb_rows *rows, uint64_t row) {
    return rows->order ? rows->order[row] : row;
}

NB_INLINE const uint8_t *nb_row_data(const nb_rows *rows, uint64_t row) {
#ifndef __CUDA_ARCH__
    if (rows->expert_data)
        return rows->expert_data[row / rows->rows] + row % rows->rows * rows->row_stride;
#endif
    return rows->data + nb_stored_row(rows, row) * rows->row_stride;
}

/* Where a stored block has its header: see nb_type_facts. */
NB_INLINE const uint8_t *nb_block_header(const nb_rows *rows, uint64_t row, uint64_t block) {
    if (rows->scales)
        return rows->scales + nb_stored_row(rows, row) * nb_ceil_div(rows->columns, NB_GROUP) + block;
    nb_type_facts facts = nb_facts(rows->type);
    return nb_row_data(rows, row) + block * facts.block_bytes + facts.header_offset;
}

/* Eight numbers of `bits` bits that lie side by side, a byte each. Each step halves the runs. */
NB_INLINE uint64_t nb_spread_bits(const uint8_t *bytes, uint32_t bits) {
    uint64_t word = 0;
    memcpy(&word, bytes, bits);
    word = (word | word << (32 - 4 * bits)) & ((1ULL << 4 * bits) - 1) * 0x0000000100000001;
    word = (word | word << (16 - 2 * bits)) & ((1ULL << 2 * bits) - 1) * 0x0001000100010001;
    return (word | word << (8 - bits)) & ((1ULL << bits) - 1) * 0x0101010101010101;
}

/* Adds a field's bits to `count` numbers from number `first` on, `shift` bits up. `count` is a power of two
 * from 8 on, and divides `first`. With a constant field this takes a few word or vector operations. */
NB_INLINE void nb_read_field(nb_bit_field field, const uint8_t *__restrict block, uint32_t first,
                             uint32_t count, uint32_t shift, uint8_t *__restrict numbers) {
    if (!field.bits)
        return;
    if (field.run == 1 && field.bits < 8) {
        NB_UNROLL for (uint32_t done = 0; done < count; done += 8) {
            uint64_t eight;
            memcpy(&eight, numbers + done, sizeof eight);
            eight |= nb_spread_bits(block + field.offset + (first + done) / 8 * field.bits, field.bits)
                     << shift;
            memcpy(numbers + done, &eight, sizeof eight);
        }
        return;
    }
    uint32_t runs_per_byte = 8 / field.bits;
    uint32_t length = NB_MIN(field.run, count);
    uint8_t mask = (uint8_t)((1U << field.bits) - 1);
    uint8_t sign = field.bits == 8 ? 0x80 : 0;
    NB_UNROLL for (uint32_t done = 0; done < count; done += length) {
        uint32_t run = (first + done) / field.run;
        const uint8_t *bytes = block + field.offset + run / runs_per_byte * field.run + first % field.run;
        uint32_t place = run % runs_per_byte * field.bits;
        for (size_t j = 0; j < length; j++)
            numbers[done + j] |= (uint8_t)(((bytes[j] >> place & mask) ^ sign) << shift);
    }
}

NB_INLINE void nb_read_numbers(nb_stored_numbers stored, const uint8_t *block, uint32_t first, uint32_t count,
                               uint8_t *__restrict numbers) {
    for (size_t j = 0; j < count; j++)
        numbers[j] = 0;
    nb_read_field(stored.low, block, first, count, 0, numbers);
    nb_read_field(stored.high, block, first, count, stored.low.bits, numbers);
}

NB_INLINE uint32_t nb_read_group_field(nb_group_field field, const uint8_t *block, uint32_t group,
                                       uint32_t i) {
    uint32_t first = field.offset + group * field.group_stride + i * field.stride;
    uint32_t bits = block[first / 8];
    if (first % 8 + field.bits > 8)
        bits |= (uint32_t)block[first / 8 + 1] << 8;
    return bits >> first % 8 & ((1U << field.bits) - 1);
}

/* Moves each of eight bits to the bottom of its weight's nibble in an octet. */
NB_INLINE uint32_t nb_octet_signs(uint32_t signs) {
    uint32_t low = (signs & 15) * 0x00204081 & 0x01010101;
    uint32_t high = (signs >> 4) * 0x00204081 & 0x01010101;
    return low | high << 4;
}

/* A byte of an NB_SCALE_ODD header. */
NB_INLINE uint8_t nb_read_grid_scale(nb_type_facts facts, const uint8_t *block, uint32_t index) {
    uint32_t halves = nb_has_half_scales(facts.layout) ? 2 : 1;
    uint32_t group = index / halves;
    uint32_t half = index % halves;
    uint32_t byte = nb_read_group_field(facts.grid.scales, block, group, half);
    uint32_t indices = nb_grid_indices(facts.layout) / 2;
    NB_UNROLL for (uint32_t i = 0; i < indices; i++) {
        uint32_t high = nb_read_group_field(facts.grid.high_indices, block, group, half * indices + i);
        byte |= high << (4 + i * nb_high_index_bits(facts.layout));
    }
    return (uint8_t)byte;
}

/* In these three, `type` is rows->type. They are several times quicker where it is a constant.
 *
 * The NB_MAX_GRID_WORDS of the 32 weights from column 32 * group on, for a layout with a grid. */
NB_INLINE void nb_grid_words(nb_type type, const nb_rows *rows, uint64_t row, uint64_t group,
                             uint32_t *__restrict words) {
    nb_type_facts facts = nb_facts(type);
    const uint8_t *block = nb_row_data(rows, row) + group / NB_GROUPS_PER_SUPER_BLOCK * facts.block_bytes;
    uint32_t in_block = (uint32_t)(group % NB_GROUPS_PER_SUPER_BLOCK);
    words[0] = words[1] = words[2] = 0;
    NB_UNROLL for (uint32_t i = 0; i < NB_GROUP_OCTETS; i++) {
        uint32_t signs = nb_read_group_field(facts.grid.signs, block, in_block, i);
        if (facts.grid.signs.bits == 7)
            signs |= (0x6996U >> ((signs ^ signs >> 4) & 15) & 1) << 7; /* that number lists 16 parities */
        words[0] |= nb_octet_signs(signs) << i;
    }
    uint32_t indices = nb_grid_indices(facts.layout);
    NB_UNROLL for (uint32_t i = 0; i < indices; i++) {
        words[1 + i / 4] |= nb_read_group_field(facts.grid.low_indices, block, in_block, i) << i % 4 * 8;
    }
}

/* The same weights' codes, for any other. */
NB_INLINE void nb_group_codes(nb_type type, const nb_rows *rows, uint64_t row, uint64_t group,
                              uint8_t *__restrict codes) {
    nb_type_facts facts = nb_facts(type);
    const uint8_t *data = nb_row_data(rows, row);
    if (type == NB_MXFP4 && rows->scales) {
        nb_stored_numbers pairs = {{0, 4, 1}, NB_NONE};
        nb_read_numbers(pairs, data + group * (NB_GROUP / 2), 0, NB_GROUP, codes);
        return;
    }
    uint32_t block_groups = facts.block_values / NB_GROUP;
    const uint8_t *block = data + group / block_groups * facts.block_bytes;
    nb_read_numbers(facts.codes, block, (uint32_t)(group % block_groups) * NB_GROUP, NB_GROUP, codes);
}

/* A block's header in its layout's form: nb_header_bytes of it. */
NB_INLINE void nb_read_header(nb_type type, const nb_rows *rows, uint64_t row, uint64_t block,
                              uint8_t *__restrict header) {
    nb_type_facts facts = nb_facts(type);
    if (type == NB_MXFP4 && rows->scales) {
        header[0] = *nb_block_header(rows, row, block);
        return;
    }
    const uint8_t *stored = nb_row_data(rows, row) + block * facts.block_bytes;
    uint32_t scales = nb_byte_scales(facts.layout);
    uint32_t middle = 1U << (facts.scales.low.bits + facts.scales.high.bits) >> 1;
    nb_read_numbers(facts.scales, stored, 0, scales, header);
    for (uint32_t i = 0; i < scales; i++)
        header[i] =
            nb_has_grid(facts.layout) ? nb_read_grid_scale(facts, stored, i) : (uint8_t)(header[i] - middle);
    memcpy(header + scales, stored + facts.header_offset, nb_header_bytes(facts.layout) - scales);
}

/* One matrix with rows `row_stride` bytes apart. */
NB_INLINE nb_rows nb_plain_rows(nb_type type, uint32_t rows, uint32_t columns, const void *data,
                                uint64_t row_stride) {
    nb_rows result = {type, rows, columns, 1, (const uint8_t *)data, row_stride, nb_facts(type).block_bytes,
                      NULL, NULL, NULL};
    return result;
}

void nb_decode_row(const nb_rows *rows, uint64_t row, float *values);

#endif
