/* Q6_K by least squares: each group's best free step, then the best 8-bit multiple near it. */
#include "quant/quantize_search.h"

enum { GROUP = 16, HALF_BLOCK = GROUP * NB_LANES, ZERO_CODE = 32, TOP_MULTIPLE = 127, TRIALS = 20 };

NB_INLINE nb_grid find_stored_steps(const nb_groups *groups, const nb_grid *wanted, float scale) {
    nb_best_grid best = {0};
    for (int change = -2; change <= 2; change++) {
        nb_grid grid = {0};
        NB_EACH_LANE(lane) {
            float multiple = wanted->step[lane] * nb_inverse(scale) + (float)change;
            grid.step[lane] = scale * nb_nearest(multiple, -TOP_MULTIPLE, TOP_MULTIPLE);
        }
        nb_code_sums sums = nb_sum_codes(groups, &grid);
        nb_keep_better(&best, groups, &sums, &grid);
    }
    return best.grid;
}

NB_INLINE void search(const nb_row_span *span, nb_block_q6_k *block) {
    nb_groups groups[2];
    nb_grid wanted[2];
    float largest = 0;
    for (int half = 0; half < 2; half++) {
        nb_load_groups(&groups[half], span, half * HALF_BLOCK, GROUP, -ZERO_CODE, ZERO_CODE - 1);
        wanted[half] = nb_find_free_steps(&groups[half], TRIALS);
        NB_EACH_LANE(lane) {
            largest = NB_MAX(fabsf(wanted[half].step[lane]), largest);
        }
    }
    float scale = nb_store_half_above(largest / TOP_MULTIPLE, block->scale);
    for (int half = 0; half < 2; half++) {
        nb_grid grid = find_stored_steps(&groups[half], &wanted[half], scale);
        NB_EACH_LANE(lane) {
            block->scales[half * NB_LANES + lane] =
                (int8_t)nb_nearest(grid.step[lane] * nb_inverse(scale), -TOP_MULTIPLE, TOP_MULTIPLE);
            float inverse = nb_inverse(grid.step[lane]);
            int part = lane / 2;
            for (int j = 0; j < GROUP; j++) {
                int code = (int)nb_code_of(&groups[half], j, lane, 0, inverse) + ZERO_CODE;
                int place = lane % 2 * GROUP + j;
                block->low_bits[half][part % 2][place] |= (uint8_t)((code & 15) << part / 2 * 4);
                block->high_bits[half][place] |= (uint8_t)(code >> 4 << part * 2);
            }
        }
    }
}

NB_DEFINE_SEARCH(nb_quantize_q6_k, search(span, out))
