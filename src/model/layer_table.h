/* The table of per-layer embeddings can be half of a model, and a token needs one row of it. It therefore
 * stays in its file, and only the rows in use are ever read. */
#ifndef NB_MODEL_LAYER_TABLE_H
#define NB_MODEL_LAYER_TABLE_H

#include "model/load/loader.h"

/* A zeroed one is a model's lack of a table. */
typedef struct nb_layer_table {
    uint32_t width;
    uint64_t bytes;
    nb_int4_table int4; /* as a compact file has it, for the gather kernel on `host` */
    nb_device *host;
    const nb_tensor *tensor; /* as any other file has it */
} nb_layer_table;

/* The store must outlive the table. */
nb_status nb_layer_table_open(nb_loader *loader, const nb_transformer *model, nb_layer_table *table);
void nb_layer_table_close(nb_layer_table *table);
/* Fails if the file has changed. */
nb_status nb_layer_table_read(const nb_layer_table *table, uint32_t id, float *row);

#endif
