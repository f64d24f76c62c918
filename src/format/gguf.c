#include "format/gguf.h"

#include "base/error.h"
#include "format/identify.h"
#include "names/shards.h"

#include <inttypes.h>
#include <stdio.h>

/* Keys are searched in turn, for each setting of each layer. */
enum { MAX_KEYS = 4096, MAX_NAME_BYTES = 65535, MAX_RANK = 4 };
enum { MAX_METADATA_BYTES = 512 << 20, MAX_STRING_MIB = 256 };
enum { OLLAMA_MXFP4 = 4 }; /* a number that GGUF never used */

typedef struct stored_type {
    const char *name;
    uint32_t block_values;
    uint32_t block_bytes;
} stored_type;

/* The types that we can list but not compute with. */
static const stored_type other_types[] = {
    [9] = {"Q8_1", 32, 36},      [15] = {"Q8_K", 256, 292}, [19] = {"IQ1_S", 256, 50},
    [NB_GGUF_I8] = {"I8", 1, 1}, [25] = {"I16", 1, 2},      [26] = {"I32", 1, 4},
    [27] = {"I64", 1, 8},        [28] = {"F64", 1, 8},      [29] = {"IQ1_M", 256, 56},
    [34] = {"TQ1_0", 256, 54},   [35] = {"TQ2_0", 256, 66}, [40] = {"NVFP4", 64, 36},
    [41] = {"Q1_0", 128, 18},
};

/* Reading past the end gives zeros and sets `cut`, so that one check serves a run of reads. */
typedef struct reader {
    nb_mapping file;
    size_t position;
    bool cut;
    uint64_t tensor_count;
} reader;

/* The tensors that are left out of the store. */
typedef struct omission {
    nb_tensor_filter *omits; /* may be NULL */
    uint32_t count;
} omission;

typedef struct tensor_entry {
    nb_tensor tensor;
    uint32_t type;
    uint64_t offset;
    bool omitted;
} tensor_entry;

static const void *take(reader *in, uint64_t bytes) {
    in->cut |= bytes > in->file.bytes - in->position;
    if (in->cut)
        return NULL;
    in->position += bytes;
    return in->file.data + in->position - bytes;
}

static uint64_t take_integer(reader *in, size_t bytes) {
    uint64_t value = 0;
    const void *data = take(in, bytes);
    if (data)
        memcpy(&value, data, bytes);
    return value;
}

static nb_text take_text(reader *in) {
    uint64_t length = take_integer(in, 8);
    const char *data = take(in, length);
    return (nb_text){data, data ? length : 0};
}

static nb_status check_whole(const reader *in, const char *part, const char *name) {
    if (in->cut)
        return NB_FAIL(NB_ERROR_FORMAT, "the file ends inside %s%s; it is cut short or damaged", part, name);
    return NB_OK;
}

/* What is parsed later must not change later, so values leave the file. */
static nb_status copy_since(const reader *in, size_t start, nb_arena *arena, const char **copy) {
    if (in->position > MAX_METADATA_BYTES)
        return NB_FAIL(NB_ERROR_LIMIT, "the keys and values are larger than %d MiB",
                       MAX_METADATA_BYTES >> 20);
    *copy = nb_arena_string(arena, (const char *)in->file.data + start, in->position - start);
    return *copy ? NB_OK : NB_ERROR_MEMORY;
}

static nb_status take_name(reader *in, nb_arena *arena, const char *part, const char **name) {
    nb_text text = take_text(in);
    NB_TRY(check_whole(in, part, ""));
    if (!text.length || text.length > MAX_NAME_BYTES || memchr(text.data, 0, text.length))
        return NB_FAIL(NB_ERROR_FORMAT, "%s is empty, holds a NUL or is over %d bytes long", part,
                       MAX_NAME_BYTES);
    *name = nb_arena_string(arena, text.data, text.length);
    return *name ? NB_OK : NB_ERROR_MEMORY;
}

static nb_status take_strings(reader *in, nb_arena *arena, nb_value *value) {
    /* Each string takes 8 bytes or more, so the file's size bounds the allocation. */
    in->cut |= value->count > (in->file.bytes - in->position) / 8;
    if (in->cut)
        return NB_OK;
    if (value->count > NB_MAX_STRINGS)
        return NB_FAIL(NB_ERROR_LIMIT, "key %s holds more than %d strings", value->key, NB_MAX_STRINGS);
    nb_text *texts = nb_arena_array(arena, value->count, sizeof *texts);
    if (!texts)
        return NB_ERROR_MEMORY;
    size_t start = in->position;
    for (uint64_t i = 0; i < value->count && !in->cut; i++)
        texts[i] = take_text(in);
    if (in->cut)
        return NB_OK;
    if (in->position - start - 8 * value->count > MAX_STRING_MIB << 20)
        return NB_FAIL(NB_ERROR_LIMIT, "the text of key %s is larger than %d MiB", value->key,
                       MAX_STRING_MIB);
    const char *stored = (const char *)in->file.data + start, *copy;
    NB_TRY(copy_since(in, start, arena, &copy));
    for (uint64_t i = 0; i < value->count; i++)
        texts[i].data = copy + (texts[i].data - stored);
    value->items = texts;
    return NB_OK;
}

