/* GGUF, versions 2 and 3.
 *
 * GGUF has no rows that end inside a block. A compact file stores such a tensor as rows of I8 bytes, and
 * lists its name, true type and true width under the "nibble.tails." keys. The reader undoes that. */
#ifndef NB_FORMAT_GGUF_H
#define NB_FORMAT_GGUF_H

#include "format/store.h"

enum { NB_GGUF_ALIGNMENT = 32, NB_GGUF_I8 = 24, NB_COMPACT_VERSION = 1 };

#define NB_KEY_COMPACT_VERSION "nibble.format_version"
#define NB_KEY_TAIL_NAMES "nibble.tails.names"
#define NB_KEY_TAIL_TYPES "nibble.tails.types"
#define NB_KEY_TAIL_WIDTHS "nibble.tails.widths"

/* The type_name of the blocks in Ollama's first files of gpt-oss, which have their nibbles in order. */
#define NB_GGUF_OLLAMA_MXFP4 "Ollama's MXFP4"

/* Fills an empty store from a file, or from all the shards of which it is the first. */
nb_status nb_gguf_read(const char *path, nb_store *store);
/* The same, less the tensors whose names `omits` picks. Those may be of any type. */
typedef bool nb_tensor_filter(const char *name);
nb_status nb_gguf_read_without(const char *path, nb_tensor_filter *omits, nb_store *store);
/* Only the keys, which need no other shard. */
nb_status nb_gguf_read_metadata(const char *path, nb_store *store);

#endif
