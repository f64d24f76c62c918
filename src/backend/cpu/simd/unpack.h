/* Turns a panel's bytes (see panel.h) into codes and scales for multiply.h, for LANES rows at a time. */
#include "quant/grid_points.h"

/* The nonlinear codebook's values unpack to bytes from 0 to 240. */
enum { NONLINEAR_ZERO = 127 };

/* Of a group's 32 columns. A weight is scale * code + second, except in the centred layouts. */
typedef struct group_scales {
    floats scale;
    floats second;
    words half_scales[2];   /* as factors for add_short_pairs, or as floats where there is a byte dot */
    words half_minimums[2]; /* the same, for a layout with half scales and minimums */
} group_scales;

/* A block's scales. `bytes` holds the group scales, then the minimums, four to a word. */
typedef struct block_scales {
    floats scale;
    floats second;
    words bytes[4];
} block_scales;

/* In these each half of a group is summed apart, with a scale of its own. */
NB_INLINE bool sums_halves(nb_layout layout) {
    return nb_has_half_scales(layout) || nb_has_grid(layout);
}

/* In these a weight is scale * (code - NB_CENTRE). */
NB_INLINE bool is_centred(nb_layout layout) {
    return (sums_halves(layout) && !nb_has_minimums(layout)) || nb_codebook_of(layout) == NB_CODEBOOK_E2M1;
}

/* These have values past NB_CENTRE, and so are centred on twice that. */
NB_INLINE bool has_wide_values(nb_layout layout) {
    return nb_has_grid(layout) && nb_grid_value(layout, 7) >= NB_CENTRE;
}

/* These unpack to whole bytes, which are signed if SIGNED_CODES. */
NB_INLINE bool has_byte_codes(nb_layout layout) {
    return nb_code_bits(layout) == 8 || nb_codebook_of(layout) == NB_CODEBOOK_NONLINEAR;
}

/* Word i of a group's codes, times 8: that puts their zero at NB_CENTRE. */
NB_INLINE words three_bit_codes(const uint8_t *lines, size_t i) {
    if (i < 6)
        return load_words(lines + i / 2 * NB_LINE_BYTES) << (i % 2 ? 0 : 3) & 0x38383838;
    words low = load_words(lines + (i - 6) * NB_LINE_BYTES) >> 3 & 0x18181818;
    words high = load_words(lines + 2 * (size_t)NB_LINE_BYTES) >> (i - 5) & 0x20202020;
    return low | high;
}

NB_INLINE words six_bit_codes(const uint8_t *lines, size_t i) {
    lines += i / 4 * 3 * NB_LINE_BYTES;
    if (i % 4 < 3)
        return load_words(lines + i % 4 * NB_LINE_BYTES) & 0x3f3f3f3f;
    words codes = {0};
    UNROLL for (size_t line = 0; line < 3; line++) {
        codes |= (load_words(lines + line * NB_LINE_BYTES) & 0xc0c0c0c0) >> (6 - 2 * line);
    }
    return codes;
}

NB_INLINE words nonlinear_bytes(words codes) {
#define BYTE(value) (uint8_t)((value) + (SIGNED_CODES ? 0 : NONLINEAR_ZERO))
    static const uint8_t bytes[16] = {NB_NONLINEAR_VALUES(BYTE)};
#undef BYTE
    return look_up_bytes(bytes, codes);
}

/* Word i of a group's codes, for a layout with no grid. */
NB_INLINE words unpack_word(nb_layout layout, const uint8_t *lines, size_t i) {
    static const uint8_t e2m1_doubled[16] = {32, 33, 34, 35, 36, 38, 40, 44, 32, 31, 30, 29, 28, 26, 24, 20};
    uint32_t bits = nb_code_bits(layout);
    if (bits == 8)
        return load_words(lines + i * NB_LINE_BYTES) ^ (SIGNED_CODES ? 0x80808080 : 0);
    if (bits == 2)
        return load_words(lines + i / 4 * NB_LINE_BYTES) >> i % 4 * 2 & 0x03030303;
    if (bits == 3)
        return three_bit_codes(lines, i);
    if (bits == 6)
        return six_bit_codes(lines, i);
    words codes = load_words(lines + i % 4 * NB_LINE_BYTES) >> i / 4 * 4 & 0x0f0f0f0f;
    if (bits == 5) {
        words high = load_words(lines + 4 * (size_t)NB_LINE_BYTES);
        codes |= (i < 4 ? high << (4 - i) : high >> (i - 4)) & 0x10101010;
    }
    if (nb_codebook_of(layout) == NB_CODEBOOK_E2M1)
        return look_up_bytes(e2m1_doubled, codes);
    return nb_codebook_of(layout) == NB_CODEBOOK_NONLINEAR ? nonlinear_bytes(codes) : codes;
}

/* The unpacked code that means 0, in a layout that is not centred and has no minimums. */
NB_INLINE float unpacked_zero(nb_layout layout) {
    return nb_codebook_of(layout) == NB_CODEBOOK_NONLINEAR ? NONLINEAR_ZERO : (float)nb_zero_code(layout);
}

