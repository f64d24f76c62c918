#include "names/shards.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static bool matches(char character, char pattern) {
    return pattern == '#' ? character >= '0' && character <= '9' : character == pattern;
}

nb_shard_name nb_parse_shard_name(const char *name) {
    static const char pattern[] = "-#####-of-#####.gguf";
    if (strlen(name) < strlen(pattern))
        return (nb_shard_name){0};
    size_t prefix_length = strlen(name) - strlen(pattern);
    const char *ending = name + prefix_length;
    for (size_t i = 0; pattern[i]; i++)
        if (!matches(ending[i], pattern[i]))
            return (nb_shard_name){0};
    return (nb_shard_name){
        .prefix_length = (int)prefix_length,
        .number = (unsigned)strtoul(ending + strlen("-"), NULL, 10),
        .count = (unsigned)strtoul(ending + strlen("-#####-of-"), NULL, 10),
    };
}
