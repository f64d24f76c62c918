// One workgroup attends for one head of one token, over its share of the runs of THREADS keys. First each
// thread scores a key; then each takes an octet of the values of some of the keys, with a running softmax. It
// leaves (largest score, total weight) and the weighted sum in `parts`, for merge.wgsl. The dispatch for a
// later window of pages carries on from there. read_halves.wgsl or read_codes.wgsl reads the cache.

var<workgroup> query: array<vec4f, PADDED_SIZE / 4u>;
var<workgroup> scores: array<f32, THREADS>;
var<workgroup> value_starts: array<u32, THREADS>; // ABSENT for a key that is not seen
var<workgroup> value_scales: array<f32, THREADS>;
var<workgroup> anchor_scores: array<f32, THREADS / 32u>;
var<workgroup> maxima: array<f32, THREADS>;

// Looks at what rope.wgsl stored for this token, since that shader has no binding to spare.
fn report_overflow(page: u32, slot: u32) {
    if page != ABSENT && has_overflowed(page, slot) {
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
    load_query(at.queries + (token * p.heads + head) * p.size);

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
    // With codes, runs start where pages do, so that each key's anchor is scored beside it.
    let start = select(first_key, first_key / 32u * 32u, HAS_CODES);
    for (var first = start + split * THREADS; first <= position; first += p.splits * THREADS) {
        let key = min(first + thread, position);
        let slot = key % 32u;
        let page = head_start(pages[table + key / 32u], head / (p.heads / p.kv_heads));
        let is_stored = first + thread <= position && page != ABSENT;
        workgroupBarrier();
        var own_score = 0.0;
        if is_stored {
            own_score = score(page, slot);
        }
        if HAS_CODES {
            if thread % 32u == 0u {
                anchor_scores[thread / 32u] = own_score;
            }
            workgroupBarrier();
            if is_stored {
                own_score += key_share(page, slot) * anchor_scores[thread / 32u];
                value_scales[thread] = value_scale(page, slot);
            }
        }
        let is_seen = is_stored && key >= first_key;
        scores[thread] = select(LOWEST, capped(own_score, p.softcap), is_seen);
        value_starts[thread] = select(ABSENT, page + value_place(slot, 0u), is_seen);
        workgroupBarrier();
        let end = min(THREADS, position + 1u - first);
        for (var i = thread / OCTETS * 4u; i < end; i += THREADS / OCTETS * 4u) {
            let four = vec4f(scores[i], scores[i + 1u], scores[i + 2u], scores[i + 3u]);
            let starts = vec4u(value_starts[i], value_starts[i + 1u], value_starts[i + 2u], value_starts[i +
                               3u]);
            let raised = max(largest, max(max(four.x, four.y), max(four.z, four.w)));
            let fade = exp(largest - raised);
            var shares = select(exp(four - raised), vec4f(), starts == vec4u(ABSENT));
            largest = raised;
            weight = weight * fade + total(shares);
            if HAS_CODES {
                let scales = vec4f(value_scales[i], value_scales[i + 1u], value_scales[i + 2u],
                                   value_scales[i + 3u]);
                shares = select(shares * scales, vec4f(), starts == vec4u(ABSENT));
            }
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
    if p.is_last_window != 0u {
        sum = from_cache_basis(sum);
    }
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
