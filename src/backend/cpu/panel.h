/* The CPU's weight layout. A panel is 16 rows, one to each 32-bit lane of a 64-byte line:
 *
 *   panel   | block 0                               | block 1 ...
 *   block   | header fields, each for all 16 rows   | group 0 | group 1 | ...   (1 or 8 groups)
 *   group   | line 0 | line 1 | line 2 | line 3     | a line for each bit past the fourth
 *   lane of line i: 4 bytes; byte j has code 4i + j in its low nibble and code 16 + 4i + j in its high one
 *
 * A mask turns a line into four codes for each of 16 rows, which is what a byte dot product takes
 * beside four broadcast activations: no shuffle and no horizontal sum. Eight-bit codes take eight
 * plain lines, and floats are stored [column][16 rows]. A panel is no larger than its source rows. */
#ifndef NB_BACKEND_CPU_PANEL_H
#define NB_BACKEND_CPU_PANEL_H

#include "backend/ops.h"

#ifdef NB_WITH_UBSAN /* gcc refuses to unroll a loop whose condition has one of its checks */
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif
#define NO_UNROLL _Pragma("GCC unroll 1")

enum { NB_PANEL_ROWS = 16, NB_LINE_BYTES = 64, NB_GROUP_WORDS = NB_GROUP / 4 };

NB_INLINE uint32_t nb_group_count(uint32_t columns) {
    return (columns + NB_GROUP - 1) / NB_GROUP;
}

NB_INLINE uint32_t nb_panel_count(uint32_t rows) {
    return (rows + NB_PANEL_ROWS - 1) / NB_PANEL_ROWS;
}

NB_INLINE uint64_t nb_panel_bytes(const nb_packed *matrix) {
    nb_type_facts facts = nb_facts(matrix->type);
    uint64_t groups = nb_group_count(matrix->columns);
    if (nb_is_float(matrix->type))
        return groups * NB_GROUP * NB_PANEL_ROWS * facts.block_bytes;
    return nb_ceil_div(matrix->columns, facts.block_values) * facts.header_bytes * NB_PANEL_ROWS +
           groups * facts.code_bits * NB_LINE_BYTES;
}

/* Panels are numbered through all experts. */
NB_INLINE uint8_t *nb_panel(const nb_packed *matrix, uint64_t panel) {
    return (uint8_t *)matrix->data + panel * nb_panel_bytes(matrix);
}

void nb_pack_panel(const nb_rows *source, const nb_packed *matrix, uint64_t panel);
void nb_unpack_row(const nb_packed *matrix, uint32_t row, float *values);

#endif
