/* What the searches for scales share. Eight groups lie side by side, one in each lane, so that every loop
 * vectorizes with no change in the order of a sum. */
#ifndef NB_QUANT_QUANTIZE_SEARCH_H
#define NB_QUANT_QUANTIZE_SEARCH_H

#include "quant/quantize.h"

#include <math.h>

/* Each search is compiled twice. target_clones would do that, but Clang exports its resolvers. */
#ifdef __x86_64__
#define NB_DEFINE_SEARCH(name, call)                                                                         \
    __attribute__((target("avx2"))) static void name##_wide(const nb_row_span *span, void *out) {            \
        call;                                                                                                \
    }                                                                                                        \
    void name(const nb_row_span *span, void *out) {                                                          \
        if (__builtin_cpu_supports("avx2"))                                                                  \
            name##_wide(span, out);                                                                          \
        else                                                                                                 \
            (call);                                                                                          \
    }
#else
#define NB_DEFINE_SEARCH(name, call)                                                                         \
    void name(const nb_row_span *span, void *out) {                                                          \
        call;                                                                                                \
    }
#endif

enum { NB_LANES = 8 };

/* Unrolled first, the loop would not be vectorized. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): it declares its argument */
#define NB_EACH_LANE(lane) _Pragma("GCC unroll 1") for (int lane = 0; lane < NB_LANES; lane++)

typedef struct nb_groups {
    int size;
    float lowest_code;
    float highest_code;
    float x[NB_GROUP][NB_LANES];
    float weight[NB_GROUP][NB_LANES]; /* of each value's squared error; 0 past the end of a row */
    float sum_weight[NB_LANES];
    float sum_x[NB_LANES];
} nb_groups;

/* Code q stands for step * q + offset. */
typedef struct nb_grid {
    float step[NB_LANES];
    float offset[NB_LANES];
} nb_grid;

/* Weighted sums over a group's codes. They give its error for any step and offset. */
typedef struct nb_code_sums {
    float q[NB_LANES];
    float qq[NB_LANES];
    float qx[NB_LANES];
} nb_code_sums;

NB_INLINE float nb_nearest(float value, float lowest, float highest) {
    float rounded = value + 0x1.8p23F - 0x1.8p23F;
    rounded = rounded > lowest ? rounded : lowest;
    return rounded < highest ? rounded : highest;
}

/* About 0 for a step that no block can store. It has no branch, which would stop vectorizing. */
NB_INLINE float nb_inverse(float step) {
    return step / (step * step + 1e-30F);
}

/* The nearest half that is not below `value`, so that what is divided by it stays in range. */
NB_INLINE float nb_store_half_above(float value, nb_half_bytes bytes) {
    uint16_t half = nb_float_to_half(NB_MIN(value, NB_HALF_MAX));
    half += nb_half_to_float(half) < NB_MIN(value, NB_HALF_MAX);
    memcpy(bytes, &half, sizeof half);
    return nb_half_to_float(half);
}

NB_INLINE void nb_load_groups(nb_groups *groups, const nb_row_span *span, int first, int size,
                              int lowest_code, int highest_code) {
    groups->size = size;
    groups->lowest_code = (float)lowest_code;
    groups->highest_code = (float)highest_code;
    NB_EACH_LANE(lane) {
        groups->sum_weight[lane] = groups->sum_x[lane] = 0;
    }
    for (int j = 0; j < size; j++)
        NB_EACH_LANE(lane) {
            groups->x[j][lane] = span->values[first + lane * size + j];
            groups->weight[j][lane] = span->importance[first + lane * size + j];
            groups->sum_weight[lane] += groups->weight[j][lane];
            groups->sum_x[lane] += groups->weight[j][lane] * groups->x[j][lane];
        }
}

NB_INLINE float nb_code_of(const nb_groups *groups, int j, int lane, float offset, float inverse_step) {
    return nb_nearest((groups->x[j][lane] - offset) * inverse_step, groups->lowest_code,
                      groups->highest_code);
}

/* Rounds every value to its grid. */
NB_INLINE nb_code_sums nb_sum_codes(const nb_groups *groups, const nb_grid *grid) {
    nb_code_sums sums;
    NB_EACH_LANE(lane) {
        float inverse = nb_inverse(grid->step[lane]);
        float q = 0;
        float qq = 0;
        float qx = 0;
#pragma GCC unroll 32
        for (int j = 0; j < groups->size; j++) {
            float code = nb_code_of(groups, j, lane, grid->offset[lane], inverse);
            float weighted = groups->weight[j][lane] * code;
            q += weighted;
            qq += weighted * code;
            qx += weighted * groups->x[j][lane];
        }
        sums.q[lane] = q;
        sums.qq[lane] = qq;
        sums.qx[lane] = qx;
    }
    return sums;
}

/* The squared error, less that of a group of zeros. */
NB_INLINE float nb_group_error(const nb_groups *groups, const nb_code_sums *sums, const nb_grid *grid,
                               int lane) {
    float step = grid->step[lane];
    float offset = grid->offset[lane];
    return step * (step * sums->qq[lane] + 2 * (offset * sums->q[lane] - sums->qx[lane])) +
           offset * (offset * groups->sum_weight[lane] - 2 * groups->sum_x[lane]);
}

/* The best grid so far for each group. Zeroed, it holds the grid that makes every value 0. */
typedef struct nb_best_grid {
    nb_grid grid;
    float error[NB_LANES];
} nb_best_grid;

NB_INLINE void nb_keep_better(nb_best_grid *best, const nb_groups *groups, const nb_code_sums *sums,
                              const nb_grid *grid) {
    NB_EACH_LANE(lane) {
        float error = nb_group_error(groups, sums, grid, lane);
        if (error < best->error[lane]) {
            best->error[lane] = error;
            best->grid.step[lane] = grid->step[lane];
            best->grid.offset[lane] = grid->offset[lane];
        }
    }
}

/* For types without minimums. A step's sign puts the group's largest value on the negative side, which has
 * one code more; the trials move that value inwards by quarters of a step. */
NB_INLINE nb_grid nb_find_free_steps(const nb_groups *groups, int trials) {
    float extreme[NB_LANES] = {0};
    for (int j = 0; j < groups->size; j++)
        NB_EACH_LANE(lane) {
            float x = groups->x[j][lane];
            extreme[lane] = fabsf(x) > fabsf(extreme[lane]) ? x : extreme[lane];
        }
    nb_best_grid best = {0};
    for (int trial = 0; trial < trials; trial++) {
        nb_grid grid = {0};
        NB_EACH_LANE(lane) {
            grid.step[lane] = extreme[lane] / (groups->lowest_code - 0.75F + 0.25F * (float)trial);
        }
        nb_code_sums sums = nb_sum_codes(groups, &grid);
        NB_EACH_LANE(lane) {
            grid.step[lane] = sums.qx[lane] * nb_inverse(sums.qq[lane]);
        }
        nb_keep_better(&best, groups, &sums, &grid);
    }
    return best.grid;
}

#endif
