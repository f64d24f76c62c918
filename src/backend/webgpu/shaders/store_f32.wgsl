// `store` takes bits, because arithmetic on floats may flush a subnormal to zero.

fn store(index: u32, bits: u32) {
    output[at.output + index] = bits;
}
