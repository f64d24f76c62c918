/* The INT4 tables of LiteRT files, ready for nb_int4_gather. Graphs are not run. See docs/litert.md.
 *
 * The rules of kernels.h hold here too. An open file is immutable and may be shared between threads.
 * Names and tables belong to it, and last until it is closed. */
#ifndef NIBBLE_LITERT_H
#define NIBBLE_LITERT_H

#include "nibble/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct nb_litert nb_litert;

/* Maps a .tflite or .litertlm file, whatever its name ends with. */
NB_API nb_status nb_litert_open(const char *path, nb_litert **file);
NB_API void nb_litert_close(nb_litert *file);

/* Tables are the stored tensors of 4 bits or fewer, in the order of their names, which all differ.
 * Past the last one, the name is NULL. */
NB_API const char *nb_litert_table_name(const nb_litert *file, size_t index);
/* The table's data and scales point into the mapped file. One that the gather would read wrongly gives
 * NB_ERROR_UNSUPPORTED and the reason; the others stay usable. In a copy, set `size` again: the
 * library's struct may be larger than yours. */
NB_API nb_status nb_litert_get_table(const nb_litert *file, const char *name, const nb_int4_table **table);

#ifdef __cplusplus
}
#endif
#endif
