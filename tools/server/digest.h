/* Secrets are compared by their SHA-256, so the time that takes says nothing about them. */
#ifndef NIBBLE_SERVER_DIGEST_H
#define NIBBLE_SERVER_DIGEST_H

#include "nibble/engine.h"

#include <gnutls/crypto.h>

typedef struct digest {
    unsigned char bytes[32];
} digest;

static inline bool take_digest(nb_text text, digest *result) {
    return gnutls_hash_fast(GNUTLS_DIG_SHA256, text.data, text.length, result->bytes) == 0;
}

#endif
