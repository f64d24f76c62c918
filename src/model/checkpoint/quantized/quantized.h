/* Checkpoints that are already quantized. Each quantized module's tensors become one computed
 * "<module>.weight" among the stored ones, so the families need not know of them. */
#ifndef NB_MODEL_CHECKPOINT_QUANTIZED_QUANTIZED_H
#define NB_MODEL_CHECKPOINT_QUANTIZED_QUANTIZED_H

#include "format/computed.h"
#include "model/checkpoint/checkpoint.h"

/* ---- Settings (settings.c) ---- */

typedef enum nb_method { NB_UNQUANTIZED, NB_AWQ, NB_GPTQ, NB_COMPRESSED_TENSORS, NB_MLX, NB_FP8 } nb_method;

/* How a file holds a group's zero point. */
typedef enum nb_zero_rule {
    NB_ZERO_AS_IS,
    NB_ZERO_LESS_ONE,      /* GPTQ's first format */
    NB_ZERO_LESS_ONE_WORD, /* GPTQModel subtracts from whole words, so that a 0 borrows */
} nb_zero_rule;

/* What the tensors themselves cannot tell. Their shapes give each module's own bits and group size. */
typedef struct nb_quantization {
    nb_method method;
    uint32_t group_size; /* the usual one, or 0. It counts where a row ends inside a group */
    nb_zero_rule zero_rule;
    bool orders_experts;    /* the settings say that any experts have activation order */
    bool needs_zeros;       /* compressed-tensors: no scheme is symmetric */
    uint32_t block_rows;    /* FP8: of the weights that share a scale, or 0 */
    uint32_t block_columns; /* likewise */
    yyjson_val *mlx;        /* its settings, with those of single modules */
} nb_quantization;

/* Reads config.json's settings, or the quantizer's own file, and refuses what Nibble does not run. */
nb_status nb_quantization_read(const char *folder, yyjson_val *config, const nb_checkpoint *checkpoint,
                               nb_quantization *quantization);

/* Each expert would need its inputs in an order of its own. */
nb_status nb_refuse_ordered_experts(void);

/* ---- Modules (modules.c) ---- */

/* Adds the computed weights to `stored`, makes `taken`, and marks there what they are made from. */
nb_status nb_quantization_join(const nb_quantization *quantization, nb_checkpoint *checkpoint);

/* ---- Integer codes (codes.c) ---- */

/* How 32-bit words hold a matrix's codes, from their low bits up. */
typedef enum nb_code_order {
    NB_CODES_BY_ROWS, /* [row][word], along the row */
    NB_CODES_GPTQ,    /* [word][row], along the row */
    NB_CODES_AWQ,     /* [column][word], each with the nibbles of rows 0, 2, 4, 6, 1, 3, 5, 7 */
} nb_code_order;

/* A group's zero points are packed down the rows, as wide as the codes. */
typedef struct nb_zero_points {
    const uint8_t *data; /* NULL if the middle code means 0 */
    uint64_t word_stride;
    uint64_t group_stride;
    nb_zero_rule rule;
} nb_zero_points;

/* weight = scale * (code - zero), or with biases scale * code + bias. */
typedef struct nb_coded_matrix {
    nb_code_order code_order;
    const uint8_t *codes;
    uint32_t bits; /* 2 to 8 */
    uint32_t group_size;
    nb_rows scales; /* one for each row and group */
    nb_rows biases; /* likewise, if it has data */
    nb_zero_points zeros;
    const uint8_t *exponents; /* MXFP4 has these in place of all three */
} nb_coded_matrix;

/* Makes a tensor that has its shape and input order give the matrix, in the type that keeps its codes. Where
 * there is none, it gives floats. */
nb_status nb_repack(nb_coded_matrix matrix, nb_tensor *tensor, nb_arena *arena);

/* ---- FP8 (fp8.c) ---- */

/* Makes a tensor of E4M3 values give their products with the scales, as 16-bit floats. */
nb_status nb_scale_fp8(const nb_quantization *quantization, const nb_tensor *scales, nb_tensor *tensor,
                       nb_arena *arena);

#endif
