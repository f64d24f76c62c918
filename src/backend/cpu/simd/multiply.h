/* Two panels (see panel.h) times any number of inputs.
 *
 *   for each group:  unpack its 32 columns of WIDE * LANES rows into registers, once
 *     for each input:  8 broadcasts, and for each vector 8 byte dot products and 3 or 4 float operations
 *
 * With one input this streams the weights at the speed of memory; with many, the unpacking is shared
 * and the arithmetic is the limit. Either way a sum takes the same steps in the same order, so a result
 * does not depend on the batch. */
#include "backend/cpu/simd/unpack.h"

/* Weights are asked for twice: into L2 from far ahead, and into L1 just before their turn. */
enum { FAR_BYTES = 4096, NEAR_BYTES = 512, MAX_TOGETHER = 4 };
enum { WIDE = REGISTERS / 16, PANEL_VECTORS = NB_PANEL_ROWS / LANES };

NB_INLINE void prefetch(const uint8_t *from, size_t bytes) {
    UNROLL for (size_t at = 0; at < bytes; at += NB_LINE_BYTES) {
        __builtin_prefetch(from + at + FAR_BYTES, 0, 2);
        __builtin_prefetch(from + at + NEAR_BYTES, 0, 3);
    }
}

/* The weights' scale comes last: an E8M0 one can be 2^126. */
NB_INLINE floats add_centred(const group_weights *weights, const nb_int8_group *input, ints dot,
                             floats sums) {
    return multiply_add(to_floats(dot) * input->scale, weights->scale, sums);
}

#ifdef HAS_BYTE_DOT

NB_INLINE size_t vectors_together(nb_layout layout) {
    (void)layout;
    return WIDE;
}

/* Enough separate chains of additions to cover the dot product's latency. */
NB_INLINE size_t inputs_together(nb_layout layout) {
    return sums_halves(layout) ? MAX_TOGETHER / 2 : MAX_TOGETHER;
}

/* A dot product that starts from ROUNDER's bits is a float already, too large by ROUNDER. A scale has so few
 * bits that its product with ROUNDER is exact, so one operation converts and scales. */
NB_INLINE floats add_scaled(nb_layout layout, const group_weights *weights, const nb_int8_group *input,
                            const ints *dots, floats sums) {
    if (nb_codebook_of(layout) == NB_CODEBOOK_E2M1)
        return add_centred(weights, input, dots[0], sums);
    floats both;
    if (sums_halves(layout))
        both = multiply_add(to_floats(dots[0]), (floats)weights->half_scales[0],
                            to_floats(dots[1]) * (floats)weights->half_scales[1]);
    else
        both = multiply_add(weights->second, splat(input->sum),
                            multiply_add((floats)dots[0], weights->scale, weights->scale * -ROUNDER));
    UNROLL for (size_t half = 0; half < 2; half++) {
        if (sums_halves(layout) && nb_has_minimums(layout))
            both = multiply_add(to_floats((ints)splat_word(&input->starts[half])),
                                (floats)weights->half_minimums[half], both);
    }
    return multiply_add(both, splat(input->scale), sums);
}

NB_INLINE ints first_dot(nb_layout layout, const uint32_t *start) {
    if (is_centred(layout))
        return (ints)(splat_word(start) * (has_wide_values(layout) ? 2 : 1));
    return sums_halves(layout) ? (ints){0} : (ints)splat(ROUNDER);
}

