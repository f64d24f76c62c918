#include "format/identify.h"

#include "base/error.h"
#include "base/numbers.h"

#include <sys/stat.h>

typedef struct signature {
    size_t offset;
    const char *magic;
    nb_file_kind kind;
    const char *description;
} signature;

#define OLD_GGML "in a GGML format from before GGUF"
#define ZIP                                                                                                  \
    "a ZIP archive, such as a PyTorch pickle or a MediaPipe .task bundle (unzip that to get its model)"
#define TABLES_ONLY " (Nibble reads its INT4 tables, and does not run LiteRT graphs)"

static const signature signatures[] = {
    {0, "GGUF", NB_FILE_GGUF, "a GGUF file"},
    {0, "version https://git-lfs", NB_FILE_OTHER, "a Git LFS pointer (`git lfs pull` fetches the real file)"},
    {0, "lmgg", NB_FILE_OTHER, OLD_GGML},
    {0, "fmgg", NB_FILE_OTHER, OLD_GGML},
    {0, "tjgg", NB_FILE_OTHER, OLD_GGML},
    {0, "algg", NB_FILE_OTHER, "a LoRA adapter " OLD_GGML},
    {8, "blk.", NB_FILE_OTHER, "an importance matrix, which guides a quantizer"}, /* after two counts */
    {0, "PK\3\4", NB_FILE_OTHER, ZIP},
    {2, "PK\3\4", NB_FILE_OTHER, ZIP}, /* padding may come first, to align what is inside */
    {4, "PK\3\4", NB_FILE_OTHER, ZIP},
    {0, "LITERTLM", NB_FILE_LITERTLM, "a LiteRT-LM file" TABLES_ONLY},
    {4, "TFL3", NB_FILE_TFLITE, "a LiteRT file" TABLES_ONLY},
    {0, "<!DOCTYPE", NB_FILE_OTHER, "a web page"},
    {0, "<!doctype", NB_FILE_OTHER, "a web page"},
    {0, "<html", NB_FILE_OTHER, "a web page"},
};

static signature match(nb_mapping file) {
    if (!file.bytes)
        return (signature){.description = "empty"};
    for (size_t i = 0; i < NB_COUNT(signatures); i++) {
        size_t length = strlen(signatures[i].magic);
        if (file.bytes >= signatures[i].offset + length &&
            memcmp(file.data + signatures[i].offset, signatures[i].magic, length) == 0)
            return signatures[i];
    }
    /* Safetensors has no magic: a 64-bit length, whose top byte is zero, comes before a JSON object. */
    if (file.bytes > 8 && file.data[7] == 0 && file.data[8] == '{')
        return (signature){.kind = NB_FILE_SAFETENSORS,
                           .description = "one safetensors file (name the folder that holds config.json)"};
    return (signature){.description = file.data[0] == '{' ? "JSON text" : NULL};
}

nb_file_kind nb_identify(nb_mapping file) {
    return match(file).kind;
}

nb_status nb_expect_kind(nb_mapping file, const char *path, nb_file_kind kind) {
    static const char *const names[] = {[NB_FILE_GGUF] = "GGUF",
                                        [NB_FILE_SAFETENSORS] = "safetensors",
                                        [NB_FILE_TFLITE] = "LiteRT",
                                        [NB_FILE_LITERTLM] = "LiteRT-LM"};
    signature found = match(file);
    if (found.kind == kind)
        return NB_OK;
    if (!found.description)
        return NB_FAIL(NB_ERROR_FORMAT, "%s is not a %s file", path, names[kind]);
    return NB_FAIL(NB_ERROR_FORMAT, "%s is not a %s file: it is %s", path, names[kind], found.description);
}

bool nb_is_folder(const char *path) {
    struct stat facts;
    return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}
