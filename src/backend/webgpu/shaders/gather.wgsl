// INT4 rows by id, four values a thread. A window of the table is bound, and the first also writes the zeros.

fn scale_of(row: u32, column: u32) -> f32 {
    if at.scales == ABSENT {
        return p.scale;
    }
    let word = scale_word((row * p.groups + column / p.scale_block) * BLOCK_BYTES);
    return select(bitcast<f32>(word), unpack_pair(word).x, TYPE == F16);
}

fn run(workgroup: u32) {
    let slabs = ceil_div(p.columns, 4u * THREADS);
    let index = workgroup / slabs;
    let first = (workgroup % slabs * THREADS + thread) * 4u;
    let id = ids[at.ids + index];
    let missing = id >= p.rows;
    if first >= p.columns || select(id - p.first_row >= p.window_rows, p.first_row != 0u, missing) {
        return;
    }
    let row = select(id - p.first_row, 0u, missing);
    let column = p.first_column + first;
    let nibbles = data_word(row * p.row_stride + column / 2u) >> (column % 2u * 4u);
    for (var i = 0u; i < min(4u, p.columns - first); i++) {
        let value = f32(i32(((nibbles >> (i * 4u)) & 15u) ^ p.flip) - 8) * scale_of(row, column + i);
        store(index * p.columns + first + i, select(bitcast<u32>(value), 0u, missing));
    }
}
