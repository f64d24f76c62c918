/* Scores choices over their token tree.
 *
 * The sorted paths are the tree. A node is the first `depth` tokens of a path, and belongs to the first
 * path that goes through it. A path is run as far as the last node of its own whose logits are needed,
 * and each of those rows is credited to every path below the node. Nothing here sees the order given. */
#include "base/error.h"
#include "base/numbers.h"
#include "engine/choice_tokens.h"
#include "engine/sampler.h"
#include "engine/session.h"

#include <math.h>
#include <stdlib.h>

enum { MOST_CHOICES = 1 << 16, MOST_LOGITS = 1 << 22 };

typedef struct branch {
    size_t path;
    size_t run;         /* tokens of the path that its sequence holds */
    size_t first_depth; /* the first node whose logits it owes */
    size_t last_depth;
} branch;

typedef struct scorer {
    nb_session *session;
    nb_arena arena;
    nb_prompt_text prompt; /* its ids become the trunk: the prompt, then the stem */
    bool exact;
    size_t count;
    nb_path *paths;
    size_t *shared;   /* tokens that a path has in common with the one before; 0 at both ends */
    size_t stem;      /* tokens that start every path and need no logits */
    double *logprobs; /* by path */
    nb_buffer select; /* the tokens that compete at some fork */
    uint32_t *column; /* by token: 1 + its place in `select` */
    float *logits;
    size_t width, most_rows;
    branch *branches;
    size_t branch_count;
    nb_input *inputs;
} scorer;

/* ---- Planning ---- */

static nb_status select_token(scorer *work, int32_t token) {
    if (work->column[token])
        return NB_OK;
    NB_TRY(nb_buffer_append(&work->select, &token, sizeof token));
    work->column[token] = (uint32_t)nb_id_count(&work->select);
    return NB_OK;
}

static nb_status find_forks(scorer *work) {
    uint32_t vocabulary = nb_session_vocabulary(work->session);
    work->stem = work->exact || work->count == 1 ? 0 : SIZE_MAX;
    for (size_t i = 0; i < work->count; i++) {
        const nb_path *path = &work->paths[i];
        for (size_t j = 0; j < path->length; j++)
            if ((uint32_t)path->tokens[j] >= vocabulary)
                return NB_FAIL(NB_ERROR_FORMAT, "choice %zu has token %d, but the model has only %u",
                               path->choice + 1, path->tokens[j], vocabulary);
        size_t depth = work->shared[i] = i ? nb_common_tokens(path - 1, path) : 0;
        NB_TRY(select_token(work, path->tokens[depth]));
        if (i > 0) {
            NB_TRY(select_token(work, path[-1].tokens[depth]));
            work->stem = NB_MIN(work->stem, depth);
        }
    }
    return NB_OK;
}

static nb_status plan(scorer *work) {
    NB_TRY(find_forks(work));
    uint32_t context = nb_session_settings(work->session)->context;
    size_t prompt_tokens = nb_id_count(&work->prompt.ids), rows = 0;
    for (size_t i = 0; i < work->count; i++) {
        branch next = {.path = i,
                       .run = work->stem,
                       .first_depth = NB_MAX(work->shared[i], work->stem) + 1,
                       .last_depth = work->exact ? work->paths[i].length - 1 : work->shared[i + 1]};
        if (prompt_tokens <= context && prompt_tokens + next.last_depth > context)
            return NB_FAIL(NB_ERROR_LIMIT, "the prompt and choice %zu need %zu tokens, but the context is %u",
                           work->paths[i].choice + 1, prompt_tokens + next.last_depth, context);
        if (next.first_depth <= next.last_depth) {
            work->branches[work->branch_count++] = next;
            rows += next.last_depth - next.first_depth + 1;
        }
    }
    work->width = work->exact ? nb_session_vocabulary(work->session) : nb_id_count(&work->select);
    work->most_rows = NB_MAX(NB_MIN(rows, MOST_LOGITS / work->width), 1);
    work->logits = nb_arena_array(&work->arena, work->most_rows * work->width, sizeof(float));
    if (!work->logits)
        return NB_ERROR_MEMORY;
    return nb_buffer_append(&work->prompt.ids, work->paths[0].tokens, work->stem * sizeof(int32_t));
}

