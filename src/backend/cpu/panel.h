/* How the CPU holds weights. A panel is 16 rows, one to each 32-bit lane of a 64-byte line:
 *
 *   panel   | block 0                               | block 1 ...
 *   block   | header fields, each for all 16 rows   | group 0 | group 1 | ...   (1, 4 or 8 groups)
 *   group   | line 0 | line 1 | line 2 | line 3     | a line for a fifth bit
 *   lane of line i: 4 bytes; byte j has code 4i + j in its low nibble and code 16 + 4i + j in its high one
 *
 * A mask turns a line into four codes for each of 16 rows, which is what a byte dot product takes
 * beside four broadcast activations: no shuffle and no horizontal sum. Eight-bit codes take eight
 * plain lines, and floats are stored [column][16 rows].
 *
 * Three-bit codes take three lines. With a to h for codes j, 4 + j, ... 28 + j, byte j of a lane is
 *
 *   line 0: ggbbbaaa    line 1: hhdddccc    line 2: hgfffeee   (g and h have their top bits in line 2)
 *
 * Two-bit codes take two: ddccbbaa and hhggffee. Six-bit codes take ddaaaaaa, ddbbbbbb and ddcccccc, with d's
 * lowest bits first, and three more for e to h. With a grid, a line has one of the words of grids.h. */
#ifndef NB_BACKEND_CPU_PANEL_H
#define NB_BACKEND_CPU_PANEL_H

#include "backend/ops.h"

#define UNROLL NB_UNROLL
#define NO_UNROLL _Pragma("GCC unroll 1")

enum { NB_PANEL_ROWS = 16, NB_LINE_BYTES = 64, NB_GROUP_WORDS = NB_GROUP / 4 };

NB_INLINE uint32_t nb_group_count(uint32_t columns) {
    return (columns + NB_GROUP - 1) / NB_GROUP;
}

NB_INLINE uint32_t nb_panel_count(uint32_t rows) {
    return (rows + NB_PANEL_ROWS - 1) / NB_PANEL_ROWS;
}

/* The limits are those of simd/multiply.h, whose sums must fit 16 bits. */
NB_INLINE bool nb_cpu_has_kernel(nb_layout layout) {
    if (!nb_is_within(layout, NB_SCALE_ODD, NB_GRID_4_512))
        return false;
    uint32_t bits = nb_code_bits(layout);
    if (nb_has_grid(layout))
        return true;
    if (nb_has_half_scales(layout))
        return nb_has_minimums(layout) ? bits == 2 : bits == 3 || bits == 6;
    return bits == 4 || bits == 5 || (bits == 8 && !nb_has_minimums(layout));
}

NB_INLINE uint64_t nb_panel_bytes(const nb_packed *matrix) {
    nb_layout layout = matrix->layout;
    uint64_t groups = nb_group_count(matrix->columns);
    if (nb_holds_floats(layout))
        return groups * NB_GROUP * NB_PANEL_ROWS * nb_block_bytes(layout);
    uint64_t blocks = nb_ceil_div(matrix->columns, nb_block_values(layout));
    return blocks * nb_header_bytes(layout) * NB_PANEL_ROWS + groups * nb_code_bits(layout) * NB_LINE_BYTES;
}

/* Panels are numbered through all experts. */
NB_INLINE uint8_t *nb_panel(const nb_packed *matrix, uint64_t panel) {
    return (uint8_t *)matrix->data + panel * nb_panel_bytes(matrix);
}

void nb_pack_panel(const nb_rows *source, const nb_packed *matrix, uint64_t panel);
void nb_unpack_row(const nb_packed *matrix, uint32_t row, float *values);

#endif
