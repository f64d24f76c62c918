/* MXFP4 expansion and the INT4 gather. Both write four to eight times what they read, so their speed is
 * that of the stores: a nibble goes to a lane, and lines of the output are requested well ahead. */

enum { WRITE_AHEAD_BYTES = 2048, GATHER_AHEAD_ROWS = 2 };

NB_INLINE void store_as(nb_type type, void *array, size_t index, floats values) {
    uint8_t *to = (uint8_t *)array + index * nb_facts(type).block_bytes;
    __builtin_prefetch(to + WRITE_AHEAD_BYTES, 1, 2);
    if (type == NB_F32)
        store_floats(to, values);
    else if (type == NB_F16)
        store_halves(to, values);
    else /* an MXFP4 value has two significant bits, so cutting it is exact */
        store_shorts(to, (words)values >> 16);
}

/* The magnitudes 1 to 6 are consecutive floats with one mantissa bit; 0 and 0.5 lie below them. */
NB_INLINE floats mxfp4_values(words codes) {
    words magnitude = codes & 7;
    words bits =
        ((words)((ints)magnitude > 1) & magnitude << 22) + ((words)((ints)magnitude > 0) & 0x3f000000);
    return (floats)(bits | (codes & 8) << 28);
}

NB_INLINE void expand_as(nb_type type, nb_expand_op op, uint64_t first_row, uint64_t end_row) {
    op.source.type = NB_MXFP4;
    bool paired = op.source.scales;
    size_t groups = op.source.columns / NB_GROUP;
    for (uint64_t row = first_row; row < end_row; row++) {
        const uint8_t *codes = nb_row_data(&op.source, row) + !paired;
        const uint8_t *exponent = nb_block_header(&op.source, row, 0);
        for (size_t group = 0; group < groups; group++) {
            __builtin_prefetch(codes + WRITE_AHEAD_BYTES, 0, 2);
            float scale = nb_mxfp4_scale(*exponent, op.ocp_scales);
            UNROLL for (size_t j = 0; j < NB_GROUP; j += LANES) {
                words nibbles =
                    paired ? load_nibbles(codes + j / 2) : load_bytes(codes + j % 16) >> j / 16 * 4;
                store_as(type, op.output, (row * groups + group) * NB_GROUP + j,
                         mxfp4_values(nibbles) * scale);
            }
            codes += paired ? 16 : sizeof(nb_block_mxfp4);
            exponent += paired ? 1 : sizeof(nb_block_mxfp4);
        }
    }
}

static void expand(const nb_expand_op *op, uint64_t first_row, uint64_t end_row) {
    if (op->output_type == NB_F32)
        expand_as(NB_F32, *op, first_row, end_row);
    else if (op->output_type == NB_F16)
        expand_as(NB_F16, *op, first_row, end_row);
    else
        expand_as(NB_BF16, *op, first_row, end_row);
}

NB_INLINE const uint8_t *table_row(const nb_gather_op *op, uint64_t id) {
    return op->table + id * ((op->width + 1) / 2);
}

NB_INLINE void gather_row(nb_type type, nb_gather_op op, uint64_t row, const uint8_t *later_row) {
    uint32_t id = op.ids[row], end = op.first_column + op.columns;
    const uint8_t *nibbles = table_row(&op, id);
    size_t origin = row * op.columns - op.first_column;
    for (uint32_t column = op.first_column; column < end;) {
        uint32_t block_end = op.scales ? NB_MIN(end, (column / op.scale_block + 1) * op.scale_block) : end;
        float scale = nb_gather_scale(&op, id, column);
        for (; column % 2 == 0 && column + LANES <= block_end; column += LANES) {
            __builtin_prefetch(later_row + column / 2, 0, 2);
            ints values = (ints)(load_nibbles(nibbles + column / 2) ^ op.flip) - 8;
            store_as(type, op.output, origin + column, to_floats(values) * scale);
        }
        if (column < block_end) {
            nb_store_float(type, op.output, origin + column, nb_gather_value(&op, id, column));
            column++;
        }
    }
}

static void gather(const nb_gather_op *op, uint64_t first_row, uint64_t end_row) {
    size_t row_bytes = (size_t)op->columns * nb_facts(op->output_type).block_bytes;
    for (uint64_t row = first_row; row < end_row; row++) {
        uint32_t later = op->ids[NB_MIN(row + GATHER_AHEAD_ROWS, end_row - 1)];
        const uint8_t *later_row = table_row(op, later < op->rows ? later : 0);
        if (op->ids[row] >= op->rows)
            memset((uint8_t *)op->output + row * row_bytes, 0, row_bytes);
        else if (op->output_type == NB_F32)
            gather_row(NB_F32, *op, row, later_row);
        else
            gather_row(NB_F16, *op, row, later_row);
    }
}
