/* Tells what a file is from its first bytes, so that a wrong one gets a useful message. */
#ifndef NB_FORMAT_IDENTIFY_H
#define NB_FORMAT_IDENTIFY_H

#include "base/error.h"
#include "base/mapping.h"

typedef enum nb_file_kind {
    NB_FILE_OTHER,
    NB_FILE_GGUF,
    NB_FILE_SAFETENSORS,
    NB_FILE_TFLITE,
    NB_FILE_LITERTLM,
} nb_file_kind;

nb_file_kind nb_identify(nb_mapping file);
/* Fails for a file of another kind, saying what it is instead. */
nb_status nb_expect_kind(nb_mapping file, const char *path, nb_file_kind kind);

/* Passes a status on, with the path put before the message of a failure. */
static inline nb_status nb_in_file(const char *path, nb_status status) {
    if (status != NB_OK)
        nb_prefix_error("%s", path);
    return status;
}

bool nb_is_folder(const char *path);

#endif
