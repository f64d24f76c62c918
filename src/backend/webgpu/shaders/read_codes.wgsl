// Reads a q8 or q4 cache, for attend.wgsl. Queries and sums are in the basis of the codes.

fn four_head_values(first: u32) -> vec4f {
    return vec4f(head_values[first], head_values[first + 1u], head_values[first + 2u],
                 head_values[first + 3u]);
}

fn load_query(start: u32) {
    for (var column = thread; column < PADDED_SIZE; column += THREADS) {
        let value = queries[start + min(column, p.size - 1u)];
        head_values[column] = select(0.0, value * cache_sign(column), column < p.size);
    }
    hadamard();
    for (var i = thread; i < PADDED_SIZE / 4u; i += THREADS) {
        query[i] = four_head_values(i * 4u) * (p.scale * 2.0 / KEY_HALF);
    }
}

// The lowest four fields of a word.
fn four_fields(word: u32, width: u32) -> vec4u {
    return (vec4u(word) >> (vec4u(0u, 1u, 2u, 3u) * width)) & vec4u((1u << width) - 1u);
}

fn four_scores(codes: vec4u, index: u32) -> vec4f {
    return (vec4f(codes) - (KEY_HALF - 0.5)) * query[index];
}

fn octet_score(key: u32, octet: u32, top_bits: u32) -> vec4f {
    if KEY_BITS == 8u {
        return four_scores(four_fields(cache[key + key_place(0u, octet * 2u)], 8u), octet * 2u) +
               four_scores(four_fields(cache[key + key_place(0u, octet * 2u + 1u)], 8u), octet * 2u + 1u);
    }
    let nibbles = cache[key + key_place(0u, octet + octet / 4u)];
    let low = four_fields(nibbles, 4u) + four_fields(top_bits, 1u) * 16u;
    let high = four_fields(nibbles >> 16u, 4u) + four_fields(top_bits >> 4u, 1u) * 16u;
    return four_scores(low, octet * 2u) + four_scores(high, octet * 2u + 1u);
}

// Without its share of the anchor's.
fn score(page: u32, slot: u32) -> f32 {
    let key = page + key_place(slot, 0u);
    var sum = vec4f();
    for (var i = 0u; i < OCTETS; i += 4u) {
        var top_bits = 0u;
        if KEY_BITS == 5u {
            top_bits = cache[key + key_place(0u, i + i / 4u + 4u)];
        }
        sum += octet_score(key, i, top_bits) + octet_score(key, i + 1u, top_bits >> 8u) +
               octet_score(key, i + 2u, top_bits >> 16u) + octet_score(key, i + 3u, top_bits >> 24u);
    }
    return total(sum) * unpack_pair(cache[page + KEY_FACTORS + slot]).x;
}

fn key_share(page: u32, slot: u32) -> f32 {
    return unpack_pair(cache[page + KEY_FACTORS + slot]).y;
}

fn value_scale_bits(page: u32, slot: u32) -> u32 {
    return extractBits(cache[page + VALUE_SCALES + slot / 2u], slot % 2u * 16u, 16u);
}

fn value_scale(page: u32, slot: u32) -> f32 {
    return unpack_pair(value_scale_bits(page, slot)).x * (2.0 / VALUE_HALF);
}

// Any codes are finite, so a weight of 0 is enough for an unseen key.
fn value_octet(start: u32) -> mat2x4f {
    let place = select(start + thread % OCTETS * (VALUE_BITS / 4u), 0u, start == ABSENT);
    let first = cache[place];
    var second = first >> 16u;
    if VALUE_BITS == 8u {
        second = cache[place + 1u];
    }
    return mat2x4f(vec4f(four_fields(first, VALUE_BITS)) - (VALUE_HALF - 0.5),
                   vec4f(four_fields(second, VALUE_BITS)) - (VALUE_HALF - 0.5));
}

fn four_signs(first: u32) -> vec4f {
    return vec4f(cache_sign(first), cache_sign(first + 1u), cache_sign(first + 2u), cache_sign(first + 3u));
}

// The first threads each give an octet, and get one. All threads must call it.
fn from_cache_basis(sum: mat2x4f) -> mat2x4f {
    let first = thread % OCTETS * 8u;
    if thread < OCTETS {
        var own = sum;
        for (var i = 0u; i < 8u; i++) {
            head_values[first + i] = own[i / 4u][i % 4u];
        }
    }
    hadamard();
    return mat2x4f(four_head_values(first) * four_signs(first),
                   four_head_values(first + 4u) * four_signs(first + 4u));
}

fn has_overflowed(page: u32, slot: u32) -> bool {
    return (cache[page + KEY_FACTORS + slot] & 0xffffu) == 0x7c00u || value_scale_bits(page, slot) == 0x7c00u;
}
