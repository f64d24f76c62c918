// Decodes packed weights, for every shader that reads them.
//
// A tile is 16 rows, and a plane is one word from each of them. A thread loads a quarter of a plane as a
// vec4u, so every vector here runs across a quad of four rows, and one input value serves all four. A tile
// holds:
//
//   BITS planes for each group of 32 columns
//       Floats lie in order. Of codes, four planes hold the low nibbles and the rest the higher bits, placed
//       so that one shift brings four consecutive codes to the bottom of a word's four bytes.
//       Three-bit codes lie as in cpu/panel.h: a byte of the three planes is ggbbbaaa, hhdddccc, hgfffeee.
//   from scale_plane, 16 bits for each group
//       An f16, an exponent, the bytes of a scale and a minimum, or the signed scales of its two halves.
//   from block_plane, a word for each block that has 256 values or minimums
//       The f16 factors of the scales and of the minimums.

fn quad_start(tile: u32, quad: u32) -> u32 {
    return tile * p.planes * 4u + quad;
}

fn load_plane(quad: u32, plane: u32) -> vec4u {
    return weights[quad + plane * 4u];
}

fn shifted(words: vec4u, right: u32, mask: u32) -> vec4u {
    return (words >> vec4u(right)) & vec4u(mask);
}

// A field within the mantissa of the right power of two adds itself to that. Converting is four times slower.
fn field_value(words: vec4u, shift: u32, mask: u32, zero: u32) -> vec4f {
    let power = (150u - shift) << 23u;
    return bitcast<vec4f>((words & vec4u(mask << shift)) | vec4u(power)) - f32((0x800000u >> shift) + zero);
}

// E2M1's bits, put in an f16, are the value over 2^14.
fn e2m1_pairs(codes: vec4u) -> mat2x4f {
    let bits = ((codes & vec4u(0x70007u)) << vec4u(9u)) | ((codes & vec4u(0x80008u)) << vec4u(12u));
    return unpack_halves(bits) * 16384.0;
}

// The low four bits of each word: two choose a word of the codebook, and two a byte of that.
fn nonlinear_values(codes: vec4u) -> vec4f {
    let is_odd = (codes & vec4u(4u)) != vec4u();
    let negative = select(NONLINEAR_BYTES.xxxx, NONLINEAR_BYTES.yyyy, is_odd);
    let positive = select(NONLINEAR_BYTES.zzzz, NONLINEAR_BYTES.wwww, is_odd);
    let words = select(negative, positive, (codes & vec4u(8u)) != vec4u());
    return field_value(words >> ((codes & vec4u(3u)) << vec4u(3u)), 0u, 255u, 128u);
}

// Codes 4i to 4i + 3 of a group, each at the bottom of a byte. The bits above them are not cleared.
fn load_codes(quad: u32, group: u32, i: u32) -> vec4u {
    if BITS == 3u {
        if i < 6u {
            return load_plane(quad, group * 3u + i / 2u) >> vec4u(i % 2u * 3u);
        }
        return shifted(load_plane(quad, group * 3u + i - 6u), 6u, 0x03030303u) |
               shifted(load_plane(quad, group * 3u + 2u), i - 2u, 0x04040404u);
    }
    let low = load_plane(quad, group * BITS + i / 2u) >> vec4u(i % 2u * 4u);
    const high_bits = clamp(BITS, 4u, 8u) - 4u;
    if high_bits == 0u {
        return low;
    }
    let bit = i * high_bits;
    let high = shifted(load_plane(quad, group * BITS + 4u + bit / 8u), bit % 8u,
                       ((1u << high_bits) - 1u) * 0x01010101u);
    return (low & vec4u(0x0f0f0f0fu)) | (high << vec4u(4u));
}