NB_INLINE void add_group(nb_layout layout, const group_weights *weights, const nb_int8_group *inputs,
                         size_t together, float *sums) {
    size_t halves = sums_halves(layout) ? 2 : 1, length = NB_GROUP_WORDS / halves;
    ints dots[MAX_TOGETHER][WIDE][2];
    UNROLL for (size_t step = 0; step < NB_GROUP_WORDS; step++) {
        size_t half = step % halves, word = half * length + step / halves;
        UNROLL for (size_t i = 0; i < together; i++) {
            const uint32_t *start = &inputs[i].starts[halves == 2 ? half : NB_BOTH_HALVES];
            UNROLL for (size_t v = 0; v < WIDE; v++) {
                if (step < halves)
                    dots[i][v][half] = first_dot(layout, start);
                dots[i][v][half] =
                    add_byte_dots(dots[i][v][half], weights[v].codes[word], inputs[i].codes, word);
            }
        }
    }
    UNROLL for (size_t i = 0; i < together; i++) {
        UNROLL for (size_t v = 0; v < WIDE; v++) {
            float *sum = sums + i * NB_PAIR_ROWS + v * NB_PANEL_ROWS;
            store_floats(sum, add_scaled(layout, &weights[v], &inputs[i], dots[i][v], load_floats(sum)));
        }
    }
}

#else

/* Eight-bit codes go as two nibbles, which takes twice the registers. */
NB_INLINE size_t vectors_together(nb_layout layout) {
    return nb_code_bits(layout) == 8 ? 1 : WIDE;
}

/* Widened pairs make a long chain of additions, so two chains run side by side. */
NB_INLINE size_t inputs_together(nb_layout layout) {
    return nb_needs_small_pairs(layout) && WIDE == 1 ? 2 : 1;
}

/* As a tree: each addition in a chain would wait behind the slower multiplications. */
NB_INLINE shorts add_four(const shorts *pairs) {
    shorts left = pairs[0] + pairs[1], right = pairs[2] + pairs[3];
    KEEP_ORDER(left);
    KEEP_ORDER(right);
    left += right;
    KEEP_ORDER(left);
    return left;
}

/* For codes so large that each pair must be widened. Kept in order, or the compiler would hold all the pairs
 * at once, in more registers than there are. */
NB_INLINE ints add_widened(ints dot, words codes, const nb_int8_group *input, size_t word, shorts factor) {
    dot += add_short_pairs(multiply_byte_pairs(codes, splat_word(input->codes + 4 * word)), factor);
    KEEP_ORDER(dot);
    return dot;
}

/* A word of codes, or of the nibbles at `shift` in eight-bit ones. */
NB_INLINE words small_codes(nb_layout layout, const group_weights *weights, size_t word, int shift) {
    return nb_code_bits(layout) == 8 ? weights->codes[word] >> shift & 0x0f0f0f0f : weights->codes[word];
}

/* Each half's start, which is its sum of inputs times -NB_CENTRE, times a factor for that half. */
NB_INLINE ints scaled_starts(const nb_int8_group *input, const words *factors) {
    return add_short_pairs((shorts)splat_word(&input->starts[NB_FIRST_HALF]), (shorts)factors[0]) +
           add_short_pairs((shorts)splat_word(&input->starts[NB_SECOND_HALF]), (shorts)factors[1]);
}

/* Sums stay in 16 bits for as long as they fit. Those of centred codes may wrap on the way: with their
 * start added they fit again. */
NB_INLINE ints exact_dot(nb_layout layout, const group_weights *weights, const nb_int8_group *input,
                         int shift) {
    shorts pairs[NB_GROUP_WORDS], factor = (shorts){0} + (uint16_t)(1 << shift);
    if (has_wide_values(layout)) {
        ints dot = 2 * scaled_starts(input, weights->half_scales);
        UNROLL for (size_t word = 0; word < NB_GROUP_WORDS; word++) {
            dot = add_widened(dot, weights->codes[word], input, word, (shorts)weights->half_scales[word / 4]);
        }
        return dot;
    }
    UNROLL for (size_t word = 0; word < NB_GROUP_WORDS; word++) {
        words codes = small_codes(layout, weights, word, shift);
        pairs[word] = multiply_byte_pairs(codes, splat_word(input->codes + 4 * word));
    }
    shorts first = add_four(pairs), second = add_four(pairs + 4);
    if (sums_halves(layout) && nb_has_minimums(layout))
        return add_short_pairs(first, (shorts)weights->half_scales[0]) +
               add_short_pairs(second, (shorts)weights->half_scales[1]);
    if (sums_halves(layout))
        return add_short_pairs(first + (shorts)splat_word(&input->starts[NB_FIRST_HALF]),
                               (shorts)weights->half_scales[0]) +
               add_short_pairs(second + (shorts)splat_word(&input->starts[NB_SECOND_HALF]),
                               (shorts)weights->half_scales[1]);
    if (nb_codebook_of(layout) == NB_CODEBOOK_E2M1)
        first += (shorts)splat_word(&input->starts[NB_BOTH_HALVES]);
    if (nb_code_bits(layout) == 5)
        return add_short_pairs(first, factor) + add_short_pairs(second, factor);
    return add_short_pairs(first + second, factor);
}

