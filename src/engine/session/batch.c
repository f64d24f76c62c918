/* The public calls that run a caller's own sequences. A ragged batch is checked, and cut into steps. */
#include "base/error.h"
#include "engine/session/session.h"

#include <inttypes.h>

static nb_status check_sequence(const nb_session *session, uint32_t sequence) {
    NB_TRY(nb_session_check_own(session));
    uint32_t count = nb_session_settings(session)->sequences;
    NB_REQUIRE(sequence < count, "there is no sequence %u: the session has %u", sequence, count);
    return NB_OK;
}

static nb_status check_input(nb_session *session, const nb_input *input) {
    NB_TRY(check_sequence(session, input->sequence));
    NB_REQUIRE(input->outputs <= input->count, "%zu outputs are wanted from %zu tokens", input->outputs,
               input->count);
    uint32_t context = nb_session_settings(session)->context;
    uint64_t length = nb_size_add(nb_session_sequence(session, input->sequence)->tokens.length, input->count);
    if (length > context)
        return NB_FAIL(NB_ERROR_CONTEXT, "%" PRIu64 " tokens do not fit the context of %u", length, context);
    return nb_session_check_ids(session, input->tokens, input->count, "token id");
}

/* Gives the inputs as if one step took all that their sequences will have to run. */
static nb_status read_inputs(nb_session *session, const nb_batch *batch, nb_step_input *inputs) {
    NB_REQUIRE(batch->inputs || !batch->input_count, "batch.inputs is NULL");
    uint64_t seen[NB_MAX_SEQUENCES / 64] = {0};
    for (size_t i = 0; i < batch->input_count; i++) {
        const nb_input *input = &batch->inputs[i];
        NB_TRY(check_sequence(session, input->sequence));
        uint64_t bit = (uint64_t)1 << input->sequence % 64;
        NB_REQUIRE(!(seen[input->sequence / 64] & bit), "sequence %u is in the batch twice", input->sequence);
        seen[input->sequence / 64] |= bit;
        NB_TRY(check_input(session, input));
        uint32_t unread = nb_unread_tokens(nb_session_sequence(session, input->sequence));
        inputs[i] =
            (nb_step_input){input->sequence, unread + (uint32_t)input->count, (uint32_t)input->outputs};
    }
    return NB_OK;
}

static nb_status read_readout(const nb_session *session, const nb_batch *batch, nb_readout *readout) {
    uint64_t vocabulary = nb_session_vocabulary(session);
    NB_REQUIRE(!batch->select || batch->select_count, "no token is selected");
    if (batch->select_count > vocabulary)
        return NB_FAIL(NB_ERROR_LIMIT, "%zu ids are selected from a vocabulary of %" PRIu64,
                       batch->select_count, vocabulary);
    NB_TRY(nb_session_check_ids(session, batch->select, batch->select_count, "selected id"));
    NB_REQUIRE(!batch->top || (batch->top_ids && !batch->select), "top needs top_ids, and no select");
    NB_REQUIRE(!batch->logprobs || batch->select, "logprobs needs select");
    uint64_t max_top = NB_MIN(vocabulary, NB_MAX_CANDIDATES);
    if (batch->top > max_top)
        return NB_FAIL(NB_ERROR_LIMIT, "top is %u; the limit is %" PRIu64, batch->top, max_top);
    *readout = (nb_readout){.head = NB_HEAD_VOCABULARY,
                            .select = batch->select,
                            .select_count = (uint32_t)batch->select_count,
                            .logprobs = batch->logprobs,
                            .top = batch->top,
                            .values = batch->logits,
                            .top_ids = batch->top_ids};

    uint64_t outputs = 0;
    for (size_t i = 0; i < batch->input_count; i++)
        outputs += batch->inputs[i].outputs;
    NB_TRY(outputs ? nb_session_check_head(session, readout->head) : NB_OK);
    uint64_t values = outputs * nb_readout_width(&nb_session_model(session)->transformer, readout);
    NB_REQUIRE(!values || (batch->logits && batch->logits_capacity >= values),
               "the logits need room for %" PRIu64 " values but have %zu", values,
               batch->logits ? batch->logits_capacity : 0);
    return NB_OK;
}

