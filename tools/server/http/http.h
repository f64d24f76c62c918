/* HTTP, on libmicrohttpd: who may ask, how much, and of which route. */
#ifndef NIBBLE_SERVER_HTTP_H
#define NIBBLE_SERVER_HTTP_H

#include "access.h"
#include "connections.h"
#include "server/exchange.h"

typedef struct server {
    worker engine;
    const char *model_name;
    access_rules rules;
    connections clients;
    memory_budget budget;
    uint32_t ping_seconds; /* that a stream may be silent */

    struct MHD_Daemon *daemon;
    atomic_uint replying; /* requests that were read whole and are not done */
    atomic_bool draining;
} server;

/* Takes over a listening socket. Reports its own failure. */
bool start_http(server *host, int socket);
/* Refuses new requests, and returns when the others are done. */
void stop_http(server *host);

#endif
