/* The names of a GGUF model's files when it has several: PREFIX-00001-of-00003.gguf and so on.
 *
 * This folder needs nothing else of Nibble, so the library and the command each have a copy. */
#ifndef NB_NAMES_SHARDS_H
#define NB_NAMES_SHARDS_H

/* For printf. The first takes a shard's number and the count; the second takes a prefix's length and text
 * before those. */
#define NB_SHARD_ENDING "-%05u-of-%05u.gguf"
#define NB_SHARD_NAME "%.*s" NB_SHARD_ENDING

/* What a name or a path says about its file. All is 0 if it does not end as a shard's does. */
typedef struct nb_shard_name {
    int prefix_length; /* of what comes before the ending, which all the shards share */
    unsigned number;   /* from 1 */
    unsigned count;    /* of the model's shards */
} nb_shard_name;

nb_shard_name nb_parse_shard_name(const char *name);

#endif
