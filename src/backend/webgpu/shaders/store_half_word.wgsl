// `store` for a 16-bit type that the adapter lacks. Another thread may own the other half of the word.

fn store(index: u32, bits: u32) {
    let half = select(half_bits(bits), (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, OUTPUT_TYPE == BF16);
    let place = at.output + index;
    atomicAnd(&output[place / 2u], 0xffff0000u >> (place % 2u * 16u));
    atomicOr(&output[place / 2u], half << (place % 2u * 16u));
}
