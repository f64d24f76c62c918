/* Who may use the server: API keys, the names that it answers to, and web pages. */
#ifndef NIBBLE_SERVER_ACCESS_H
#define NIBBLE_SERVER_ACCESS_H

#include "common/common.h"
#include "server/digest.h"

#include <sys/socket.h>

enum { MADE_KEY_BYTES = 48 + 1 };

typedef struct access_rules {
    digest *keys; /* from malloc. With none, no key is asked for */
    size_t key_count;
    bool on_loopback;
    text_list hosts;         /* names for the Host header, beside those of loopback */
    const char *own_host;    /* the name that the server listens on, or NULL */
    const char *cors_origin; /* or NULL */
} access_rules;

/* ---- At the start. These report their own failures. ---- */

outcome add_key(access_rules *rules, nb_text key);
/* One key a line, but for blank lines and those that start with '#'. */
outcome add_key_file(access_rules *rules, const char *path);
/* Adds a random key, and writes it to `key`. */
bool make_key(access_rules *rules, char key[MADE_KEY_BYTES]);
outcome check_hosts_and_origin(const access_rules *rules);
bool is_loopback(const struct sockaddr_storage *address);

/* ---- For each request. A header that is absent is "". ---- */

/* What follows "Bearer" in an Authorization header, or "". */
const char *bearer_token(const char *authorization);
bool allows_key(const access_rules *rules, const digest *key);
bool allows_host(const access_rules *rules, const char *host);
bool allows_origin(const access_rules *rules, const char *origin);

#endif
