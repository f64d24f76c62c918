/* Rotation and the KV cache's writes, in loops that the compiler vectorises. The page layouts are drawn
 * in attend.h and cache_codes.h. */

NB_INLINE void rotate_pairs(const float *restrict from, const float *restrict angles, size_t pairs,
                            size_t step, size_t gap, float *restrict firsts, float *restrict seconds) {
    for (size_t pair = 0; pair < pairs; pair++) {
        float first = from[pair * step], second = from[pair * step + gap];
        firsts[pair * step] = first * angles[2 * pair] - second * angles[2 * pair + 1];
        seconds[pair * step] = first * angles[2 * pair + 1] + second * angles[2 * pair];
    }
}

static void rotate(const nb_attention_op *op, const float *from, const float *norm, const float *angles,
                   float *to) {
    size_t size = op->head_size, pairs = size / 2;
    float normal[NB_MAX_HEAD_SIZE];
    if (norm) {
        float factor = inverse_rms(NB_F32, from, op->head_size, op->epsilon);
        for (size_t i = 0; i < 2 * pairs; i++)
            normal[i] = from[i] * factor * norm[i];
    } else {
        memcpy(normal, from, size * sizeof(float));
    }
    if (op->split_halves)
        rotate_pairs(normal, angles, pairs, 1, pairs, to, to + pairs);
    else
        rotate_pairs(normal, angles, pairs, 2, 1, to, to + 1);
}

/* Writes whole groups. What does not fit is reported, and stays finite for the page's next owner. */
NB_INLINE void narrow_head(const nb_attention_op *op, const float *from, float factor, uint16_t *to) {
    floats limit = splat(NB_HALF_MAX), values[GROUP_VECTORS];
    ints outside = {0};
    for (size_t first = 0; first < op->head_size; first += NB_GROUP) {
        load_group(NB_F32, from, op->head_size, first, values);
        UNROLL for (size_t i = 0; i < GROUP_VECTORS; i++) {
            floats value = values[i] * factor;
            ints above = value > limit, below = value < -limit;
            outside |= above | below;
            values[i] = choose(above, limit, choose(below, -limit, value));
            if (i % 2)
                store_floats(to + first + (i - 1) * LANES, (floats)pack_halves(values[i - 1], values[i]));
        }
    }
    if (any_set(outside))
        __atomic_store_n(op->overflow, 1, __ATOMIC_RELAXED);
}

static void rotate_and_store(const nb_attention_op *op, uint64_t row, nb_step_token token, uint32_t kv_head) {
    size_t size = op->head_size, padded = nb_padded_head_size(op->head_size);
    size_t sharing = op->heads / op->kv_heads, at = (row * op->kv_heads + kv_head) * size;
    const float *angles = op->angles + row * size;
    for (size_t i = 0; i < sharing; i++) {
        float *query = op->queries + at * sharing + i * size;
        rotate(op, query, op->query_norm, angles, query);
    }
    float gain = nb_query_gain(op, token.position);
    for (size_t i = 0; gain != 1 && i < sharing * size; i++)
        op->queries[at * sharing + i] *= gain;
    if (!op->keys)
        return;
    size_t slot = token.position % NB_PAGE_TOKENS;
    uint16_t *keys = nb_page_keys(op, token.pages[nb_pool_of(op)], kv_head), halves[NB_MAX_HEAD_SIZE];
    float key[NB_MAX_HEAD_SIZE];
    rotate(op, op->keys + at, op->key_norm, angles, key);
    float factor =
        op->normalizes_values ? inverse_rms(NB_F32, op->values + at, op->head_size, op->epsilon) : 1;
    if (op->cache_type != NB_CACHE_F16) {
        store_codes(op, keys, slot, key, op->values + at, factor);
        return;
    }
    narrow_head(op, key, 1, halves);
    for (size_t i = 0; i < size; i++)
        keys[i * NB_PAGE_TOKENS + slot] = halves[i];
    narrow_head(op, op->values + at, factor, keys + (NB_PAGE_TOKENS + slot) * padded);
}
