/* The sections and stored tensors of a .tflite or .litertlm file. Operators are not read. */
#ifndef NB_FORMAT_LITERT_H
#define NB_FORMAT_LITERT_H

#include "format/store.h"
#include "nibble/litert.h"

/* LiteRT's numbers. */
enum {
    NB_LITERT_FLOAT32 = 0,
    NB_LITERT_FLOAT16 = 1,
    NB_LITERT_INT32 = 2,
    NB_LITERT_UINT8 = 3,
    NB_LITERT_INT64 = 4,
    NB_LITERT_INT16 = 7,
    NB_LITERT_INT8 = 9,
    NB_LITERT_INT4 = 17,
    NB_LITERT_INT2 = 19,
    NB_LITERT_UINT4 = 20,
};

/* `data` lies inside the file, but need not match the shape. */
typedef struct nb_litert_array {
    uint8_t type;
    uint32_t rank;
    uint32_t shape[NB_MAX_RANK]; /* the row length last */
    uint64_t count;              /* the shape's product; it saturates */
    nb_mapping data;
} nb_litert_array;

typedef enum nb_litert_scaling {
    NB_SCALING_NONE,
    NB_SCALING_TENSOR,
    NB_SCALING_ROW,
    NB_SCALING_COLUMN, /* along any dimension but the first */
    NB_SCALING_BLOCK,
    NB_SCALING_OTHER,
} nb_litert_scaling;

typedef struct nb_litert_tensor {
    const char *name; /* in a .litertlm, after its section's model type and a slash */
    uint32_t section;
    uint32_t subgraph;
    bool external; /* its values are outside the model */
    bool sparse;
    bool repeated; /* an earlier tensor has the same buffer */
    nb_litert_array values;
    nb_litert_scaling scaling;
    uint32_t block;
    nb_litert_array scales;
    nb_litert_array zero_points; /* a count of 0 if there are none */
    bool from_mediapipe;         /* those two are tensors named after this one */

    const char *table_name; /* NULL unless it has 4 bits or fewer */
    const char *refusal;    /* NULL if `table` is set */
    nb_int4_table table;
} nb_litert_tensor;

typedef struct nb_litert_section {
    const char *type;
    uint64_t offset;
    uint64_t bytes;
} nb_litert_section;

struct nb_litert {
    nb_mapping mapping;
    bool is_bundle;
    nb_metadata metadata; /* its arena holds the names too */
    nb_buffer sections;   /* of nb_litert_section */
    nb_buffer tensors;    /* of nb_litert_tensor */
    nb_litert_tensor **tables;
    size_t table_count;
    uint64_t budget;
};

/* Reads `file->mapping`. After a failure the file must still be closed. */
nb_status nb_litert_read(nb_litert *file);
/* Then fills in the tables. */
nb_status nb_litert_find_tables(nb_litert *file);
/* Pays for looking at some bytes. Offsets may be shared, so a small file can describe a vast one. */
nb_status nb_litert_spend(nb_litert *file, uint64_t bytes);
const char *nb_litert_type_name(uint8_t type);

static inline size_t nb_litert_tensor_count(const nb_litert *file) {
    return file->tensors.length / sizeof(nb_litert_tensor);
}

#endif