static nb_status take_numbers(reader *in, nb_arena *arena, nb_value *value) {
    size_t start = in->position;
    const char *copy;
    take(in, nb_size_mul(value->count, nb_value_item_bytes(value->type)));
    NB_TRY(copy_since(in, start, arena, &copy));
    value->items = copy;
    return NB_OK;
}

static nb_status read_value(reader *in, nb_metadata *metadata) {
    nb_value value = {.count = 1};
    NB_TRY(take_name(in, &metadata->arena, "a key's name", &value.key));
    uint64_t type = take_integer(in, 4);
    value.is_array = type == NB_VALUE_ARRAY;
    if (value.is_array) {
        type = take_integer(in, 4);
        value.count = take_integer(in, 8);
    }
    if (type == NB_VALUE_ARRAY)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "key %s holds nested arrays, which are not supported",
                       value.key);
    if (type > NB_VALUE_F64)
        return NB_FAIL(NB_ERROR_FORMAT, "key %s has the unknown type %" PRIu64, value.key, type);
    value.type = (nb_value_type)type;
    if (value.type == NB_VALUE_STRING)
        NB_TRY(take_strings(in, &metadata->arena, &value));
    else
        NB_TRY(take_numbers(in, &metadata->arena, &value));
    NB_TRY(check_whole(in, "key ", value.key));
    return nb_metadata_add(metadata, value);
}

static nb_status read_keys(reader *in, nb_metadata *metadata) {
    take(in, 4);
    uint32_t version = (uint32_t)take_integer(in, 4);
    in->tensor_count = take_integer(in, 8);
    uint64_t key_count = take_integer(in, 8);
    NB_TRY(check_whole(in, "its header", ""));
    if (version && !(version & 0xffffff))
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "big-endian GGUF is not supported");
    if (version != 2 && version != 3)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "GGUF version %u is not supported, only 2 and 3", version);
    if (key_count > MAX_KEYS || in->tensor_count > NB_MAX_TENSORS)
        return NB_FAIL(NB_ERROR_LIMIT, "%" PRIu64 " keys and %" PRIu64 " tensors; the limits are %d and %d",
                       key_count, in->tensor_count, MAX_KEYS, NB_MAX_TENSORS);
    for (uint64_t i = 0; i < key_count; i++)
        NB_TRY(read_value(in, metadata));
    nb_mapping_release(&in->file, in->file.data, in->position);
    uint32_t compact_version = 0;
    NB_TRY(nb_metadata_get_u32(metadata, NB_KEY_COMPACT_VERSION, &compact_version));
    if (compact_version > NB_COMPACT_VERSION)
        return NB_FAIL(NB_ERROR_UNSUPPORTED,
                       "compact format version %u needs a later Nibble; this one reads %d", compact_version,
                       NB_COMPACT_VERSION);
    return NB_OK;
}

static nb_status read_entry(reader *in, nb_arena *arena, nb_tensor_filter *omits, tensor_entry *entry) {
    nb_tensor *tensor = &entry->tensor;
    *tensor = (nb_tensor){.shape = {1}};
    NB_TRY(take_name(in, arena, "a tensor's name", &tensor->name));
    tensor->rank = (uint32_t)take_integer(in, 4);
    entry->omitted = omits && omits(tensor->name);
    if (tensor->rank > (entry->omitted ? NB_MAX_RANK : MAX_RANK))
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s has %u dimensions; GGUF allows %d", tensor->name,
                       tensor->rank, MAX_RANK);
    for (uint32_t i = 0; i < tensor->rank; i++)
        tensor->shape[i] = take_integer(in, 8);
    entry->type = (uint32_t)take_integer(in, 4);
    entry->offset = take_integer(in, 8);
    return check_whole(in, "the entry of tensor ", tensor->name);
}

