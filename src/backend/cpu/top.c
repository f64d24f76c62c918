/* Top-k. Once the list is full few logits beat its last, so whole runs are tested at once, in a loop that
 * vectorises. */
#include "backend/cpu/cpu.h"

enum { RUN = 64 };

void nb_cpu_top_of_row(const float *logits, uint32_t width, nb_candidate *list, uint32_t count) {
    float bar = -INFINITY;
    for (uint32_t first = 0; first < width; first += RUN) {
        if (first + RUN <= width && !nb_any_outranks(logits + first, RUN, bar))
            continue;
        for (uint32_t token = first; token < NB_MIN(first + RUN, width); token++) {
            float rank = nb_rank(logits[token]);
            if (rank <= bar)
                continue;
            uint32_t at = NB_MIN(token, count - 1);
            for (; at > 0 && nb_rank(list[at - 1].logit) < rank; at--)
                list[at] = list[at - 1];
            list[at] = (nb_candidate){(int32_t)token, logits[token]};
            if (token + 1 >= count)
                bar = nb_rank(list[count - 1].logit);
        }
    }
}

static void top_of_rows(const void *context, uint64_t first, uint64_t end) {
    const nb_cpu_job *job = context;
    const nb_top_op *op = &job->op->top;
    uint32_t count = job->step->shape.candidates;
    for (uint64_t row = first; row < end; row++)
        nb_cpu_top_of_row(op->logits + row * op->width, op->width, op->output + row * count, count);
}

void nb_cpu_top_k(const nb_cpu_job *job) {
    if (job->step->shape.candidates)
        nb_cpu_split(job->cpu, job->rows, 1, top_of_rows, job);
}
