/* The reference back end: the definition of each operation in ops.h, as plain C.
 *
 * It has one thread and no tuning. Arithmetic is float64, and a result is rounded once, when it is stored.
 * Every other back end is tested against it.
 *
 * Each function here computes one row of its operation, which is one token or one output of the step. */
#ifndef NB_BACKEND_REFERENCE_REFERENCE_H
#define NB_BACKEND_REFERENCE_REFERENCE_H

#include "backend/ops.h"

/* ---- weights.c: all that reads stored weights ---- */

uint64_t nb_reference_packed_bytes(const nb_packed *matrix);
nb_status nb_reference_pack(void *state, const nb_rows *source, const nb_packed *matrix);
/* The values of one row of a packed matrix. */
const float *nb_reference_weights(const nb_packed *matrix, uint64_t expert, uint64_t row);
void nb_reference_expand(const nb_expand_op *op, uint64_t row);
void nb_reference_gather(const nb_gather_op *op, uint64_t row);

/* ---- rowwise.c ---- */

double nb_reference_sigmoid(double x);
/* What the RMS norm multiplies a vector by, before its weights do. */
double nb_reference_inverse_rms(const double *values, size_t count, double epsilon);
void nb_reference_embed(const nb_embed_op *op, const nb_step *step, uint64_t row);
void nb_reference_norm(const nb_norm_op *op, uint64_t row, double *workspace);
void nb_reference_route(const nb_route_op *op, uint64_t row);
void nb_reference_pick_rows(const nb_pick_op *op, const nb_step *step, uint64_t row);

/* ---- products.c ---- */

/* LINEAR and LOGITS. */
void nb_reference_product(const nb_op *op, const nb_step *step, uint64_t row, double *workspace);
void nb_reference_experts(const nb_experts_op *op, uint64_t row, double *workspace);

/* ---- cache.c. A head has room for its padded size, and zeros past its end. ---- */

typedef struct nb_cached_head {
    uint32_t page;
    uint32_t kv_head;
    uint32_t position;
    bool is_value;
} nb_cached_head;

/* How many values a head has in the cache's basis, which for f16 is the head's own. */
uint32_t nb_reference_cached_size(const nb_attention_op *op);
/* For a query, so that its product with a key that was read is the plain one. */
void nb_reference_to_cache_basis(const nb_attention_op *op, double *head);
/* For a sum of values that were read. */
void nb_reference_from_cache_basis(const nb_attention_op *op, double *head);
/* Spoils `values`. */
void nb_reference_write_head(const nb_attention_op *op, nb_cached_head head, double *values);
void nb_reference_read_head(const nb_attention_op *op, nb_cached_head head, double *values);

/* ---- attention.c ---- */

/* The one that holds a row. */
const nb_span *nb_reference_span(const nb_step *step, uint64_t row);
void nb_reference_angles(const nb_angles_op *op, const nb_step *step, uint64_t row);
/* A sequence's rows must come in order. */
void nb_reference_rope_store(const nb_attention_op *op, const nb_step *step, uint64_t row);
void nb_reference_attention(const nb_attention_op *op, const nb_step *step, uint64_t row);

/* ---- delta.c ---- */

/* A sequence's rows must come in order. */
void nb_reference_delta(const nb_delta_op *op, const nb_step *step, uint64_t row, double *workspace);

/* ---- sample.c ---- */

void nb_reference_top_k(const nb_top_op *op, const nb_step *step, uint64_t row);
void nb_reference_logprobs(const nb_logprobs_op *op, const nb_step *step, uint64_t row);
void nb_reference_sample(const nb_sample_op *op, const nb_step *step, uint64_t row, double *workspace);

#endif
