// The last part of SAMPLE: one workgroup picks one row's token, by the method of backend/sample.h. No branch or
// loop that holds a barrier may differ between threads, so thread 0 decides for all.

struct Candidate {
    token: u32,
    logit: f32,
}

// A row that is drawn from without a sort.
struct Urn {
    start: u32,
    largest: f32,
    log_min_p: f32,
    inverse_temperature: f32,
    bar: Candidate, // only likelier tokens can be drawn
}

const LOWEST = -0x1.fffffep127f;

var<workgroup> segment_weights: array<f32, THREADS>;
var<workgroup> decision: u32;

fn decided(value: u32) -> u32 {
    if thread == 0u {
        decision = value;
    }
    return workgroupUniformLoad(&decision);
}

fn agreed(claim: bool) -> bool {
    return decided(u32(claim)) != 0u;
}

fn list_fraction(seed: u32) -> f32 {
    return f32(seed >> 8u) * 0x1p-24f;
}

fn attempt_fraction(seed: u32, attempt: u32) -> f32 {
    var bits = seed + attempt * 0x9e3779b9u;
    bits = (bits ^ (bits >> 16u)) * 0x85ebca6bu;
    bits = (bits ^ (bits >> 13u)) * 0xc2b2ae35u;
    return list_fraction(bits ^ (bits >> 16u));
}

fn candidate(start: u32, token: u32) -> Candidate {
    return Candidate(token, bitcast<f32>(logits[start + token]));
}

// Thread i takes the list's i-th candidate.
fn draw_from_list(list: u32, sampling: Sampling) -> u32 {
    let listed = thread < sampling.top_k;
    let own = list + select(0u, thread, listed) * 2u;
    let lead = bitcast<f32>(lists[own + 1u]) - bitcast<f32>(lists[list + 1u]);
    let mass = select(0.0, exp(lead), listed);
    segment_weights[thread] = mass;
    let allowed = sampling.top_p * sum_across(vec4f(mass), 1u).x;
    var mass_above = 0.0;
    for (var i = 0u; i < min(thread, sampling.top_k); i++) {
        mass_above += segment_weights[i];
    }
    let within_top_p = sampling.top_p >= 1.0 || mass_above < allowed || thread == 0u;
    let kept = listed && within_top_p && lead >= sampling.log_min_p;
    let weight = select(0.0, exp(lead * sampling.inverse_temperature), kept);
    workgroupBarrier();
    segment_weights[thread] = weight;
    var left = sum_across(vec4f(weight), 1u).x * list_fraction(sampling.seed);
    var chosen = 0u;
    for (var i = 0u; i < sampling.top_k && left >= 0.0; i++) {
        chosen = select(chosen, i, segment_weights[i] > 0.0);
        left -= segment_weights[i];
    }
    return lists[list + decided(chosen) * 2u];
}

// Four tokens of a row, `step` apart. Loops take them so because Mesa's software adapter ends a shader's loops
// after 65,535 turns in all.
struct Four {
    logits: vec4f,
    likelier: vec4<bool>, // than the bar; false from `end` on
}

fn read_four(start: u32, first: u32, step: u32, end: u32, bar: Candidate) -> Four {
    let tokens = first + vec4u(0u, 1u, 2u, 3u) * step;
    let places = start + min(tokens, vec4u(end - 1u));
    let own = bitcast<vec4f>(vec4u(logits[places.x], logits[places.y], logits[places.z], logits[places.w]));
    let likelier = select(own > vec4f(bar.logit), tokens < vec4u(bar.token), own == vec4f(bar.logit));
    return Four(own, select(vec4(false), likelier, tokens < vec4u(end)));
}

// Floats count exactly as far as any vocabulary goes.
fn count_likelier(start: u32, bar: Candidate) -> f32 {
    var counts = vec4f();
    for (var token = thread; token < p.width; token += 4u * THREADS) {
        counts += vec4f(read_four(start, token, THREADS, p.width, bar).likelier);
    }
    return total(sum_across(counts, 1u));
}

