#include "worker.h"

#include "common/common.h"

#include <malloc.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

enum { MAX_EVENT_BYTES = 32 << 20 };

/* ---- A job's state. These need its lock. ---- */

static void fail_job(job *work, nb_status status, const char *message) {
    if (work->status == NB_OK) {
        work->status = status;
        snprintf(work->message, sizeof work->message, "%s", message);
    }
    work->abandoned = true;
}

static void begin_part(job *work) {
    work->unfinished++;
    work->places--;
}

static void end_part(job *work, nb_status status) {
    if (status != NB_OK)
        fail_job(work, status, nb_error_message());
    work->engine->counts[CANCELLED] += status == NB_ERROR_CANCELLED;
    work->engine->counts[IN_FLIGHT]--;
    if (--work->unfinished == 0)
        eventfd_write(work->bell, 1);
}

static size_t bytes_of_piece(const nb_piece *piece) {
    size_t bytes = piece->text.length + piece->reasoning.length + piece->stop.length;
    for (size_t i = 0; i < piece->call_count; i++) {
        const nb_tool_call *call = &piece->calls[i].call;
        bytes += sizeof piece->calls[i] + call->id.length + call->name.length + call->arguments.length;
    }
    return bytes;
}

static void move_text(nb_text *text, char **room) {
    if (text->length)
        memcpy(*room, text->data, text->length);
    text->data = *room;
    *room += text->length;
}

/* Copies all that the piece points to into `room`, which has bytes_of_piece. */
static void move_piece(nb_piece *piece, void *room) {
    nb_call_piece *calls = room;
    char *texts = (char *)(calls + piece->call_count);
    for (size_t i = 0; i < piece->call_count; i++) {
        calls[i] = piece->calls[i];
        move_text(&calls[i].call.id, &texts);
        move_text(&calls[i].call.name, &texts);
        move_text(&calls[i].call.arguments, &texts);
    }
    piece->calls = calls;
    move_text(&piece->text, &texts);
    move_text(&piece->reasoning, &texts);
    move_text(&piece->stop, &texts);
}

static void keep_event(job *work, size_t choice, const nb_event *heard) {
    nb_piece piece = heard->piece ? *heard->piece : (nb_piece){0};
    size_t top_bytes = heard->top_count * sizeof *heard->top;
    size_t bytes = sizeof(event) + top_bytes + bytes_of_piece(&piece);
    work->event_bytes += bytes;
    if (work->event_bytes > MAX_EVENT_BYTES) {
        fail_job(work, NB_ERROR_LIMIT,
                 "more than 32 MiB of tokens wait to be sent: ask for fewer, or stream");
        return;
    }
    event *kept = malloc(bytes);
    if (!kept) {
        fail_job(work, NB_ERROR_MEMORY, "out of memory");
        return;
    }
    *kept = (event){NULL, choice, !heard->piece, piece, heard->token, heard->cached_tokens, heard->top_count};
    memcpy(kept->top, heard->top, top_bytes);
    move_piece(&kept->piece, kept->top + kept->top_count);
    if (work->eager && !work->first)
        eventfd_write(work->bell, 1);
    *work->last = kept;
    work->last = &kept->next;
}

/* ---- On the worker's thread ---- */

static void count_tokens(worker *engine, const nb_event *heard) {
    engine->counts[GENERATED_TOKENS]++;
    if (heard->piece->generated_tokens == 1) {
        engine->counts[PROMPT_TOKENS] += heard->piece->prompt_tokens;
        engine->counts[CACHED_TOKENS] += heard->cached_tokens;
    }
}

static void hear(void *user, const nb_event *heard) {
    const listener *answer = user;
    job *work = answer->work;
    if (heard->piece)
        count_tokens(work->engine, heard);
    pthread_mutex_lock(&work->lock);
    if (heard->status == NB_OK)
        keep_event(work, answer->choice, heard);
    if (heard->status != NB_OK || (heard->piece && heard->piece->finish))
        end_part(work, heard->status);
    pthread_mutex_unlock(&work->lock);
}

static bool is_wanted(void *user) {
    return !((const listener *)user)->work->abandoned;
}

static bool step(worker *engine) {
    size_t running = nb_batcher_step(engine->batcher);
    engine->counts[RUNNING] = running;
    engine->counts[STEPS] += running > 0;
    return running > 0;
}

/* Needs the lock. After a second of quiet, the memory that requests have freed goes back to the system. */
static void await_work(worker *engine) {
    struct timespec later;
    clock_gettime(CLOCK_REALTIME, &later);
    later.tv_sec++;
    for (bool trimmed = false; !engine->woken;) {
        if (trimmed)
            pthread_cond_wait(&engine->changed, &engine->lock);
        else if ((trimmed = pthread_cond_timedwait(&engine->changed, &engine->lock, &later) != 0))
            malloc_trim(0);
    }
}

static void *run_worker(void *user) {
    worker *engine = user;
    for (bool busy = false, stopping = false; !stopping; busy = step(engine)) {
        pthread_mutex_lock(&engine->lock);
        if (!busy)
            await_work(engine);
        engine->woken = false;
        stopping = engine->stopping;
        pthread_mutex_unlock(&engine->lock);
    }
    return NULL;
}

/* ---- On other threads ---- */

static void wake(worker *engine, bool to_stop) {
    pthread_mutex_lock(&engine->lock);
    engine->stopping = to_stop;
    engine->woken = true;
    pthread_cond_signal(&engine->changed);
    pthread_mutex_unlock(&engine->lock);
}