fn float_pair(quad: u32, pair: u32) -> mat2x4f {
    if BITS == 32u {
        return mat2x4f(bitcast<vec4f>(load_plane(quad, pair * 2u)),
                       bitcast<vec4f>(load_plane(quad, pair * 2u + 1u)));
    }
    let words = load_plane(quad, pair);
    if HOLDS_F16 {
        return unpack_halves(words);
    }
    return mat2x4f(bitcast<vec4f>(words << vec4u(16u)), bitcast<vec4f>(words & vec4u(0xffff0000u)));
}

// Columns 4i to 4i + 3 of a group, before their scale.
fn unscaled(quad: u32, group: u32, i: u32) -> mat4x4f {
    if BITS >= 16u {
        let first = float_pair(quad, group * 16u + i * 2u);
        let second = float_pair(quad, group * 16u + i * 2u + 1u);
        return mat4x4f(first[0], first[1], second[0], second[1]);
    }
    let codes = load_codes(quad, group, i);
    if CODEBOOK_NONLINEAR {
        return mat4x4f(nonlinear_values(codes), nonlinear_values(codes >> vec4u(8u)),
                       nonlinear_values(codes >> vec4u(16u)), nonlinear_values(codes >> vec4u(24u)));
    } else if CODEBOOK_E2M1 {
        let even = e2m1_pairs(codes);
        let odd = e2m1_pairs(codes >> vec4u(8u));
        return mat4x4f(even[0], odd[0], even[1], odd[1]);
    }
    const mask = (1u << min(BITS, 8u)) - 1u;
    if ZERO_CODE == 0u { // as a subnormal f16 a code is its value over 2^24, and one mask serves two codes
        let even = unpack_halves(codes & vec4u(mask * 0x10001u)) * 16777216.0;
        let odd = unpack_halves(shifted(codes, 8u, mask * 0x10001u)) * 16777216.0;
        return mat4x4f(even[0], odd[0], even[1], odd[1]);
    }
    let upper = codes >> vec4u(16u);
    return mat4x4f(field_value(codes, 0u, mask, ZERO_CODE), field_value(codes, 8u, mask, ZERO_CODE),
                   field_value(upper, 0u, mask, ZERO_CODE), field_value(upper, 8u, mask, ZERO_CODE));
}

// A weight is unscaled * scale + offset, with a scale for each half of a group.
struct Scales {
    first: vec4f,
    second: vec4f,
    offset: vec4f,
}

fn group_scales(quad: u32, group: u32) -> Scales {
    if BITS >= 16u {
        return Scales(vec4f(1.0), vec4f(1.0), vec4f());
    }
    let own = shifted(load_plane(quad, p.scale_plane + group / 2u), group % 2u * 16u, 0xffffu);
    if SCALE_E8M0 {
        let scale = bitcast<vec4f>(select(own << vec4u(23u), vec4u(), own == vec4u(255u)));
        return Scales(scale, scale, vec4f());
    } else if SCALE_F16 && !HAS_MINIMUMS {
        let scale = unpack_halves(own)[0];
        return Scales(scale, scale, vec4f());
    }
    let block = unpack_halves(load_plane(quad, p.block_plane + group * 32u / BLOCK_VALUES));
    if SCALE_F16 {
        return Scales(block[0], block[0], block[1]);
    } else if SCALE_I8 {
        let biased = own ^ vec4u(0x8080u);
        return Scales(block[0] * field_value(biased, 0u, 255u, 128u),
                      block[0] * field_value(biased, 8u, 255u, 128u),
                      vec4f());
    }
    let scale = block[0] * field_value(own, 0u, 255u, 0u);
    return Scales(scale, scale, -block[1] * field_value(own, 8u, 255u, 0u));
}

// The weights of columns 4i to 4i + 3 of a group.
fn decoded(quad: u32, group: u32, i: u32) -> mat4x4f {
    let scales = group_scales(quad, group);
    let scale = select(scales.first, scales.second, i >= 4u);
    let codes = unscaled(quad, group, i);
    return mat4x4f(codes[0] * scale + scales.offset, codes[1] * scale + scales.offset,
                   codes[2] * scale + scales.offset, codes[3] * scale + scales.offset);
}
