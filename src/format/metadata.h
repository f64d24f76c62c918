/* A model's settings and vocabulary, under GGUF's keys, whichever kind of file they came from. */
#ifndef NB_FORMAT_METADATA_H
#define NB_FORMAT_METADATA_H

#include "base/arena.h"
#include "base/buffer.h"
#include "nibble/engine.h"

enum { NB_MAX_STRINGS = 1 << 23 }; /* in one array */

/* GGUF's numbers. */
typedef enum nb_value_type {
    NB_VALUE_U8,
    NB_VALUE_I8,
    NB_VALUE_U16,
    NB_VALUE_I16,
    NB_VALUE_U32,
    NB_VALUE_I32,
    NB_VALUE_F32,
    NB_VALUE_BOOL,
    NB_VALUE_STRING,
    NB_VALUE_ARRAY,
    NB_VALUE_U64,
    NB_VALUE_I64,
    NB_VALUE_F64,
} nb_value_type;

typedef struct nb_value {
    const char *key;
    nb_value_type type; /* of the items; never NB_VALUE_ARRAY */
    bool is_array;
    uint64_t count;    /* 1 for a scalar */
    const void *items; /* nb_text for strings; otherwise little-endian numbers, at any alignment */
} nb_value;

/* A zeroed nb_metadata is empty and ready. */
typedef struct nb_metadata {
    nb_buffer values; /* of nb_value */
    nb_arena arena;   /* for whatever the values point to */
} nb_metadata;

size_t nb_value_item_bytes(nb_value_type type);
/* Item `index` of any value that holds numbers. */
double nb_value_number(const nb_value *value, uint64_t index);

static inline bool nb_is_u32(double number) {
    return number >= 0 && number <= UINT32_MAX && number == (uint32_t)number;
}

size_t nb_metadata_count(const nb_metadata *metadata);
const nb_value *nb_metadata_at(const nb_metadata *metadata, size_t index);
/* NULL if absent. A key that was added twice has its later value. */
const nb_value *nb_metadata_find(const nb_metadata *metadata, const char *key);

/* These leave `*result` alone if the key is absent, and fail, naming the key, if it holds another kind. */
nb_status nb_metadata_get_u32(const nb_metadata *metadata, const char *key, uint32_t *result);
nb_status nb_metadata_get_f32(const nb_metadata *metadata, const char *key, float *result);
nb_status nb_metadata_get_bool(const nb_metadata *metadata, const char *key, bool *result);
nb_status nb_metadata_get_text(const nb_metadata *metadata, const char *key, nb_text *result);
/* A copy in `arena`, which ends with a NUL. */
nb_status nb_metadata_copy_text(const nb_metadata *metadata, const char *key, nb_arena *arena,
                                const char **result);
nb_status nb_metadata_get_array(const nb_metadata *metadata, const char *key, nb_value_type type,
                                const nb_value **result);

/* Copies the key. The items must last as long as the metadata: put them in its arena. */
nb_status nb_metadata_add(nb_metadata *metadata, nb_value value);
/* These copy the value too. */
nb_status nb_metadata_add_u32(nb_metadata *metadata, const char *key, uint32_t value);
nb_status nb_metadata_add_f32(nb_metadata *metadata, const char *key, float value);
nb_status nb_metadata_add_bool(nb_metadata *metadata, const char *key, bool value);
nb_status nb_metadata_add_text(nb_metadata *metadata, const char *key, nb_text value);

/* As nb_metadata_find. The pointer lasts until a key is added or removed. */
nb_value *nb_metadata_edit(nb_metadata *metadata, const char *key);
void nb_metadata_remove(nb_metadata *metadata, const char *key);

void nb_metadata_free(nb_metadata *metadata);

static inline nb_text nb_text_of(const char *string) {
    return (nb_text){string, __builtin_strlen(string)};
}

bool nb_text_is(nb_text text, const char *string);
/* Whether `words`, in which a space stands on both sides of each, has this one. */
bool nb_text_is_word_of(nb_text text, const char *words);

#endif