NB_INLINE floats add_scaled(nb_layout layout, const group_weights *weights, const nb_int8_group *input,
                            ints dot, floats sums) {
    if (is_centred(layout))
        return add_centred(weights, input, dot, sums);
    floats sum =
        sums_halves(layout) ? to_floats(scaled_starts(input, weights->half_minimums)) : splat(input->sum);
    return multiply_add(multiply_add(to_floats(dot), weights->scale, weights->second * sum),
                        splat(input->scale), sums);
}

NB_INLINE void add_group(nb_layout layout, const group_weights *weights, const nb_int8_group *inputs,
                         size_t together, float *sums) {
    size_t chains = together * vectors_together(layout);
    ints dots[2] = {0};
    UNROLL for (size_t step = 0; step < NB_GROUP_WORDS * chains; step++) {
        size_t word = step / chains, j = step % chains;
        if (nb_needs_small_pairs(layout))
            dots[j] = add_widened(dots[j], weights[j % vectors_together(layout)].codes[word],
                                  &inputs[j / vectors_together(layout)], word, (shorts){0} + 1);
    }
    UNROLL for (size_t j = 0; j < chains; j++) {
        size_t i = j / vectors_together(layout), v = j % vectors_together(layout);
        float *sum = sums + i * NB_PAIR_ROWS + v * NB_PANEL_ROWS;
        ints dot = nb_needs_small_pairs(layout) ? dots[j] : exact_dot(layout, &weights[v], &inputs[i], 0);
        if (nb_code_bits(layout) == 8)
            dot += exact_dot(layout, &weights[v], &inputs[i], 4);
        store_floats(sum, add_scaled(layout, &weights[v], &inputs[i], dot, load_floats(sum)));
    }
}

/* With one input, a whole panel's words are used as they are unpacked. Its vectors then share each broadcast,
 * and there are registers left for the codebook. */
NB_INLINE void add_nonlinear_group(nb_layout layout, const block_scales *scales, uint32_t group,
                                   const uint8_t *lines, const nb_int8_group *input, float *restrict sums) {
    prefetch(lines, (size_t)nb_code_bits(layout) * NB_LINE_BYTES);
    ints dots[PANEL_VECTORS] = {0};
    UNROLL for (size_t step = 0; step < (size_t)NB_GROUP_WORDS * PANEL_VECTORS; step++) {
        size_t v = step % PANEL_VECTORS, i = step / PANEL_VECTORS;
        size_t word = i / 2 + i % 2 * 4; /* both nibbles of a line in a row */
        words codes = unpack_word(layout, lines + v * VECTOR_BYTES, word);
        dots[v] = add_widened(dots[v], codes, input, word, (shorts){0} + 1);
    }
    UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) {
        group_weights weights;
        unpack_scales(layout, &scales[v], group, &weights);
        float *sum = sums + v * LANES;
        store_floats(sum, add_scaled(layout, &weights, input, dots[v], load_floats(sum)));
    }
}

