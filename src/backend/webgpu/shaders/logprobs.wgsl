// The log probabilities of one row's selected logits.

fn run(row: u32) {
    let start = at.logits + row * p.width;
    let sum = find_log_total(start, p.width);
    for (var i = thread; i < p.count; i += THREADS) {
        let logprob = bitcast<f32>(logits[start + selected[at.selected + i]]) - sum.largest - sum.rest;
        output[at.output + row * p.count + i] = select(bitcast<u32>(logprob), NAN_BITS, sum.damaged);
    }
}
