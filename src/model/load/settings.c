#include "model/load/loader.h"

static nb_name full_key(const nb_loader *loader, const char *key) {
    return nb_name_of("%s.%s", loader->architecture, key);
}

const nb_value *nb_find_setting(const nb_loader *loader, const char *key) {
    nb_name full = full_key(loader, key);
    return nb_metadata_find(&loader->store->metadata, full.text);
}

static nb_status read_item(const nb_value *array, int layer, uint32_t *result) {
    double item =
        array->type != NB_VALUE_STRING && (uint64_t)layer < array->count ? nb_value_number(array, layer) : -1;
    if (!nb_is_u32(item))
        return NB_FAIL(NB_ERROR_FORMAT, "%s has no whole number for layer %d", array->key, layer);
    *result = (uint32_t)item;
    return NB_OK;
}

uint32_t nb_load_number(nb_loader *loader, int layer, const char *key, uint32_t fallback, uint32_t max) {
    nb_name full = full_key(loader, key);
    const nb_value *setting = nb_find_setting(loader, key);
    uint32_t value = fallback;
    if (setting && setting->is_array && layer != NB_NO_LAYER)
        NB_STEP(loader, read_item(setting, layer, &value));
    else
        NB_STEP(loader, nb_metadata_get_u32(&loader->store->metadata, full.text, &value));
    if (value > max)
        NB_STEP(loader, NB_FAIL(NB_ERROR_LIMIT, "%s is %u, past the limit of %u", full.text, value, max));
    return loader->status == NB_OK ? value : 0;
}

uint32_t nb_load_count(nb_loader *loader, int layer, const char *key, uint32_t fallback, uint32_t max) {
    uint32_t value = nb_load_number(loader, layer, key, fallback, max);
    if (!value)
        NB_STEP(loader, NB_FAIL(NB_ERROR_FORMAT, "%s.%s is missing or 0", loader->architecture, key));
    return NB_MAX(value, 1);
}

float nb_load_real(nb_loader *loader, const char *key, float fallback) {
    nb_name full = full_key(loader, key);
    NB_STEP(loader, nb_metadata_get_f32(&loader->store->metadata, full.text, &fallback));
    return fallback;
}

float nb_load_positive(nb_loader *loader, const char *key, float fallback) {
    float value = nb_load_real(loader, key, fallback);
    if (value <= 0)
        NB_STEP(loader,
                NB_FAIL(NB_ERROR_FORMAT, "%s.%s is missing or not above 0", loader->architecture, key));
    return value;
}

nb_text nb_load_text(nb_loader *loader, const char *key, const char *fallback) {
    nb_name full = full_key(loader, key);
    nb_text value = nb_text_of(fallback);
    NB_STEP(loader, nb_metadata_get_text(&loader->store->metadata, full.text, &value));
    return value;
}

void nb_load_only(nb_loader *loader, const char *key, uint32_t value) {
    if (nb_load_real(loader, key, (float)value) != (float)value)
        NB_STEP(loader, NB_FAIL(NB_ERROR_UNSUPPORTED, "%s.%s is supported only when it is %u",
                                loader->architecture, key, value));
}