/* ---- Crediting a node's logits ---- */

static double log_add(double a, double b) {
    return fmax(a, b) + log1p(exp(-fabs(a - b)));
}

static double logit_of(const scorer *work, const float *row, size_t path, size_t depth) {
    int32_t token = work->paths[path].tokens[depth];
    return row[work->exact ? (uint32_t)token : work->column[token] - 1];
}

static nb_status credit(scorer *work, size_t owner, size_t depth, const float *row) {
    size_t end = owner + 1, forks = 0;
    for (; end < work->count && work->shared[end] >= depth; end++)
        forks += work->shared[end] == depth;
    if (!work->exact && !forks)
        return NB_OK;
    int32_t likeliest;
    NB_TRY(nb_likeliest(row, work->width, &likeliest));
    double log_total;
    if (work->exact) {
        double total = 0;
        for (size_t i = 0; i < work->width; i++)
            total += expf(row[i] - row[likeliest]);
        log_total = row[likeliest] + log(total);
    } else {
        log_total = logit_of(work, row, owner, depth);
        for (size_t i = owner + 1; i < end; i++)
            if (work->shared[i] == depth)
                log_total = log_add(log_total, logit_of(work, row, i, depth));
    }
    for (size_t i = owner; i < end; i++)
        work->logprobs[i] += logit_of(work, row, i, depth) - log_total;
    return NB_OK;
}

/* ---- Running ---- */

static nb_batch empty_batch(const scorer *work) {
    return (nb_batch){.size = sizeof(nb_batch),
                      .inputs = work->inputs,
                      .select = work->exact ? NULL : nb_ids(&work->select),
                      .select_count = work->exact ? 0 : work->width,
                      .logits = work->logits,
                      .logits_capacity = work->most_rows * work->width};
}

/* Runs as much of the wave as the rows of logits allow. Branch i of the wave has sequence i. */
static nb_status run_some(scorer *work, branch *wave, uint32_t size, bool *more) {
    nb_batch batch = empty_batch(work);
    size_t rows = 0;
    for (uint32_t i = 0; i < size && rows < work->most_rows; i++) {
        size_t outputs = NB_MIN(wave[i].last_depth + 1 - wave[i].first_depth, work->most_rows - rows);
        if (outputs == 0)
            continue;
        size_t end = wave[i].first_depth + outputs - 1;
        work->inputs[batch.input_count++] =
            (nb_input){i, work->paths[wave[i].path].tokens + wave[i].run, end - wave[i].run, outputs};
        wave[i].run = end;
        rows += outputs;
    }
    NB_TRY(nb_session_run(work->session, &batch));
    const float *row = work->logits;
    for (size_t i = 0; i < batch.input_count; i++)
        for (branch *ran = &wave[work->inputs[i].sequence]; ran->first_depth <= ran->run; row += work->width)
            NB_TRY(credit(work, ran->path, ran->first_depth++, row));
    *more = wave[size - 1].run < wave[size - 1].last_depth;
    return NB_OK;
}

/* At least one, which runs on the trunk's own sequence. */
static uint32_t branches_that_fit(const scorer *work, const branch *wave, size_t waiting) {
    size_t most = NB_MIN(waiting, nb_session_settings(work->session)->sequences), pages = 0;
    uint32_t size = 0;
    for (; size < most; size++) {
        pages += nb_pages_for_branch(nb_id_count(&work->prompt.ids), wave[size].last_depth - work->stem);
        if (size > 0 && pages > nb_session_free_pages(work->session))
            break;
    }
    return size;
}

static nb_status run_wave(scorer *work, branch *wave, uint32_t size) {
    for (uint32_t i = 1; i < size; i++)
        NB_TRY(nb_session_fork(work->session, 0, i));
    for (bool more = true; more;)
        NB_TRY(run_some(work, wave, size, &more));
    return NB_OK;
}

