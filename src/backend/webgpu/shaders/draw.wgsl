// One workgroup draws a token from one row, by the method of backend/draw.c. Each thread sums a segment. No loop
// that holds a barrier may end early in only some threads, so thread 0 decides for all.

struct Urn {
    start: u32,
    largest: f32,
    log_min_p: f32,
    inverse_temperature: f32,
    bar: u32, // only likelier tokens can be drawn; ABSENT for all
}

var<workgroup> segment_weights: array<f32, THREADS>;
var<workgroup> decision: u32;

fn decided(value: u32) -> u32 {
    if thread == 0u {
        decision = value;
    }
    return workgroupUniformLoad(&decision);
}

fn draw_fraction(seed: u32, attempt: u32) -> f32 {
    var bits = seed + attempt * 0x9e3779b9u;
    bits = (bits ^ (bits >> 16u)) * 0x85ebca6bu;
    bits = (bits ^ (bits >> 13u)) * 0xc2b2ae35u;
    return f32((bits ^ (bits >> 16u)) >> 8u) * 0x1p-24f;
}

fn weight_of_range(urn: Urn, first: u32, end: u32, step: u32) -> f32 {
    let bar = logits[urn.start + min(urn.bar, p.width - 1u)];
    var sum = 0.0;
    for (var token = first; token < end; token += step) {
        let logit = logits[urn.start + token];
        let lead = logit - urn.largest;
        let likelier = urn.bar == ABSENT || logit > bar || (logit == bar && token < urn.bar);
        sum += select(0.0, exp(lead * urn.inverse_temperature), likelier && lead >= urn.log_min_p);
    }
    return sum;
}

// The token at which the running sum of weights passes that fraction of them all.
fn find_token(urn: Urn, fraction: f32) -> u32 {
    var first = 0u;
    var end = p.width;
    var left = 0.0;
    while end - first > 1u {
        let size = ceil_div(end - first, THREADS);
        let own = weight_of_range(urn, first + thread * size, min(first + (thread + 1u) * size, end), 1u);
        segment_weights[thread] = own;
        let whole = sum_across(vec4f(own), 1u).x;
        left = select(left, whole * fraction, end - first == p.width);
        var chosen = 0u;
        for (var i = 0u; i < THREADS && left >= 0.0; i++) {
            chosen = select(chosen, i, segment_weights[i] > 0.0);
            left -= segment_weights[i];
        }
        left += segment_weights[chosen];
        first += decided(chosen) * size;
        end = min(first + size, end);
    }
    return first;
}

// Of the tokens that are likelier than `bar`, with no temperature and no min_p.
fn mass_above(urn: Urn, bar: u32) -> f32 {
    let plain = Urn(urn.start, urn.largest, -3e38, 1.0, bar);
    return sum_across(vec4f(weight_of_range(plain, thread, p.width, THREADS)), 1u).x;
}

fn run(row: u32) {
    let draw = draws[at.draws + row];
    let place = at.candidates + row * p.count * 2u;
    let best = candidates[place];
    let largest_bits = candidates[place + 1u];
    if decided(u32(draw.x == 0u || (largest_bits & 0x7fffffffu) >= 0x7f800000u)) != 0u {
        return;
    }
    let top_p = bitcast<f32>(draw.x);
    var urn = Urn(at.logits + row * p.width, bitcast<f32>(largest_bits), bitcast<f32>(draw.y),
                  bitcast<f32>(draw.z), ABSENT);
    urn.bar = find_token(urn, draw_fraction(draw.w, 0u));
    if decided(u32(top_p < 1.0)) != 0u {
        let allowed = top_p * mass_above(urn, ABSENT);
        for (var attempt = 1u;; attempt++) {
            let mass = mass_above(urn, urn.bar);
            if decided(u32(mass < allowed || urn.bar == best)) != 0u {
                break;
            }
            urn.bar = find_token(urn, draw_fraction(draw.w, attempt));
        }
    }
    storageBarrier();
    if thread == 0u {
        candidates[place] = urn.bar;
        candidates[place + 1u] = bitcast<u32>(logits[urn.start + urn.bar]);
    }
}