NB_INLINE void add_nonlinear_block(nb_layout layout, const uint8_t *block, uint32_t groups,
                                   const nb_int8_group *inputs, float *restrict sums) {
    size_t header_bytes = (size_t)nb_header_bytes(layout) * NB_PANEL_ROWS;
    size_t group_bytes = (size_t)nb_code_bits(layout) * NB_LINE_BYTES;
    prefetch(block, header_bytes);
    block_scales scales[PANEL_VECTORS] = {0};
    UNROLL for (size_t v = 0; v < PANEL_VECTORS; v++) {
        unpack_header(layout, block, v * LANES, &scales[v]);
    }
    UNROLL for (uint32_t group = 0; group < nb_block_values(layout) / NB_GROUP; group++) {
        if (group < groups)
            add_nonlinear_group(layout, scales, group, block + header_bytes + group * group_bytes,
                                &inputs[group], sums);
    }
}

#endif

/* One group of the same lanes of one panel, or of both. `lines` is where each panel has its first group. */
NB_INLINE void multiply_group(nb_layout layout, const block_scales *blocks, uint32_t group,
                              const uint8_t *const *lines, size_t lane, const nb_int8_group *inputs,
                              uint32_t count, float *restrict sums) {
    size_t group_bytes = (size_t)nb_code_bits(layout) * NB_LINE_BYTES, together = inputs_together(layout);
    size_t share = nb_round_up(group_bytes / PANEL_VECTORS, NB_LINE_BYTES);
    group_weights weights[WIDE];
    UNROLL for (size_t v = 0; v < vectors_together(layout); v++) {
        const uint8_t *from = lines[v] + group * group_bytes;
        prefetch(from + lane / LANES * share, share); /* so that every pass keeps memory busy */
        unpack_group(layout, &blocks[v], group, from + lane * 4, &weights[v]);
    }
    inputs += (size_t)group * count;
    for (size_t left = count / together; left; left--, inputs += together, sums += together * NB_PAIR_ROWS)
        add_group(layout, weights, inputs, together, sums);
    for (size_t left = count % together; left; left--, inputs++, sums += NB_PAIR_ROWS)
        add_group(layout, weights, inputs, 1, sums);
}

/* `alone` is a constant: decoding gets its own copy, in which the scales' places are constants too. */
NB_INLINE void multiply_block(nb_layout layout, bool alone, const uint8_t *const *panels, size_t offset,
                              uint32_t groups, const nb_int8_group *inputs, uint32_t count,
                              float *restrict sums) {
#ifndef HAS_BYTE_DOT
    if (alone && nb_needs_small_pairs(layout) && PANEL_VECTORS == 2) { /* AVX2 */
        add_nonlinear_block(layout, panels[0] + offset, groups, inputs, sums);
        return;
    }
#endif
    size_t header_bytes = (size_t)nb_header_bytes(layout) * NB_PANEL_ROWS;
    const uint8_t *lines[WIDE];
    UNROLL for (size_t v = 0; v < vectors_together(layout); v++) {
        prefetch(panels[v] + offset, header_bytes);
        lines[v] = panels[v] + offset + header_bytes;
    }
    NO_UNROLL for (size_t lane = 0; lane < NB_PANEL_ROWS; lane += LANES) {
        block_scales blocks[WIDE] = {0};
        UNROLL for (size_t v = 0; v < vectors_together(layout); v++) {
            unpack_header(layout, panels[v] + offset, lane, &blocks[v]);
        }
        if (alone && !nb_has_grid(layout)) { /* whose lookups would be too much code to stay decoded */
            UNROLL for (uint32_t group = 0; group < nb_block_values(layout) / NB_GROUP; group++) {
                if (group < groups)
                    multiply_group(layout, blocks, group, lines, lane, inputs, 1, sums + lane);
            }
        } else {
            NO_UNROLL for (uint32_t group = 0; group < groups; group++) {
                multiply_group(layout, blocks, group, lines, lane, inputs, count, sums + lane);
            }
        }
    }
}

