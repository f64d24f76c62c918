/* Launches a list of operations, and replays it as a graph once a short step's shape has come twice. */
#include "backend/cuda/cuda.cuh"

#include <stdlib.h>

constexpr uint32_t RECORDED_SHAPES = 16;
/* A longer step takes longer to run than to launch. */
constexpr uint32_t MAX_RECORDED_TOKENS = 512;

struct recorded_shape {
    nb_step_shape shape;
    context_plan plan;
    cudaGraphExec_t graph;
    uint64_t last_use;
};

struct recording {
    recorded_shape shapes[RECORDED_SHAPES];
    uint64_t clock;
};

static void attend(const nb_cuda_job &job) {
    if (job.step->shape.longest_span == 1)
        nb_cuda_decode_attention(job);
    else if (nb_cuda_attends_wide(job))
        nb_cuda_wide_attention(job);
    else
        nb_cuda_prefill_attention(job);
    if (job.op->attention.gates)
        nb_cuda_gate_attention(job);
}

static void launch_op(const nb_cuda_job &job) {
    bool decodes = job.step->shape.longest_span == 1;
    switch (job.op->kind) {
    case NB_OP_LINEAR:
    case NB_OP_LOGITS: nb_cuda_product(job); break;
    case NB_OP_EXPERTS: nb_cuda_experts(job); break;
    case NB_OP_EXPAND: nb_cuda_expand(job); break;
    case NB_OP_GATHER: nb_cuda_gather(job); break;
    case NB_OP_EMBED: nb_cuda_embed(job); break;
    case NB_OP_ANGLES: nb_cuda_angles(job); break;
    case NB_OP_ROPE_STORE: /* attention rotates its own queries, and in decoding also writes the cache */
        if (!decodes)
            nb_cuda_rope_store(job);
        break;
    case NB_OP_ATTENTION: attend(job); break;
    case NB_OP_DELTA: (decodes ? nb_cuda_decode_delta : nb_cuda_prefill_delta)(job); break;
    case NB_OP_NORM: nb_cuda_norm(job); break;
    case NB_OP_TOP_K: nb_cuda_top_k(job); break;
    case NB_OP_LOGPROBS: nb_cuda_logprobs(job); break;
    case NB_OP_SAMPLE: nb_cuda_sample(job); break;
    case NB_OP_ROUTE: nb_cuda_route(job); break;
    case NB_OP_PICK_ROWS: nb_cuda_pick_rows(job); break;
    }
}

static nb_status launch_all(nb_cuda *cuda, const nb_program *program, const nb_step *step,
                            context_plan plan) {
    const nb_op *end = program->ops + program->count;
    if (program->repeats)
        cuda->took_larger_share = false; /* so that each step is laid out alike */
    for (const nb_op *op = program->ops; op < end; op++) {
        nb_cuda_job job = {cuda,
                           op,
                           op == program->ops ? nullptr : op - 1,
                           step,
                           nb_op_rows(op, &step->shape),
                           program->workspace,
                           plan};
        if (job.rows)
            launch_op(job);
    }
    return nb_cuda_launched(cuda);
}

/* NULL if that fails, as it does when memory is short or another thread synchronises the device. */
static cudaGraphExec_t record(nb_cuda *cuda, const nb_program *program, const nb_step *step,
                              context_plan plan) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t result = nullptr;
    bool launched = cudaStreamBeginCapture(cuda->stream, cudaStreamCaptureModeThreadLocal) == cudaSuccess &&
                    launch_all(cuda, program, step, plan) == NB_OK;
    if (cudaStreamEndCapture(cuda->stream, &graph) != cudaSuccess || !launched ||
        cudaGraphInstantiateWithFlags(&result, graph, 0) != cudaSuccess)
        result = nullptr;
    if (graph)
        cudaGraphDestroy(graph);
    return result;
}

static void clear(recorded_shape *entry) {
    if (entry->graph)
        cudaGraphExecDestroy(entry->graph);
    *entry = {};
}

nb_status nb_cuda_run(nb_cuda *cuda, nb_program *program, const nb_step *step) {
    context_plan plan;
    NB_TRY(nb_cuda_plan_contexts(cuda, program, step, &plan));
    NB_TRY(nb_cuda_plan_wide_spans(cuda, program, step, &plan));
    if (!program->repeats || step->shape.tokens > MAX_RECORDED_TOKENS)
        return launch_all(cuda, program, step, plan);
    if (!program->recording && !(program->recording = calloc(1, sizeof(recording))))
        return NB_FAIL_MEMORY();
    recording *known = (recording *)program->recording;
    recorded_shape *oldest = known->shapes;
    for (recorded_shape &entry : known->shapes) {
        if (memcmp(&entry.shape, &step->shape, sizeof entry.shape) == 0 &&
            memcmp(&entry.plan, &plan, sizeof plan) == 0) {
            entry.last_use = ++known->clock;
            if (!entry.graph && !(entry.graph = record(cuda, program, step, plan)))
                return launch_all(cuda, program, step, plan);
            return nb_cuda_check(cudaGraphLaunch(entry.graph, cuda->stream));
        }
        oldest = entry.last_use < oldest->last_use ? &entry : oldest;
    }
    clear(oldest);
    *oldest = {step->shape, plan, nullptr, ++known->clock};
    return launch_all(cuda, program, step, plan);
}

void nb_cuda_forget(nb_program *program) {
    for (recorded_shape &entry : ((recording *)program->recording)->shapes)
        clear(&entry);
    free(program->recording);
    program->recording = nullptr;
}

uint64_t nb_cuda_workspace_bytes(const nb_op *op, uint32_t rows) {
    switch (op->kind) {
    case NB_OP_LINEAR:
    case NB_OP_LOGITS:
    case NB_OP_EXPERTS: return nb_cuda_product_workspace(op, rows);
    case NB_OP_ATTENTION:
        return NB_MAX(nb_cuda_decode_attention_workspace(), nb_cuda_prefill_attention_workspace());
    case NB_OP_DELTA: return nb_cuda_delta_workspace(op->delta, rows);
    case NB_OP_TOP_K: return nb_cuda_top_k_workspace(rows);
    case NB_OP_SAMPLE: return nb_cuda_sample_workspace(rows);
    default: return 0;
    }
}
