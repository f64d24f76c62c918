// The log of the sum of a row's exponentials. WGSL's arithmetic may lose a NaN or an infinity, so they are found
// by their bits.

struct LogTotal {
    largest: f32,
    rest: f32,
    damaged: bool,
}

var<workgroup> maxima: array<f32, THREADS>;

const NAN_BITS = 0x7fc00000u;
const MINUS_INFINITY_BITS = 0xff800000u;

// All threads must call it.
fn find_log_total(start: u32, width: u32) -> LogTotal {
    var largest = -3e38;
    for (var i = thread; i < width; i += THREADS) {
        largest = max(largest, bitcast<f32>(logits[start + i]));
    }
    maxima[thread] = largest;
    workgroupBarrier();
    for (var i = 0u; i < THREADS; i++) {
        largest = max(largest, maxima[i]);
    }
    var weight = 0.0;
    var damaged = 0.0;
    for (var i = thread; i < width; i += THREADS) {
        let bits = logits[start + i];
        let finite = (bits & 0x7fffffffu) < 0x7f800000u;
        weight += select(0.0, exp(bitcast<f32>(bits) - largest), finite);
        damaged += f32(!finite && bits != MINUS_INFINITY_BITS);
    }
    let sums = sum_across(vec4f(weight, damaged, 0.0, 0.0), 1u);
    return LogTotal(largest, log(sums.x), sums.y > 0.0);
}
