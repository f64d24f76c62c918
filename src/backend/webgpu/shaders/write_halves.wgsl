// Writes head_values to an f16 cache, for rope.wgsl.

// What does not fit becomes an infinity, which attend.wgsl reports.
fn cached_half(column: u32) -> u32 {
    return select(0u, half_bits(bitcast<u32>(head_values[column])), column < p.size);
}

fn cached_word(column: u32) -> u32 {
    return cached_half(column) | (cached_half(column + 4u) << 16u);
}

fn write_head(is_key: bool, page: u32, slot: u32) {
    if thread < OCTETS {
        let first = thread * 8u;
        cache[page + select(value_place(slot, thread), key_place(slot, thread), is_key)] =
            vec4u(cached_word(first), cached_word(first + 1u), cached_word(first + 2u),
                  cached_word(first + 3u));
    }
}
