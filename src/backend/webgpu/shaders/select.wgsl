// Selected logits from f16 rows as the caller stores them. One workgroup multiplies one row by one input,
// sixteen columns a thread. Only a window of the rows is bound; the others are left to another dispatch.

fn products(weight: u32, first_input: u32) -> vec4f {
    let words = data[weight];
    return vec4f(unpack_pair(words.x), unpack_pair(words.y)) * input[first_input] +
           vec4f(unpack_pair(words.z), unpack_pair(words.w)) * input[first_input + 1u];
}

fn run(workgroup: u32) {
    let row = selected[at.selected + workgroup % p.width] - p.first_row;
    if row >= p.window_rows {
        return;
    }
    let weights = at.data + row * p.eights;
    let inputs = at.input + workgroup / p.width * p.eights * 2u;
    var sum = vec4f();
    for (var i = thread * 2u; i < p.eights; i += THREADS * 2u) {
        sum += products(weights + i, inputs + i * 2u) + products(weights + i + 1u, inputs + i * 2u + 2u);
    }
    let logit = total(sum_across(sum, 1u));
    if thread == 0u {
        output[at.output + workgroup] = capped(logit, p.softcap);
    }
}
