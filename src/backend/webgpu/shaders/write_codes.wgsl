// Writes head_values to a q8 or q4 cache, for rope.wgsl. The cache's words are atomic here, as two
// values' scales share one.

var<workgroup> codes: array<u32, PADDED_SIZE>;
var<workgroup> magnitudes: array<u32, OCTETS>;

const INFINITE_BITS = 0x7f800000u;

// As bits, so that a NaN is the largest. All threads must call it.
fn largest_magnitude() -> u32 {
    workgroupBarrier();
    if thread < OCTETS {
        var own = 0u;
        for (var column = thread; column < PADDED_SIZE; column += OCTETS) {
            own = max(own, bitcast<u32>(head_values[column]) & 0x7fffffffu);
        }
        magnitudes[thread] = own;
    }
    workgroupBarrier();
    var largest = 0u;
    for (var i = 0u; i < OCTETS; i++) {
        largest = max(largest, magnitudes[i]);
    }
    return largest;
}

fn anchor_level(page: u32, column: u32) -> f32 {
    var code = 0u;
    if KEY_BITS == 8u {
        code = extractBits(atomicLoad(&cache[page + key_place(0u, column / 4u)]), column % 4u * 8u, 8u);
    } else {
        let group = page + key_place(0u, column / 32u * 5u);
        let nibbles = atomicLoad(&cache[group + key_place(0u, column / 8u % 4u)]);
        let top_bits = atomicLoad(&cache[group + key_place(0u, 4u)]);
        code = extractBits(nibbles, column % 8u * 4u, 4u) + extractBits(top_bits, column % 32u, 1u) * 16u;
    }
    return (f32(code) - (KEY_HALF - 0.5)) * (2.0 / KEY_HALF);
}

// Takes a key's share of its page's anchor away from it, and returns that share. All threads must call it.
fn take_share(page: u32) -> u32 {
    let scale = unpack_pair(atomicLoad(&cache[page + KEY_FACTORS])).x;
    var sums = vec4f();
    for (var column = thread; column < PADDED_SIZE; column += THREADS) {
        let anchor = anchor_level(page, column) * scale;
        sums += vec4f(anchor * head_values[column], anchor * anchor, 0.0, 0.0);
    }
    sums = sum_across(sums, 1u);
    let share = half_bits(bitcast<u32>(clamp(sums.x / max(sums.y, 0x1p-100f), -p.max_share, p.max_share)));
    for (var column = thread; column < PADDED_SIZE; column += THREADS) {
        head_values[column] -= unpack_pair(share).x * (anchor_level(page, column) * scale);
    }
    return share;
}

// Fills `codes`, and returns the scale. All threads must call it.
fn quantize(bits: u32) -> u32 {
    let largest = max(bitcast<f32>(largest_magnitude()), 0x1p-100f);
    let half = f32(1u << (bits - 1u));
    var sums = vec4f();
    for (var column = thread; column < PADDED_SIZE; column += THREADS) {
        let steps = head_values[column] / largest * half;
        let below = clamp(floor(steps), -half, half - 1.0);
        codes[column] = u32(below + half);
        sums += vec4f(steps * steps, steps * (below + 0.5), 0.0, 0.0);
    }
    sums = sum_across(sums, 1u);
    return half_bits(bitcast<u32>(largest / 2.0 * sums.x / max(sums.y, 0x1p-100f)));
}

// `width` bits of each code from `first` on, starting at bit `lowest`.
fn packed_bits(first: u32, lowest: u32, width: u32) -> u32 {
    var word = 0u;
    for (var i = 0u; i * width < 32u; i++) {
        word |= extractBits(codes[first + i], lowest, width) << (i * width);
    }
    return word;
}

fn packed_word(bits: u32, index: u32) -> u32 {
    if bits != 5u {
        return packed_bits(index * 32u / bits, 0u, bits);
    }
    let group = index / 5u * 32u;
    if index % 5u == 4u {
        return packed_bits(group, 4u, 1u);
    }
    return packed_bits(group + index % 5u * 8u, 0u, 4u);
}

fn write_head(is_key: bool, page: u32, slot: u32) {
    for (var column = thread; column < PADDED_SIZE; column += THREADS) {
        let value = head_values[column] * cache_sign(column) * (1.0 / f32(PADDED_SIZE));
        head_values[column] = select(0.0, value, column < p.size);
    }
    let largest_given = largest_magnitude();
    hadamard();
    var share = 0u;
    if is_key && slot != 0u {
        share = take_share(page);
    }
    let bits = select(VALUE_BITS, KEY_BITS, is_key);
    var scale = quantize(bits);
    if largest_given > bitcast<u32>(65504.0f / f32(PADDED_SIZE)) { // attend.wgsl reports an infinite scale
        scale = select(0x7c00u, 0x7e00u, largest_given > INFINITE_BITS);
    }

    if thread < select(VALUE_WORDS, KEY_WORDS, is_key) {
        let place = select(value_place(slot, thread), key_place(slot, thread), is_key);
        atomicStore(&cache[page + place], packed_word(bits, thread));
    }
    if thread == 0u && is_key {
        atomicStore(&cache[page + KEY_FACTORS + slot], scale | (share << 16u));
    } else if thread == 0u {
        let shift = slot % 2u * 16u;
        atomicAnd(&cache[page + VALUE_SCALES + slot / 2u], ~(0xffffu << shift));
        atomicOr(&cache[page + VALUE_SCALES + slot / 2u], scale << shift);
    }
}
