// Writes the layout of packed.wgsl: one word for each thread. Only a window of the source is bound, of rows
// or, if it is transposed, of columns; words from outside it are left to another dispatch.

fn float_bits(row: u32, column: u32) -> u32 {
    let bits = data_word(row * p.row_stride + (column - p.first_column) * p.column_stride);
    return select(0u, bits & (0xffffffffu >> (32u - BITS)), column < p.columns);
}

fn three_bit_word(row: u32, group: u32, plane: u32) -> u32 {
    let seventh = stored_codes(row, group, 24u);
    let eighth = stored_codes(row, group, 28u);
    let low_bits = select(seventh, eighth, plane == 1u) & 0x03030303u;
    let top_bits = ((seventh & 0x04040404u) >> 2u) | ((eighth & 0x04040404u) >> 1u);
    return stored_codes(row, group, plane * 8u) | (stored_codes(row, group, plane * 8u + 4u) << 3u) |
           (select(low_bits, top_bits, plane == 2u) << 6u);
}

fn code_word(row: u32, group: u32, plane: u32) -> u32 {
    if HAS_GRID {
        return stored_grid_word(row, group, plane);
    } else if BITS == 3u {
        return three_bit_word(row, group, plane);
    }
    let bits = select(max(BITS, 4u) - 4u, min(BITS, 4u), plane < 4u);
    let mask = ((1u << bits) - 1u) * 0x01010101u;
    var word = 0u;
    for (var shift = 0u; shift < 8u; shift += bits) {
        let codes = stored_codes(row, group, (plane % 4u * 8u + shift) / bits * 4u);
        word |= ((codes >> (plane / 4u * 4u)) & mask) << shift;
    }
    return word;
}

fn scale_plane_word(row: u32, plane: u32) -> u32 {
    const bits = max(SCALE_BITS, 8u);
    var word = 0u;
    for (var i = 0u; i < 32u / bits; i++) {
        let group = min(plane * 32u / bits + i, p.groups - 1u);
        word |= (stored_group_scale(row, group) & ((1u << bits) - 1u)) << (i * bits);
    }
    return word;
}

fn run(workgroup: u32) {
    let slabs = ceil_div(p.planes, THREADS / 16u);
    let tile = p.first_tile + workgroup / slabs;
    let plane = workgroup % slabs * (THREADS / 16u) + thread / 16u;
    let own_row = tile % p.expert_tiles * 16u + thread % 16u;
    if plane >= p.planes || own_row >= p.rows {
        return;
    }
    var row = tile / p.expert_tiles * p.rows + own_row;
    if at.order != ABSENT {
        row = order[at.order + row];
    }
    row -= p.first_row;
    let column = plane * 32u / BITS;
    if row >= p.window_rows || (BITS >= 16u && column - p.first_column >= p.window_columns) {
        return;
    }
    var word: u32;
    if BITS == 32u {
        word = float_bits(row, column);
    } else if BITS == 16u {
        word = float_bits(row, column) | (float_bits(row, column + 1u) << 16u);
    } else if plane < p.scale_plane {
        word = code_word(row, plane / BITS, plane % BITS);
    } else if plane < p.block_plane {
        word = scale_plane_word(row, plane - p.scale_plane);
    } else {
        word = stored_block_scale(row, plane - p.block_plane);
    }
    packed[at.packed + (workgroup / slabs * p.planes + plane) * 16u + thread % 16u] = word;
}
