/* MXFP4 expansion and the INT4 gather. Both write four to eight times what they read, so their speed is
 * that of the stores. A nibble goes to a lane, and values leave 32 at a time: past the caches if the
 * caller says so, and otherwise to lines that were requested well ahead. */

enum { AHEAD_BYTES = 2048, GATHER_AHEAD_ROWS = 2 };

NB_INLINE void narrow(nb_type type, const floats *values, words *stored) {
    UNROLL for (size_t i = 0; i < GROUP_VECTORS; i++) {
        if (type == NB_F32)
            stored[i] = (words)values[i];
        else if (type == NB_F16 && i % 2)
            stored[i / 2] = pack_halves(values[i - 1], values[i]);
        else if (i % 2) /* an MXFP4 value has two significant bits, so cutting it to bf16 is exact */
            stored[i / 2] = pack_shorts((words)values[i - 1] >> 16, (words)values[i] >> 16);
    }
}

NB_INLINE void store_group(nb_type type, void *array, size_t index, const words *stored, bool streaming) {
    size_t bytes = (size_t)NB_GROUP * nb_float_bytes(type);
    uint8_t *to = (uint8_t *)array + index * nb_float_bytes(type);
    streaming &= (uintptr_t)to % STREAM_ALIGNMENT == 0;
    UNROLL for (size_t at = 0; at < bytes; at += VECTOR_BYTES) {
        if (streaming) {
            stream_words(to + at, stored[at / VECTOR_BYTES]);
            continue;
        }
        if (at % NB_LINE_BYTES == 0)
            __builtin_prefetch(to + at + AHEAD_BYTES, 1);
        store_floats(to + at, (floats)stored[at / VECTOR_BYTES]);
    }
}

/* The magnitudes 1 to 6 are consecutive floats with one mantissa bit; 0 and 0.5 lie below them. */
NB_INLINE floats mxfp4_values(words codes) {
    words magnitude = codes & 7;
    words bits =
        ((words)((ints)magnitude > 1) & magnitude << 22) + ((words)((ints)magnitude > 0) & 0x3f000000);
    return (floats)(bits | (codes & 8) << 28);
}

NB_INLINE void expand_as(nb_type type, nb_expand_op op, uint64_t first_row, uint64_t end_row,
                         bool streaming) {
    op.source.type = NB_MXFP4;
    bool paired = op.source.scales;
    size_t groups = op.source.columns / NB_GROUP;
    for (uint64_t row = first_row; row < end_row; row++) {
        const uint8_t *codes = nb_row_data(&op.source, row) + !paired;
        const uint8_t *exponent = nb_block_header(&op.source, row, 0);
        for (size_t group = 0; group < groups; group++) {
            __builtin_prefetch(codes + AHEAD_BYTES, 0, 2);
            float scale = nb_mxfp4_scale(*exponent, op.ocp_scales);
            floats values[GROUP_VECTORS];
            UNROLL for (size_t j = 0; j < NB_GROUP; j += LANES) {
                words nibbles =
                    paired ? load_nibbles(codes + j / 2) : load_bytes(codes + j % 16) >> j / 16 * 4;
                values[j / LANES] = mxfp4_values(nibbles) * scale;
            }
            words stored[GROUP_VECTORS];
            narrow(type, values, stored);
            store_group(type, op.output, (row * groups + group) * NB_GROUP, stored, streaming);
            codes += paired ? 16 : sizeof(nb_block_mxfp4);
            exponent += paired ? 1 : sizeof(nb_block_mxfp4);
        }
    }
}

static void expand(const nb_expand_op *op, uint64_t first_row, uint64_t end_row, bool streaming) {
    if (op->output_type == NB_F32)
        expand_as(NB_F32, *op, first_row, end_row, streaming);
    else if (op->output_type == NB_F16)
        expand_as(NB_F16, *op, first_row, end_row, streaming);
    else
        expand_as(NB_BF16, *op, first_row, end_row, streaming);
}

NB_INLINE const uint8_t *table_row(const nb_gather_op *op, uint64_t id) {
    return op->table + id * ((op->width + 1) / 2);
}

/* With one scale there are only 16 results. Looking up their two bytes takes half the instructions. */
typedef struct half_table {
    uint8_t low[16], high[16];
} half_table;

NB_INLINE void look_up_group(const half_table *table, const uint8_t *nibbles, words *stored) {
    UNROLL for (size_t i = 0; i < GROUP_VECTORS / 2; i++) {
        words pairs = load_bytes(nibbles + i * LANES);
        pairs = (pairs | pairs << 12) & 0x000f000f;
        stored[i] = (look_up_bytes(table->low, pairs) & 0x00ff00ff) |
                    (look_up_bytes(table->high, pairs << 8) & 0xff00ff00);
    }
}

NB_INLINE void scale_group(nb_type type, const uint8_t *nibbles, uint32_t flip, float scale, words *stored) {
    floats values[GROUP_VECTORS];
    UNROLL for (size_t i = 0; i < GROUP_VECTORS; i++) {
        values[i] = to_floats((ints)(load_nibbles(nibbles + i * LANES / 2) ^ flip) - 8) * scale;
    }
    narrow(type, values, stored);
}

NB_INLINE void gather_row(nb_type type, nb_gather_op op, const half_table *table, uint64_t row,
                          const uint8_t *later_row, bool streaming) {
    uint32_t id = op.ids[row], end = op.first_column + op.columns;
    const uint8_t *nibbles = table_row(&op, id);
    size_t origin = row * op.columns - op.first_column;
    for (uint32_t column = op.first_column; column < end;) {
        uint32_t block_end = op.scales ? NB_MIN(end, (column / op.scale_block + 1) * op.scale_block) : end;
        float scale = nb_gather_scale(&op, id, column);
        for (; column % 2 == 0 && column + NB_GROUP <= block_end; column += NB_GROUP) {
            if (column % (2 * NB_LINE_BYTES) < NB_GROUP)
                __builtin_prefetch(later_row + column / 2, 0, 2);
            words stored[GROUP_VECTORS];
            if (table)
                look_up_group(table, nibbles + column / 2, stored);
            else
                scale_group(type, nibbles + column / 2, op.flip, scale, stored);
            store_group(type, op.output, origin + column, stored, streaming);
        }
        if (column < block_end) {
            nb_store_float(type, op.output, origin + column, nb_gather_value(&op, id, column));
            column++;
        }
    }
}

static void gather(const nb_gather_op *op, uint64_t first_row, uint64_t end_row, bool streaming) {
    size_t row_bytes = (size_t)op->columns * nb_float_bytes(op->output_type);
    half_table table;
    for (uint32_t nibble = 0; nibble < 16; nibble++) {
        uint16_t half = nb_float_to_half((float)((int)(nibble ^ op->flip) - 8) * op->scale);
        table.low[nibble] = (uint8_t)half;
        table.high[nibble] = (uint8_t)(half >> 8);
    }
    for (uint64_t row = first_row; row < end_row; row++) {
        uint32_t later = op->ids[NB_MIN(row + GATHER_AHEAD_ROWS, end_row - 1)];
        const uint8_t *later_row = table_row(op, later < op->rows ? later : 0);
        if (op->ids[row] >= op->rows)
            memset((uint8_t *)op->output + row * row_bytes, 0, row_bytes);
        else if (op->output_type == NB_F32)
            gather_row(NB_F32, *op, NULL, row, later_row, streaming);
        else if (op->scales)
            gather_row(NB_F16, *op, NULL, row, later_row, streaming);
        else
            gather_row(NB_F16, *op, &table, row, later_row, streaming);
    }
}
