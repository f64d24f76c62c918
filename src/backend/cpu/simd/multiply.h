/* One panel (see panel.h) times any number of inputs.
 *
 *   for each group:  unpack its 32 columns of LANES rows into 8 registers, once
 *     for each input:  8 byte dot products against broadcast activations, then 4 float operations
 *
 * With one input this streams the weights at the speed of memory; with many, the unpacking is shared
 * and the arithmetic is the limit. Either way a sum takes the same steps in the same order, so a result
 * does not depend on the batch. */

/* Weights are asked for twice: into L2 from far ahead, and into L1 just before their turn. */
enum {
    PAGE_BYTES = 4096,
    FAR_BYTES = 4096,
    NEAR_BYTES = 1024,
    SPREAD_GROUPS = 48,
    MOST_TOGETHER = 4,
    MXFP4_ZERO_CODE = 12
};

typedef struct group_weights {
    words codes[NB_GROUP_WORDS];
    floats scale;
    floats second; /* the negated minimum, or Q6_K's scale for the group's second half */
} group_weights;

/* Memory serves four pages at once faster than one. With `spread`, a step of four lines, as Q4_K takes, asks
 * for one line from each page of a later run of four. That looks too far ahead for narrow matrices. */
NB_INLINE void prefetch(bool spread, const uint8_t *from, size_t bytes) {
    uintptr_t step = ((uintptr_t)from + 5 * PAGE_BYTES) % (4 * PAGE_BYTES);
    const uint8_t *far = from + (spread ? 5 * PAGE_BYTES - step + step / 4 : FAR_BYTES);
    UNROLL for (size_t at = 0; at < bytes; at += NB_LINE_BYTES) {
        __builtin_prefetch(far + at * (spread ? PAGE_BYTES / NB_LINE_BYTES : 1), 0, 2);
        __builtin_prefetch(from + at + NEAR_BYTES, 0, 3);
    }
}

