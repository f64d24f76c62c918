// One workgroup attends for one head of one token, over its share of the runs of THREADS keys. First each
// thread scores a key; then each takes an octet of the values of some of the keys, with a running softmax. It
// leaves (largest score, total weight) and the weighted sum in `parts`, for merge.wgsl. The dispatch for a
// later window of pages carries on from there.

var<workgroup> query: array<vec4f, PADDED_SIZE / 4u>;
var<workgroup> scores: array<f32, THREADS>;
var<workgroup> value_starts: array<u32, THREADS>; // ABSENT for a key that is not seen
var<workgroup> maxima: array<f32, THREADS>;

fn octet_score(key: u32, octet: u32) -> vec4f {
    let halves = unpack_halves(cache[key + key_place(0u, octet)]);
    return halves[0] * query[octet * 2u] + halves[1] * query[octet * 2u + 1u];
}

fn score(key: u32) -> f32 {
    var sum = vec4f();
    for (var i = 0u; i < OCTETS; i += 4u) {
        sum += octet_score(key, i) + octet_score(key, i + 1u) + octet_score(key, i + 2u) +
               octet_score(key, i + 3u);
    }
    return capped(total(sum), p.softcap);
}

// What an unseen key's place holds may be another sequence's NaN, so a weight of 0 is not enough.
fn value_octet(start: u32) -> mat2x4f {
    let seen = start != ABSENT;
    return unpack_halves(select(vec4u(), cache[select(0u, start + thread % OCTETS, seen)], seen));
}

fn has_infinity(halves: vec4u) -> bool {
    return any((halves & vec4u(0x7fffu)) == vec4u(0x7c00u)) ||
           any((halves & vec4u(0x7fff0000u)) == vec4u(0x7c000000u));
}

// Looks at what rope.wgsl stored for this token, since that shader has no binding to spare.
fn report_overflow(page: u32, slot: u32) {
    if page != ABSENT && (has_infinity(cache[page + key_place(slot, thread)]) ||
                          has_infinity(cache[page + value_place(slot, thread)])) {
        overflow[at.overflow] = 1u;
    }
}

fn run(workgroup: u32) {
    let head = workgroup % p.heads;
    let split = workgroup / p.heads % p.splits;
    let member = workgroup / p.heads / p.splits % p.longest_span;
    let span = span_at(workgroup / p.heads / p.splits / p.longest_span);
    let token = span.first_token + member - p.first_token;
    if member >= span.tokens || token >= p.tokens {
        return;
    }
    let position = span.first_position + member;
    let table = at.pages + span.page_tables[p.pool];
    let first_key = select(0u, position + 1u - p.window, p.window != 0u && position >= p.window);
    for (var i = thread; i < PADDED_SIZE / 4u; i += THREADS) {
        let columns = i * 4u + vec4u(0u, 1u, 2u, 3u);
        let places = at.queries + (token * p.heads + head) * p.size + min(columns, vec4u(p.size - 1u));
        let four = vec4f(queries[places.x], queries[places.y], queries[places.z], queries[places.w]);
        query[i] = select(vec4f(), four * p.scale, columns < vec4u(p.size));
    }

    let part = at.parts + ((token * p.heads + head) * p.splits + split) * (2u * OCTETS + 1u);
    let own_part = part + 1u + thread * 2u;
    var largest = LOWEST;
    var weight = 0.0;
    var sum = mat2x4f();
    if p.first_page != 0u && thread < OCTETS {
        largest = parts[part].x;
        weight = parts[part].y;
        sum = mat2x4f(parts[own_part], parts[own_part + 1u]);
    }
    for (var first = first_key + split * THREADS; first <= position; first += p.splits * THREADS) {
        let key = min(first + thread, position);
        let page = head_start(pages[table + key / 32u], head / (p.heads / p.kv_heads));
        workgroupBarrier();
        scores[thread] = LOWEST;
        value_starts[thread] = ABSENT;
        if first + thread <= position && page != ABSENT {
            scores[thread] = score(page + key_place(key % 32u, 0u));
            value_starts[thread] = page + value_place(key % 32u, 0u);
        }
        workgroupBarrier();
        let end = min(THREADS, position + 1u - first);
        for (var i = thread / OCTETS * 4u; i < end; i += THREADS / OCTETS * 4u) {
            let four = vec4f(scores[i], scores[i + 1u], scores[i + 2u], scores[i + 3u]);
            let starts = vec4u(value_starts[i], value_starts[i + 1u], value_starts[i + 2u], value_starts[i +
                               3u]);
            let raised = max(largest, max(max(four.x, four.y), max(four.z, four.w)));
            let fade = exp(largest - raised);
            let shares = select(exp(four - raised), vec4f(), starts == vec4u(ABSENT));
            largest = raised;
            weight = weight * fade + total(shares);
            sum = sum * fade + value_octet(starts.x) * shares.x + value_octet(starts.y) * shares.y +
                  value_octet(starts.z) * shares.z + value_octet(starts.w) * shares.w;
        }
    }

    maxima[thread] = largest;
    workgroupBarrier();
    var overall = LOWEST;
    for (var i = 0u; i < THREADS; i += OCTETS) {
        overall = max(overall, maxima[i]);
    }
    let fade = exp(largest - overall);
    weight = sum_across(vec4f(weight * fade), OCTETS).x;
    sum = mat2x4f(sum_across(sum[0] * fade, OCTETS), sum_across(sum[1] * fade, OCTETS));
    storageBarrier();
    if thread == 0u {
        parts[part] = vec4f(overall, weight, 0.0, 0.0);
    }
    if thread < OCTETS {
        parts[own_part] = sum[0];
        parts[own_part + 1u] = sum[1];
    }
    let sharing = p.heads / p.kv_heads;
    if thread < OCTETS && split + 1u == p.splits && head % sharing == 0u { // the last split has least to do
        report_overflow(head_start(pages[table + position / 32u], head / sharing), position % 32u);
    }
}
