#include "http/http.h"
#include "model_name.h"

#include <errno.h>
#include <netdb.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_CONNECTIONS = 1 << 16,
    MAX_PING_SECONDS = 86400,
    UNCOUNTED_BYTES = 512 << 10,
    NANOSECONDS = 1000000000,
    /* timeout(1) signals its child and then the whole group, which is one request to stop. */
    ECHO_NANOSECONDS = 100000000,
};

static const char *address = "127.0.0.1";
static uint32_t port = 8080, sequences, cache_tokens;
static server host = {
    .engine = {.queue = 1024}, .clients = {.max_count = 256, .idle_seconds = 60}, .ping_seconds = 10};
static float request_memory_gb = 0.25F;
static const char *alias;
static text_list keys, key_files;
static bool no_api_key;
static char made_key[MADE_KEY_BYTES]; /* empty unless the server made one */
static sem_t stop_asked;

static const option options[] = {
    {"--host ADDRESS", OPTION_TEXT, &address, "where to listen (default 127.0.0.1: this machine only)"},
    {"--port N", OPTION_COUNT, &port, "default 8080; 0 takes a free one"},
    {"--api-key KEY", OPTION_TEXTS, &keys, "a key that clients may send (default: NIBBLE_API_KEY)"},
    {"--api-key-file FILE", OPTION_TEXTS, &key_files, "more keys, one a line"},
    {"--no-api-key", OPTION_SWITCH, &no_api_key,
     "let anyone in; otherwise a key is made if --host needs one"},
    {"--allow-host NAME", OPTION_TEXTS, &host.rules.hosts,
     "with no key, answer to this name too, as for a proxy"},
    {"-a, --alias NAME", OPTION_TEXT, &alias,
     "the model's name in replies (default: MODEL, less its folders)"},
    POOLING_OPTION,
    {"-np, --parallel N", OPTION_COUNT, &sequences,
     "answers that run together (default 32; fewer if states are large)"},
    {"--cache-tokens N", OPTION_COUNT, &cache_tokens,
     "KV cache for all of them (default: up to four contexts)"},
    {"--queue N", OPTION_COUNT, &host.engine.queue, "answers that may wait beyond those (default 1024)"},
    {"--request-memory GB", OPTION_REAL, &request_memory_gb,
     "for the bodies and replies in flight (default 0.25)"},
    {"--connections N", OPTION_COUNT, &host.clients.max_count, "most open connections (default 256)"},
    {"-to, --timeout N", OPTION_COUNT, &host.clients.idle_seconds,
     "seconds that a client may be idle (default 60)"},
    {"--sse-ping-interval N", OPTION_COUNT, &host.ping_seconds,
     "seconds before a silent stream gets a comment (default 10)"},
    {"--cors ORIGIN", OPTION_TEXT, &host.rules.cors_origin,
     "let web pages from ORIGIN, or from *, use the server"},
    {0},
};

