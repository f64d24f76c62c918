/* The files that make up a job's model: a GGUF file with its shards, or those that count in a checkpoint;
 * and those of --lora. */
#ifndef NIBBLE_TABLES_JOB_MODEL_H
#define NIBBLE_TABLES_JOB_MODEL_H

#include "hash.h"

bool is_same_file(const struct stat *a, const struct stat *b);
bool is_part_of_model(const char *model_path, const struct stat *file);
/* Changes when one of the files is written, replaced, added or removed. */
uint64_t stamp_model(const char *model_path);
/* Of every byte, since an edit may be to one tensor. It stays the same when the model is moved or copied. */
bool hash_model(const char *model_path, uint64_t *hash);

#endif
