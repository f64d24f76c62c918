/* Reads weights as files store them. Every back end packs through these functions, so this is the only
 * place that knows where a stored block keeps its bits. */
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

/* The scales of a block: nb_facts(type).header_bytes of them. */
NB_INLINE const uint8_t *nb_block_header(const nb_rows *rows, uint64_t row, uint64_t block) {
    if (rows->scales)
        return rows->scales + nb_stored_row(rows, row) * nb_ceil_div(rows->columns, NB_GROUP) + block;
    nb_type_facts facts = nb_facts(rows->type);
    return nb_row_data(rows, row) + block * facts.block_bytes + facts.header_offset;
}

NB_INLINE void nb_split_nibbles(const uint8_t *__restrict bytes, uint8_t *__restrict codes) {
    for (int j = 0; j < 16; j++) {
        codes[j] = bytes[j] & 15;
        codes[j + 16] = bytes[j] >> 4;
    }
}

/* The unsigned codes of the 32 values from column 32 * group on. */
NB_INLINE void nb_group_codes(const nb_rows *rows, uint64_t row, uint64_t group, uint8_t *__restrict codes) {
    const uint8_t *data = nb_row_data(rows, row);
    uint64_t super = group / NB_GROUPS_PER_SUPER_BLOCK;
    unsigned part = (unsigned)(group % NB_GROUPS_PER_SUPER_BLOCK);
    switch (rows->type) {
    case NB_Q4_0: nb_split_nibbles(((const nb_block_q4_0 *)data)[group].codes, codes); break;
    case NB_Q4_1: nb_split_nibbles(((const nb_block_q4_1 *)data)[group].codes, codes); break;
    case NB_Q5_0: {
        const nb_block_q5_0 *block = (const nb_block_q5_0 *)data + group;
        nb_split_nibbles(block->codes, codes);
        for (int j = 0; j < NB_GROUP; j++)
            codes[j] |= (uint8_t)((block->high_bits[j / 8] >> j % 8 & 1) << 4);
        break;
    }
    case NB_Q8_0:
        for (int j = 0; j < NB_GROUP; j++)
            codes[j] = (uint8_t)(((const nb_block_q8_0 *)data)[group].codes[j] + 128);
        break;
    case NB_Q4_K: {
        const uint8_t *chunk = data + super * sizeof(nb_block_q4_k) + sizeof(nb_k_header) + part / 2 * 32;
        for (int j = 0; j < NB_GROUP; j++)
            codes[j] = part % 2 ? chunk[j] >> 4 : chunk[j] & 15;
        break;
    }
    case NB_Q5_K: {
        const nb_block_q5_k *block = (const nb_block_q5_k *)data + super;
        for (int j = 0; j < NB_GROUP; j++)
            codes[j] = (uint8_t)((block->chunks[part / 2][j] >> part % 2 * 4 & 15) |
                                 (block->high_bits[j] >> part & 1) << 4);
        break;
    }
    case NB_Q6_K: {
        const nb_block_q6_k *block = (const nb_block_q6_k *)data + super;
        for (int j = 0; j < NB_GROUP; j++)
            codes[j] = (uint8_t)((block->low_bits[part / 4][part % 2][j] >> (part & 2) * 2 & 15) |
                                 (block->high_bits[part / 4][j] >> part % 4 * 2 & 3) << 4);
        break;
    }
    default:
        if (!rows->scales) {
            nb_split_nibbles(((const nb_block_mxfp4 *)data)[group].codes, codes);
            break;
        }
        for (size_t j = 0; j < 16; j++) {
            codes[2 * j] = data[group * 16 + j] & 15;
            codes[2 * j + 1] = data[group * 16 + j] >> 4;
        }
    }
}

/* The value of `code` at place `index` of a block with this header. */
NB_INLINE float nb_code_value(nb_type type, const uint8_t *header, int index, int code) {
    int centred = code - (int)nb_facts(type).zero_code;
    switch (type) {
    case NB_Q4_1: return nb_read_half(header) * (float)code + nb_read_half(header + 2);
    case NB_Q4_K:
    case NB_Q5_K: {
        const nb_k_header *k = (const nb_k_header *)header;
        return nb_read_half(k->scale) * (float)(nb_k_group_scale(k, index / NB_GROUP) * code) -
               nb_read_half(k->min_scale) * (float)nb_k_group_min(k, index / NB_GROUP);
    }
    case NB_Q6_K: return nb_read_half(header + 16) * (float)((int8_t)header[index / 16] * centred);
    case NB_MXFP4: return nb_mxfp4_value((unsigned)code) * nb_mxfp4_scale(header[0], false);
    default: return nb_read_half(header) * (float)centred;
    }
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
