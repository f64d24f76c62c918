/* The two orders of a delta net's value heads. Checkpoints keep those of one key head together. GGUF files
 * and the back ends go through all key heads before they come back to the first. With 2 key heads and 6 value
 * heads:
 *
 *   head in GGUF            0 1 2 3 4 5
 *   its key head            0 1 0 1 0 1
 *   head in the checkpoint  0 3 1 4 2 5 */
#ifndef NB_MODEL_VALUE_HEADS_H
#define NB_MODEL_VALUE_HEADS_H

#include <stdint.h>

/* Where the value heads lie along one side of a tensor. A zeroed one moves nothing. */
typedef struct nb_value_heads {
    uint32_t key_heads;
    uint32_t per_key_head;
    uint32_t first; /* the places before it are the queries' and the keys' */
    uint32_t size;  /* places of each head */
} nb_value_heads;

/* Where a checkpoint has what GGUF has at `place`. */
static inline uint32_t nb_checkpoint_place(nb_value_heads heads, uint32_t place) {
    if (!heads.key_heads || place < heads.first)
        return place;
    uint32_t head = (place - heads.first) / heads.size;
    uint32_t in_head = (place - heads.first) % heads.size;
    uint32_t stored_head = head % heads.key_heads * heads.per_key_head + head / heads.key_heads;
    return heads.first + stored_head * heads.size + in_head;
}

/* The other way. Both transpose a table of heads, so only its sides change places. */
static inline uint32_t nb_gguf_place(nb_value_heads heads, uint32_t place) {
    nb_value_heads transposed = {heads.per_key_head, heads.key_heads, heads.first, heads.size};
    return nb_checkpoint_place(transposed, place);
}

#endif
