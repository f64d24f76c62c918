#include "engine/session/settings.h"

#include <inttypes.h>

enum { MAX_BATCH = 8192 };

static void fill_in(const nb_model *model, nb_session_options *settings) {
    const nb_session_options *planned = &model->placement.session;
    if (!settings->cache_tokens)
        settings->cache_tokens = settings->context ? settings->context : planned->cache_tokens;
    if (!settings->context)
        settings->context = planned->context;
    if (!settings->sequences)
        settings->sequences = model->info.default_sequences;
    if (!settings->batch) /* a GPU's is large enough to be worth trimming */
        settings->batch = nb_device_is_gpu(model->device)
                              ? (uint32_t)NB_MIN(settings->cache_tokens, planned->batch)
                              : planned->batch;
    if (!settings->snapshot_bytes)
        settings->snapshot_bytes = planned->snapshot_bytes;
    if (!settings->cache_type)
        settings->cache_type = planned->cache_type;
}

static nb_status check_limits(const nb_model *model, const nb_session_options *settings) {
    const struct {
        const char *name;
        uint64_t value, max;
    } limits[] = {{"context", settings->context, NB_MAX_CONTEXT},
                  {"number of sequences", settings->sequences, NB_MAX_SEQUENCES},
                  {"batch", settings->batch, MAX_BATCH},
                  {"number of cached tokens", settings->cache_tokens, NB_MAX_CACHE_TOKENS}};
    for (size_t i = 0; i < NB_COUNT(limits); i++)
        if (limits[i].value > limits[i].max)
            return NB_FAIL(NB_ERROR_LIMIT, "the %s, %" PRIu64 ", is past the limit of %" PRIu64,
                           limits[i].name, limits[i].value, limits[i].max);
    if (settings->context > model->info.trained_context)
        return NB_FAIL(NB_ERROR_LIMIT, "a context of %u is past the %u tokens that the model was trained for",
                       settings->context, model->info.trained_context);
    return NB_OK;
}

nb_status nb_settle_session(const nb_model *model, nb_session_options *settings, uint32_t scorers,
                            nb_capacity *room) {
    fill_in(model, settings);
    NB_TRY(check_limits(model, settings));
    nb_cache_type cache_type;
    NB_TRY(nb_cache_type_find(settings->cache_type, &cache_type));
    settings->cache_type = nb_cache_type_name(cache_type); /* the caller's string need not last */
    const nb_backend *backend = model->device->backend;
    if (cache_type != NB_CACHE_F16 && !backend->quantizes_cache)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "the %s device has no KV cache of type %s; use f16",
                       backend->name, settings->cache_type);
    NB_REQUIRE(!scorers || settings->cache_tokens >= settings->context,
               "a cache of %" PRIu64 " tokens does not hold the context of %u", settings->cache_tokens,
               settings->context);
    if (scorers)
        settings->batch = NB_MAX(settings->batch, 2 * settings->sequences);
    *room = nb_capacity_for(&model->transformer, settings, scorers, cache_type,
                            nb_device_max_allocation(model->device));
    return NB_OK;
}
