/* The lists that come from the hub: of a repository's files, of a checkpoint's shards and of its modules. */
#ifndef NB_HUB_JSON_H
#define NB_HUB_JSON_H

#include "hub/call.h"
#include "json/read.h"

enum { HUB_MAX_LIST_BYTES = 64 << 20 };

/* Text that is not JSON gives a NULL document, and is no failure. `what` names it in a message. */
nb_status hub_parse_json(nb_text text, const char *what, yyjson_doc **document);
/* The same for a file, which may be missing. */
nb_status hub_read_json(const char *path, const char *what, yyjson_doc **document);
nb_status hub_refuse_long_list(const char *what);

#endif
