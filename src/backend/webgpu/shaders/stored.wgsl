// Reads weights as files store them (quant/blocks.h), from `data` and `scales` at any byte.

const NIBBLES = 0x0f0f0f0fu;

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

fn split_nibbles(start: u32, j: u32) -> u32 {
    return (data_word(start + j % 16u) >> (j / 16u * 4u)) & NIBBLES;
}

fn chunk_nibbles(start: u32, part: u32, j: u32) -> u32 {
    return (data_word(start + part / 2u * 32u + j) >> (part % 2u * 4u)) & NIBBLES;
}

// The unsigned codes of values j to j + 3 of a group of 32, one a byte.
fn stored_codes(row: u32, group: u32, j: u32) -> u32 {
    let block = block_start(row, group);
    let part = group % 8u;
    if TYPE == MXFP4 && at.scales != ABSENT {
        let pairs = data_word(row * p.row_stride + group * 16u + j / 2u);
        return (pairs & 15u) | ((pairs & 0xf0u) << 4u) | ((pairs & 0xf00u) << 8u) |
        ((pairs & 0xf000u) << 12u);
    } else if TYPE == Q5_0 {
        let high = (((data_word(block + 2u) >> j) & 15u) * 0x00204081u) & 0x01010101u;
        return split_nibbles(block + 6u, j) | (high << 4u);
    } else if TYPE == Q8_0 {
        return data_word(block + 2u + j) ^ 0x80808080u;
    } else if TYPE == Q4_K {
        return chunk_nibbles(block + 16u, part, j);
    } else if TYPE == Q5_K {
        let high = (data_word(block + 16u + j) >> part) & 0x01010101u;
        return chunk_nibbles(block + 48u, part, j) | (high << 4u);
    } else if TYPE == Q6_K {
        let low = data_word(block + part / 4u * 64u + part % 2u * 32u + j) >> ((part & 2u) * 2u);
        let high = data_word(block + 128u + part / 4u * 32u + j) >> (part % 4u * 2u);
        return (low & NIBBLES) | ((high & 0x03030303u) << 4u);
    }
    return split_nibbles(block + BLOCK_BYTES - 16u, j);
}

// A group's own 16 bits of scale, as packed.wgsl describes them.
fn stored_group_scale(row: u32, group: u32) -> u32 {
    let block = block_start(row, group);
    let part = group % 8u;
    if TYPE == MXFP4 {
        return select(data_word(block), scale_word(row * p.groups + group), at.scales != ABSENT) & 0xffu;
    } else if TYPE == Q6_K {
        return data_word(block + 192u + part * 2u) & 0xffffu;
    } else if BLOCK_VALUES == 256u {
        let start = block + 4u + part % 4u;
        let first = (data_word(start) & 0xffu) | ((data_word(start + 4u) & 0xffu) << 8u);
        let last = data_word(start + 8u);
        return select((last & 15u) | ((last & 0xf0u) << 4u) | ((first & 0xc0c0u) >> 2u), first & 0x3f3fu,
                      part < 4u);
    }
    return data_word(block) & 0xffffu;
}

fn stored_block_scale(row: u32, block: u32) -> u32 {
    return data_word(row * p.row_stride + block * BLOCK_BYTES + select(0u, 208u, TYPE == Q6_K));
}
