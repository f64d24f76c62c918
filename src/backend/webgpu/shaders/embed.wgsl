// One workgroup decodes one token's row of the table.

fn run(token: u32) {
    let id = tokens[at.tokens + token].x;
    let tile = id / 16u - p.first_tile;
    if tile >= p.tiles {
        return;
    }
    for (var column = thread * 4u; column < p.columns; column += THREADS * 4u) {
        let four = decoded(quad_start(tile, id / 4u % 4u), column / 32u, column / 4u % 8u);
        let values = transpose(four)[id % 4u] * p.scale;
        for (var i = 0u; i < min(4u, p.columns - column); i++) {
            output[at.output + token * p.columns + column + i] = values[i];
        }
    }
}
