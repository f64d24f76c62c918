#include "cli.h"

#include "json/guard.h"

enum { MOST_DEPTH = 64, MOST_VALUES = 1 << 20 };

const char *json_excess(nb_text text) {
    nb_json_limits needs = nb_json_measure(text, MOST_VALUES);
    if (needs.depth > MOST_DEPTH)
        return "is nested more than 64 deep";
    return needs.values > MOST_VALUES ? "has more than 1048576 values" : NULL;
}
