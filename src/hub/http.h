/* Requests to the hub, with its token, and with retries. */
#ifndef NB_HUB_HTTP_H
#define NB_HUB_HTTP_H

#include "base/buffer.h"
#include "hub/call.h"

#include <curl/curl.h>

/* What the requests of one call share. */
typedef struct hub_link {
    hub_call *call;
    CURL *curl;
    const char *token;  /* empty if none is sent */
    bool token_refused; /* and so no longer sent */
    bool has_answered;
    bool in_a_hurry; /* there is a cached copy to fall back on, so a request is brief and is not repeated */
} hub_link;

nb_status hub_open_link(hub_call *call, hub_link *link);
void hub_close_link(hub_link *link);

/* A large file's reply redirects to storage, and gives the file's own hash and size as "linked" ones. */
typedef enum hub_header {
    HUB_COMMIT,
    HUB_LINKED_TAG,
    HUB_LINKED_SIZE,
    HUB_ERROR_CODE,
    HUB_ERROR_MESSAGE,
    HUB_RATE_LIMIT,
    HUB_RETRY_AFTER,
    HUB_TAG,
    HUB_LENGTH,
    HUB_HEADER_COUNT
} hub_header;

/* How the last attempt went. */
typedef struct hub_reply {
    CURLcode result;
    long status;       /* HTTP's; 0 if there was no answer */
    double asked_wait; /* the seconds after which the server says to try again; negative if it does not */
    bool is_too_long;  /* the body passed the request's limit */
    char headers[HUB_HEADER_COUNT][256];
    char reason[CURL_ERROR_SIZE];
} hub_reply;

typedef enum hub_want {
    HUB_HEADERS,  /* and no body */
    HUB_DOCUMENT, /* into `memory`, from its start at each attempt */
    HUB_START,    /* of a file, into `memory`: from `bytes` up to `limit` */
    HUB_REST,     /* of a file, appended to `descriptor`: from `bytes` on */
} hub_want;

typedef struct hub_request {
    const char *url;
    hub_want want;
    nb_buffer *memory;
    int descriptor;
    const char *path; /* of `descriptor` */
    uint64_t bytes;   /* of the body, so far */
    uint64_t limit;
    uint64_t done_before; /* for progress: the bytes of earlier files, and of all */
    uint64_t total;
    hub_reply reply;
} hub_request;

/* Fails only for a cause on this side, such as a full disk. How the hub answered is in the reply. */
nb_status hub_send(hub_link *link, hub_request *request);

#endif