static nb_status add_tensor(nb_store *store, tensor_entry entry, nb_mapping data, uint64_t *claimed) {
    nb_tensor *tensor = &entry.tensor;
    nb_type_facts facts = nb_facts((nb_type)entry.type);
    stored_type type = {facts.name, facts.block_values, facts.block_bytes};
    if (!type.name && entry.type < NB_COUNT(other_types))
        type = other_types[entry.type];
    if (entry.type == OLLAMA_MXFP4)
        type = (stored_type){NB_GGUF_OLLAMA_MXFP4, 32, 17};
    bool is_known = type.name && nb_is_gguf_type((nb_type)entry.type);
    /* One whose size can be told is still placed, since that shows a file that is cut short. */
    if (entry.omitted && (!is_known || tensor->shape[0] % type.block_values))
        return NB_OK;
    if (!is_known)
        return NB_FAIL(NB_ERROR_UNSUPPORTED, "tensor %s has the unknown type %u", tensor->name, entry.type);
    if (tensor->shape[0] % type.block_values)
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s has rows of %" PRIu64 ", which are not whole %s blocks",
                       tensor->name, tensor->shape[0], type.name);
    uint64_t row_bytes = nb_size_mul(tensor->shape[0] / type.block_values, type.block_bytes);
    tensor->type_name = type.name;
    tensor->bytes = nb_size_mul(row_bytes, nb_tensor_row_count(tensor));
    NB_TRY(nb_tensor_place(tensor, data, entry.offset, claimed));
    if (entry.omitted)
        return NB_OK;
    if (facts.name)
        NB_TRY(nb_tensor_set_rows(tensor, (nb_type)entry.type, row_bytes));
    return nb_store_add(store, *tensor);
}

/* The data starts after the last entry, so the entries are read first and placed afterwards. */
static nb_status read_tensors(reader *in, const nb_metadata *metadata, omission *left_out, nb_buffer *entries,
                              nb_store *store) {
    uint32_t alignment = NB_GGUF_ALIGNMENT;
    NB_TRY(nb_metadata_get_u32(metadata, "general.alignment", &alignment));
    if (!alignment || alignment & (alignment - 1))
        return NB_FAIL(NB_ERROR_FORMAT, "general.alignment is %u, which is no power of two", alignment);
    for (uint64_t i = 0; i < in->tensor_count; i++) {
        tensor_entry entry;
        NB_TRY(read_entry(in, &store->metadata.arena, left_out->omits, &entry));
        left_out->count += entry.omitted;
        if (entry.offset % alignment)
            return NB_FAIL(NB_ERROR_FORMAT,
                           "tensor %s has the offset %" PRIu64 ", which is no multiple of %u",
                           entry.tensor.name, entry.offset, alignment);
        NB_TRY(nb_buffer_append(entries, &entry, sizeof entry));
    }
    size_t start = NB_MIN(nb_round_up(in->position, alignment), in->file.bytes);
    nb_mapping data = {in->file.data + start, in->file.bytes - start};
    uint64_t claimed = 0;
    for (size_t i = 0; i < entries->length / sizeof(tensor_entry); i++)
        NB_TRY(add_tensor(store, ((const tensor_entry *)entries->data)[i], data, &claimed));
    return NB_OK;
}

typedef struct shard {
    uint32_t index;
    uint32_t count;
} shard;

static nb_status read_shard_keys(const nb_metadata *metadata, shard *place) {
    *place = (shard){0, 1};
    NB_TRY(nb_metadata_get_u32(metadata, "split.no", &place->index));
    return nb_metadata_get_u32(metadata, "split.count", &place->count);
}

/* Without `left_out`, it reads no tensors. */
static nb_status read_file(const char *path, omission *left_out, nb_store *store, nb_metadata *metadata,
                           shard *place) {
    reader in = {0};
    NB_TRY(nb_store_map(store, path, &in.file));
    NB_TRY(nb_expect_kind(in.file, path, NB_FILE_GGUF));
    NB_TRY(nb_in_file(path, read_keys(&in, metadata)));
    NB_TRY(nb_in_file(path, read_shard_keys(metadata, place)));
    if (!left_out)
        return NB_OK;
    nb_buffer entries = {0};
    nb_status status = read_tensors(&in, metadata, left_out, &entries, store);
    nb_buffer_free(&entries);
    return nb_in_file(path, status);
}

/* The length of `path` before the ending that a shard's name has, or -1 if it ends otherwise. */
static int prefix_length(const char *path, shard place) {
    nb_shard_name name = nb_parse_shard_name(path);
    return name.number == place.index + 1 && name.count == place.count ? name.prefix_length : -1;
}

static nb_status read_first_file(const char *path, omission *left_out, nb_store *store, shard *place) {
    NB_TRY(read_file(path, left_out, store, &store->metadata, place));
    if (place->index == 0)
        return NB_OK;
    return NB_FAIL(NB_ERROR_FORMAT, "%s is shard %u of %u; name the first, " NB_SHARD_NAME, path,
                   place->index + 1, place->count, NB_MAX(prefix_length(path, *place), 0), path, 1,
                   place->count);
}

