// INT4 rows by id, eight values a thread. A window of the table is bound, and the first also writes the zeros.

fn scale_of(row: u32, column: u32) -> f32 {
    let word = scale_word((row * p.groups + column / p.scale_block) * (BITS / 8u));
    return select(bitcast<f32>(word), unpack_pair(word).x, HOLDS_F16);
}

fn four_values(row: u32, column: u32, nibbles: u32) -> vec4u {
    let codes = ((vec4u(nibbles) >> vec4u(0u, 4u, 8u, 12u)) & vec4u(15u)) ^ vec4u(p.flip);
    var scales = vec4f(p.scale);
    if at.scales != ABSENT {
        scales = vec4f(scale_of(row, column), scale_of(row, column + 1u), scale_of(row, column + 2u),
                       scale_of(row, column + 3u));
    }
    return bitcast<vec4u>((vec4f(codes) - 8.0) * scales);
}

fn run(workgroup: u32) {
    let slabs = ceil_div(p.columns, 8u * THREADS);
    let index = workgroup / slabs;
    let first = (workgroup % slabs * THREADS + thread) * 8u;
    let id = ids[at.ids + index];
    let missing = id >= p.rows;
    if first >= p.columns || select(id - p.first_row >= p.window_rows, p.first_row != 0u, missing) {
        return;
    }
    let row = select(id - p.first_row, 0u, missing);
    let column = p.first_column + first;
    let byte = row * p.row_stride + column / 2u;
    var nibbles = data_word(byte);
    if column % 2u == 1u {
        nibbles = (nibbles >> 4u) | (data_word(byte + 4u) << 28u);
    }
    store_eight(index * p.columns + first, p.columns - first,
                select(four_values(row, column, nibbles), vec4u(), missing),
                select(four_values(row, column + 4u, nibbles >> 16u), vec4u(), missing));
}
