#include "text/lineage.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/keys.h"

#include <string.h>

typedef struct clue {
    const char *text;
    nb_lineage lineage;
} clue;

/* Each is the start of a name, and the first that fits counts. */
static const clue architectures[] = {
    {"gemma2", NB_LINEAGE_GEMMA},    {"gemma3", NB_LINEAGE_GEMMA},     {"gemma4", NB_LINEAGE_GEMMA4},
    {"gpt-oss", NB_LINEAGE_GPT_OSS}, {"qwen2", NB_LINEAGE_QWEN},       {"qwen35", NB_LINEAGE_QWEN35},
    {"qwen3", NB_LINEAGE_QWEN},      {"mistral3", NB_LINEAGE_MISTRAL},
};

/* Many families share an architecture, but each has a token of its own. */
static const clue tokens[] = {
    {"<start_of_turn>", NB_LINEAGE_GEMMA},
    {"<|constrain|>", NB_LINEAGE_GPT_OSS},
    {"<|start_header_id|>", NB_LINEAGE_LLAMA3},
    {"<empty_output>", NB_LINEAGE_SMOLLM},
    {"[AVAILABLE_TOOLS]", NB_LINEAGE_MISTRAL},
    {"<|placeholder1|>", NB_LINEAGE_PHI3},
    {"<|dummy_0|>", NB_LINEAGE_PHI4},
    {"<|/tool_call|>", NB_LINEAGE_PHI4_MINI},
    {"<|start_of_plugin|>", NB_LINEAGE_GRANITE33},
};

/* Mistral 7B v0.1 and v0.2 have no such token, but theirs is the vocabulary with a space at this id. */
enum { MISTRAL_SPACE = 28705 };

static nb_lineage of_architecture(nb_text name) {
    for (const clue *each = architectures; each < architectures + NB_COUNT(architectures); each++)
        if (name.length >= strlen(each->text) && memcmp(name.data, each->text, strlen(each->text)) == 0)
            return each->lineage;
    return NB_LINEAGE_UNKNOWN;
}

static nb_lineage of_token(size_t id, nb_text name) {
    for (size_t i = 0; i < NB_COUNT(tokens) && name.length; i++)
        if (name.data[0] == tokens[i].text[0] && nb_text_is(name, tokens[i].text))
            return tokens[i].lineage;
    return id == MISTRAL_SPACE && nb_text_is(name, NB_SPACE_MARK) ? NB_LINEAGE_MISTRAL : NB_LINEAGE_UNKNOWN;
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
    *lineage = pre_tokenizer.length && nb_text_is(pre_tokenizer, "gemma4") ? NB_LINEAGE_GEMMA4
                                                                           : of_architecture(architecture);
    /* From the end, where a family adds its own tokens to a vocabulary that it took from another. */
    for (size_t id = names ? names->count : 0; id-- > 0 && *lineage == NB_LINEAGE_UNKNOWN;)
        *lineage = of_token(id, ((const nb_text *)names->items)[id]);
    /* Its token is one that any model might add. */
    if (*lineage == NB_LINEAGE_PHI4_MINI && !nb_text_is(architecture, "phi3"))
        *lineage = NB_LINEAGE_UNKNOWN;
    return NB_OK;
}
