#include "cli.h"

enum { MOST_DEPTH = 64, MOST_VALUES = 1 << 20 };

const char *json_excess(nb_text text) {
    size_t depth = 0, values = 0;
    for (size_t at = 0; at < text.length; at++) {
        char c = text.data[at];
        if (c == '"')
            while (++at < text.length && text.data[at] != '"')
                at += text.data[at] == '\\';
        bool opens = c == '[' || c == '{';
        depth += opens;
        depth -= depth && (c == ']' || c == '}');
        values += opens || c == ',';
        if (depth > MOST_DEPTH)
            return "is nested more than 64 deep";
        if (values > MOST_VALUES)
            return "has more than 1048576 values";
    }
    return NULL;
}
