// output = (output * kept + norm(input) * weight) * scale, where no weight means no norm. Rows are padded
// with zeros, so it also prepares a product's input. Each of a row's workgroups sums all its squares for
// itself.

fn load(row: u32, column: u32) -> f32 {
    let place = at.input + (row * p.width + min(column, p.width - 1u)) * (BITS / 16u);
    let word = input[place / 2u];
    return select(0.0, select(bitcast<f32>(word), unpack_pair(word)[place % 2u], HOLDS_F16),
                  column < p.width);
}

fn four_squares(row: u32, column: u32) -> vec4f {
    let x = vec4f(load(row, column), load(row, column + THREADS), load(row, column + 2u * THREADS),
                  load(row, column + 3u * THREADS));
    return x * x;
}

fn run(workgroup: u32) {
    let slabs = ceil_div(p.padded_width, p.slab);
    let row = workgroup / slabs;
    var factor = p.scale;
    if at.weight != ABSENT {
        var squares = vec4f();
        for (var column = thread; column < p.width; column += 8u * THREADS) {
            squares += four_squares(row, column) + four_squares(row, column + 4u * THREADS);
        }
        factor *= inverseSqrt(total(sum_across(squares, 1u)) / f32(p.width) + p.epsilon);
    }
    let first = workgroup % slabs * p.slab;
    for (var column = first + thread; column < min(first + p.slab, p.padded_width); column += THREADS) {
        let place = at.output + row * p.padded_width + column;
        var value = load(row, column) * factor;
        if at.weight != ABSENT {
            value *= weight[at.weight + min(column, p.width - 1u)];
        }
        if p.kept != 0.0 {
            value += output[place] * p.kept * p.scale;
        }
        output[place] = value;
    }
}
