/* The types that have one F16 scale for each group of 32 values. */
#include "quant/quantize_search.h"

NB_INLINE void search(const nb_row_span *span, int zero_code, int trials, uint8_t *blocks, size_t block_bytes,
                      uint8_t codes[NB_LANES][NB_GROUP]) {
    nb_groups groups;
    nb_load_groups(&groups, span, 0, NB_GROUP, -zero_code, zero_code - 1);
    nb_grid grid = nb_find_free_steps(&groups, trials);
    NB_EACH_LANE(lane) {
        uint16_t half = nb_float_to_half(NB_MAX(NB_MIN(grid.step[lane], NB_HALF_MAX), -NB_HALF_MAX));
        memcpy(blocks + lane * block_bytes, &half, sizeof half);
        float inverse = nb_inverse(nb_half_to_float(half));
        for (int j = 0; j < NB_GROUP; j++)
            codes[lane][j] = (uint8_t)((int)nb_code_of(&groups, j, lane, 0, inverse) + zero_code);
    }
}

NB_INLINE void search_q4_0(const nb_row_span *span, nb_block_q4_0 *blocks) {
    uint8_t codes[NB_LANES][NB_GROUP];
    search(span, 8, 10, (uint8_t *)blocks, sizeof *blocks, codes);
    for (int group = 0; group < NB_LANES; group++)
        nb_join_nibbles(codes[group], blocks[group].codes);
}

NB_INLINE void search_q5_0(const nb_row_span *span, nb_block_q5_0 *blocks) {
    uint8_t codes[NB_LANES][NB_GROUP];
    search(span, 16, 16, (uint8_t *)blocks, sizeof *blocks, codes);
    for (int group = 0; group < NB_LANES; group++) {
        nb_join_nibbles(codes[group], blocks[group].codes);
        for (int j = 0; j < NB_GROUP; j++)
            blocks[group].high_bits[j / 8] |= (uint8_t)(codes[group][j] >> 4 << j % 8);
    }
}

/* At 8 bits, a search would gain too little to pay for its time. */
NB_INLINE void round_q8_0(const nb_row_span *span, nb_block_q8_0 *blocks) {
    for (int group = 0; group < NB_LANES; group++) {
        const float *values = span->values + group * NB_GROUP;
        float largest = 0;
        for (int j = 0; j < NB_GROUP; j++)
            largest = NB_MAX(fabsf(values[j]), largest);
        float inverse = nb_inverse(nb_store_half_above(largest / 127, blocks[group].scale));
        for (int j = 0; j < NB_GROUP; j++)
            blocks[group].codes[j] = (int8_t)nb_nearest(values[j] * inverse, -127, 127);
    }
}

NB_DEFINE_SEARCH(nb_quantize_q4_0, search_q4_0(span, out))
NB_DEFINE_SEARCH(nb_quantize_q5_0, search_q5_0(span, out))
NB_DEFINE_SEARCH(nb_quantize_q8_0, round_q8_0(span, out))
