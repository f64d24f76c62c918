/* The fields of OpenAI's API and of other servers that ask for something. Those that only describe a request,
 * or only tune a feature that is itself refused, are left out, and are ignored like any unknown field. */
#ifndef NIBBLE_SERVER_KNOWN_FIELDS_H
#define NIBBLE_SERVER_KNOWN_FIELDS_H

#include "server/exchange.h"

typedef struct known_field {
    const char *name; /* NULL ends a table */
    /* The JSON values, with commas between, that ask for nothing beyond what Nibble does anyway. So do null,
     * "", [] and, unless true is listed, false. May be NULL. */
    const char *neutral;
    unsigned routes; /* the route_kind of each route that reads it */
} known_field;

extern const known_field body_fields[];
/* In a message, a part of one, or a document. None of them is read. */
extern const known_field content_fields[];

#endif
