#include "model/forward/caches.h"

#include "base/error.h"

#include <strings.h>

static const char *const type_names[NB_CACHE_TYPES] = {"f16", "q8", "q4"};

nb_status nb_cache_type_find(const char *name, nb_cache_type *type) {
    for (*type = NB_CACHE_F16; *type < NB_CACHE_TYPES; ++*type)
        if (!name || strcasecmp(name, type_names[*type]) == 0)
            return NB_OK;
    return NB_FAIL(NB_ERROR_ARGUMENT, "unknown cache type \"%s\"; use f16, q8 or q4", name);
}

const char *nb_cache_type_name(nb_cache_type type) {
    return type_names[type];
}

bool nb_keeps_state(const nb_mixer *mixer) {
    switch (mixer->kind) {
    case NB_MIXER_ATTENTION: return nb_is_present(&mixer->attention.key);
    case NB_MIXER_DELTA: break;
    }
    return true;
}

uint64_t nb_kv_page_bytes(const nb_transformer *model, nb_layers layers, nb_kv_pool pool,
                          nb_cache_type type) {
    uint64_t bytes = 0;
    for (uint32_t i = layers.first; i < layers.end; i++) {
        const nb_mixer *mixer = &model->layers[i].mixer;
        if (mixer->kind == NB_MIXER_ATTENTION && nb_keeps_state(mixer) && mixer->attention.pool == pool)
            bytes +=
                (uint64_t)mixer->attention.kv_heads * nb_page_head_bytes(type, mixer->attention.head_size);
    }
    return bytes;
}

nb_delta_op nb_delta_sizes(const nb_delta_net *net) {
    return (nb_delta_op){
        .key_heads = net->key_heads,
        .value_heads = net->value_heads,
        .key_size = net->key_size,
        .value_size = net->value_size,
    };
}

uint64_t nb_state_bytes(const nb_transformer *model, nb_layers layers) {
    uint64_t values = 0;
    for (uint32_t i = layers.first; i < layers.end; i++) {
        const nb_mixer *mixer = &model->layers[i].mixer;
        if (mixer->kind != NB_MIXER_DELTA)
            continue;
        nb_delta_op sizes = nb_delta_sizes(&mixer->delta);
        values += nb_delta_state_values(&sizes);
    }
    return values * sizeof(float);
}
