/* Layouts whose codebook is a grid. There an index names a point, which has the magnitudes of eight weights
 * or of four, and each weight has a sign bit. A group of 32 weights is a word for each code bit:
 *
 *   word 0         the signs: bit i of nibble n belongs to nibble n of octet i
 *   word 1, or 2   the low byte of each index, in order
 *
 * In a grid of over 256 points, each half of a group has the rest of its indices above its scale.
 *
 * An octet is a word with the codes of eight weights: byte j has weight j in its low nibble, and weight 4 + j
 * in its high one. A point in grid_points.h is an octet without signs, or the low nibbles of one. */
#ifndef NB_QUANT_GRIDS_H
#define NB_QUANT_GRIDS_H

#include "quant/layouts.h"

enum { NB_MAX_GRID_WORDS = 3, NB_MAX_GRID_POINTS = 1024, NB_GROUP_OCTETS = NB_GROUP / 8 };

/* Of one group. */
NB_CONSTEXPR uint32_t nb_grid_indices(nb_layout layout) {
    return NB_GROUP / nb_point_weights(layout);
}

/* The bits of each index that lie in the header. */
NB_CONSTEXPR uint32_t nb_high_index_bits(nb_layout layout) {
    return nb_has_half_scales(layout) ? 8 / nb_grid_indices(layout) : 0;
}

/* 0 for a layout with no grid. */
NB_CONSTEXPR uint32_t nb_grid_size(nb_layout layout) {
    switch (nb_codebook_of(layout)) {
    case NB_GRID_8_256:
    case NB_GRID_4_256: return 256;
    case NB_GRID_8_512:
    case NB_GRID_4_512: return 512;
    case NB_GRID_8_1024: return 1024;
    default: return 0;
    }
}

/* Where a layout's points start in nb_grid_points. */
NB_CONSTEXPR uint32_t nb_first_point(nb_layout layout) {
    uint32_t points_of_eight = 256 + 512 + 1024;         /* those three grids come first */
    uint32_t smaller_grids = nb_grid_size(layout) - 256; /* as each is twice the one before */
    return (nb_point_weights(layout) == 8 ? 0 : points_of_eight) + smaller_grids;
}

/* The first bit of the nibble of an octet that has its weight j. */
NB_CONSTEXPR uint32_t nb_octet_shift(uint32_t j) {
    return j % 4 * 8 + j / 4 * 4;
}

/* Index i of the group whose bytes in the header start at `scales`. */
NB_INLINE uint32_t nb_grid_index(nb_layout layout, const uint32_t *words, const uint8_t *scales, uint32_t i) {
    uint32_t low = words[1 + i / 4] >> i % 4 * 8 & 255;
    uint32_t bits = nb_high_index_bits(layout);
    uint32_t high = scales[i * bits / 4] >> (4 + i * bits % 4) & ((1U << bits) - 1);
    return low | high << 8;
}

/* The code of the weight at place `index` of a block, whose group has these words. `points` is
 * nb_grid_points. */
NB_INLINE uint32_t nb_grid_code(nb_layout layout, const uint32_t *points, const uint8_t *header,
                                const uint32_t *words, uint32_t index) {
    const uint8_t *scales = header + index / NB_GROUP * nb_byte_scales(layout) / NB_GROUPS_PER_SUPER_BLOCK;
    uint32_t j = index % NB_GROUP;
    uint32_t point_weights = nb_point_weights(layout);
    uint32_t point = points[nb_first_point(layout) + nb_grid_index(layout, words, scales, j / point_weights)];
    uint32_t magnitude = point >> nb_octet_shift(j % point_weights) & 7;
    uint32_t sign = words[0] >> (nb_octet_shift(j % 8) + j / 8) & 1;
    return magnitude | sign << 3;
}

#endif
