/* What the fuzz targets share. */
#ifndef NB_FUZZ_SUPPORT_H
#define NB_FUZZ_SUPPORT_H

#include "nibble/engine.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

_Noreturn void report_finding(const char *expected);

/* Ends the run with a finding unless the condition holds. */
static inline void expect(bool condition, const char *what) {
    if (!condition)
        report_finding(what);
}

/* Whether a call went well. If not, it must have said why, and not for want of memory. */
bool succeeded(nb_status status);

/* Makes a scratch folder hold the files of an input, and returns the input's preamble.
 *
 * After the preamble, each file starts with a line "@@name". Under "@@+name" only its header follows, so that
 * no mutation is spent on weights: they are the preamble, over and over. A safetensors header is then bare
 * JSON, and a tensor without data_offsets gets the next free bytes. */
nb_text unpack(const uint8_t *data, size_t size);
/* The path of a file in that folder, until the next call. */
const char *in_folder(const char *name);

/* Inspects, loads and runs a model in that folder, and at times quantizes it. */
void use_model(const char *name);
/* Loads and runs the folder's checkpoint with an adapter. */
void use_adapter(const char *name);

#endif