/* Runs a step of the inputs from `*next` on, and moves that to the first which has tokens left. */
static nb_status run_step(nb_session *session, const nb_batch *batch, size_t *next, nb_readout *readout,
                          uint32_t *tokens) {
    nb_step_input *inputs = nb_session_spare_inputs(session);
    nb_step_plan plan = {.inputs = inputs, .readouts = readout, .readout_count = 1};
    uint32_t max_tokens = nb_session_settings(session)->batch;
    readout->rows = *tokens = 0;
    while (*next < batch->input_count && *tokens < max_tokens) {
        const nb_input *input = &batch->inputs[*next];
        uint32_t unread = nb_unread_tokens(nb_session_sequence(session, input->sequence));
        uint32_t taken = NB_MIN(unread, max_tokens - *tokens);
        uint32_t later_outputs = NB_MIN(unread - taken, (uint32_t)input->outputs);
        uint32_t outputs = NB_MIN(taken, (uint32_t)input->outputs - later_outputs);
        if (taken)
            inputs[plan.input_count++] = (nb_step_input){input->sequence, taken, outputs};
        readout->rows += outputs;
        *tokens += taken;
        *next += taken == unread;
    }
    nb_status status = nb_session_submit(session, &plan);
    if (status == NB_OK)
        status = nb_session_collect(session);
    for (size_t i = 0; status != NB_OK && i < plan.input_count; i++) { /* what it wrote may be damaged */
        nb_sequence *sequence = nb_session_sequence(session, inputs[i].sequence);
        uint32_t written = NB_MIN(inputs[i].tokens, sequence->cached);
        nb_sequence_rewind(nb_session_pages(session), sequence, sequence->cached - written);
    }
    return status;
}

static nb_status run_steps(nb_session *session, const nb_batch *batch, nb_readout readout, uint64_t total) {
    size_t width = nb_readout_width(&nb_session_model(session)->transformer, &readout);
    size_t next = 0;
    for (uint64_t done = 0; done < total;) {
        uint32_t tokens;
        NB_TRY(run_step(session, batch, &next, &readout, &tokens));
        if (readout.rows)
            readout.values += readout.rows * width;
        if (readout.top)
            readout.top_ids += readout.rows * width;
        done += tokens;
        if (tokens < total)
            NB_TRY(nb_session_report(session, "reading", done, total));
    }
    return NB_OK;
}

nb_status nb_session_run(nb_session *session, const nb_batch *given) {
    NB_TRY(nb_session_check_own(session));
    nb_session_begin_call(session);
    nb_batch batch;
    nb_readout readout;
    nb_step_input *inputs = nb_session_spare_inputs(session);
    NB_TRY(NB_READ_SIZED(batch, given));
    NB_TRY(read_inputs(session, &batch, inputs));
    NB_TRY(read_readout(session, &batch, &readout));
    NB_TRY(nb_session_check_pages(session, inputs, batch.input_count));

    uint64_t total = 0;
    for (size_t i = 0; i < batch.input_count; i++) {
        const nb_input *input = &batch.inputs[i];
        nb_sequence *sequence = nb_session_sequence(session, input->sequence);
        nb_token_list_append(&sequence->tokens, (nb_tokens){input->tokens, input->count});
        if (input->count > 1) /* a caller tends to come back to the end of a prompt */
            sequence->resume_point = sequence->tokens.length;
        total += nb_unread_tokens(sequence);
    }
    nb_status status = run_steps(session, &batch, readout, total);
    for (size_t i = 0; status != NB_OK && i < batch.input_count; i++) {
        nb_sequence *sequence = nb_session_sequence(session, batch.inputs[i].sequence);
        size_t length_before = sequence->tokens.length - batch.inputs[i].count;
        nb_sequence_truncate(nb_session_pages(session), sequence, length_before);
    }
    return status;
}

nb_status nb_session_truncate(nb_session *session, uint32_t sequence, size_t length) {
    NB_TRY(check_sequence(session, sequence));
    nb_sequence_truncate(nb_session_pages(session), nb_session_sequence(session, sequence), length);
    return NB_OK;
}

nb_status nb_session_fork(nb_session *session, uint32_t from, uint32_t to) {
    NB_TRY(check_sequence(session, from));
    NB_TRY(check_sequence(session, to));
    /* Tokens that lost their pages run again now, once, rather than later in each copy. */
    nb_input nothing_new = {.sequence = from};
    NB_TRY(nb_session_run(session,
                          &(nb_batch){.size = sizeof(nb_batch), .inputs = &nothing_new, .input_count = 1}));
    nb_sequence_fork(nb_session_pages(session), nb_session_sequence(session, from),
                     nb_session_sequence(session, to));
    return NB_OK;
}
