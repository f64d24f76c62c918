// One workgroup normalises and gates what one value head found for one token. Those of a sequence's last
// tokens also put their inputs in the state, now that delta_convolve.wgsl has read what was there.

fn keep_inputs(stretch: Stretch, row: u32, head: u32) {
    let position = position_of(stretch, row);
    for (var channel = head * THREADS + thread; channel < p.channels; channel += p.value_heads * THREADS) {
        states[past_input_place(stretch, position, channel)] = inputs[at.inputs + row * p.channels + channel];
    }
}

fn run(workgroup: u32) {
    let head = workgroup % p.value_heads;
    let row = workgroup / p.value_heads;
    let stretch = stretch_of(sequence_of(row));
    if is_empty(stretch) {
        return;
    }
    if row + TAPS >= stretch.end_row {
        keep_inputs(stretch, row, head);
    }

    let found = at.heads + value_place(row, head);
    var squares = 0.0;
    for (var i = thread; i < p.value_size; i += THREADS) {
        squares += heads[found + i] * heads[found + i];
    }
    let factor = inverseSqrt(sum_across(vec4f(squares), 1u).x / f32(p.value_size) + p.epsilon);
    for (var i = thread; i < p.value_size; i += THREADS) {
        let index = workgroup * p.value_size + i;
        let gate = gates[at.gates + index];
        output[at.output + index] = heads[found + i] * factor * norm[at.norm + i] * gate * sigmoid(gate);
    }
}
