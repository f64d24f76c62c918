/* Turns floats into blocks. The bytes are the same on every machine. */
#ifndef NB_QUANT_QUANTIZE_H
#define NB_QUANT_QUANTIZE_H

#include "base/pool.h"
#include "quant/rows.h"

typedef struct nb_squares {
    double error;
    double weights;
} nb_squares;

/* Rows `first` to `first + count` of F32, F16 or BF16 weights. */
typedef struct nb_slice {
    const nb_rows *rows;
    uint64_t first;
    size_t count;
} nb_slice;

/* Writes each row as nb_trimmed_row_bytes of a float type, Q4_0, Q5_0, Q8_0 or a K type; MXFP4 rows can only
 * be written as MXFP4, which changes no value. Fails for a weight that is not finite or that the type cannot
 * hold. `importance`, for each column, and `squares`, for each row, may be NULL. */
nb_status nb_quantize_rows(nb_pool *pool, nb_slice slice, nb_type type, const float *importance, uint8_t *out,
                           nb_squares *squares);

/* ---- Importance: how much an error in each column matters, guessed from the weights alone ---- */

/* A matrix's sums of squares for each row, or for each column with its largest square. Zero it first. */
typedef struct nb_survey {
    float *squares;
    float *peaks; /* NULL for rows */
} nb_survey;

void nb_survey_slice(nb_pool *pool, nb_slice slice, nb_survey survey);
/* These overwrite their first argument. The first raises each channel's loudness to what the survey of a
 * matrix that writes it shows. */
void nb_note_loudness(float *row_squares, uint32_t count, float *scratch, float *loudness);
void nb_importance_from_peaks(nb_survey columns, uint32_t count, float *importance);
void nb_importance_from_loudness(float *loudness, uint32_t count, float *importance);

/* ---- Spans: up to 256 values of a row, which become one block or eight ---- */

typedef struct nb_row_span {
    float values[NB_SUPER_BLOCK];
    float importance[NB_SUPER_BLOCK]; /* both are zero past the end of the row */
} nb_row_span;

/* Returns how many values there are from `column` on. */
uint32_t nb_load_span(const nb_rows *rows, uint64_t row, uint64_t column, float *values);

NB_INLINE void nb_split_nibbles(const uint8_t *restrict bytes, uint8_t *restrict codes) {
    for (int j = 0; j < 16; j++) {
        codes[j] = bytes[j] & 15;
        codes[j + 16] = bytes[j] >> 4;
    }
}

NB_INLINE void nb_join_nibbles(const uint8_t *codes, uint8_t *bytes) {
    for (int j = 0; j < 16; j++)
        bytes[j] = (uint8_t)((codes[j] & 15) | codes[j + 16] << 4);
}

/* `out` must be zeroed. */
void nb_quantize_q4_0(const nb_row_span *span, void *out);
void nb_quantize_q5_0(const nb_row_span *span, void *out);
void nb_quantize_q8_0(const nb_row_span *span, void *out);
void nb_quantize_q4_k(const nb_row_span *span, void *out);
void nb_quantize_q5_k(const nb_row_span *span, void *out);
void nb_quantize_q6_k(const nb_row_span *span, void *out);

#endif
