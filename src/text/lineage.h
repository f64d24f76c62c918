/* Which family a GGUF file's vocabulary comes from. Ollama's files and early ones of llama.cpp leave keys
 * out, and the family says what those would hold. */
#ifndef NB_TEXT_LINEAGE_H
#define NB_TEXT_LINEAGE_H

#include "format/metadata.h"

typedef enum nb_lineage {
    NB_LINEAGE_UNKNOWN,
    NB_LINEAGE_GEMMA,
    NB_LINEAGE_GEMMA4,
    NB_LINEAGE_GPT_OSS,
    NB_LINEAGE_QWEN,
    NB_LINEAGE_QWEN35,
    NB_LINEAGE_LLAMA3,
    NB_LINEAGE_SMOLLM,
    NB_LINEAGE_MISTRAL, /* Tekken, or the SentencePiece vocabularies before it */
    NB_LINEAGE_PHI3,
    NB_LINEAGE_PHI4,
    NB_LINEAGE_PHI4_MINI,
    NB_LINEAGE_GRANITE33,
} nb_lineage;

/* Unknown for a checkpoint that we converted, since that has every key. */
nb_status nb_lineage_read(const nb_metadata *metadata, nb_lineage *lineage);

#endif