NB_INLINE void unpack_header(nb_layout layout, const uint8_t *header, size_t lane, block_scales *block) {
#define FIELD(offset, width) (header + (size_t)(offset)*NB_PANEL_ROWS + lane * (width))
    nb_scale_format format = nb_scale_format_of(layout);
    if (format == NB_SCALE_E8M0) {
        words exponent = load_bytes(FIELD(0, 1));
        block->scale = choose(exponent == 255, splat(0), (floats)(exponent << 23)) * 0.5F;
        return;
    }
    block->scale = load_halves(FIELD(nb_byte_scales(layout), 2));
    if (nb_has_grid(layout))
        block->scale *= nb_grid_unit(layout);
    else if (nb_code_bits(layout) == 3)
        block->scale *= 0.125F; /* see three_bit_codes */
    if (format == NB_SCALE_ZERO)
        block->second = -block->scale * load_halves(FIELD(2, 2));
    else if (format == NB_SCALE_U4) /* which will multiply the inputs' starts, and not their sums */
        block->second = load_halves(FIELD(nb_byte_scales(layout) + 2, 2)) * (1.0F / NB_CENTRE);
    else if (nb_has_minimums(layout))
        block->second = format == NB_SCALE_F16 ? load_halves(FIELD(2, 2)) : -load_halves(FIELD(2, 2));
    else
        block->second = block->scale * (SIGNED_CODES && has_byte_codes(layout) ? 0 : -unpacked_zero(layout));
    if (format == NB_SCALE_U6) {
        words scales = load_words(FIELD(4, 4)), mins = load_words(FIELD(8, 4)),
              rest = load_words(FIELD(12, 4));
        block->bytes[0] = scales & 0x3f3f3f3f;
        block->bytes[1] = (rest & 0x0f0f0f0f) | (scales >> 2 & 0x30303030);
        block->bytes[2] = mins & 0x3f3f3f3f;
        block->bytes[3] = (rest >> 4 & 0x0f0f0f0f) | (mins >> 2 & 0x30303030);
    }
    for (size_t i = 0; i < nb_byte_scales(layout) / 4; i++)
        block->bytes[i] = load_words(FIELD(4 * i, 4));
#undef FIELD
}

NB_INLINE ints header_byte(const block_scales *block, uint32_t index) {
    return (ints)(block->bytes[index / 4] << (24 - index % 4 * 8)) >> 24;
}

/* The header's byte for one half of a group. */
NB_INLINE ints half_byte(nb_layout layout, const block_scales *block, uint32_t group, uint32_t half) {
    return header_byte(block, nb_has_half_scales(layout) ? 2 * group + half : group);
}

NB_INLINE words half_factor(ints factor, floats block_factor) {
#ifdef HAS_BYTE_DOT
    return (words)(to_floats(factor) * block_factor);
#else
    (void)block_factor;
    return (words)factor << 16 | ((words)factor & 0xffff);
#endif
}

/* Sets only those that the layout has. */
NB_INLINE void unpack_scales(nb_layout layout, const block_scales *block, uint32_t group,
                             group_scales *scales) {
    floats scale = block->scale, second = block->second;
    if (nb_has_super_blocks(layout) && !sums_halves(layout)) {
        uint32_t second_byte = nb_has_minimums(layout) ? NB_GROUPS_PER_SUPER_BLOCK + group : group;
        scale *= to_floats(header_byte(block, group));
        second *= to_floats(header_byte(block, second_byte));
    }
    scales->scale = scale;
    if (!is_centred(layout))
        scales->second = second;
    if (!sums_halves(layout))
        return;
    UNROLL for (uint32_t half = 0; half < 2; half++) {
        ints byte = half_byte(layout, block, group, half);
        ints factor = nb_scale_format_of(layout) == NB_SCALE_I8 ? byte : byte & 15;
        scales->half_scales[half] = half_factor(nb_has_grid(layout) ? 2 * factor + 1 : factor, block->scale);
        if (nb_has_minimums(layout))
            scales->half_minimums[half] = half_factor(byte >> 4 & 15, block->second);
    }
}

/* The point that a group's index i names: see nb_grid_index. */
NB_INLINE words grid_point(nb_layout layout, const block_scales *block, uint32_t group, const uint8_t *lines,
                           uint32_t i) {
    words indices = load_words(lines + (size_t)(1 + i / 4) * NB_LINE_BYTES) >> i % 4 * 8 & 255;
    uint32_t bits = nb_high_index_bits(layout);
    if (bits) {
        words byte = (words)half_byte(layout, block, group, i * bits / 4);
        indices |= byte << (4 - i * bits % 4) & ((1U << bits) - 1) << 8;
    }
    return look_up_words(nb_grid_points + nb_first_point(layout), indices);
}

/* Writes words 2i and 2i + 1 of a group's codes. */
NB_INLINE void unpack_octet(nb_layout layout, const block_scales *block, uint32_t group, const uint8_t *lines,
                            uint32_t i, words *codes) {
#define CENTRED(code) (uint8_t)(nb_grid_value(layout, code) + (NB_CENTRE << has_wide_values(layout)))
#define FOUR(code) CENTRED(code), CENTRED((code) + 1), CENTRED((code) + 2), CENTRED((code) + 3)
    const uint8_t centred[16] = {FOUR(0), FOUR(4), FOUR(8), FOUR(12)};
#undef FOUR
#undef CENTRED
    words octet = load_words(lines) << (3 - i) & 0x88888888;
    if (nb_point_weights(layout) == 8)
        octet |= grid_point(layout, block, group, lines, i);
    else
        octet |= grid_point(layout, block, group, lines, 2 * i) |
                 grid_point(layout, block, group, lines, 2 * i + 1) << 4;
    codes[(size_t)2 * i] = look_up_bytes(centred, octet & 0x0f0f0f0f);
    codes[(size_t)2 * i + 1] = look_up_bytes(centred, octet >> 4 & 0x0f0f0f0f);
}

/* Call it for each word in order: a grid's words come in pairs. */
NB_INLINE void unpack_next(nb_layout layout, const block_scales *block, uint32_t group, const uint8_t *lines,
                           uint32_t word, words *codes) {
    if (!nb_has_grid(layout))
        codes[word] = unpack_word(layout, lines, word);
    else if (word % 2 == 0)
        unpack_octet(layout, block, group, lines, word / 2, codes);
}
