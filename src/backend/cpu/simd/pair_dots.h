/* A block's products on a tier that multiplies bytes in pairs, and sums them in 16 bits.
 *
 *   for each group:
 *     for each team of up to 4 inputs:
 *       for each word:  2 vectors of codes, 4 broadcasts, 8 products into 8 sums
 *
 * The registers go to the sums, which do not wait for each other. The first team unpacks each word as it
 * needs it, and leaves it in L1 for the other teams. */

/* The portable tier's primitives are long, so teams would only slow its build. */
enum { MAX_TEAM = LANES > 4 ? 4 : 1, MAX_STEPS = 2 * NB_GROUP_WORDS };

/* Eight-bit codes go as their low nibbles and then their high ones. */
NB_INLINE size_t step_count(nb_layout layout) {
    return nb_code_bits(layout) == 8 ? MAX_STEPS : NB_GROUP_WORDS;
}

/* The steps whose products are summed in 16 bits: as many as fit, and share a scale. Sums of centred codes
 * may wrap on the way, but with their start added they fit again. */
NB_INLINE size_t run_length(nb_layout layout) {
    if (nb_needs_small_pairs(layout) || has_wide_values(layout))
        return 1;
    return sums_halves(layout) || nb_code_bits(layout) == 5 ? NB_GROUP_WORDS / 2 : NB_GROUP_WORDS;
}

/* Each half's start, which is its sum of inputs times -NB_CENTRE, times a factor for that half. */
NB_INLINE ints scaled_starts(const nb_int8_group *input, const words *factors) {
    return add_short_pairs((shorts)splat_word(&input->starts[NB_FIRST_HALF]), (shorts)factors[0]) +
           add_short_pairs((shorts)splat_word(&input->starts[NB_SECOND_HALF]), (shorts)factors[1]);
}

NB_INLINE shorts run_start(nb_layout layout, const nb_int8_group *input, size_t step) {
    if (!is_centred(layout) || has_wide_values(layout))
        return (shorts){0};
    return (shorts)splat_word(&input->starts[sums_halves(layout) ? step / 4 : NB_BOTH_HALVES]);
}

NB_INLINE shorts run_factor(nb_layout layout, const group_scales *scales, size_t step) {
    if (sums_halves(layout))
        return (shorts)scales->half_scales[step / 4];
    return (shorts){0} + (uint16_t)(step < NB_GROUP_WORDS ? 1 : 16);
}

NB_INLINE floats add_scaled(nb_layout layout, const group_scales *scales, const nb_int8_group *input,
                            ints dot, floats sums) {
    if (has_wide_values(layout))
        dot += 2 * scaled_starts(input, scales->half_scales);
    if (is_centred(layout))
        return add_centred(scales, input, dot, sums);
    floats sum =
        sums_halves(layout) ? to_floats(scaled_starts(input, scales->half_minimums)) : splat(input->sum);
    return multiply_add(multiply_add(to_floats(dot), scales->scale, scales->second * sum),
                        splat(input->scale), sums);
}

typedef struct group_weights {
    const block_part *block;
    uint32_t group;
    const group_scales *scales; /* [SIDES] */
    words (*codes)[MAX_STEPS];  /* [SIDES], which the first team writes */
} group_weights;

NB_INLINE words step_codes(nb_layout layout, bool is_first, const group_weights *weights, size_t v,
                           uint32_t step) {
    const uint8_t *lines = group_lines(layout, weights->block, v, weights->group);
    words *codes = weights->codes[v];
    if (is_first && nb_code_bits(layout) == 8)
        codes[step] =
            unpack_word(layout, lines, step % NB_GROUP_WORDS) >> step / NB_GROUP_WORDS * 4 & 0x0f0f0f0f;
    else if (is_first)
        unpack_next(layout, &weights->block->scales[v], weights->group, lines, step, codes);
    words word = codes[step];
    KEEP_ORDER(word);
    return word;
}

