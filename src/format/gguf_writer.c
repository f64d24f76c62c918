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

static bool has_tail(const nb_gguf_entry *entry) {
    return entry->shape[0] % nb_facts(entry->type).block_values != 0;
}

static nb_status describe_tails(const nb_gguf_entry *entries, size_t entry_count, nb_metadata *keys) {
    nb_text *names = nb_arena_array(&keys->arena, entry_count, sizeof *names);
    uint32_t *true_types = nb_arena_array(&keys->arena, entry_count, sizeof *true_types);
    uint32_t *widths = nb_arena_array(&keys->arena, entry_count, sizeof *widths);
    if (!names || !true_types || !widths)
        return NB_ERROR_MEMORY;
    size_t count = 0;
    for (size_t i = 0; i < entry_count; i++) {
        if (!has_tail(&entries[i]))
            continue;
        names[count] = nb_text_of(entries[i].name);
        true_types[count] = entries[i].type;
        widths[count++] = (uint32_t)entries[i].shape[0];
    }
    if (!count)
        return NB_OK;
    NB_TRY(nb_metadata_add(keys, (nb_value){NB_KEY_TAIL_NAMES, NB_VALUE_STRING, true, count, names}));
    NB_TRY(nb_metadata_add(keys, (nb_value){NB_KEY_TAIL_TYPES, NB_VALUE_U32, true, count, true_types}));
    return nb_metadata_add(keys, (nb_value){NB_KEY_TAIL_WIDTHS, NB_VALUE_U32, true, count, widths});
}

static bool describes_layout(const char *key) {
    return strncmp(key, "split.", 6) == 0 || strcmp(key, "general.alignment") == 0 ||
           strcmp(key, NB_KEY_TAIL_NAMES) == 0 || strcmp(key, NB_KEY_TAIL_TYPES) == 0 ||
           strcmp(key, NB_KEY_TAIL_WIDTHS) == 0;
}

/* Other readers refuse a key that comes twice. */
static nb_status copy_current_keys(const nb_metadata *from, nb_metadata *to) {
    for (size_t i = 0; i < nb_metadata_count(from); i++) {
        const nb_value *value = nb_metadata_at(from, i);
        if (!describes_layout(value->key) && nb_metadata_find(from, value->key) == value)
            NB_TRY(nb_metadata_add(to, *value));
    }
    return NB_OK;
}

static nb_status put_entry(nb_buffer *out, nb_gguf_entry *entry, uint64_t *offset) {
    bool as_bytes = has_tail(entry) || entry->type == (nb_type)NB_GGUF_I8;
    uint64_t row_bytes = entry->type == (nb_type)NB_GGUF_I8
                             ? entry->shape[0]
                             : nb_trimmed_row_bytes(entry->type, entry->shape[0]);
    NB_TRY(put_text(out, nb_text_of(entry->name)));
    NB_TRY(put_u32(out, entry->rank));
    entry->bytes = row_bytes;
    for (uint32_t i = 0; i < entry->rank; i++) {
        NB_TRY(put_u64(out, i == 0 && as_bytes ? row_bytes : entry->shape[i]));
        entry->bytes *= i ? entry->shape[i] : 1;
    }
    NB_TRY(put_u32(out, as_bytes ? NB_GGUF_I8 : (uint32_t)entry->type));
    entry->offset = *offset;
    *offset += nb_round_up(entry->bytes, NB_GGUF_ALIGNMENT);
    return put_u64(out, entry->offset);
}

static nb_status put_header(nb_metadata *keys, nb_gguf_entry *entries, size_t count, nb_buffer *out,
                            uint64_t *file_bytes) {
    NB_TRY(describe_tails(entries, count, keys));
    NB_TRY(nb_buffer_append(out, "GGUF", 4));
    NB_TRY(put_u32(out, 3));
    NB_TRY(put_u64(out, count));
    NB_TRY(put_u64(out, nb_metadata_count(keys)));
    for (size_t i = 0; i < nb_metadata_count(keys); i++)
        NB_TRY(put_value(out, nb_metadata_at(keys, i)));
    uint64_t data_bytes = 0;
    for (size_t i = 0; i < count; i++)
        NB_TRY(put_entry(out, &entries[i], &data_bytes));
    static const char zeros[NB_GGUF_ALIGNMENT];
    NB_TRY(nb_buffer_append(out, zeros, -out->length % NB_GGUF_ALIGNMENT));
    for (size_t i = 0; i < count; i++)
        entries[i].offset += out->length;
    *file_bytes = out->length + data_bytes;
    return NB_OK;
}

nb_status nb_gguf_header(const nb_metadata *metadata, nb_gguf_entry *entries, size_t count, nb_buffer *header,
                         uint64_t *file_bytes) {
    nb_metadata keys = {0};
    nb_status status = copy_current_keys(metadata, &keys);
    if (status == NB_OK)
        status = put_header(&keys, entries, count, header, file_bytes);
    nb_metadata_free(&keys);
    return status;
}
