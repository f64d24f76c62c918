/* A block's products on a tier with a byte dot product, where a group's weights fit the registers.
 *
 *   for each group:  unpack its 32 columns, once
 *     for each input:  8 broadcasts, and for each vector 8 byte dot products and 3 or 4 float operations */

enum { MAX_TEAM = 4 };

typedef struct group_weights {
    words codes[NB_GROUP_WORDS];
    group_scales scales;
} group_weights;

/* Enough separate chains of additions to cover the dot product's latency. */
NB_INLINE size_t team_size(nb_layout layout) {
    return sums_halves(layout) ? MAX_TEAM / 2 : MAX_TEAM;
}

/* A dot product that starts from ROUNDER's bits is a float already, too large by ROUNDER. A scale has so few
 * bits that its product with ROUNDER is exact, so one operation converts and scales. */
NB_INLINE floats add_scaled(nb_layout layout, const group_scales *weights, const nb_int8_group *input,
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

NB_INLINE void add_team(nb_layout layout, const group_weights *weights, const nb_int8_group *inputs,
                        size_t team, float *sums) {
    size_t halves = sums_halves(layout) ? 2 : 1, length = NB_GROUP_WORDS / halves;
    ints dots[MAX_TEAM][SIDES][2];
    UNROLL for (size_t step = 0; step < NB_GROUP_WORDS; step++) {
        size_t half = step % halves, word = half * length + step / halves;
        UNROLL for (size_t i = 0; i < team; i++) {
            const uint32_t *start = &inputs[i].starts[halves == 2 ? half : NB_BOTH_HALVES];
            UNROLL for (size_t v = 0; v < SIDES; v++) {
                if (step < halves)
                    dots[i][v][half] = first_dot(layout, start);
                dots[i][v][half] =
                    add_byte_dots(dots[i][v][half], weights[v].codes[word], inputs[i].codes, word);
            }
        }
    }
    UNROLL for (size_t i = 0; i < team; i++) {
        UNROLL for (size_t v = 0; v < SIDES; v++) {
            float *sum = sums + i * NB_PAIR_ROWS + v * LANES;
            store_floats(sum,
                         add_scaled(layout, &weights[v].scales, &inputs[i], dots[i][v], load_floats(sum)));
        }
    }
}

NB_INLINE void multiply_group(nb_layout layout, const block_part *block, uint32_t group,
                              const nb_int8_group *inputs, uint32_t count, float *restrict sums) {
    size_t team = team_size(layout);
    group_weights weights[SIDES];
    UNROLL for (size_t v = 0; v < SIDES; v++) {
        prefetch_group(layout, block, v, group);
        const uint8_t *lines = group_lines(layout, block, v, group);
        UNROLL for (uint32_t word = 0; word < NB_GROUP_WORDS; word++) {
            unpack_next(layout, &block->scales[v], group, lines, word, weights[v].codes);
        }
        unpack_scales(layout, &block->scales[v], group, &weights[v].scales);
    }
    inputs += (size_t)group * count;
    for (size_t left = count / team; left; left--, inputs += team, sums += team * NB_PAIR_ROWS)
        add_team(layout, weights, inputs, team, sums);
    for (size_t left = count % team; left; left--, inputs++, sums += NB_PAIR_ROWS)
        add_team(layout, weights, inputs, 1, sums);
}

/* `alone` is a constant: decoding gets its own copy, in which the scales' places are constants too. */
NB_INLINE void multiply_block(nb_layout layout, bool alone, const block_part *block, uint32_t groups,
                              const nb_int8_group *inputs, uint32_t count, float *restrict sums) {
    if (alone && !nb_has_grid(layout)) { /* whose lookups would be too much code to stay decoded */
        UNROLL for (uint32_t group = 0; group < nb_block_values(layout) / NB_GROUP; group++) {
            if (group < groups)
                multiply_group(layout, block, group, inputs, 1, sums);
        }
    } else {
        NO_UNROLL for (uint32_t group = 0; group < groups; group++) {
            multiply_group(layout, block, group, inputs, count, sums);
        }
    }
}