/* Kept in order, or the compiler would hold all the products at once, in more registers than there are. */
NB_INLINE void add_step(nb_layout layout, const words *codes, const group_scales *scales,
                        const nb_int8_group *input, size_t step, shorts *pairs, ints *dots) {
    shorts products[SIDES];
    UNROLL for (size_t v = 0; v < SIDES; v++) {
        products[v] = multiply_byte_pairs(codes[v], splat_word(input->codes + step % NB_GROUP_WORDS * 4));
        KEEP_ORDER(products[v]);
    }
    UNROLL for (size_t v = 0; v < SIDES; v++) {
        pairs[v] = products[v] + (step % run_length(layout) ? pairs[v] : run_start(layout, input, step));
        KEEP_ORDER(pairs[v]);
    }
    if ((step + 1) % run_length(layout))
        return;
    UNROLL for (size_t v = 0; v < SIDES; v++) {
        dots[v] += add_short_pairs(pairs[v], run_factor(layout, &scales[v], step));
        KEEP_ORDER(dots[v]);
    }
}

/* The loops' bounds are literal constants, or clang would not unroll them in full. */
NB_INLINE void add_team(nb_layout layout, bool is_first, const group_weights *weights,
                        const nb_int8_group *inputs, size_t team, float *sums) {
    shorts pairs[MAX_TEAM][SIDES] = {0};
    ints dots[MAX_TEAM][SIDES] = {0};
    UNROLL for (size_t step = 0; step < MAX_STEPS; step++) {
        if (step >= step_count(layout))
            continue;
        if (step % NB_GROUP_WORDS == 0)
            FORGET_MEMORY();
        words codes[SIDES] = {step_codes(layout, is_first, weights, 0, step),
                              step_codes(layout, is_first, weights, 1, step)};
        UNROLL for (size_t i = 0; i < MAX_TEAM; i++) {
            if (i < team)
                add_step(layout, codes, weights->scales, &inputs[i], step, pairs[i], dots[i]);
        }
    }
    UNROLL for (size_t j = 0; j < (size_t)MAX_TEAM * SIDES; j++) {
        size_t i = j / SIDES, v = j % SIDES;
        if (i >= team)
            continue;
        float *sum = sums + i * NB_PAIR_ROWS + v * LANES;
        store_floats(sum, add_scaled(layout, &weights->scales[v], &inputs[i], dots[i][v], load_floats(sum)));
    }
}

/* The first team takes the inputs that whole teams would leave over. */
NB_INLINE void multiply_group(nb_layout layout, const group_weights *weights, const nb_int8_group *inputs,
                              uint32_t count, float *restrict sums) {
    size_t done = (count - 1) % MAX_TEAM + 1;
    UNROLL for (size_t team = 1; team <= MAX_TEAM; team++) {
        if (team == done)
            add_team(layout, true, weights, inputs, team, sums);
    }
    for (; done < count; done += MAX_TEAM)
        add_team(layout, false, weights, inputs + done, MAX_TEAM, sums + done * NB_PAIR_ROWS);
}

NB_INLINE void multiply_block(nb_layout layout, bool alone, const block_part *block, uint32_t groups,
                              const nb_int8_group *inputs, uint32_t count, float *restrict sums) {
    group_scales scales[NB_GROUPS_PER_SUPER_BLOCK][SIDES];
    UNROLL for (uint32_t j = 0; j < nb_block_values(layout) / NB_GROUP * SIDES; j++) {
        unpack_scales(layout, &block->scales[j % SIDES], j / SIDES, &scales[j / SIDES][j % SIDES]);
    }
    NO_UNROLL for (uint32_t group = 0; group < groups; group++) {
        UNROLL for (size_t v = 0; v < SIDES; v++) {
            prefetch_group(layout, block, v, group);
        }
        words codes[SIDES][MAX_STEPS];
        group_weights weights = {block, group, scales[group], codes};
        multiply_group(layout, &weights, inputs + (size_t)group * count, alone ? 1 : count, sums);
    }
}
