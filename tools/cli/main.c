#include "common/common.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

extern const command run_command, choose_command, tokenize_command, bench_command, download_command,
    inspect_command, quantize_command, perplexity_command, classify_command, rerank_command, embed_command,
    serve_command, devices_command, list_command, remove_command, plan_command;

static const command *const commands[] = {
    &run_command,
    &choose_command,
    &classify_command,
    &rerank_command,
    &embed_command,
    &tokenize_command,
    &inspect_command,
    &bench_command,
    &download_command,
    &list_command,
    &remove_command,
    &quantize_command,
    &perplexity_command,
    &serve_command,
    &plan_command,
    &devices_command,
    NULL,
};

static void print_overview(FILE *to) {
    fputs("Usage: nibble COMMAND [ARGUMENT...] [OPTION...]\n\nRuns 4-bit language models.\n\nCommands:\n",
          to);
    for (const command *const *entry = commands; *entry; entry++)
        fprintf(to, "  %-10s %s\n", (*entry)->name, (*entry)->summary);
    fputs(
        "\nMODEL is a GGUF file, a checkpoint folder, or a hub name (owner/name, owner/name:Q4_K_M, a URL).\n"
        "'nibble COMMAND --help' lists a command's options; 'nibble --version' prints the version.\n\n"
        "Example:\n  nibble run HuggingFaceTB/SmolLM2-135M-Instruct 'What is the capital of France?'\n",
        to);
}

static outcome refuse_command(const char *name) {
    /* Those of Ollama, llama.cpp and Hugging Face's command. */
    static const synonym synonyms[] = {{"pull", "download"},
                                       {"get", "download"},
                                       {"fetch", "download"},
                                       {"ls", "list"},
                                       {"models", "list"},
                                       {"rm", "remove"},
                                       {"delete", "remove"},
                                       {"show", "inspect"},
                                       {"info", "inspect"},
                                       {"chat", "run"},
                                       {"cli", "run"},
                                       {"generate", "run"},
                                       {"convert", "quantize"},
                                       {"help", "--help"},
                                       {"version", "--version"},
                                       {"-v", "--version"},
                                       {0}};
    const char *ours = find_synonym(synonyms, name);
    nearest_word nearest = {0};
    for (const command *const *entry = commands; *entry; entry++)
        consider_word(&nearest, name, text_of((*entry)->name));
    if (ours || nearest.word.data)
        return wrong_usage("unknown command '%s'; did you mean 'nibble %s'?", name,
                           ours ? ours : nearest.word.data);
    if (strpbrk(name, "/.:") || strcmp(name, "-hf") == 0)
        return wrong_usage("unknown command '%s'; to run a model, start with 'nibble run %s'", name, name);
    return wrong_usage("unknown command '%s'; see 'nibble --help'", name);
}

static outcome dispatch(char **words, size_t count) {
    if (count == 0) {
        print_overview(stderr);
        return WRONG_USAGE;
    }
    if (strcmp(words[0], "--help") == 0 || strcmp(words[0], "-h") == 0) {
        print_overview(stdout);
        return DONE;
    }
    if (strcmp(words[0], "--version") == 0) {
        printf("nibble %s\n", nb_version());
        return DONE;
    }
    for (const command *const *entry = commands; *entry; entry++)
        if (strcmp(words[0], (*entry)->name) == 0)
            return execute(*entry, words + 1, count - 1);
    return refuse_command(words[0]);
}

int main(int argc, char **argv) {
    signal(SIGXFSZ, SIG_IGN);       /* a size limit is reported as a full disk is */
    if (!getenv("XDG_RUNTIME_DIR")) /* Mesa's Vulkan layer would complain on stderr of having no display */
        setenv("NODEVICE_SELECT", "1", 0);
    outcome result = dispatch(argv + 1, argc > 1 ? (size_t)argc - 1 : 0);
    if (result == DONE && !flush_output())
        result = FAILED;
    pass_signal_on();
    return (int)result;
}