// As nb_float_in_order, but never past the finite floats.
fn float_in_order(place: u32) -> f32 {
    let finite = clamp(place, 0x00800000u, 0xff7fffffu);
    return bitcast<f32>(select(~finite, finite & 0x7fffffffu, finite >= 0x80000000u));
}

// A bar that exactly `top_k` tokens pass. Its logit is found first, and then among equals its token.
fn find_bar(start: u32, top_k: f32) -> Candidate {
    var place = 0u;
    for (var bit = 0x80000000u; bit != 0u; bit >>= 1u) {
        let reach = count_likelier(start, Candidate(ABSENT, float_in_order(place | bit)));
        place |= select(0u, bit, reach > top_k);
    }
    var bar = Candidate(0u, float_in_order(place));
    for (var bit = 1u << firstLeadingBit(p.width); bit != 0u; bit >>= 1u) {
        let reach = count_likelier(start, Candidate(bar.token | bit, bar.logit));
        bar.token |= select(0u, bit, reach <= top_k);
    }
    return bar;
}

fn weight_of_range(urn: Urn, first: u32, end: u32, step: u32) -> f32 {
    var sums = vec4f();
    for (var token = first; token < end; token += 4u * step) {
        let four = read_four(urn.start, token, step, end, urn.bar);
        let leads = four.logits - urn.largest;
        let weights = select(vec4f(), exp(leads * urn.inverse_temperature), leads >= vec4f(urn.log_min_p));
        sums += select(vec4f(), weights, four.likelier);
    }
    return total(sums);
}

// The token at which the running sum of weights passes that fraction of them all.
fn find_token(urn: Urn, fraction: f32) -> Candidate {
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
    return candidate(urn.start, first);
}

// Of the tokens that pass the bar, with no temperature and no min_p.
fn mass_above_bar(urn: Urn) -> f32 {
    let plain = Urn(urn.start, urn.largest, LOWEST, 1.0, urn.bar);
    return sum_across(vec4f(weight_of_range(plain, thread, p.width, THREADS)), 1u).x;
}

fn draw_from_row(start: u32, best: Candidate, sampling: Sampling) -> u32 {
    var urn = Urn(start, best.logit, sampling.log_min_p, sampling.inverse_temperature, Candidate(ABSENT, LOWEST));
    if agreed(sampling.top_k != 0u) {
        urn.bar = find_bar(start, f32(sampling.top_k));
    }
    if agreed(sampling.top_p >= 1.0) {
        return find_token(urn, attempt_fraction(sampling.seed, 0u)).token;
    }
    let allowed = sampling.top_p * mass_above_bar(urn);
    for (var attempt = 0u;; attempt++) {
        urn.bar = find_token(urn, attempt_fraction(sampling.seed, attempt));
        let mass = mass_above_bar(urn);
        if agreed(mass < allowed || urn.bar.token == best.token) {
            break;
        }
    }
    return urn.bar.token;
}

fn run(row: u32) {
    let sampling = sampling_of(row);
    let start = at.logits + row * p.width;
    let list = at.lists + row * p.list_length * 2u;
    var token = lists[list];
    if agreed(is_finite(lists[list + 1u])) {
        if agreed(sampling.given_token != ABSENT) {
            token = sampling.given_token;
        } else if agreed(sampling.top_k != 0u && sampling.top_k <= p.list_length) {
            token = draw_from_list(list, sampling);
        } else {
            token = draw_from_row(start, candidate(start, token), sampling);
        }
    }
    let pick = at.picks + row * 2u;
    if thread == 0u {
        picks[pick] = token;
        picks[pick + 1u] = logits[start + token];
    }
    storageBarrier();
    for (var i = thread; i < sampling.edit_count; i += THREADS) {
        let edit = start_of_edit(sampling, i);
        if edits[edit + EDIT_TOKEN] == token {
            picks[pick + 1u] = edits[edit + EDIT_ORIGINAL];
        }
    }
}
