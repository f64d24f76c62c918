#include "model/gguf/read.h"

#include "format/gguf.h"

nb_status nb_gguf_model_read(const char *path, nb_store *store) {
    return nb_gguf_read(path, store);
}

nb_status nb_gguf_model_read_metadata(const char *path, nb_store *store) {
    return nb_gguf_read_metadata(path, store);
}
