// `store` on an adapter with f16. The value is rounded first, so that the conversion is exact.

fn store(index: u32, bits: u32) {
    output[at.output + index] = f16(unpack2x16float(half_bits(bits)).x);
}
