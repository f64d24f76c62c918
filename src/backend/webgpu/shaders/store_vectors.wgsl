// `store_eight` for an output of F32 or F16 whose rows are aligned and a multiple of eight long.

fn half_pairs(bits: vec4u) -> vec2u {
    return vec2u(half_bits(bits.x) | (half_bits(bits.y) << 16u), half_bits(bits.z) | (half_bits(bits.w) << 16u));
}

fn store_eight(index: u32, room: u32, low: vec4u, high: vec4u) {
    if OUTPUT_TYPE == F16 {
        output[at.output + index / 8u] = vec4u(half_pairs(low), half_pairs(high));
    } else {
        output[at.output + index / 4u] = low;
        output[at.output + index / 4u + 1u] = high;
    }
}
