/* The log probabilities of each row's selected logits, so that only they cross to the host. */
#include "backend/cuda/log_total.cuh"

/* A block for each row. */
static __global__ void __launch_bounds__(ROW_THREADS)
    find_logprobs(nb_logprobs_op op, const uint32_t *selected, uint32_t count) {
    let_next_kernel_start();
    await_inputs();
    const float *logits = op.logits + (uint64_t)blockIdx.x * op.width;
    log_total total = find_log_total(logits, op.width);
    for (uint32_t i = threadIdx.x; i < count; i += ROW_THREADS)
        op.output[(uint64_t)blockIdx.x * count + i] = logits[selected[i]] - total.largest - total.rest;
}

void nb_cuda_logprobs(const nb_cuda_job &job) {
    if (job.step->shape.logprobs)
        launch(job.cuda, find_logprobs, job.rows, ROW_THREADS, job.op->logprobs, job.step->selected,
               job.step->shape.selected);
}
