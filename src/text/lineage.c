#include "text/lineage.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/keys.h"

#include <string.h>

typedef struct clue {
    const char *text;
    nb_lineage lineage;
} clue;

static const clue architectures[] = {
    {"gemma3", NB_LINEAGE_GEMMA},   {"gemma4", NB_LINEAGE_GEMMA4}, {"gpt-oss", NB_LINEAGE_GPT_OSS},
    {"gptoss", NB_LINEAGE_GPT_OSS}, {"qwen2", NB_LINEAGE_QWEN},    {"qwen2moe", NB_LINEAGE_QWEN},
    {"qwen3", NB_LINEAGE_QWEN},     {"qwen3moe", NB_LINEAGE_QWEN},
};

/* Many families share the architecture "llama", but each has a token of its own. */
static const clue tokens[] = {
    {"<start_of_turn>", NB_LINEAGE_GEMMA},      {"<|constrain|>", NB_LINEAGE_GPT_OSS},
    {"<|start_header_id|>", NB_LINEAGE_LLAMA3}, {"<empty_output>", NB_LINEAGE_SMOLLM},
    {"[AVAILABLE_TOOLS]", NB_LINEAGE_TEKKEN},
};

static nb_lineage look_up(const clue *clues, size_t count, nb_text text) {
    for (size_t i = 0; i < count && text.length; i++)
        if (text.data[0] == clues[i].text[0] && nb_text_is(text, clues[i].text))
            return clues[i].lineage;
    return NB_LINEAGE_UNKNOWN;
}

nb_status nb_lineage_read(const nb_metadata *metadata, nb_lineage *lineage) {
    *lineage = NB_LINEAGE_UNKNOWN;
    if (nb_metadata_find(metadata, NB_KEY_RANKED))
        return NB_OK;
    nb_text architecture = {0}, pre_tokenizer = {0};
    const nb_value *names = NULL;
    NB_TRY(nb_metadata_get_text(metadata, "general.architecture", &architecture));
    NB_TRY(nb_metadata_get_text(metadata, NB_KEY_PRE_TOKENIZER, &pre_tokenizer));
    NB_TRY(nb_metadata_get_array(metadata, NB_KEY_TOKENS, NB_VALUE_STRING, &names));
    *lineage = pre_tokenizer.length && nb_text_is(pre_tokenizer, "gemma4")
                   ? NB_LINEAGE_GEMMA4
                   : look_up(architectures, NB_COUNT(architectures), architecture);
    for (size_t id = 0; names && id < names->count && *lineage == NB_LINEAGE_UNKNOWN; id++)
        *lineage = look_up(tokens, NB_COUNT(tokens), ((const nb_text *)names->items)[id]);
    return NB_OK;
}
