/* A few inputs of a trained matrix are hundreds of times the others in energy, so that an error in their
 * columns is most of the damage. Training leaves marks on the weights that find them with no sample text:
 *
 * - A loud channel of the residual stream has an outsized row in some matrix that writes to the stream.
 * - A loud input of such a matrix has a column with a few weights far above the rest of that column.
 *
 * Each mark is measured against its median, and counts only above what chance would give. */
#include "quant/quantize.h"

#include <math.h>
#include <stdlib.h>

#define CHANCE_LOUDNESS 1.5F
#define CHANCE_PEAK 2.0F
#define MAX_IMPORTANCE 1e4F

typedef struct job {
    nb_slice slice;
    nb_survey survey;
} job;

static void survey_row(void *context, size_t index) {
    const job *work = context;
    uint64_t row = work->slice.first + index;
    float sums[NB_SUPER_BLOCK] = {0};
    for (uint64_t column = 0; column < work->slice.rows->columns; column += NB_SUPER_BLOCK) {
        float values[NB_SUPER_BLOCK];
        uint32_t count = nb_load_span(work->slice.rows, row, column, values);
        for (uint32_t j = 0; j < count; j++)
            sums[j] += values[j] * values[j];
    }
    float sum = 0;
    for (int j = 0; j < NB_SUPER_BLOCK; j++)
        sum += sums[j];
    work->survey.squares[row] = sum;
}

static void survey_columns(void *context, size_t span) {
    const job *work = context;
    float *squares = work->survey.squares + span * NB_SUPER_BLOCK;
    float *peaks = work->survey.peaks + span * NB_SUPER_BLOCK;
    for (size_t i = 0; i < work->slice.count; i++) {
        float values[NB_SUPER_BLOCK];
        uint32_t count = nb_load_span(work->slice.rows, work->slice.first + i, span * NB_SUPER_BLOCK, values);
        for (uint32_t j = 0; j < count; j++) {
            squares[j] += values[j] * values[j];
            peaks[j] = NB_MAX(values[j] * values[j], peaks[j]);
        }
    }
}

void nb_survey_slice(nb_pool *pool, nb_slice slice, nb_survey survey) {
    job work = {slice, survey};
    if (survey.peaks)
        nb_pool_run(pool, nb_ceil_div(slice.rows->columns, NB_SUPER_BLOCK), survey_columns, &work);
    else
        nb_pool_run(pool, slice.count, survey_row, &work);
}

/* By their bits, which also put NaN in an order. */
static int compare_magnitudes(const void *a, const void *b) {
    uint32_t first = nb_float_bits(*(const float *)a);
    uint32_t second = nb_float_bits(*(const float *)b);
    return (first > second) - (first < second);
}

/* Divides by the median, for which it sorts a copy in `scratch`. */
static void normalize(float *values, uint32_t count, float *scratch) {
    memcpy(scratch, values, count * sizeof *values);
    qsort(scratch, count, sizeof *scratch, compare_magnitudes);
    float median = scratch[count / 2];
    for (uint32_t i = 0; i < count; i++)
        values[i] = median > 0 ? values[i] / median : 0;
}

static void weigh(float *marks, uint32_t count, float chance, float *importance) {
    normalize(marks, count, importance);
    for (uint32_t i = 0; i < count; i++)
        importance[i] = fminf(fmaxf(marks[i] * marks[i] / (chance * chance), 1), MAX_IMPORTANCE);
}

void nb_note_loudness(float *row_squares, uint32_t count, float *scratch, float *loudness) {
    normalize(row_squares, count, scratch);
    for (uint32_t i = 0; i < count; i++)
        loudness[i] = fmaxf(row_squares[i], loudness[i]);
}

void nb_importance_from_loudness(float *loudness, uint32_t count, float *importance) {
    weigh(loudness, count, CHANCE_LOUDNESS, importance);
}

void nb_importance_from_peaks(nb_survey columns, uint32_t count, float *importance) {
    for (uint32_t i = 0; i < count; i++)
        columns.peaks[i] = columns.squares[i] > 0 ? columns.peaks[i] / columns.squares[i] : 0;
    weigh(columns.peaks, count, CHANCE_PEAK, importance);
}
