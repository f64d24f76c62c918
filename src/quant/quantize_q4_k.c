/* Q4_K and Q5_K by least squares, in two stages. Each group first gets its best free grid: many ranges are
 * tried, and each is refitted to the codes that it gave. The grids are then moved to the 6-bit multiples that
 * the block can store, trying the neighbours, since a step that is rounded up wants another minimum. */
#include "quant/quantize_search.h"

enum { TOP_MULTIPLE = 63, REFITS = 2 };

/* How far inside a group's extremes a trial range starts and ends, in steps. */
static const float insets[] = {-0.45F, -0.15F, 0.1F, 0.35F, 0.65F};

/* Replaces `grid` with the one that best fits its codes. The format's offsets are never positive. */
NB_INLINE void try_grid(nb_best_grid *best, const nb_groups *groups, nb_grid grid) {
    nb_code_sums sums = nb_sum_codes(groups, &grid);
    NB_EACH_LANE(lane) {
        float spread = groups->sum_weight[lane] * sums.qq[lane] - sums.q[lane] * sums.q[lane];
        /* Equal codes leave only rounding noise here. */
        spread = spread > 1e-5F * sums.q[lane] * sums.q[lane] ? spread : 0;
        grid.offset[lane] =
            (sums.qq[lane] * groups->sum_x[lane] - sums.q[lane] * sums.qx[lane]) * nb_inverse(spread);
    }
    NB_EACH_LANE(lane) {
        grid.offset[lane] = NB_MIN(grid.offset[lane], 0);
        grid.step[lane] = (sums.qx[lane] - grid.offset[lane] * sums.q[lane]) * nb_inverse(sums.qq[lane]);
    }
    nb_keep_better(best, groups, &sums, &grid);
}

NB_INLINE nb_grid find_free_grids(const nb_groups *groups) {
    float low[NB_LANES] = {0};
    float high[NB_LANES];
    memcpy(high, groups->x[0], sizeof high);
    for (int j = 0; j < NB_GROUP; j++)
        NB_EACH_LANE(lane) {
            low[lane] = NB_MIN(low[lane], groups->x[j][lane]);
            high[lane] = NB_MAX(high[lane], groups->x[j][lane]);
        }
    nb_best_grid best = {0};
    /* Equal codes fit no line, so a constant group needs its plain range as a start. */
    nb_grid grid;
    NB_EACH_LANE(lane) {
        grid.step[lane] = (high[lane] - low[lane]) / groups->highest_code;
        grid.offset[lane] = low[lane];
    }
    nb_code_sums sums = nb_sum_codes(groups, &grid);
    nb_keep_better(&best, groups, &sums, &grid);
    for (size_t below = 0; below < NB_COUNT(insets); below++)
        for (size_t above = 0; above < NB_COUNT(insets); above++) {
            NB_EACH_LANE(lane) {
                grid.step[lane] =
                    (high[lane] - low[lane]) / (groups->highest_code + insets[below] + insets[above]);
                grid.offset[lane] = low[lane] + insets[below] * grid.step[lane];
            }
            try_grid(&best, groups, grid);
        }
    for (int i = 0; i < REFITS; i++)
        try_grid(&best, groups, best.grid);
    return best.grid;
}

NB_INLINE nb_grid find_stored_grids(const nb_groups *groups, const nb_grid *wanted, float scale,
                                    float min_scale) {
    nb_best_grid best = {0};
    for (int step_change = -1; step_change <= 1; step_change++)
        for (int min_change = -1; min_change <= 1; min_change++) {
            nb_grid grid;
            NB_EACH_LANE(lane) {
                float multiple = wanted->step[lane] * nb_inverse(scale) + (float)step_change;
                grid.step[lane] = scale * nb_nearest(multiple, 0, TOP_MULTIPLE);
                /* The middle of the grid, where most values are, stays in place. */
                float minimum = (grid.step[lane] - wanted->step[lane]) * (groups->highest_code / 2.0F) -
                                wanted->offset[lane];
                multiple = minimum * nb_inverse(min_scale) + (float)min_change;
                grid.offset[lane] = -min_scale * nb_nearest(multiple, 0, TOP_MULTIPLE);
            }
            nb_code_sums sums = nb_sum_codes(groups, &grid);
            nb_keep_better(&best, groups, &sums, &grid);
        }
    return best.grid;
}

static void pack_multiples(nb_k_header *header, int group, int step, int minimum) {
    uint8_t *bytes = header->groups;
    if (group < 4) {
        bytes[group] = (uint8_t)step;
        bytes[group + 4] = (uint8_t)minimum;
        return;
    }
    bytes[group + 4] = (uint8_t)((step & 15) | (minimum & 15) << 4);
    bytes[group - 4] |= (uint8_t)(step >> 4 << 6);
    bytes[group] |= (uint8_t)(minimum >> 4 << 6);
}

NB_INLINE void search(const nb_row_span *span, int top_code, nb_k_header *header, uint8_t (*chunks)[NB_GROUP],
                      uint8_t *high_bits) {
    nb_groups groups;
    nb_load_groups(&groups, span, 0, NB_GROUP, 0, top_code);
    nb_grid grid = find_free_grids(&groups);
    float largest_step = 0;
    float largest_min = 0;
    NB_EACH_LANE(lane) {
        largest_step = NB_MAX(grid.step[lane], largest_step);
        largest_min = NB_MAX(-grid.offset[lane], largest_min);
    }
    float scale = nb_store_half_above(largest_step / TOP_MULTIPLE, header->scale);
    float min_scale = nb_store_half_above(largest_min / TOP_MULTIPLE, header->min_scale);
    grid = find_stored_grids(&groups, &grid, scale, min_scale);
    NB_EACH_LANE(lane) {
        pack_multiples(header, lane, (int)nb_nearest(grid.step[lane] * nb_inverse(scale), 0, TOP_MULTIPLE),
                       (int)nb_nearest(-grid.offset[lane] * nb_inverse(min_scale), 0, TOP_MULTIPLE));
        float inverse = nb_inverse(grid.step[lane]);
        for (int j = 0; j < NB_GROUP; j++) {
            int code = (int)nb_code_of(&groups, j, lane, grid.offset[lane], inverse);
            chunks[lane / 2][j] |= (uint8_t)((code & 15) << lane % 2 * 4);
            if (high_bits)
                high_bits[j] |= (uint8_t)(code >> 4 << lane);
        }
    }
}

NB_INLINE void search_q4_k(const nb_row_span *span, nb_block_q4_k *block) {
    search(span, 15, &block->header, block->chunks, NULL);
}

NB_INLINE void search_q5_k(const nb_row_span *span, nb_block_q5_k *block) {
    search(span, 31, &block->header, block->chunks, block->high_bits);
}

NB_DEFINE_SEARCH(nb_quantize_q4_k, search_q4_k(span, out))
NB_DEFINE_SEARCH(nb_quantize_q5_k, search_q5_k(span, out))
