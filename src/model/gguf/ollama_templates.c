/* The formats of chats that are text alone, for the families whose files from Ollama hold no template. */
#include "model/gguf/ollama.h"

#include "base/error.h"
#include "text/keys.h"

/* A role that a template does not know is left out, which has the chat rearranged or refused. */

/* clang-format off */
static const char gemma3[] =
    "{{ bos_token }}"
    "{% for turn in messages if turn.role in ['user', 'assistant'] %}"
        "<start_of_turn>{{ 'user' if turn.role == 'user' else 'model' }}\n"
        "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ turn.content | trim }}<end_of_turn>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}";

#define GEMMA4                                                                                               \
    "{{ bos_token }}"                                                                                        \
    "{% set instructed = messages[0].role in ['system', 'developer'] %}"                                     \
    "{% if instructed or enable_thinking %}"                                                                 \
        "<|turn>system\n{{ '<|think|>\\n' if enable_thinking }}"                                             \
        "{{ messages[0].content | trim if instructed }}<turn|>\n"                                            \
    "{% endif %}"                                                                                            \
    "{% for turn in messages[1 if instructed else 0:] if turn.role in ['system', 'user', 'assistant'] %}"    \
        "{% if turn.role == 'assistant' %}"                                                                  \
            "{% set answer %}"                                                                               \
                "{% for part in turn.content.split('<channel|>') %}"                                         \
                    "{{ part.split('<|channel>')[0] }}"                                                      \
                "{% endfor %}"                                                                               \
            "{% endset %}"                                                                                   \
            "<|turn>model\n{{ answer | trim }}<turn|>\n"                                                     \
        "{% else %}"                                                                                         \
            "<|turn>{{ turn.role }}\n{{ turn.content | trim }}<turn|>\n"                                     \
        "{% endif %}"                                                                                        \
    "{% endfor %}"                                                                                           \
    "{% if add_generation_prompt %}<|turn>model\n{% endif %}"

static const char small_gemma4[] = GEMMA4;
static const char large_gemma4[] = GEMMA4
    "{% if add_generation_prompt and not enable_thinking %}<|channel>thought\n<channel|>{% endif %}";

static const char gpt_oss[] =
    "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
    "Knowledge cutoff: 2024-06\nCurrent date: {{ strftime_now('%Y-%m-%d') }}\n\n"
    "Reasoning: {{ reasoning_effort | default('medium') }}\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
    "{% if messages[0].role in ['system', 'developer'] and messages[0].content %}"
        "<|start|>developer<|message|># Instructions\n\n{{ messages[0].content }}\n\n<|end|>"
    "{% endif %}"
    "{% for turn in messages if turn.role in ['user', 'assistant'] %}"
        "<|start|>{{ turn.role }}{{ '<|channel|>final' if turn.role == 'assistant' }}"
        "<|message|>{{ turn.content }}<|end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}";

static const char mistral3[] =
    "{{ bos_token }}"
    "{% for turn in messages %}"
        "{% if turn.role == 'system' %}[SYSTEM_PROMPT]{{ turn.content }}[/SYSTEM_PROMPT]"
        "{% elif turn.role == 'user' %}[INST]{{ turn.content }}[/INST]"
        "{% elif turn.role == 'assistant' %}{{ turn.content }}{{ eos_token }}"
        "{% endif %}"
    "{% endfor %}";

static const char qwen35[] =
    "{% for turn in messages if turn.role in ['system', 'user', 'assistant'] %}"
        "{% set text = turn.content | trim %}"
        "<|im_start|>{{ turn.role }}\n"
        "{{ text.split('</think>')[-1].lstrip('\\n') if turn.role == 'assistant' else text }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}"
        "<|im_start|>assistant\n<think>\n{{ '\\n</think>\\n\\n' if enable_thinking is false }}"
    "{% endif %}";
/* clang-format on */

static bool has_token(const nb_metadata *metadata, const char *name) {
    const nb_value *tokens = nb_metadata_find(metadata, NB_KEY_TOKENS);
    for (uint64_t id = 0; tokens && tokens->type == NB_VALUE_STRING && id < tokens->count; id++)
        if (nb_text_is(((const nb_text *)tokens->items)[id], name))
            return true;
    return false;
}

nb_status nb_add_family_template(nb_metadata *metadata) {
    /* E2B and E4B are the sizes that have per-layer embeddings. */
    bool is_small = nb_setting_number(metadata, "embedding_length_per_layer_input") > 0;
    const struct {
        const char *architecture;
        const char *token; /* a model that only borrows the architecture lacks it */
        const char *source;
    } formats[] = {
        {"gemma3", "<start_of_turn>", gemma3}, {"gemma4", "<|turn>", is_small ? small_gemma4 : large_gemma4},
        {"gpt-oss", "<|channel|>", gpt_oss},   {"mistral3", "[SYSTEM_PROMPT]", mistral3},
        {"qwen35", "<|im_start|>", qwen35},    {"qwen35moe", "<|im_start|>", qwen35},
    };
    nb_name architecture = nb_architecture_of(metadata);
    for (size_t i = 0; i < NB_COUNT(formats); i++)
        if (strcmp(architecture.text, formats[i].architecture) == 0 && has_token(metadata, formats[i].token))
            return nb_metadata_add_text(metadata, NB_KEY_CHAT_TEMPLATE, nb_text_of(formats[i].source));
    return NB_OK;
}