/* Returns the socket, or -1. */
static int bind_address(void) {
    char service[16];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo *found;
    int error = getaddrinfo(address, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error) {
        fail("cannot listen on %s: %s", address, gai_strerror(error));
        return -1;
    }
    int bound = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (bound < 0 || setsockopt(bound, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        bind(bound, found->ai_addr, found->ai_addrlen) != 0) {
        fail("cannot listen on %s, port %u: %s", address, port, strerror(errno));
        if (bound >= 0)
            close(bound);
        bound = -1;
    }
    freeaddrinfo(found);
    return bound;
}

/* Other machines can reach any address but loopback, so there the server needs a key. */
static bool guard_address(int bound) {
    struct sockaddr_storage own = {0};
    if (getsockname(bound, (struct sockaddr *)&own, &(socklen_t){sizeof own}) != 0)
        return fail("cannot tell the server's address");
    host.rules.on_loopback = is_loopback(&own);
    host.rules.own_host = address;
    bool needs_key = !host.rules.on_loopback && !host.rules.key_count && !no_api_key;
    return !needs_key || make_key(&host.rules, made_key);
}

static bool print_announcement(const char *url) {
    yyjson_mut_doc *json = new_json();
    yyjson_mut_obj_add_str(json, json->root, "url", url);
    if (*made_key)
        yyjson_mut_obj_add_str(json, json->root, "api_key", made_key);
    return print_json(json);
}

static bool announce(int bound) {
    struct sockaddr_storage own = {0};
    socklen_t size = sizeof own;
    char name[NI_MAXHOST], service[NI_MAXSERV];
    if (getsockname(bound, (struct sockaddr *)&own, &size) != 0 ||
        getnameinfo((struct sockaddr *)&own, size, name, sizeof name, service, sizeof service,
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0)
        return fail("cannot tell the server's address");
    char *url = format_text(own.ss_family == AF_INET6 ? "http://[%s]:%s" : "http://%s:%s", name, service);
    fprintf(stderr, "Serving %s at %s%s\n", host.model_name, url,
            host.rules.key_count ? "" : ", with no API key");
    if (*made_key)
        fprintf(stderr, "Other machines can reach it, so clients must send this API key: %s\n", made_key);
    bool told = !common.json || print_announcement(url);
    free(url);
    return told;
}

static void ask_to_stop(int number) {
    (void)number;
    sem_post(&stop_asked);
}

static void handle_stop_signals(void (*handler)(int)) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

static bool stop_is_asked_within(double wait) {
    struct timespec later;
    clock_gettime(CLOCK_REALTIME, &later);
    int64_t nanoseconds = later.tv_nsec + (int64_t)(wait * NANOSECONDS);
    later = (struct timespec){later.tv_sec + nanoseconds / NANOSECONDS, nanoseconds % NANOSECONDS};
    return sem_timedwait(&stop_asked, &later) == 0;
}

static bool serve_until_signal(int bound) {
    sem_init(&stop_asked, 0, 0);
    handle_stop_signals(ask_to_stop);
    if (listen(bound, SOMAXCONN) != 0)
        return fail("cannot listen on %s, port %u: %s", address, port, strerror(errno));
    host.budget.max_bytes = (size_t)(request_memory_gb * 1e9);
    /* An answer has room for a context's tokens, and with a penalty counts each of the vocabulary's. */
    size_t tokens = (size_t)host.engine.settings.context + nb_model_get_info(host.engine.model)->vocabulary;
    host.budget.uncounted_bytes = UNCOUNTED_BYTES + tokens * sizeof(int32_t);
    if (!start_http(&host, bound))
        return false;
    bool announced = announce(bound);
    while (announced && !stop_is_asked_within(close_late_clients(&host.clients)))
        continue;
    for (struct timespec left = {0, ECHO_NANOSECONDS}; nanosleep(&left, &left) != 0;)
        continue;
    handle_stop_signals(SIG_DFL); /* a second signal does not wait */
    stop_http(&host);
    return announced;
}

static bool serve_model(const nb_model *model, int bound) {
    worker *engine = &host.engine;
    engine->model = model;
    engine->settings = nb_model_get_plan(model)->session;
    bool started =
        check(nb_batcher_create(model, &engine->settings, &engine->batcher)) && start_worker(engine);
    bool served = started && serve_until_signal(bound);
    if (started)
        stop_worker(&host.engine);
    nb_batcher_free(host.engine.batcher);
    return served;
}

static outcome read_keys(void) {
    outcome result = DONE;
    for (size_t i = 0; result == DONE && i < keys.count; i++) {
        char *key = (char *)keys.items[i];
        result = add_key(&host.rules, text_of(key));
        memset(key, '*', strlen(key)); /* it lies in the command line, which ps shows to every user */
    }
    for (size_t i = 0; result == DONE && i < key_files.count; i++)
        result = add_key_file(&host.rules, key_files.items[i]);
    if (result != DONE)
        return result;
    if (no_api_key && host.rules.key_count)
        return wrong_usage("--no-api-key cannot go with --api-key or --api-key-file");
    const char *inherited = getenv("NIBBLE_API_KEY");
    bool takes_inherited = inherited && !no_api_key && !keys.count;
    if (takes_inherited && !*inherited &&
        key_files.count) /* as a container leaves a variable that is unset */
        return DONE;
    return takes_inherited ? add_key(&host.rules, text_of(inherited)) : DONE;
}

static outcome check_options(void) {
    if (!is_utf8(host.model_name))
        return wrong_usage("the model's name is not UTF-8; give another with --alias");
    if (port > UINT16_MAX || host.clients.max_count > MAX_CONNECTIONS)
        return wrong_usage("--port may be %d at most, and --connections %d", UINT16_MAX, MAX_CONNECTIONS);
    if ((was_given(&sequences) && !sequences) || !host.clients.max_count || !host.clients.idle_seconds)
        return wrong_usage("-np, --connections and --timeout must be above 0");
    if (!host.ping_seconds || host.ping_seconds > MAX_PING_SECONDS)
        return wrong_usage("--sse-ping-interval is from 1 to %d seconds", MAX_PING_SECONDS);
    if (request_memory_gb < 0.001F || request_memory_gb > 1000)
        return wrong_usage("--request-memory is in GB, from 0.001 to 1000");
    return check_hosts_and_origin(&host.rules);
}

static bool bind_and_serve(const char *name) {
    if (!allow_descriptors(host.clients.max_count))
        return false;
    spare_address_space();
    int bound = bind_address(); /* first, so that a port in use does not cost a load */
    nb_session_options settings = session_options();
    settings.sequences = sequences;
    settings.cache_tokens = cache_tokens;
    nb_model *model = NULL;
    bool served = bound >= 0 && guard_address(bound) &&
                  open_model(name, model_options(&settings, NB_USE_BATCHER), &model) &&
                  serve_model(model, bound);
    nb_model_close(model);
    return served;
}

static outcome serve(char **arguments, size_t count) {
    (void)count;
    outcome result = read_keys();
    char *own_name = public_model_name(arguments[0]);
    host.model_name = alias ? alias : own_name;
    if (result == DONE)
        result = check_options();
    if (result == DONE && !bind_and_serve(arguments[0]))
        result = FAILED;
    free(own_name);
    free(host.rules.keys);
    return result;
}

const command serve_command = {
    .name = "serve",
    .arguments = "MODEL",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "Serve a model over HTTP, to OpenAI's and Anthropic's clients",
    .example = "nibble serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8080",
    .options = options,
    .runs_model = true,
    .run = serve,
};
