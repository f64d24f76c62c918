/* Two panels (see panel.h) times any number of inputs, two vectors of rows at a time.
 *
 * With one input this streams the weights at the speed of memory; with many, the unpacking is shared
 * and the arithmetic is the limit. Either way a sum takes the same steps in the same order, so a result
 * does not depend on the batch. */
#include "backend/cpu/simd/unpack.h"

/* Weights are asked for twice: into L2 from far ahead, and into L1 just before their turn. A tier with
 * PREFETCHES_ONCE asks for them straight into L1. */
enum { FAR_BYTES = 4096, NEAR_BYTES = 512, ONCE_BYTES = 1536 };
/* The vectors of rows that run together: for codes, and for floats. */
enum { SIDES = 2, WIDE = REGISTERS / 16 };
enum { PANEL_VECTORS = NB_PANEL_ROWS / LANES };

NB_INLINE void prefetch(const uint8_t *from, size_t bytes) {
    UNROLL for (size_t at = 0; at < bytes; at += NB_LINE_BYTES) {
#ifdef PREFETCHES_ONCE
        __builtin_prefetch(from + at + ONCE_BYTES, 0, 3);
#else
        __builtin_prefetch(from + at + FAR_BYTES, 0, 2);
        __builtin_prefetch(from + at + NEAR_BYTES, 0, 3);
#endif
    }
}

/* The weights' scale comes last: an E8M0 one can be 2^126. */
NB_INLINE floats add_centred(const group_scales *weights, const nb_int8_group *input, ints dot, floats sums) {
    return multiply_add(to_floats(dot) * input->scale, weights->scale, sums);
}

/* The rows of a block that two vectors hold. */
typedef struct block_part {
    const uint8_t *lines[SIDES]; /* where the panel of each has its first group */
    size_t lanes[SIDES];
    block_scales scales[SIDES];
} block_part;

NB_INLINE size_t group_bytes(nb_layout layout) {
    return (size_t)nb_code_bits(layout) * NB_LINE_BYTES;
}

NB_INLINE const uint8_t *group_lines(nb_layout layout, const block_part *block, size_t v, uint32_t group) {
    return block->lines[v] + group * group_bytes(layout) + block->lanes[v] * 4;
}

/* Each vector of a panel asks for a share of its lines, so that every pass keeps memory busy. */
NB_INLINE void prefetch_group(nb_layout layout, const block_part *block, size_t v, uint32_t group) {
    size_t share = nb_round_up(group_bytes(layout) / PANEL_VECTORS, NB_LINE_BYTES);
    prefetch(block->lines[v] + group * group_bytes(layout) + block->lanes[v] / LANES * share, share);
}

#ifdef HAS_BYTE_DOT
#include "backend/cpu/simd/byte_dots.h"
#else
#include "backend/cpu/simd/pair_dots.h"
#endif

NB_INLINE void multiply_codes(nb_layout layout, bool alone, const uint8_t *const *panels, uint32_t groups,
                              const nb_int8_group *inputs, uint32_t count, float *restrict sums) {
    uint32_t block_groups = nb_block_values(layout) / NB_GROUP;
    size_t header_bytes = (size_t)nb_header_bytes(layout) * NB_PANEL_ROWS;
    for (size_t first = 0, offset = 0; first < groups; first += block_groups) {
        NO_UNROLL for (size_t part = 0; part < NB_PAIR_ROWS / SIDES / LANES; part++) {
            block_part block = {0};
            UNROLL for (size_t v = 0; v < SIDES; v++) {
                size_t vector = part * SIDES + v;
                const uint8_t *header = panels[vector / PANEL_VECTORS] + offset;
                if (v % PANEL_VECTORS == 0)
                    prefetch(header, header_bytes);
                block.lines[v] = header + header_bytes;
                block.lanes[v] = vector % PANEL_VECTORS * LANES;
                unpack_header(layout, header, block.lanes[v], &block.scales[v]);
            }
            multiply_block(layout, alone, &block, NB_MIN(block_groups, groups - first),
                           inputs + first * count, count, sums + part * SIDES * LANES);
        }
        offset += (size_t)nb_block_bytes(layout) * NB_PANEL_ROWS;
    }
}

