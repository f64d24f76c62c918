/* What to write in place of a name that is not the hub's. Ollama's, such as smollm2:135m, are of its own
 * registry. */
#include "hub/files.h"
#include "hub/name.h"

#include <ctype.h>
#include <strings.h>

/* The repository of a size is `before`, the size and `after`. The first size is the usual one. */
static const struct family {
    const char *name;
    const char *before;
    const char *after;
    const char *sizes[9];
} families[] = {
    {"gemma2", "bartowski/gemma-2-", "-it-GGUF", {"9b", "2b", "27b"}},
    {"gemma3", "unsloth/gemma-3-", "-it-GGUF", {"4b", "270m", "1b", "12b", "27b"}},
    {"gpt-oss", "ggml-org/gpt-oss-", "-GGUF", {"20b", "120b"}},
    {"llama3.1", "bartowski/Meta-Llama-3.1-", "-Instruct-GGUF", {"8B", "70B"}},
    {"llama3.2", "bartowski/Llama-3.2-", "-Instruct-GGUF", {"3B", "1B"}},
    {"mistral", "bartowski/Mistral-", "-Instruct-v0.3-GGUF", {"7B"}},
    {"qwen2.5", "Qwen/Qwen2.5-", "-Instruct-GGUF", {"7B", "0.5B", "1.5B", "3B", "14B", "32B", "72B"}},
    {"qwen2.5-coder", "Qwen/Qwen2.5-Coder-", "-Instruct-GGUF", {"7B", "0.5B", "1.5B", "3B", "14B", "32B"}},
    {"qwen3", "Qwen/Qwen3-", "-GGUF", {"8B", "0.6B", "1.7B", "4B", "14B", "30B-A3B", "32B", "235B-A22B"}},
    {"smollm2", "HuggingFaceTB/SmolLM2-", "-Instruct", {"1.7B", "135M", "360M"}},
};

static bool have_same_start(const char *a, const char *b, const char *separators) {
    size_t length = strcspn(a, separators);
    return length == strcspn(b, separators) && strncasecmp(a, b, length) == 0;
}

static const char *nearest_size(const struct family *family, const char *tag) {
    for (const char *const *size = family->sizes; *size; size++)
        if (have_same_start(*size, tag, "-"))
            return *size;
    return family->sizes[0];
}

static const char *advise_on_ollama(hub_call *call, const char *text) {
    static const char start[] = "Ollama's names do not work here, but those of the Hugging Face hub do";
    const char *colon = strchr(text, ':');
    for (const struct family *family = families; family < families + NB_COUNT(families); family++)
        if (have_same_start(family->name, text, ":"))
            return hub_text(call, "%s: try %s%s%s", start, family->before,
                            nearest_size(family, colon ? colon + 1 : ""), family->after);
    if (!colon || strchr(text, '/') || !isalpha((unsigned char)*text))
        return NULL;
    return hub_text(call, "%s, as owner/name or owner/name:Q4_K_M; search %s for %.*s GGUF", start,
                    hub_endpoint(call), (int)(colon - text), text);
}

const char *hub_advise_on_name(hub_call *call, const char *text) {
    static const char library[] = "ollama.com/library/";
    const char *page = strstr(text, library);
    const char *advice = advise_on_ollama(call, page ? page + strlen(library) : text);
    if (advice || !isalpha((unsigned char)*text))
        return advice;
    const char *slash = strchr(text, '/');
    if (!slash)
        return hub_is_file_name(text) ? NULL : "A model on the hub is named with its owner, as owner/name";
    const char *rest = strchr(slash + 1, '/');
    const char *first = hub_text(call, "%.*s", (int)(slash - text), text);
    if (!rest || strchr(first, '.') || hub_exists(first)) /* another host, or a folder */
        return NULL;
    bool names_gguf = hub_is_gguf(rest);
    return hub_text(call, "If it is on the hub, write %.*s%s%s", (int)(rest - text), text,
                    names_gguf ? ":" : "", names_gguf ? rest + 1 : "");
}
