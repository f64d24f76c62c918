// What a product does with each sum: nb_product_op's factor, bias, cap, activation and accumulation.

// Every activation is gate * sigmoid(gate * (linear + cubic * gate^2)).
fn activated(gate: f32, up: f32) -> f32 {
    let clamps = p.clamps != 0u;
    let g = select(gate, p.limit, clamps && gate > p.limit);
    let u = select(up, sign(up) * p.limit, clamps && abs(up) > p.limit) + f32(p.clamps);
    return g / (1.0 + exp(-g * (p.linear + p.cubic * g * g))) * u;
}

fn finish(sum: f32, route: u32, column: u32, matrix_row: u32) {
    let place = route * p.width + column;
    var value = p.alpha * sum;
    if at.bias != ABSENT {
        value += bias[at.bias + matrix_row];
    }
    value = capped(value, p.softcap);
    if at.ups != ABSENT {
        value = activated(value, ups[at.ups + route * p.up_stride + column]);
    } else if at.previous != ABSENT {
        let held = previous[at.previous + place];
        value = select(held + value, activated(held, value), p.is_up != 0u);
    }
    store(place, bitcast<u32>(value));
}
