/* Ollama's converter has names and habits of its own. These turn its files into what llama.cpp's writes, and
 * leave other files as they are. */
#ifndef NB_MODEL_GGUF_OLLAMA_H
#define NB_MODEL_GGUF_OLLAMA_H

#include "format/store.h"
#include "model/name.h"

nb_status nb_translate_ollama_keys(nb_metadata *metadata);
/* Comes second, and adds the keys that only the tensors can tell. */
nb_status nb_translate_ollama_tensors(nb_store *store);

/* llama.cpp needs to know which pairs turn with an image's time, rows and columns. Text turns them all alike,
 * so the published sections serve every Qwen 3.5 model, and checkpoints get them too. */
nb_status nb_add_qwen35_rope_sections(nb_metadata *metadata);

/* Empty if the file states none, or one too long to be a family's. */
nb_name nb_architecture_of(const nb_metadata *metadata);
/* Dense or routed. */
bool nb_is_qwen35(const char *architecture);

/* ---- For the files of this folder ---- */

/* The setting's key, after the architecture's name. */
nb_name nb_setting_key(const nb_metadata *metadata, const char *setting);
/* NaN unless the setting is one number. */
double nb_setting_number(const nb_metadata *metadata, const char *setting);
/* Ollama keeps a chat's format outside the file. This gives a file of its own the family's. */
nb_status nb_add_family_template(nb_metadata *metadata);

#endif
