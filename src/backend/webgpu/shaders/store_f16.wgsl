// `store` on an adapter with f16. The value is rounded first, so that the conversion is exact.

fn store(index: u32, bits: u32) {
    output[at.output + index] = f16(unpack_pair(half_bits(bits)).x);
}
