/* quantize MODEL OUT TYPE, with which seeds.py makes GGUF files. */
#include "nibble/engine.h"

#include <stdio.h>

int main(int count, char **words) {
    nb_quantize_options options = {
        .size = sizeof options, .type = words[count - 1], .threads = 1, .force = true};
    if (count == 4 && nb_quantize(words[1], words[2], &options, NULL) == NB_OK)
        return 0;
    fprintf(stderr, "%s\n", nb_error_message());
    return 1;
}