NB_INLINE void unpack_codes(nb_type type, const uint8_t *lines, words *codes) {
    static const uint8_t mxfp4_doubled[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    uint32_t bits = nb_facts(type).code_bits, extra = bits - 4;
    UNROLL for (size_t i = 0; i < NB_GROUP_WORDS; i++) {
        if (bits == 8) {
            codes[i] = load_words(lines + i * NB_LINE_BYTES);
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

/* A block's scales for LANES rows. `bytes` holds the group scales, then the minimums, four to a word. */
typedef struct block_scales {
    floats scale;
    floats second;
    words bytes[4];
} block_scales;

NB_INLINE void unpack_header(nb_type type, const uint8_t *header, size_t lane, block_scales *block) {
#define FIELD(offset, width) (header + (size_t)(offset)*NB_PANEL_ROWS + lane * (width))
    if (type == NB_MXFP4) {
        words exponent = load_bytes(FIELD(0, 1));
        block->scale = choose(exponent == 255, splat(0), (floats)(exponent << 23));
        return;
    }
    block->scale = load_halves(FIELD(type == NB_Q6_K ? 16 : 0, 2));
    if (nb_has_minimums(type))
        block->second = type == NB_Q4_1 ? load_halves(FIELD(2, 2)) : -load_halves(FIELD(2, 2));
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

NB_INLINE floats header_byte(const block_scales *block, uint32_t index) {
    return to_floats((ints)(block->bytes[index / 4] << (24 - index % 4 * 8)) >> 24);
}

NB_INLINE void unpack_scales(nb_type type, const block_scales *block, uint32_t group,
                             group_weights *weights) {
    weights->scale = block->scale;
    weights->second = block->second;
    if (type == NB_Q4_K || type == NB_Q5_K) {
        weights->scale *= header_byte(block, group);
        weights->second *= header_byte(block, NB_GROUPS_PER_SUPER_BLOCK + group);
    } else if (type == NB_Q6_K) {
        weights->scale *= header_byte(block, 2 * group);
        weights->second = block->scale * header_byte(block, 2 * group + 1);
    }
}

/* The exact dot products of `count` words of codes, from word `first` on, with each of `together` inputs.
 * The inputs advance in step, so that their chains of additions overlap. */
NB_INLINE void dots(const words *codes, uint32_t bits, size_t first, size_t count,
                    const nb_int8_group *inputs, size_t together, floats *results) {
    ints sums[MOST_TOGETHER] = {0};
#ifdef HAS_BYTE_DOT
    (void)bits;
    UNROLL for (size_t word = first; word < first + count; word++) {
        UNROLL for (size_t i = 0; i < together; i++) {
            sums[i] = add_byte_dots(sums[i], codes[word], splat_word(inputs[i].codes + 4 * word));
        }
    }
#else
    /* Sums stay in 16 bits for as long as they fit. Eight-bit codes go as two nibbles. */
    size_t run = bits == 5 ? 4 : bits == 6 ? 2 : 8;
    shorts pairs[MOST_TOGETHER] = {0};
    int top_shift = bits == 8 ? 4 : 0;
    UNROLL for (int shift = top_shift; shift >= 0; shift -= 4) {
        UNROLL for (size_t word = first; word < first + count; word++) {
            words small = bits == 8 ? codes[word] >> shift & 0x0f0f0f0f : codes[word];
            UNROLL for (size_t i = 0; i < together; i++) {
                pairs[i] += multiply_byte_pairs(small, splat_word(inputs[i].codes + 4 * word));
                if (together > 1)
                    KEEP_ORDER(pairs[i]);
                if ((word + 1) % run == 0) {
                    sums[i] += add_short_pairs(pairs[i]) * (1 << shift);
                    pairs[i] = (shorts){0};
                }
            }
        }
    }
#endif
    UNROLL for (size_t i = 0; i < together; i++) {
        results[i] = to_floats(sums[i]);
    }
}

/* Q6_K has a dot product for each half of the group; the other types have one. */
NB_INLINE floats add_scaled(nb_type type, const group_weights *weights, const nb_int8_group *input,
                            floats dot, floats second_dot, floats sums) {
    floats zero = splat(type == NB_MXFP4 ? -(float)MXFP4_ZERO_CODE : -(float)nb_facts(type).zero_code);
    if (type == NB_Q6_K) {
        dot = multiply_add(zero, splat(input->half_sums[0]), dot) * weights->scale;
        second_dot = multiply_add(zero, splat(input->half_sums[1]), second_dot);
        return multiply_add(multiply_add(second_dot, weights->second, dot), splat(input->scale), sums);
    }
    if (nb_has_minimums(type))
        return multiply_add(multiply_add(dot, weights->scale, weights->second * input->sum),
                            splat(input->scale), sums);
    /* The weights' scale comes last: MXFP4's can be 2^127. */
    dot = multiply_add(zero, splat(input->sum), dot);
    return multiply_add(dot * (type == NB_MXFP4 ? 0.5F * input->scale : input->scale), weights->scale, sums);
}

NB_INLINE void add_group(nb_type type, const group_weights *weights, const nb_int8_group *inputs,
                         size_t together, float *sums) {
    uint32_t bits = type == NB_MXFP4 ? 5 : nb_facts(type).code_bits;
    floats first[MOST_TOGETHER], second[MOST_TOGETHER] = {0};
    dots(weights->codes, bits, 0, type == NB_Q6_K ? 4 : 8, inputs, together, first);
    if (type == NB_Q6_K)
        dots(weights->codes, bits, 4, 4, inputs, together, second);
    UNROLL for (size_t i = 0; i < together; i++) {
        float *sum = sums + i * NB_PANEL_ROWS;
        store_floats(sum, add_scaled(type, weights, inputs + i, first[i], second[i], load_floats(sum)));
    }
}

NB_INLINE void multiply_group(nb_type type, bool spread, const block_scales *block, uint32_t group,
                              const uint8_t *lines, size_t lane, const nb_int8_group *inputs, uint32_t count,
                              nb_panel_sums *restrict sums) {
    size_t group_bytes = (size_t)nb_facts(type).code_bits * NB_LINE_BYTES, i = 0;
    lines += group * group_bytes;
    inputs += (size_t)group * count;
    if (lane == 0)
        prefetch(spread, lines, group_bytes);
    group_weights weights;
    unpack_codes(type, lines + lane * 4, weights.codes);
    unpack_scales(type, block, group, &weights);
    for (; i + MOST_TOGETHER <= count; i += MOST_TOGETHER)
        add_group(type, &weights, inputs + i, MOST_TOGETHER, sums[i] + lane);
    for (; i < count; i++)
        add_group(type, &weights, inputs + i, 1, sums[i] + lane);
}

/* `alone` is a constant: decoding gets its own copy, in which the scales' places are constants too. */
NB_INLINE void multiply_codes(nb_type type, bool alone, const uint8_t *panel, uint32_t groups,
                              const nb_int8_group *inputs, uint32_t count, nb_panel_sums *restrict sums) {
    nb_type_facts facts = nb_facts(type);
    uint32_t block_groups = facts.block_values / NB_GROUP;
    size_t header_bytes = (size_t)facts.header_bytes * NB_PANEL_ROWS;
    bool spread = type == NB_Q4_K && groups >= SPREAD_GROUPS;
    for (uint32_t first = 0; first < groups; first += block_groups) {
        uint32_t used = NB_MIN(block_groups, groups - first);
        prefetch(spread, panel, header_bytes);
        for (size_t lane = 0; lane < NB_PANEL_ROWS; lane += LANES) {
            block_scales block = {0};
            unpack_header(type, panel, lane, &block);
            if (alone) {
                UNROLL for (uint32_t group = 0; group < block_groups; group++) {
                    if (group < used)
                        multiply_group(type, spread, &block, group, panel + header_bytes, lane, inputs, 1,
                                       sums);
                }
            }
            for (uint32_t group = 0; !alone && group < used; group++)
                multiply_group(type, spread, &block, group, panel + header_bytes, lane, inputs, count, sums);
        }
        panel += header_bytes + (size_t)used * facts.code_bits * NB_LINE_BYTES;
        inputs += (size_t)used * count;
    }
}

NB_INLINE void multiply_floats(nb_type type, const uint8_t *panel, uint32_t groups,
                               const nb_float_group *inputs, uint32_t count, nb_panel_sums *restrict sums) {
    enum { RUN = 8 };
    size_t column_bytes = (size_t)nb_facts(type).block_bytes * NB_PANEL_ROWS;
    for (size_t column = 0; column < (size_t)groups * NB_GROUP; column += RUN) {
        prefetch(false, panel + column * column_bytes, RUN * column_bytes);
        for (size_t lane = 0; lane < NB_PANEL_ROWS; lane += LANES) {
            floats weights[RUN];
            UNROLL for (size_t k = 0; k < RUN; k++) {
                weights[k] = load_as_floats(type, panel, (column + k) * NB_PANEL_ROWS + lane);
            }
            for (size_t i = 0; i < count; i++) {
                const float *values = inputs[column / NB_GROUP * count + i].values + column % NB_GROUP;
                floats part = weights[0] * values[0];
                UNROLL for (size_t k = 1; k < RUN; k++) {
                    part = multiply_add(weights[k], splat(values[k]), part);
                }
                store_floats(sums[i] + lane, load_floats(sums[i] + lane) + part);
            }
        }
    }
}

static void multiply(nb_type type, const uint8_t *panel, uint32_t groups, const void *inputs, uint32_t count,
                     nb_panel_sums *sums) {
    memset(sums, 0, count * sizeof *sums);
    switch (type) {
    case NB_F32: multiply_floats(NB_F32, panel, groups, inputs, count, sums); break;
    case NB_F16: multiply_floats(NB_F16, panel, groups, inputs, count, sums); break;
    case NB_BF16: multiply_floats(NB_BF16, panel, groups, inputs, count, sums); break;
#define MULTIPLY(type)                                                                                       \
    case type:                                                                                               \
        if (count == 1)                                                                                      \
            multiply_codes(type, true, panel, groups, inputs, 1, sums);                                      \
        else                                                                                                 \
            multiply_codes(type, false, panel, groups, inputs, count, sums);                                 \
        break;
        NB_FOR_QUANTIZED_TYPES(MULTIPLY)
#undef MULTIPLY
    }
}
