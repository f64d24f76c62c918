/* The open connections: how many there are, and when each must have sent its request. */
#ifndef NIBBLE_SERVER_CONNECTIONS_H
#define NIBBLE_SERVER_CONNECTIONS_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

enum { SPARE_CONNECTIONS = 128 }; /* past the limit, these are told so; any more are closed at once */

typedef struct client {
    int socket;
    _Atomic double deadline; /* by seconds(); infinite while its request is served */
    bool crowded;            /* it came past the limit, and is not counted */
    LIST_ENTRY(client) link;
} client;

typedef struct connections {
    uint32_t max_count;
    uint32_t idle_seconds;

    pthread_mutex_t lock; /* for the fields below */
    uint32_t count;
    LIST_HEAD(, client) open;
} connections;

/* Raises the process's limit on open files to what `max_count` connections need. Reports its own failure. */
bool allow_descriptors(uint32_t max_count);

/* NULL if there is no memory. Remove a client before its socket is closed. */
client *add_client(connections *all, int socket);
void remove_client(connections *all, client *gone);
/* Starts the time in which the client must send a whole request. */
void expect_request(const connections *all, client *sender);
/* Call it about once a second. The idle limit alone would let a trickle of bytes hold a connection for ever.
 */
void close_late_clients(connections *all);

#endif