NB_INLINE void multiply_codes(nb_layout layout, bool alone, const uint8_t *const *panels, uint32_t groups,
                              const nb_int8_group *inputs, uint32_t count, float *restrict sums) {
    uint32_t block_groups = nb_block_values(layout) / NB_GROUP;
    for (size_t first = 0, offset = 0; first < groups; first += block_groups) {
        NO_UNROLL for (size_t panel = 0; panel < 2; panel += vectors_together(layout)) {
            multiply_block(layout, alone, panels + panel, offset, NB_MIN(block_groups, groups - first),
                           inputs + first * count, count, sums + panel * NB_PANEL_ROWS);
        }
        offset += (size_t)nb_block_bytes(layout) * NB_PANEL_ROWS;
    }
}

NB_INLINE void multiply_floats(nb_type type, const uint8_t *const *panels, uint32_t groups,
                               const nb_float_group *inputs, uint32_t count, nb_pair_sums *restrict sums) {
    enum { RUN = 8 };
    size_t column_bytes = (size_t)nb_float_bytes(type) * NB_PANEL_ROWS;
    for (size_t column = 0; column < (size_t)groups * NB_GROUP; column += RUN) {
        prefetch(panels[0] + column * column_bytes, RUN * column_bytes);
        prefetch(panels[1] + column * column_bytes, RUN * column_bytes);
        NO_UNROLL for (size_t row = 0; row < NB_PAIR_ROWS; row += (size_t)WIDE * LANES) {
            floats weights[WIDE][RUN], parts[WIDE];
            UNROLL for (size_t j = 0; j < (size_t)WIDE * RUN; j++) {
                size_t at = row + j / RUN * LANES;
                weights[j / RUN][j % RUN] =
                    load_as_floats(type, panels[at / NB_PANEL_ROWS],
                                   (column + j % RUN) * NB_PANEL_ROWS + at % NB_PANEL_ROWS);
            }
            for (size_t i = 0; i < count; i++) {
                const float *values = inputs[column / NB_GROUP * count + i].values + column % NB_GROUP;
                UNROLL for (size_t j = 0; j < (size_t)WIDE * RUN; j++) {
                    size_t k = j / WIDE, v = j % WIDE;
                    parts[v] = k ? multiply_add(weights[v][k], splat(values[k]), parts[v])
                                 : weights[v][k] * values[k];
                }
                UNROLL for (size_t v = 0; v < WIDE; v++) {
                    store_floats(sums[i] + row + v * LANES,
                                 load_floats(sums[i] + row + v * LANES) + parts[v]);
                }
            }
        }
    }
}

/* A function for each layout, so that each gets the registers to itself. */
#define MULTIPLY(layout, ...)                                                                                \
    __attribute__((noinline)) static void multiply_##layout(const uint8_t *const *panels, uint32_t groups,   \
                                                            const nb_int8_group *restrict inputs,            \
                                                            uint32_t count, float *restrict sums) {          \
        if (!nb_cpu_has_kernel(layout))                                                                      \
            __builtin_trap(); /* the back end has refused it */                                              \
        if (count == 1)                                                                                      \
            multiply_codes(layout, true, panels, groups, inputs, 1, sums);                                   \
        else                                                                                                 \
            multiply_codes(layout, false, panels, groups, inputs, count, sums);                              \
    }
NB_FOR_QUANTIZED_LAYOUTS(MULTIPLY)
#undef MULTIPLY

static void multiply(nb_layout layout, const uint8_t *first_panel, const uint8_t *second_panel,
                     uint32_t groups, const void *inputs, uint32_t count, nb_pair_sums *sums) {
    const uint8_t *panels[] = {first_panel, second_panel};
    memset(sums, 0, count * sizeof *sums);
    switch (layout) {
    case NB_LAYOUT_F32: multiply_floats(NB_F32, panels, groups, inputs, count, sums); break;
    case NB_LAYOUT_F16: multiply_floats(NB_F16, panels, groups, inputs, count, sums); break;
    case NB_LAYOUT_BF16: multiply_floats(NB_BF16, panels, groups, inputs, count, sums); break;
#define MULTIPLY(layout, ...)                                                                                \
    case layout: multiply_##layout(panels, groups, inputs, count, (float *)sums); break;
        NB_FOR_QUANTIZED_LAYOUTS(MULTIPLY)
#undef MULTIPLY
    }
}
