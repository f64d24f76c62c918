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
//       Two-bit codes do too: ddccbbaa, hhggffee. With a grid, a plane is one of the words of quant/grids.h.
//   from scale_plane, SCALE_BITS for each group
//       An f16, an exponent, the bytes of a scale and a minimum, or the header's one or two byte scales.
//   from block_plane, a word for each block that has several scales, or minimums
//       The header's two f16, or its one.
//
// A grid's points follow the piece's last tile, as a shader has no binding to spare for them.

fn quad_start(tile: u32, quad: u32) -> u32 {
    return at.weights + tile * p.planes * 4u + quad;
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
    if BITS == 2u {
        return load_plane(quad, group * 2u + i / 4u) >> vec4u(i % 4u * 2u);
    } else if BITS == 3u {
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

fn scale_bits(quad: u32, group: u32) -> vec4u {
    let first = group * SCALE_BITS;
    return shifted(load_plane(quad, p.scale_plane + first / 32u), first % 32u, (1u << SCALE_BITS) - 1u);
}

fn grid_point(index: u32) -> u32 {
    return weights[quad_start(p.tiles, 0u) + index / 4u][index % 4u];
}

// The points that a group's index i names: see nb_grid_index.
fn grid_points(quad: u32, group: u32, i: u32) -> vec4u {
    let low = shifted(load_plane(quad, group * BITS + 1u + i / 4u), i % 4u * 8u, 255u);
    let bit = i * HIGH_INDEX_BITS;
    let high = shifted(scale_bits(quad, group), bit / 4u * 8u + 4u + bit % 4u, (1u << HIGH_INDEX_BITS) - 1u);
    let indices = low | (high << vec4u(8u));
    return vec4u(grid_point(indices.x), grid_point(indices.y), grid_point(indices.z), grid_point(indices.w));
}

// The lowest three bits of `points` choose a magnitude, and the lowest of `signs` is the sign.
fn grid_value(points: vec4u, signs: vec4u) -> vec4f {
    var chosen = MAGNITUDES.xxxx;
    if BITS == 3u {
        chosen = select(chosen, MAGNITUDES.yyyy, (points & vec4u(4u)) != vec4u());
    }
    let magnitudes = field_value(chosen >> ((points & vec4u(3u)) << vec4u(3u)), 0u, 255u, 0u);
    return bitcast<vec4f>(bitcast<vec4u>(magnitudes) | (signs << vec4u(31u)));
}

fn grid_values(quad: u32, group: u32, i: u32) -> mat4x4f {
    let nibble = i % 2u * 4u;
    let points = grid_points(quad, group, select(i, i / 2u, BITS == 2u)) >> vec4u(select(0u, nibble, BITS == 2u));
    let signs = load_plane(quad, group * BITS) >> vec4u(nibble + i / 2u);
    return mat4x4f(grid_value(points, signs), grid_value(points >> vec4u(8u), signs >> vec4u(8u)),
                   grid_value(points >> vec4u(16u), signs >> vec4u(16u)),
                   grid_value(points >> vec4u(24u), signs >> vec4u(24u)));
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
    } else if HAS_GRID {
        return grid_values(quad, group, i);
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

// A weight is unscaled * scale + offset. Each has a column for each half of a group.
struct Scales {
    scales: mat2x4f,
    offsets: mat2x4f,
}

fn uniform_scales(scale: vec4f, offset: vec4f) -> Scales {
    return Scales(mat2x4f(scale, scale), mat2x4f(offset, offset));
}

// A field of the byte for each half of a group.
fn half_fields(own: vec4u, shift: u32, mask: u32, zero: u32) -> mat2x4f {
    return mat2x4f(field_value(own, shift, mask, zero),
                   field_value(own, shift + select(0u, 8u, HAS_HALF_SCALES), mask, zero));
}

fn times_each(halves: mat2x4f, factor: vec4f) -> mat2x4f {
    return mat2x4f(halves[0] * factor, halves[1] * factor);
}

fn block_factors(quad: u32, group: u32) -> mat2x4f {
    return unpack_halves(load_plane(quad, p.block_plane + group * 32u / BLOCK_VALUES));
}

fn group_scales(quad: u32, group: u32) -> Scales {
    if BITS >= 16u {
        return uniform_scales(vec4f(1.0), vec4f());
    } else if SCALE_BITS == 0u {
        let block = block_factors(quad, group);
        return uniform_scales(block[0], select(block[1], -block[0] * block[1], SCALE_ZERO));
    }
    let own = scale_bits(quad, group);
    if SCALE_E8M0 {
        return uniform_scales(bitcast<vec4f>(select(own << vec4u(23u), vec4u(), own == vec4u(255u))), vec4f());
    } else if SCALE_F16 {
        return uniform_scales(unpack_halves(own)[0], vec4f());
    }
    let block = block_factors(quad, group);
    if SCALE_I8 {
        return Scales(times_each(half_fields(own ^ vec4u(0x8080u), 0u, 255u, 128u), block[0]), mat2x4f());
    } else if SCALE_U4 {
        return Scales(times_each(half_fields(own, 0u, 15u, 0u), block[0]),
                      times_each(half_fields(own, 4u, 15u, 0u), -block[1]));
    } else if HAS_GRID {
        let odd = (own << vec4u(1u)) | vec4u(0x101u);
        return Scales(times_each(half_fields(odd, 0u, 31u, 0u), block[0] / f32(GRID_DIVISOR)), mat2x4f());
    }
    return uniform_scales(block[0] * field_value(own, 0u, 255u, 0u), -block[1] * field_value(own, 8u, 255u, 0u));
}

// The weights of columns 4i to 4i + 3 of a group.
fn decoded(quad: u32, group: u32, i: u32) -> mat4x4f {
    let both = group_scales(quad, group);
    let scale = select(both.scales[0], both.scales[1], i >= 4u);
    let offset = select(both.offsets[0], both.offsets[1], i >= 4u);
    let codes = unscaled(quad, group, i);
    return mat4x4f(codes[0] * scale + offset, codes[1] * scale + offset, codes[2] * scale + offset,
                   codes[3] * scale + offset);
}