static nb_status keep_only(nb_session *session, size_t length) {
    for (uint32_t i = 1; i < nb_session_settings(session)->sequences; i++)
        NB_TRY(nb_session_truncate(session, i, 0));
    return nb_session_truncate(session, 0, length);
}

static nb_status run_tree(scorer *work) {
    NB_TRY(nb_read_prompt(work->session, &work->prompt.ids, empty_batch(work)));
    NB_TRY(credit(work, 0, work->stem, work->logits));
    for (size_t done = 0; done < work->branch_count;) {
        uint32_t size = branches_that_fit(work, work->branches + done, work->branch_count - done);
        nb_status status = run_wave(work, work->branches + done, size);
        NB_TRY(keep_only(work->session, nb_id_count(&work->prompt.ids)));
        NB_TRY(status);
        done += size;
    }
    return NB_OK;
}

/* One allocation: the scores, then their tokens. */
static nb_status report(const scorer *work, nb_score **scores) {
    size_t token_count = 0;
    double log_mass = -INFINITY;
    for (size_t i = 0; i < work->count; i++) {
        token_count += work->paths[i].length;
        log_mass = log_add(log_mass, work->logprobs[i]);
    }
    *scores = malloc(NB_MAX(work->count, 1) * sizeof **scores + token_count * sizeof(int32_t));
    if (!*scores)
        return NB_FAIL_MEMORY();
    int32_t *tokens = (int32_t *)(*scores + work->count);
    for (size_t i = 0; i < work->count; i++) {
        const nb_path *path = &work->paths[i];
        memcpy(tokens, path->tokens, path->length * sizeof *tokens);
        (*scores)[path->choice] = (nb_score){exp(work->logprobs[i] - log_mass),
                                             work->exact ? work->logprobs[i] : NAN, tokens, path->length};
        tokens += path->length;
    }
    return NB_OK;
}

static nb_status score(scorer *work, const nb_prompt *prompt, const nb_choices *choices, nb_score **scores) {
    nb_arena *arena = &work->arena;
    work->paths = nb_arena_array(arena, work->count, sizeof *work->paths);
    work->shared = nb_arena_array(arena, work->count + 1, sizeof *work->shared);
    work->logprobs = nb_arena_array(arena, work->count, sizeof *work->logprobs);
    work->branches = nb_arena_array(arena, work->count, sizeof *work->branches);
    work->inputs = nb_arena_array(arena, work->count, sizeof *work->inputs);
    work->column = nb_arena_array(arena, nb_session_vocabulary(work->session), sizeof *work->column);
    if (!work->paths || !work->shared || !work->logprobs || !work->branches || !work->inputs || !work->column)
        return NB_ERROR_MEMORY;
    NB_TRY(nb_prompt_render(work->session, prompt, &work->prompt));
    NB_TRY(keep_only(work->session, SIZE_MAX));
    NB_TRY(nb_tokenize_choices(work->session, &work->prompt, choices, arena, work->paths));
    NB_TRY(plan(work));
    NB_TRY(run_tree(work));
    return report(work, scores);
}

nb_status nb_choose(nb_session *session, const nb_prompt *prompt, const nb_choices *choices,
                    nb_score **scores) {
    NB_REQUIRE(session && scores, "session or scores is NULL");
    *scores = NULL;
    nb_choices given;
    NB_TRY(nb_read_sized(&given, sizeof given, choices, "choices"));
    NB_REQUIRE(given.texts && given.count > 0, "there are no choices");
    if (given.count > MOST_CHOICES)
        return NB_FAIL(NB_ERROR_LIMIT, "there are %zu choices; the limit is %d", given.count, MOST_CHOICES);
    scorer work = {.session = session, .exact = given.exact, .count = given.count};
    nb_status status = score(&work, prompt, &given, scores);
    nb_prompt_text_free(&work.prompt);
    nb_buffer_free(&work.select);
    nb_arena_free(&work.arena);
    return status;
}
