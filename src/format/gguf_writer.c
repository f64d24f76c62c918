#include "format/gguf_writer.h"

#include "base/error.h"
#include "format/gguf.h"

static nb_status put_u32(nb_buffer *out, uint32_t value) {
    return nb_buffer_append(out, &value, sizeof value);
}

static nb_status put_u64(nb_buffer *out, uint64_t value) {
    return nb_buffer_append(out, &value, sizeof value);
}

static nb_status put_text(nb_buffer *out, nb_text text) {
    NB_TRY(put_u64(out, text.length));
    return nb_buffer_append(out, text.data, text.length);
}

static nb_status put_value(nb_buffer *out, const nb_value *value) {
    NB_TRY(put_text(out, nb_text_of(value->key)));
    if (value->is_array)
        NB_TRY(put_u32(out, NB_VALUE_ARRAY));
    NB_TRY(put_u32(out, value->type));
    if (value->is_array)
        NB_TRY(put_u64(out, value->count));
    if (value->type != NB_VALUE_STRING)
        return nb_buffer_append(out, value->items, value->count * nb_value_item_bytes(value->type));
    for (uint64_t i = 0; i < value->count; i++)
        NB_TRY(put_text(out, ((const nb_text *)value->items)[i]));
    return NB_OK;
}

static bool has_tail(const nb_tensor *tensor, nb_type type) {
    return tensor->shape[0] % nb_facts(type).block_values != 0;
}

static nb_status describe_tails(const nb_store *store, const nb_type *types, nb_metadata *keys) {
    nb_text *names = nb_arena_array(&keys->arena, nb_store_count(store), sizeof *names);
    uint32_t *true_types = nb_arena_array(&keys->arena, nb_store_count(store), sizeof *true_types);
    uint32_t *widths = nb_arena_array(&keys->arena, nb_store_count(store), sizeof *widths);
    if (!names || !true_types || !widths)
        return NB_ERROR_MEMORY;
    size_t count = 0;
    for (size_t i = 0; i < nb_store_count(store); i++) {
        const nb_tensor *tensor = nb_store_at(store, i);
        if (!has_tail(tensor, types[i]))
            continue;
        names[count] = nb_text_of(tensor->name);
        true_types[count] = types[i];
        widths[count++] = tensor->rows.columns;
    }
    if (!count)
        return NB_OK;
    NB_TRY(nb_metadata_add(keys, (nb_value){NB_KEY_TAIL_NAMES, NB_VALUE_STRING, true, count, names}));
    NB_TRY(nb_metadata_add(keys, (nb_value){NB_KEY_TAIL_TYPES, NB_VALUE_U32, true, count, true_types}));
    return nb_metadata_add(keys, (nb_value){NB_KEY_TAIL_WIDTHS, NB_VALUE_U32, true, count, widths});
}

/* Other readers refuse a key that comes twice. */
static nb_status copy_current_keys(const nb_metadata *from, nb_metadata *to) {
    for (size_t i = 0; i < nb_metadata_count(from); i++) {
        const nb_value *value = nb_metadata_at(from, i);
        if (nb_metadata_find(from, value->key) == value)
            NB_TRY(nb_metadata_add(to, *value));
    }
    return NB_OK;
}

static nb_status put_entry(nb_buffer *out, const nb_tensor *tensor, nb_type type, uint64_t *offset) {
    uint64_t row_bytes = nb_trimmed_row_bytes(type, tensor->shape[0]);
    bool as_bytes = has_tail(tensor, type);
    NB_TRY(put_text(out, nb_text_of(tensor->name)));
    NB_TRY(put_u32(out, tensor->rank));
    for (uint32_t i = 0; i < tensor->rank; i++)
        NB_TRY(put_u64(out, i == 0 && as_bytes ? row_bytes : tensor->shape[i]));
    NB_TRY(put_u32(out, as_bytes ? NB_GGUF_I8 : (uint32_t)type));
    NB_TRY(put_u64(out, *offset));
    *offset += nb_round_up(row_bytes * nb_tensor_row_count(tensor), NB_GGUF_ALIGNMENT);
    return NB_OK;
}

static nb_status put_header(const nb_store *store, const nb_type *types, nb_metadata *keys, nb_buffer *out) {
    NB_TRY(copy_current_keys(&store->metadata, keys));
    NB_TRY(describe_tails(store, types, keys));
    NB_TRY(nb_buffer_append(out, "GGUF", 4));
    NB_TRY(put_u32(out, 3));
    NB_TRY(put_u64(out, nb_store_count(store)));
    NB_TRY(put_u64(out, nb_metadata_count(keys)));
    for (size_t i = 0; i < nb_metadata_count(keys); i++)
        NB_TRY(put_value(out, nb_metadata_at(keys, i)));
    uint64_t offset = 0;
    for (size_t i = 0; i < nb_store_count(store); i++)
        NB_TRY(put_entry(out, nb_store_at(store, i), types[i], &offset));
    static const char zeros[NB_GGUF_ALIGNMENT];
    return nb_buffer_append(out, zeros, -out->length % NB_GGUF_ALIGNMENT);
}

nb_status nb_gguf_header(const nb_store *store, const nb_type *types, nb_buffer *header) {
    nb_metadata keys = {0};
    nb_status status = put_header(store, types, &keys, header);
    nb_metadata_free(&keys);
    return status;
}
