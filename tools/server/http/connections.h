/* The open connections: how many there are, and when each must have sent its request. */
#ifndef NIBBLE_SERVER_CONNECTIONS_H
#define NIBBLE_SERVER_CONNECTIONS_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

enum { SPARE_CONNECTIONS = 128 }; /* past the limit, these are told so; any more are closed at once */
enum { MAX_LINGERERS = 1024 };

typedef struct client {
    int socket;
    _Atomic double deadline; /* by seconds(); infinite while its request is served */
    bool crowded;            /* it came past the limit, and is not counted */
    bool has_asked;
    LIST_ENTRY(client) link;
} client;

/* The socket of a client that was turned away. Closing it while the request still comes would reset it, and
 * the client might never see the reply. */
typedef struct lingerer {
    int socket;
    double deadline;
} lingerer;

typedef struct connections {
    uint32_t max_count;
    uint32_t idle_seconds;

    pthread_mutex_t lock; /* for the fields below */
    uint32_t count;
    LIST_HEAD(, client) open;
    lingerer lingering[MAX_LINGERERS];
    size_t lingerer_count;
} connections;

/* Raises the process's limit on open files to what `max_count` connections need. Reports its own failure. */
bool allow_descriptors(uint32_t max_count);
/* Call it before any thread starts. */
void spare_address_space(void);

/* NULL if there is no memory. Remove a client before its socket is closed. */
client *add_client(connections *all, int socket);
void remove_client(connections *all, client *gone);
/* Sends a 503, which takes no thread and no memory. The caller still closes the socket. */
void turn_away(connections *all, int socket);
/* Starts the time in which the client must send a whole request. */
void expect_request(const connections *all, client *sender);
/* Returns the seconds after which it should be called again. The idle limit alone would let a trickle of
 * bytes hold a connection for ever. */
double close_late_clients(connections *all);

#endif