static nb_status read_later_shard(const char *path, shard wanted, omission *left_out, nb_store *store) {
    nb_metadata metadata = {0};
    shard found = {0};
    nb_status status = read_file(path, left_out, store, &metadata, &found);
    nb_metadata_free(&metadata);
    if (status == NB_OK && (found.index != wanted.index || found.count != wanted.count))
        status = NB_FAIL(NB_ERROR_FORMAT, "%s holds shard %u of %u", path, found.index + 1, found.count);
    if (status != NB_OK)
        nb_prefix_error("shard %u of %u", wanted.index + 1, wanted.count);
    return status;
}

static nb_status read_later_shards(const char *first_path, shard place, omission *left_out, nb_store *store) {
    int prefix = prefix_length(first_path, place);
    if (prefix < 0)
        return NB_FAIL(NB_ERROR_FORMAT, "%s is shard 1 of %u, so its name must end in " NB_SHARD_ENDING,
                       first_path, place.count, 1, place.count);
    while (++place.index < place.count) {
        const char *path = nb_arena_format(&store->metadata.arena, NB_SHARD_NAME, prefix, first_path,
                                           place.index + 1, place.count);
        NB_TRY(path ? read_later_shard(path, place, left_out, store) : NB_ERROR_MEMORY);
    }
    size_t found = nb_store_count(store) + left_out->count;
    uint32_t expected = (uint32_t)found;
    NB_TRY(nb_in_file(first_path, nb_metadata_get_u32(&store->metadata, "split.tensors.count", &expected)));
    if (expected != found)
        return NB_FAIL(NB_ERROR_FORMAT, "%s calls for %u tensors, but the shards hold %zu", first_path,
                       expected, found);
    return NB_OK;
}

static nb_status restore_tail(nb_store *store, nb_text name, nb_type type, uint32_t width) {
    const char *key = nb_arena_string(&store->metadata.arena, name.data, NB_MIN(name.length, MAX_NAME_BYTES));
    if (!key)
        return NB_ERROR_MEMORY;
    nb_tensor *tensor = (nb_tensor *)nb_store_find(store, key);
    if (!tensor || tensor->type_name != other_types[NB_GGUF_I8].name || !tensor->rank ||
        !nb_facts(type).name || !nb_is_gguf_type(type) ||
        tensor->shape[0] != nb_trimmed_row_bytes(type, width))
        return NB_FAIL(NB_ERROR_FORMAT, "tensor %s is not as " NB_KEY_TAIL_NAMES " describes it", key);
    uint64_t row_bytes = tensor->shape[0];
    tensor->shape[0] = width;
    return nb_tensor_set_rows(tensor, type, row_bytes);
}

static nb_status restore_tails(nb_store *store) {
    const nb_value none = {0};
    const nb_value *names = &none;
    const nb_value *types = &none;
    const nb_value *widths = &none;
    NB_TRY(nb_metadata_get_array(&store->metadata, NB_KEY_TAIL_NAMES, NB_VALUE_STRING, &names));
    NB_TRY(nb_metadata_get_array(&store->metadata, NB_KEY_TAIL_TYPES, NB_VALUE_U32, &types));
    NB_TRY(nb_metadata_get_array(&store->metadata, NB_KEY_TAIL_WIDTHS, NB_VALUE_U32, &widths));
    if (types->count != names->count || widths->count != names->count)
        return NB_FAIL(NB_ERROR_FORMAT, "the nibble.tails arrays differ in length");
    for (uint64_t i = 0; i < names->count; i++)
        NB_TRY(restore_tail(store, ((const nb_text *)names->items)[i],
                            (nb_type)(uint32_t)nb_value_number(types, i),
                            (uint32_t)nb_value_number(widths, i)));
    return NB_OK;
}

static nb_status read_model(const char *path, nb_tensor_filter *omits, nb_store *store) {
    omission left_out = {omits, 0};
    shard place;
    NB_TRY(read_first_file(path, &left_out, store, &place));
    if (place.count > 1)
        NB_TRY(read_later_shards(path, place, &left_out, store));
    NB_TRY(nb_in_file(path, nb_store_index(store)));
    return nb_in_file(path, restore_tails(store));
}

nb_status nb_gguf_read(const char *path, nb_store *store) {
    return nb_gguf_read_without(path, NULL, store);
}

nb_status nb_gguf_read_without(const char *path, nb_tensor_filter *omits, nb_store *store) {
    return nb_store_check(store, read_model(path, omits, store));
}

nb_status nb_gguf_read_metadata(const char *path, nb_store *store) {
    shard place;
    return nb_store_check(store, read_first_file(path, NULL, store, &place));
}
