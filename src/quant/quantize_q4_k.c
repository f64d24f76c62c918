/* Q4_K by least squares, in two stages. Each group first gets its best free grid: many ranges are tried,
 * and each is refitted to the codes that it gave. The grids are then moved to the 6-bit multiples that
 * the block can store, trying the neighbours, since a step that is rounded up wants another minimum. */
#include "quant/quantize.h"
#include "quant/quantize_search.h"

enum { TOP_CODE = 15, TOP_MULTIPLE = 63, REFITS = 2 };

/* How far inside a group's extremes a trial range starts and ends, in steps. */
static const float insets[] = {-0.45F, -0.15F, 0.1F, 0.35F, 0.65F};

/* Replaces `grid` with the one that best fits its codes. The format's offsets are never positive. */
NB_INLINE void try_grid(nb_best_grid *best, const nb_groups *groups, nb_grid grid) {
    nb_code_sums sums = nb_sum_codes(groups, &grid);
    NB_EACH_LANE(lane) {
        float spread = groups->sum_weight[lane] * sums.qq[lane] - sums.q[lane] * sums.q[lane];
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
        grid.step[lane] = (high[lane] - low[lane]) / TOP_CODE;
        grid.offset[lane] = low[lane];
    }
    nb_code_sums sums = nb_sum_codes(groups, &grid);
    nb_keep_better(&best, groups, &sums, &grid);
    for (size_t below = 0; below < NB_COUNT(insets); below++)
        for (size_t above = 0; above < NB_COUNT(insets); above++) {
            NB_EACH_LANE(lane) {
                grid.step[lane] = (high[lane] - low[lane]) / (TOP_CODE + insets[below] + insets[above]);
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
                float minimum =
                    (grid.step[lane] - wanted->step[lane]) * (TOP_CODE / 2.0F) - wanted->offset[lane];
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

NB_INLINE void search(const float *values, uint32_t count, nb_block_q4_k *block) {
    nb_groups groups;
    nb_load_groups(&groups, values, (int)count, NB_GROUP, 0, TOP_CODE);
    nb_grid grid = find_free_grids(&groups);
    float largest_step = 0;
    float largest_min = 0;
    NB_EACH_LANE(lane) {
        largest_step = NB_MAX(grid.step[lane], largest_step);
        largest_min = NB_MAX(-grid.offset[lane], largest_min);
    }
    memset(block, 0, sizeof *block);
    float scale = nb_store_half_above(largest_step / TOP_MULTIPLE, block->header.scale);
    float min_scale = nb_store_half_above(largest_min / TOP_MULTIPLE, block->header.min_scale);
    grid = find_stored_grids(&groups, &grid, scale, min_scale);
    NB_EACH_LANE(lane) {
        pack_multiples(&block->header, lane,
                       (int)nb_nearest(grid.step[lane] * nb_inverse(scale), 0, TOP_MULTIPLE),
                       (int)nb_nearest(-grid.offset[lane] * nb_inverse(min_scale), 0, TOP_MULTIPLE));
        float inverse = nb_inverse(grid.step[lane]);
        for (int j = 0; j < NB_GROUP; j++)
            block->chunks[lane / 2][j] |=
                (uint8_t)((int)nb_code_of(&groups, j, lane, grid.offset[lane], inverse) << lane % 2 * 4);
    }
}

NB_WIDE_VECTORS static void search_wide(const float *values, uint32_t count, nb_block_q4_k *block) {
    search(values, count, block);
}

void nb_quantize_q4_k(const float *values, uint32_t count, nb_block_q4_k *block) {
    if (NB_HAS_WIDE_VECTORS())
        search_wide(values, count, block);
    else
        search(values, count, block);
}
