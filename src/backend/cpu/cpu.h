#ifndef NB_BACKEND_CPU_CPU_H
#define NB_BACKEND_CPU_CPU_H

#include "backend/cpu/tier.h"
#include "base/pool.h"

typedef struct nb_cpu {
    const nb_cpu_tier *tier;
    nb_pool *pool;
} nb_cpu;

/* One operation of one step. */
typedef struct nb_cpu_job {
    const nb_cpu *cpu;
    const nb_op *op;
    const nb_step *step;
    uint32_t rows;
    void *workspace;
} nb_cpu_job;

/* The best tier that this processor runs, or the one that is named. */
nb_status nb_cpu_find_tier(const char *name, const nb_cpu_tier **tier);

typedef void nb_range_task(const void *context, uint64_t first, uint64_t end);
/* Splits [0, count) between the threads, in pieces of at least `min_piece`. */
void nb_cpu_split(const nb_cpu *cpu, uint64_t count, uint64_t min_piece, nb_range_task *task,
                  const void *context);

uint64_t nb_cpu_product_workspace(const nb_product_op *op, uint64_t rows);
void nb_cpu_product(const nb_cpu_job *job);
uint64_t nb_cpu_experts_workspace(const nb_experts_op *op, uint64_t rows);
void nb_cpu_experts(const nb_cpu_job *job);
void nb_cpu_embed(const nb_cpu_job *job);
void nb_cpu_norm(const nb_cpu_job *job);
void nb_cpu_route(const nb_cpu_job *job);
void nb_cpu_pick_rows(const nb_cpu_job *job);
void nb_cpu_top_of_row(const float *logits, uint32_t width, nb_candidate *list, uint32_t count);
void nb_cpu_top_k(const nb_cpu_job *job);
void nb_cpu_logprobs(const nb_cpu_job *job);
void nb_cpu_sample(const nb_cpu_job *job);
void nb_cpu_angles(const nb_cpu_job *job);
void nb_cpu_rope_store(const nb_cpu_job *job);
uint64_t nb_cpu_attention_workspace(void);
void nb_cpu_attention(const nb_cpu_job *job);
uint64_t nb_cpu_delta_workspace(const nb_delta_op *op, uint64_t rows);
void nb_cpu_delta(const nb_cpu_job *job);

#endif
