/* Every activation is its gate times a sigmoid. */

NB_INLINE floats sigmoid(floats x) {
    floats decay = exponential((floats)((words)x | 0x80000000)); /* of -|x|, which cannot overflow */
    return choose(x < 0, decay, splat(1)) / (1 + decay);
}

static void activate(const nb_glu *glu, nb_pair_sums *gates, nb_pair_sums *ups, uint32_t count) {
    floats limit = splat(glu->limit);
    for (size_t i = 0; i < count; i++) {
        for (size_t lane = 0; lane < NB_PAIR_ROWS; lane += LANES) {
            floats gate = load_floats(gates[i] + lane), up = load_floats(ups[i] + lane), slope = splat(1);
            if (glu->activation == NB_GELU)
                slope = gate * gate * NB_GELU_CUBIC + NB_GELU_LINEAR;
            if (glu->activation == NB_CLAMPED) {
                gate = choose(gate > limit, limit, gate);
                up = choose(up > limit, limit, choose(up < -limit, -limit, up)) + 1;
                slope = splat(NB_CLAMPED_SLOPE);
            }
            store_floats(gates[i] + lane, gate * sigmoid(gate * slope) * up);
        }
    }
}

static void apply_gates(float *values, const float *gates, uint32_t count) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        store_floats(values + i, load_floats(values + i) * sigmoid(load_floats(gates + i)));
    for (; i < count; i++)
        values[i] *= sigmoid(splat(gates[i]))[0];
}
