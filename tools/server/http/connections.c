#include "connections.h"

#include "common/common.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <sys/socket.h>

enum { OTHER_DESCRIPTORS = 128 }; /* a GPU's driver takes dozens */

bool allow_descriptors(uint32_t max_count) {
    rlim_t needed =
        2 * (rlim_t)max_count + SPARE_CONNECTIONS + OTHER_DESCRIPTORS; /* a socket and a job's bell */
    struct rlimit files = {0};
    if (getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur >= needed)
        return true;
    files.rlim_cur = needed;
    return setrlimit(RLIMIT_NOFILE, &files) == 0 ||
           fail("%u connections need %llu open files, but the limit is %llu; lower --connections or raise "
                "'ulimit -Hn'",
                max_count, (unsigned long long)needed, (unsigned long long)files.rlim_max);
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

/* It may be idle for nearly the limit first, and then has as long again. */
void expect_request(const connections *all, client *sender) {
    sender->deadline = seconds() + 2.0 * all->idle_seconds;
}

void close_late_clients(connections *all) {
    double now = seconds();
    pthread_mutex_lock(&all->lock);
    for (client *at = LIST_FIRST(&all->open); at; at = LIST_NEXT(at, link))
        if (at->deadline < now)
            shutdown(at->socket, SHUT_RDWR); /* its thread wakes, and closes it */
    pthread_mutex_unlock(&all->lock);
}
