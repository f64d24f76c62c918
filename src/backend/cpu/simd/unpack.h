/* Turns a panel's bytes (see panel.h) into what multiply.h keeps in registers, for LANES rows at a time. */

/* A group's 32 columns. A weight is scale * code + second, except in the centred types. */
typedef struct group_weights {
    words codes[NB_GROUP_WORDS];
    floats scale;
    floats second;
    words half_scales[2]; /* Q6_K's, as factors for add_short_pairs, or as floats where there is a byte dot */
} group_weights;

/* A block's scales. `bytes` holds the group scales, then the minimums, four to a word. */
typedef struct block_scales {
    floats scale;
    floats second;
    words bytes[4];
} block_scales;

/* In these a weight is scale * (code - NB_CENTRE). */
NB_INLINE bool is_centred(nb_type type) {
    return type == NB_Q6_K || type == NB_MXFP4;
}

NB_INLINE void unpack_codes(nb_type type, const uint8_t *lines, words *codes) {
    static const uint8_t mxfp4_doubled[16] = {32, 33, 34, 35, 36, 38, 40, 44, 32, 31, 30, 29, 28, 26, 24, 20};
    uint32_t bits = nb_facts(type).code_bits, extra = bits - 4;
    UNROLL for (size_t i = 0; i < NB_GROUP_WORDS; i++) {
        if (bits == 8) {
            codes[i] = load_words(lines + i * NB_LINE_BYTES) ^ (SIGNED_CODES ? 0x80808080 : 0);
            continue;
        }
        codes[i] = load_words(lines + i % 4 * NB_LINE_BYTES) >> i / 4 * 4 & 0x0f0f0f0f;
        if (extra) {
            words high = load_words(lines + (4 + i * extra / 8) * NB_LINE_BYTES);
            size_t at = i * extra % 8;
            codes[i] |= (at < 4 ? high << (4 - at) : high >> (at - 4)) & (2 * extra - 1) * 0x10101010;
        }
        if (type == NB_MXFP4)
            codes[i] = look_up_bytes(mxfp4_doubled, codes[i]);
    }
}

NB_INLINE void unpack_header(nb_type type, const uint8_t *header, size_t lane, block_scales *block) {
#define FIELD(offset, width) (header + (size_t)(offset)*NB_PANEL_ROWS + lane * (width))
    if (type == NB_MXFP4) {
        words exponent = load_bytes(FIELD(0, 1));
        block->scale = choose(exponent == 255, splat(0), (floats)(exponent << 23)) * 0.5F;
        return;
    }
    block->scale = load_halves(FIELD(type == NB_Q6_K ? 16 : 0, 2));
    if (nb_has_minimums(type))
        block->second = type == NB_Q4_1 ? load_halves(FIELD(2, 2)) : -load_halves(FIELD(2, 2));
    else
        block->second =
            block->scale * (SIGNED_CODES && type == NB_Q8_0 ? 0 : -(float)nb_facts(type).zero_code);
    if (type == NB_Q4_K || type == NB_Q5_K) {
        words scales = load_words(FIELD(4, 4)), mins = load_words(FIELD(8, 4)),
              rest = load_words(FIELD(12, 4));
        block->bytes[0] = scales & 0x3f3f3f3f;
        block->bytes[1] = (rest & 0x0f0f0f0f) | (scales >> 2 & 0x30303030);
        block->bytes[2] = mins & 0x3f3f3f3f;
        block->bytes[3] = (rest >> 4 & 0x0f0f0f0f) | (mins >> 2 & 0x30303030);
    }
    for (size_t i = 0; type == NB_Q6_K && i < 4; i++)
        block->bytes[i] = load_words(FIELD(4 * i, 4));
#undef FIELD
}

NB_INLINE ints header_byte(const block_scales *block, uint32_t index) {
    return (ints)(block->bytes[index / 4] << (24 - index % 4 * 8)) >> 24;
}

NB_INLINE void unpack_scales(nb_type type, const block_scales *block, uint32_t group,
                             group_weights *weights) {
    weights->scale = block->scale;
    weights->second = block->second;
    if (type == NB_Q4_K || type == NB_Q5_K) {
        weights->scale *= to_floats(header_byte(block, group));
        weights->second *= to_floats(header_byte(block, NB_GROUPS_PER_SUPER_BLOCK + group));
    }
    UNROLL for (uint32_t half = 0; half < 2; half++) {
        ints factor = type == NB_Q6_K ? header_byte(block, 2 * group + half) : (ints){0};
#ifdef HAS_BYTE_DOT
        weights->half_scales[half] = (words)(to_floats(factor) * block->scale);
#else
        weights->half_scales[half] = (words)factor << 16 | ((words)factor & 0xffff);
#endif
    }
}
