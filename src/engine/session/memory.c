#include "engine/session/memory.h"

nb_side_memory nb_side_sizes(const nb_model *model, nb_side side, nb_capacity room, uint32_t batch) {
    const nb_transformer *transformer = &model->transformer;
    nb_layers layers = nb_layers_on(transformer, model->placement.split, side);
    nb_side_memory sizes = {
        .states.bytes = nb_size_mul(room.states, nb_state_bytes(transformer, layers)),
        .activations.bytes = nb_place_activations(transformer, batch, NULL, &(nb_activations){0}),
    };
    for (nb_kv_pool pool = 0; pool < NB_POOLS; pool++)
        sizes.caches[pool].bytes =
            nb_size_mul(room.pages[pool], nb_kv_page_bytes(transformer, layers, pool, room.cache_type));
    return sizes;
}

nb_status nb_side_allocate(nb_side_memory *memory, const nb_model *model, nb_side side, nb_capacity room,
                           const nb_session_options *settings, nb_activations *activations) {
    nb_device *device = nb_side_device(model, side);
    nb_side_memory sizes = nb_side_sizes(model, side, room, settings->batch);
    for (int pool = 0; pool < NB_POOLS; pool++) {
        nb_status status = nb_device_allocate(device, sizes.caches[pool].bytes, &memory->caches[pool]);
        if (status != NB_OK) {
            nb_prefix_error("a KV cache of %llu tokens", (unsigned long long)settings->cache_tokens);
            return status;
        }
        activations->caches[pool] = memory->caches[pool].data;
    }
    nb_status status = nb_device_allocate(device, sizes.states.bytes, &memory->states);
    if (status != NB_OK) {
        nb_prefix_error("the states of %u sequences and %u snapshots", room.sequences, room.snapshots);
        return status;
    }
    activations->states = memory->states.data;
    NB_TRY(nb_device_allocate(device, sizes.activations.bytes, &memory->activations));
    nb_place_activations(&model->transformer, settings->batch, memory->activations.data, activations);
    return NB_OK;
}

void nb_side_free(nb_side_memory *memory, nb_device *device) {
    nb_memory owned[] = {memory->caches[NB_POOL_FULL], memory->caches[NB_POOL_WINDOW], memory->states,
                         memory->activations, memory->workspace};
    for (size_t i = 0; i < NB_COUNT(owned); i++)
        nb_device_deallocate(device, owned[i]);
}

static nb_status copy_within(nb_device *device, nb_memory pool, uint32_t pool_size, nb_page_copy copy) {
    if (copy.from == copy.to || !pool.bytes)
        return NB_OK;
    uint64_t bytes = pool.bytes / pool_size;
    const char *start = pool.data;
    return nb_device_copy(device, nb_on_device(start + copy.to * bytes, bytes),
                          nb_on_device(start + copy.from * bytes, bytes));
}

nb_status nb_side_copy(const nb_side_memory *memory, nb_device *device, const nb_pages *pages,
                       nb_copies copies) {
    for (int pool = 0; pool < NB_POOLS; pool++)
        NB_TRY(copy_within(device, memory->caches[pool], pages->pools[pool].size, copies.pages[pool]));
    return copy_within(device, memory->states, pages->states.size, copies.state);
}
