// Selected logits from float rows as the caller stores them. One workgroup multiplies one row by one input,
// eight columns a thread. Only a window of the rows is bound; the others are left to another dispatch.

fn weight(row: u32, column: u32) -> f32 {
    let word = data_word(row * p.row_stride + column * BLOCK_BYTES);
    let value = select(bitcast<f32>(word << (32u - BITS)), unpack_pair(word).x, TYPE == F16);
    return select(0.0, value, column < p.columns);
}

fn products(row: u32, route: u32, four: u32) -> vec4f {
    let first = four * 4u;
    return vec4f(weight(row, first), weight(row, first + 1u), weight(row, first + 2u), weight(row, first + 3u)) *
           input[at.input + route * p.groups * 8u + four];
}

fn run(workgroup: u32) {
    let route = workgroup / p.width;
    let row = selected[at.selected + workgroup % p.width] - p.first_row;
    if row >= p.window_rows {
        return;
    }
    var sum = vec4f();
    for (var four = thread * 2u; four < p.groups * 8u; four += THREADS * 2u) {
        sum += products(row, route, four) + products(row, route, four + 1u);
    }
    let logit = total(sum_across(sum, 1u));
    if thread == 0u {
        store(workgroup, bitcast<u32>(capped(logit, p.softcap)));
    }
}
