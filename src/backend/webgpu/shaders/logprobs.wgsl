// The log probabilities of one row's selected logits. WGSL's arithmetic may lose a NaN or an infinity, so they
// are found by their bits.

var<workgroup> maxima: array<f32, THREADS>;

const NAN_BITS = 0x7fc00000u;
const MINUS_INFINITY_BITS = 0xff800000u;

fn run(row: u32) {
    let start = at.logits + row * p.width;
    var largest = -3e38;
    for (var i = thread; i < p.width; i += THREADS) {
        largest = max(largest, bitcast<f32>(logits[start + i]));
    }
    maxima[thread] = largest;
    workgroupBarrier();
    for (var i = 0u; i < THREADS; i++) {
        largest = max(largest, maxima[i]);
    }
    var weight = 0.0;
    var damaged = 0.0;
    for (var i = thread; i < p.width; i += THREADS) {
        let bits = logits[start + i];
        let finite = (bits & 0x7fffffffu) < 0x7f800000u;
        weight += select(0.0, exp(bitcast<f32>(bits) - largest), finite);
        damaged += f32(!finite && bits != MINUS_INFINITY_BITS);
    }
    let sums = sum_across(vec4f(weight, damaged, 0.0, 0.0), 1u);
    for (var i = thread; i < p.count; i += THREADS) {
        let logprob = bitcast<f32>(logits[start + selected[at.selected + i]]) - largest - log(sums.x);
        output[at.output + row * p.count + i] = select(bitcast<u32>(logprob), NAN_BITS, sums.y > 0.0);
    }
}
