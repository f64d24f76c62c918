// Reads weights as files store them, from `data` and `scales` at any byte. It follows a type's row of the
// table in quant/types.h, as quant/rows.h does. A field is a vec3u of its offset, its bits and its run.

fn join_words(low: u32, high: u32, byte: u32) -> u32 {
    let shift = byte % 4u * 8u;
    return (low >> shift) | ((high << 1u) << (31u - shift));
}

fn data_word(byte: u32) -> u32 {
    let place = at.data + byte;
    return join_words(data[place / 4u], data[place / 4u + 1u], place);
}

fn scale_word(byte: u32) -> u32 {
    let place = at.scales + byte;
    return join_words(scales[place / 4u], scales[place / 4u + 1u], place);
}

fn block_start(row: u32, group: u32) -> u32 {
    return row * p.row_stride + group * 32u / BLOCK_VALUES * BLOCK_BYTES;
}

// A field's bits of numbers `first` to `first` + 3, one a byte. `first` is a multiple of 4.
fn field_bytes(block: u32, field: vec3u, first: u32) -> u32 {
    let start = block + field.x;
    let bits = field.y;
    let run_length = field.z;
    if bits == 0u {
        return 0u;
    }
    let mask = (1u << bits) - 1u;
    let sign = select(0u, 0x80808080u, bits == 8u);
    if run_length == 1u {
        let word = data_word(start + first * bits / 8u) >> (first * bits % 8u);
        let gap = 8u - bits;
        return ((word & mask) | ((word & (mask << bits)) << gap) |
                ((word & (mask << (2u * bits))) << (2u * gap)) |
                ((word & (mask << (3u * bits))) << (3u * gap))) ^ sign;
    }
    let runs_per_byte = 8u / bits;
    let run_index = first / run_length;
    let word = data_word(start + run_index / runs_per_byte * run_length + first % run_length);
    return ((word >> (run_index % runs_per_byte * bits)) & (mask * 0x01010101u)) ^ sign;
}

fn stored_numbers(block: u32, low: vec3u, high: vec3u, first: u32) -> u32 {
    return field_bytes(block, low, first) | (field_bytes(block, high, first) << low.y);
}

// The unsigned codes of values j to j + 3 of a group of 32, one a byte.
fn stored_codes(row: u32, group: u32, j: u32) -> u32 {
    if SCALE_E8M0 && at.scales != ABSENT {
        return field_bytes(row * p.row_stride + group * 16u, vec3u(0u, 4u, 1u), j);
    }
    return stored_numbers(block_start(row, group), LOW_CODES, HIGH_CODES, group * 32u % BLOCK_VALUES + j);
}

// Number i of a group, in a field that is a vec4u of nb_group_field's members.
fn group_number(block: u32, field: vec4u, part: u32, i: u32) -> u32 {
    let first = field.x + part * field.y + i * field.z;
    return (data_word(block + first / 8u) >> (first % 8u)) & ((1u << field.w) - 1u);
}

// One of the words that quant/grids.h describes.
fn stored_grid_word(row: u32, group: u32, index: u32) -> u32 {
    let block = block_start(row, group);
    var word = 0u;
    for (var i = 0u; i < 4u; i++) {
        if index != 0u {
            word |= group_number(block, LOW_INDICES, group % 8u, (index - 1u) * 4u + i) << (i * 8u);
            continue;
        }
        var signs = group_number(block, GRID_SIGNS, group % 8u, i);
        if GRID_SIGNS.w == 7u {
            signs |= (countOneBits(signs) & 1u) << 7u;
        }
        let nibbles = (vec2u(signs & 15u, signs >> 4u) * 0x00204081u) & vec2u(0x01010101u);
        word |= (nibbles.x | (nibbles.y << 4u)) << i;
    }
    return word;
}

fn stored_grid_scale(block: u32, part: u32, half: u32) -> u32 {
    const indices = (BITS - 1u) * 2u;
    var byte = group_number(block, GRID_SCALES, part, half);
    for (var i = 0u; i < indices; i++) {
        byte |= group_number(block, HIGH_INDICES, part, half * indices + i) << (4u + i * HIGH_INDEX_BITS);
    }
    return byte;
}

// The header's bytes for a group, from the lowest byte on.
fn stored_byte_scales(block: u32, part: u32) -> u32 {
    let index = part * select(1u, 2u, HAS_HALF_SCALES);
    let middle = (1u << (LOW_SCALES.y + HIGH_SCALES.y)) / 2u;
    let four = stored_numbers(block, LOW_SCALES, HIGH_SCALES, index / 4u * 4u);
    let biased = four + (128u - middle) * 0x01010101u;
    return (biased ^ 0x80808080u) >> (index % 4u * 8u);
}

// A group's own SCALE_BITS, as packed.wgsl describes them. But for an exponent, the bits above them
// are not cleared.
fn stored_group_scale(row: u32, group: u32) -> u32 {
    let block = block_start(row, group);
    let header = block + HEADER_OFFSET;
    let part = group % 8u;
    if SCALE_E8M0 {
        return select(data_word(header), scale_word(row * p.groups + group), at.scales != ABSENT) & 0xffu;
    } else if HAS_GRID {
        return stored_grid_scale(block, part, 0u) | (stored_grid_scale(block, part, 1u) << 8u);
    } else if SCALE_I8 || SCALE_U4 {
        return stored_byte_scales(block, part);
    } else if SCALE_U6 {
        let start = header + 4u + part % 4u;
        let first = (data_word(start) & 0xffu) | ((data_word(start + 4u) & 0xffu) << 8u);
        let last = data_word(start + 8u);
        return select((last & 15u) | ((last & 0xf0u) << 4u) | ((first & 0xc0c0u) >> 2u), first & 0x3f3fu,
                      part < 4u);
    }
    return data_word(header);
}

fn stored_block_scale(row: u32, block: u32) -> u32 {
    return data_word(row * p.row_stride + block * BLOCK_BYTES + HEADER_OFFSET);
}
