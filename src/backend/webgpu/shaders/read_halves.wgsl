// Reads an f16 cache, for attend.wgsl.

fn load_query(start: u32) {
    for (var i = thread; i < PADDED_SIZE / 4u; i += THREADS) {
        let columns = i * 4u + vec4u(0u, 1u, 2u, 3u);
        let places = start + min(columns, vec4u(p.size - 1u));
        let four = vec4f(queries[places.x], queries[places.y], queries[places.z], queries[places.w]);
        query[i] = select(vec4f(), four * p.scale, columns < vec4u(p.size));
    }
}

fn octet_score(key: u32, octet: u32) -> vec4f {
    let halves = unpack_halves(cache[key + key_place(0u, octet)]);
    return halves[0] * query[octet * 2u] + halves[1] * query[octet * 2u + 1u];
}

fn score(page: u32, slot: u32) -> f32 {
    let key = page + key_place(slot, 0u);
    var sum = vec4f();
    for (var i = 0u; i < OCTETS; i += 4u) {
        sum += octet_score(key, i) + octet_score(key, i + 1u) + octet_score(key, i + 2u) +
               octet_score(key, i + 3u);
    }
    return total(sum);
}

fn key_share(page: u32, slot: u32) -> f32 {
    return 0.0;
}

fn value_scale(page: u32, slot: u32) -> f32 {
    return 1.0;
}

// What an unseen key's place holds may be another sequence's NaN, so a weight of 0 is not enough.
fn value_octet(start: u32) -> mat2x4f {
    let seen = start != ABSENT;
    return unpack_halves(select(vec4u(), cache[select(0u, start + thread % OCTETS, seen)], seen));
}

fn from_cache_basis(sum: mat2x4f) -> mat2x4f {
    return sum;
}

fn has_infinity(halves: vec4u) -> bool {
    return any((halves & vec4u(0x7fffu)) == vec4u(0x7c00u)) ||
           any((halves & vec4u(0x7fff0000u)) == vec4u(0x7c000000u));
}

fn has_overflowed(page: u32, slot: u32) -> bool {
    return has_infinity(cache[page + key_place(slot, thread)]) ||
           has_infinity(cache[page + value_place(slot, thread)]);
}
