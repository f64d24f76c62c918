// The highest logits of one row, in order: a sampler's candidates, or with ROUTES a token's experts.
// Each thread knows the best that is left of its own stripe. When that is taken, all look through the stripe.

var<workgroup> best_rank: atomic<u32>;
var<workgroup> best_index: atomic<u32>;

// An entry is (rank, ~index), so that greater is better in both, and zeros are worse than any. As in nb_rank,
// logits that are not finite come first.
fn entry_at(start: u32, index: u32) -> vec2u {
    let bits = logits[start + min(index, p.width - 1u)];
    let magnitude = bits & 0x7fffffffu;
    let rank = select(0x80000000u - magnitude, 0x80000000u + magnitude, bits == magnitude);
    return select(vec2u(), vec2u(select(rank, 0xffffffffu, magnitude >= 0x7f800000u), ~index),
                  index < p.width);
}

fn beats(a: vec2u, b: vec2u) -> bool {
    return a.x > b.x || (a.x == b.x && a.y > b.y);
}

fn better(a: vec2u, b: vec2u) -> vec2u {
    return select(b, a, beats(a, b));
}

fn best_of_all(entry: vec2u) -> vec2u {
    workgroupBarrier();
    if thread == 0u {
        atomicStore(&best_rank, 0u);
        atomicStore(&best_index, 0u);
    }
    workgroupBarrier();
    atomicMax(&best_rank, entry.x);
    workgroupBarrier();
    let rank = atomicLoad(&best_rank);
    if entry.x == rank {
        atomicMax(&best_index, entry.y);
    }
    workgroupBarrier();
    return vec2u(rank, atomicLoad(&best_index));
}

fn logit(start: u32, index: u32) -> f32 {
    return bitcast<f32>(logits[start + index]);
}

// Thread i has the i-th expert.
fn write_route(row: u32, start: u32, expert: u32, largest: f32) {
    let own = logit(start, expert);
    var sum = select(0.0, exp(own - largest), thread < p.count && p.softmax_of_all == 0u);
    for (var i = thread; i < p.width * p.softmax_of_all; i += THREADS) {
        sum += exp(logit(start, i) - largest);
    }
    let softmax = exp(own - largest) / sum_across(vec4f(sum), 1u).x;
    if thread < p.count {
        var share = select(softmax, sigmoid(own), p.sigmoid != 0u);
        if at.scales != ABSENT {
            share *= scales[at.scales + expert];
        }
        output[at.output + row * p.count + thread] = expert;
        shares[at.shares + row * p.count + thread] = share;
    }
}

fn run(row: u32) {
    let start = at.logits + row * p.width;
    var own = vec2u();
    for (var i = thread; i < p.width; i += 4u * THREADS) {
        own = better(own, better(better(entry_at(start, i), entry_at(start, i + THREADS)),
                                 better(entry_at(start, i + 2u * THREADS),
                                        entry_at(start, i + 3u * THREADS))));
    }
    var found = 0u;
    var first = 0u;
    for (var place = 0u; place < p.count; place++) {
        let taken = best_of_all(own);
        let stripe = ~taken.y % THREADS;
        found = select(found, ~taken.y, thread == place);
        first = select(first, ~taken.y, place == 0u);
        var next = vec2u();
        for (var i = stripe + thread * THREADS; i < p.width; i += THREADS * THREADS) {
            let entry = entry_at(start, i);
            next = select(next, better(next, entry), beats(taken, entry));
        }
        own = select(own, best_of_all(next), thread == stripe);
    }
    if ROUTES != 0u {
        write_route(row, start, found, logit(start, first));
    } else if thread < p.count {
        output[at.output + (row * p.count + thread) * 2u] = found;
        output[at.output + (row * p.count + thread) * 2u + 1u] = logits[start + found];
    }
}
