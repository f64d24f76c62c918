// One workgroup prepares one query, key or value head of one token: the convolution, the SiLU, and for a
// query or a key its length. A thread takes two channels, THREADS apart.

fn input_before(stretch: Stretch, row: u32, distance: u32, channel: u32) -> f32 {
    if row >= stretch.first_row + distance {
        return inputs[at.inputs + (row - distance) * p.channels + channel];
    }
    let position = position_of(stretch, row);
    if position < distance {
        return 0.0;
    }
    return states[past_input_place(stretch, position - distance, channel)];
}

fn convolve(stretch: Stretch, row: u32, channel: u32) -> f32 {
    var sum = 0.0;
    for (var tap = 0u; tap < TAPS; tap++) {
        let input = input_before(stretch, row, TAPS - 1u - tap, channel);
        sum += taps[at.taps + tap * p.channels + channel] * input;
    }
    return sum * sigmoid(sum);
}

fn convolve_head(stretch: Stretch, row: u32, first_channel: u32, size: u32) -> vec2f {
    var pair = vec2f();
    if thread < size {
        pair.x = convolve(stretch, row, first_channel + thread);
    }
    if thread + THREADS < size {
        pair.y = convolve(stretch, row, first_channel + thread + THREADS);
    }
    return pair;
}

fn store_head(place: u32, padded_size: u32, pair: vec2f) {
    if thread < padded_size {
        heads[at.heads + place + thread] = pair.x;
    }
    if thread + THREADS < padded_size {
        heads[at.heads + place + thread + THREADS] = pair.y;
    }
}

fn run(workgroup: u32) {
    let first_value_head = 2u * p.key_heads;
    let head = workgroup % (first_value_head + p.value_heads);
    let row = workgroup / (first_value_head + p.value_heads);
    let stretch = stretch_of(sequence_of(row));
    if is_empty(stretch) {
        return;
    }
    if head >= first_value_head {
        let value_head = head - first_value_head;
        let first_channel = first_value_head * p.key_size + value_head * p.value_size;
        let pair = convolve_head(stretch, row, first_channel, p.value_size);
        store_head(value_place(row, value_head), p.padded_value_size, pair);
        return;
    }
    let pair = convolve_head(stretch, row, head * p.key_size, p.key_size);
    let squares = sum_across(vec4f(dot(pair, pair)), 1u).x + p.length_epsilon;
    let wanted_length = select(1.0, p.query_length, head < p.key_heads);
    store_head(query_or_key_place(row, head), p.padded_key_size, pair * wanted_length * inverseSqrt(squares));
}
