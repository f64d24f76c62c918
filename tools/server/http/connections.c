#include "connections.h"

#include "common/common.h"

#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

enum { OTHER_DESCRIPTORS = 128 }; /* a GPU's driver takes dozens */
enum { LINGERER_DESCRIPTORS = 128, LINGER_SECONDS = 10, MAX_DRAINED_BYTES = 16 << 20 };

bool allow_descriptors(uint32_t max_count) {
    rlim_t own = 2 * (rlim_t)max_count; /* a socket and a job's bell */
    rlim_t needed = own + SPARE_CONNECTIONS + LINGERER_DESCRIPTORS + OTHER_DESCRIPTORS;
    struct rlimit files = {0};
    if (getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur >= needed)
        return true;
    files.rlim_cur = needed;
    return setrlimit(RLIMIT_NOFILE, &files) == 0 ||
           fail("%u connections need %llu open files, but the limit is %llu; lower --connections or raise "
                "'ulimit -Hn'",
                max_count, (unsigned long long)needed, (unsigned long long)files.rlim_max);
}

/* glibc sets 64 MiB of addresses aside for each thread's heap, so a few connections would use up `ulimit -v`.
 */
void spare_address_space(void) {
    struct rlimit addresses;
    if (getrlimit(RLIMIT_AS, &addresses) == 0 && addresses.rlim_cur != RLIM_INFINITY)
        mallopt(M_ARENA_MAX, 1);
}

client *add_client(connections *all, int socket) {
    client *added = calloc(1, sizeof *added);
    if (!added)
        return NULL;
    added->socket = socket;
    expect_request(all, added);
    pthread_mutex_lock(&all->lock);
    added->crowded = all->count == all->max_count;
    all->count += !added->crowded;
    LIST_INSERT_HEAD(&all->open, added, link);
    pthread_mutex_unlock(&all->lock);
    return added;
}

void remove_client(connections *all, client *gone) {
    pthread_mutex_lock(&all->lock);
    all->count -= !gone->crowded;
    LIST_REMOVE(gone, link);
    pthread_mutex_unlock(&all->lock);
    free(gone);
}

/* Throws away what has come, and returns whether more may. */
static bool drain(int socket) {
    ssize_t count = recv(socket, NULL, MAX_DRAINED_BYTES, MSG_TRUNC | MSG_DONTWAIT);
    return count > 0 || (count < 0 && errno == EAGAIN);
}

/* Needs the lock. */
static void close_lingerers(connections *all, double now) {
    size_t kept = 0;
    for (size_t i = 0; i < all->lingerer_count; i++) {
        lingerer each = all->lingering[i];
        if (drain(each.socket) && now < each.deadline)
            all->lingering[kept++] = each;
        else
            close(each.socket);
    }
    all->lingerer_count = kept;
}

/* Needs the lock. Lingerers may have the descriptors that were set aside for clients, and are not in use. */
static bool has_room_to_linger(const connections *all) {
    size_t descriptors = 2 * (size_t)(all->max_count - all->count) + LINGERER_DESCRIPTORS;
    return all->lingerer_count < descriptors && all->lingerer_count < MAX_LINGERERS;
}

void turn_away(connections *all, int socket) {
    /* The error has the fields of both OpenAI's and Anthropic's. */
    static const char error[] =
        "{\"type\":\"error\",\"error\":{\"message\":\"the server has no memory or thread "
        "for another connection; try again\",\"type\":\"server_error\",\"param\":null,"
        "\"code\":null}}";
    char reply[2 * sizeof error];
    int length = snprintf(reply, sizeof reply,
                          "HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nRetry-After: 1\r\n"
                          "Content-Type: application/json\r\nContent-Length: %zu\r\n\r\n%s",
                          strlen(error), error);
    if (send(socket, reply, (size_t)length, MSG_NOSIGNAL | MSG_DONTWAIT) != length)
        return;
    shutdown(socket, SHUT_WR);
    pthread_mutex_lock(&all->lock);
    if (!has_room_to_linger(all))
        close_lingerers(all, seconds());
    int kept = has_room_to_linger(all) ? fcntl(socket, F_DUPFD_CLOEXEC, 0) : -1;
    if (kept >= 0)
        all->lingering[all->lingerer_count++] = (lingerer){kept, seconds() + LINGER_SECONDS};
    pthread_mutex_unlock(&all->lock);
}

/* It may be idle for nearly the limit first, and then has as long again. */
void expect_request(const connections *all, client *sender) {
    sender->deadline = seconds() + 2.0 * all->idle_seconds;
}

double close_late_clients(connections *all) {
    double now = seconds();
    pthread_mutex_lock(&all->lock);
    for (client *at = LIST_FIRST(&all->open); at; at = LIST_NEXT(at, link))
        if (at->deadline < now)
            shutdown(at->socket, SHUT_RDWR); /* its thread wakes, and closes it */
    close_lingerers(all, now);
    bool has_lingerers = all->lingerer_count > 0;
    pthread_mutex_unlock(&all->lock);
    return has_lingerers ? 0.01 : 1;
}
