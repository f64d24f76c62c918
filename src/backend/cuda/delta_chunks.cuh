/* The delta rule over a chunk of tokens, which is a span. Let S be the matrix before it, and D[t][s] the
 * product of the decays of the tokens after s, up to t. Token t adds k[t] u[t] to the matrix, where
 *
 *   u[t]     = sum over s of solver[t][s] (v[s] - kept_so_far[s] k[s] S)
 *   found[t] = kept_so_far[t] q[t] S + sum over s of scores[t][s] u[s]
 *   S after  = kept_so_far[last] S + sum over s of kept_to_end[s] k[s] u[s]
 *
 * Only the products with S need the chunk before. delta_chunks.cu works out all else for all spans at once,
 * and leaves it in the workspace, with a row of each kind for each token. So a span's rows are one copy
 * however short it is. Rows are padded against bank conflicts. */
#ifndef NB_BACKEND_CUDA_DELTA_CHUNKS_CUH
#define NB_BACKEND_CUDA_DELTA_CHUNKS_CUH

#include "backend/cuda/delta.cuh"

static_assert(NB_SPAN_TOKENS == TILE_SIDE, "a tile has a span's tokens");

/* The value columns that a block of prefill_delta.cu takes. */
constexpr uint32_t RANGE_COLUMNS = 64, RANGE_STRIPS = RANGE_COLUMNS / TILE_SIDE;

/* The query and the key at their lengths, as split_pair leaves them: all high parts, and then all low. */
template <uint32_t SIZE> struct alignas(16) key_row {
    uint32_t parts[2][SIZE];
    uint32_t padding[4];
};

struct alignas(16) rule_row {
    float solver[NB_SPAN_TOKENS]; /* these two are 0 for s > t */
    float scores[NB_SPAN_TOKENS]; /* D[t][s] q[t] . k[s] */
    float kept_so_far;            /* the product of the decays up to this token's */
    float kept_to_end;            /* D[last][t] */
    float padding[6];
};

/* A token's values, until prefill_delta.cu replaces them with what its query has found. */
struct alignas(16) range_row {
    float values[RANGE_COLUMNS];
    float padding[4];
};

NB_INLINE uint32_t range_count(const delta_layer &op) {
    return (op.strips + RANGE_STRIPS - 1) / RANGE_STRIPS;
}

template <uint32_t SIZE> struct chunk_rows {
    key_row<SIZE> *keys; /* [key head][token] */
    rule_row *rules;     /* [value head][token] */
    range_row *ranges;   /* [value head][range][token] */
    uint64_t tokens;

    chunk_rows(const delta_layer &op, uint64_t tokens, void *workspace) : tokens(tokens) {
        keys = (key_row<SIZE> *)workspace;
        rules = (rule_row *)(keys + op.key_heads * tokens);
        ranges = (range_row *)(rules + op.value_heads * tokens);
    }

    static uint64_t token_bytes(const delta_layer &op) {
        return op.key_heads * sizeof *keys +
               op.value_heads * (sizeof *rules + range_count(op) * sizeof *ranges);
    }
};

/* A tile of a span's queries or keys, from shared memory. Past the span's end, its last token repeats. */
template <bool TRANSPOSES, uint32_t SIZE>
DEVICE_INLINE split_tile load_heads(const key_row<SIZE> *rows, uint32_t tokens, head_part part,
                                    uint32_t tile) {
    uint2 place = place_to_load<TRANSPOSES>();
    const uint32_t *high = rows[min(place.x, tokens - 1)].parts[part] + tile * (TILE_SIDE / 2) + place.y;
    split_tile heads;
    load_tile<TRANSPOSES>(heads.high, high);
    load_tile<TRANSPOSES>(heads.low, high + SIZE / 2);
    return heads;
}

/* Fills the job's workspace, and the past inputs of the states that are saved. */
void nb_cuda_prepare_chunks(const nb_cuda_job &job);

#endif