NB_INLINE void multiply_floats(nb_type type, const uint8_t *const *panels, uint32_t groups,
                               const nb_float_group *inputs, uint32_t count, nb_pair_sums *restrict sums) {
    enum { RUN = 8 };
    size_t column_bytes = (size_t)nb_float_bytes(type) * NB_PANEL_ROWS;
    for (size_t column = 0; column < (size_t)groups * NB_GROUP; column += RUN) {
        prefetch(panels[0] + column * column_bytes, RUN * column_bytes);
        prefetch(panels[1] + column * column_bytes, RUN * column_bytes);
        NO_UNROLL for (size_t row = 0; row < NB_PAIR_ROWS; row += (size_t)WIDE * LANES) {
            floats weights[WIDE][RUN], parts[WIDE];
            UNROLL for (size_t j = 0; j < (size_t)WIDE * RUN; j++) {
                size_t at = row + j / RUN * LANES;
                weights[j / RUN][j % RUN] =
                    load_as_floats(type, panels[at / NB_PANEL_ROWS],
                                   (column + j % RUN) * NB_PANEL_ROWS + at % NB_PANEL_ROWS);
            }
            for (size_t i = 0; i < count; i++) {
                const float *values = inputs[column / NB_GROUP * count + i].values + column % NB_GROUP;
                UNROLL for (size_t j = 0; j < (size_t)WIDE * RUN; j++) {
                    size_t k = j / WIDE, v = j % WIDE;
                    parts[v] = k ? multiply_add(weights[v][k], splat(values[k]), parts[v])
                                 : weights[v][k] * values[k];
                }
                UNROLL for (size_t v = 0; v < WIDE; v++) {
                    store_floats(sums[i] + row + v * LANES,
                                 load_floats(sums[i] + row + v * LANES) + parts[v]);
                }
            }
        }
    }
}

/* A function for each layout, so that each gets the registers to itself. */
#define MULTIPLY(layout, ...)                                                                                \
    __attribute__((noinline)) static void multiply_##layout(const uint8_t *const *panels, uint32_t groups,   \
                                                            const nb_int8_group *restrict inputs,            \
                                                            uint32_t count, float *restrict sums) {          \
        if (!nb_cpu_has_kernel(layout))                                                                      \
            __builtin_trap(); /* the back end has refused it */                                              \
        if (count == 1)                                                                                      \
            multiply_codes(layout, true, panels, groups, inputs, 1, sums);                                   \
        else                                                                                                 \
            multiply_codes(layout, false, panels, groups, inputs, count, sums);                              \
    }
NB_FOR_QUANTIZED_LAYOUTS(MULTIPLY)
#undef MULTIPLY

static void multiply(nb_layout layout, const uint8_t *first_panel, const uint8_t *second_panel,
                     uint32_t groups, const void *inputs, uint32_t count, nb_pair_sums *sums) {
    const uint8_t *panels[] = {first_panel, second_panel};
    memset(sums, 0, count * sizeof *sums);
    switch (layout) {
    case NB_LAYOUT_F32: multiply_floats(NB_F32, panels, groups, inputs, count, sums); break;
    case NB_LAYOUT_F16: multiply_floats(NB_F16, panels, groups, inputs, count, sums); break;
    case NB_LAYOUT_BF16: multiply_floats(NB_BF16, panels, groups, inputs, count, sums); break;
#define MULTIPLY(layout, ...)                                                                                \
    case layout: multiply_##layout(panels, groups, inputs, count, (float *)sums); break;
        NB_FOR_QUANTIZED_LAYOUTS(MULTIPLY)
#undef MULTIPLY
    }
}