/* Known beforehand, so that a refusal can name the field that asked for thinking. */
static bool can_think(const nb_tokenizer *tokenizer) {
    nb_message message = {.role = "user", .content = text_of("Hello")};
    nb_prompt prompt = {
        .size = sizeof prompt, .messages = &message, .message_count = 1, .thinking = NB_THINKING_ON};
    int32_t *ids = NULL;
    nb_status status = nb_tokenize_prompt(tokenizer, &prompt, &ids, &(size_t){0});
    nb_free(ids);
    return status == NB_OK;
}

bool start_worker(worker *engine) {
    mallopt(M_TRIM_THRESHOLD, 128 << 10); /* or it grows, and threads' heaps keep their peak size */
    pthread_mutex_init(&engine->lock, NULL);
    pthread_cond_init(&engine->changed, NULL);
    if (!check(nb_model_get_tokenizer(engine->model, &engine->tokenizer)))
        return false;
    engine->can_think = can_think(engine->tokenizer);
    /* OpenAI's defaults, but for the settings that the model publishes. */
    engine->sampling = (nb_generate_options){
        .size = sizeof engine->sampling, .temperature = 1, .top_p = 1, .repeat_penalty = 1};
    if (!check(nb_model_get_sampling(engine->model, &engine->sampling)))
        return false;
    int error = pthread_create(&engine->thread, NULL, run_worker, engine);
    return !error || fail("cannot start a thread: %s", strerror(error));
}

void stop_worker(worker *engine) {
    wake(engine, true);
    pthread_join(engine->thread, NULL);
}

/* All at once, or requests that come together would each find room. */
static bool take_places(worker *engine, size_t parts) {
    uint64_t capacity = (uint64_t)engine->settings.sequences + engine->queue,
             taken = engine->counts[IN_FLIGHT];
    while (taken < capacity &&
           !atomic_compare_exchange_weak(&engine->counts[IN_FLIGHT], &taken, taken + parts))
        continue;
    return taken < capacity;
}

const char *begin_job(job *work, worker *engine, int socket, const cache_scope *scope, size_t parts,
                      bool eager) {
    int bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (bell < 0)
        return "the server can open no more files";
    if (!take_places(engine, parts)) {
        close(bell);
        return "the queue is full";
    }
    *work = (job){.engine = engine,
                  .socket = socket,
                  .bell = bell,
                  .eager = eager,
                  .places = parts,
                  .scope = *scope,
                  .last = &work->first};
    pthread_mutex_init(&work->lock, NULL);
    return NULL;
}

nb_status add_answer(listener *answer, const nb_prompt *prompt, const nb_generate_options *options,
                     nb_request wishes) {
    job *work = answer->work;
    wishes.on_event = hear;
    wishes.is_wanted = is_wanted;
    wishes.user = answer;
    wishes.group = work;
    wishes.cache_scope = (nb_text){(const char *)&work->scope, sizeof work->scope};
    pthread_mutex_lock(&work->lock);
    begin_part(work);
    pthread_mutex_unlock(&work->lock);
    nb_status status = nb_batcher_add(work->engine->batcher, prompt, options, &wishes);
    if (status == NB_OK) {
        wake(work->engine, false);
    } else {
        pthread_mutex_lock(&work->lock);
        end_part(work, status);
        pthread_mutex_unlock(&work->lock);
    }
    return status;
}

static void wake_for_scoring(void *user) {
    wake(((job *)user)->engine, false);
}

/* The connection's thread is in the call, so the worker watches the socket for it. */
static bool is_scoring_wanted(void *user) {
    return !client_has_left(user);
}

void run_scoring(job *work, scoring_call *score, void *argument) {
    nb_loan loan = {.size = sizeof loan,
                    .cache_scope = {(const char *)&work->scope, sizeof work->scope},
                    .is_wanted = is_scoring_wanted,
                    .wake = wake_for_scoring,
                    .user = work};
    begin_part(work); /* no other thread changes the job, so it needs no lock */
    nb_session *session;
    nb_status status = nb_batcher_lend_session(work->engine->batcher, &loan, &session);
    if (status == NB_OK)
        status = score(session, argument);
    end_part(work, status);
    nb_batcher_return_session(session);
}

bool client_has_left(const job *work) {
    return poll(&(struct pollfd){work->socket, POLLRDHUP, 0}, 1, 0) > 0;
}

bool await_job(job *work, int milliseconds, event **events) {
    pthread_mutex_lock(&work->lock);
    for (bool is_late = false; !is_late && work->unfinished && !(work->eager && work->first);) {
        pthread_mutex_unlock(&work->lock);
        struct pollfd watched[] = {{work->bell, POLLIN, 0}, {work->socket, POLLRDHUP, 0}};
        is_late = poll(watched, work->abandoned ? 1 : 2, milliseconds) == 0;
        eventfd_read(work->bell, &(eventfd_t){0});
        pthread_mutex_lock(&work->lock);
        if (watched[1].revents)
            fail_job(work, NB_ERROR_CANCELLED, "the client has left");
    }
    bool over = !work->unfinished;
    *events = work->first;
    work->first = NULL;
    work->last = &work->first;
    work->event_bytes = 0;
    pthread_mutex_unlock(&work->lock);
    return over;
}

void free_events(event *events) {
    for (event *next; events; events = next) {
        next = events->next;
        free(events);
    }
}

void end_job(job *work) {
    work->abandoned = true;
    work->engine->counts[IN_FLIGHT] -= work->places;
    for (bool over = false; !over;) {
        event *events;
        over = await_job(work, -1, &events);
        free_events(events);
    }
    pthread_mutex_destroy(&work->lock);
    close(work->bell);
}
