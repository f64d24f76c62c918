/* Cuts a task's prompt at each {column}. */
#include "base/error.h"
#include "base/numbers.h"
#include "nibble/engine.h"

#include <stdlib.h>
#include <string.h>

/* Parts and names come in turn. While `bytes` is NULL, they are only counted. */
typedef struct splitter {
    nb_text *parts, *names;
    char *bytes;
    size_t pieces;     /* that have ended */
    size_t start, end; /* in `bytes`, of the piece under way */
} splitter;

static void add_byte(splitter *to, char byte) {
    if (to->bytes)
        to->bytes[to->end] = byte;
    to->end++;
}

static void end_piece(splitter *to) {
    nb_text *list = to->pieces % 2 ? to->names : to->parts;
    if (to->bytes)
        list[to->pieces / 2] = (nb_text){to->bytes + to->start, to->end - to->start};
    add_byte(to, '\0');
    to->start = to->end;
    to->pieces++;
}

static nb_status split(nb_text prompt, splitter *to) {
    for (size_t at = 0; at < prompt.length; at++) {
        char byte = prompt.data[at];
        bool doubled = (byte == '{' || byte == '}') && at + 1 < prompt.length && prompt.data[at + 1] == byte;
        if (byte != '{' || doubled) {
            add_byte(to, byte);
            at += doubled;
            continue;
        }
        const char *name = prompt.data + at + 1;
        const char *closing = memchr(name, '}', prompt.length - at - 1);
        NB_REQUIRE(closing && closing > name, "a { in the prompt starts no {column}; write {{ for a brace");
        end_piece(to);
        while (prompt.data[++at] != '}')
            add_byte(to, prompt.data[at]);
        end_piece(to);
    }
    end_piece(to);
    return NB_OK;
}

nb_status nb_split_placeholders(nb_text prompt, nb_placeholders **found) {
    NB_REQUIRE(found && (prompt.data || !prompt.length), "prompt or found is NULL");
    *found = NULL;
    splitter sizes = {0};
    NB_TRY(split(prompt, &sizes));
    size_t count = sizes.pieces / 2;
    NB_REQUIRE(count, "the prompt names no {column}, so every row would get one answer");
    size_t list_bytes = nb_size_mul(sizes.pieces, sizeof(nb_text));
    nb_placeholders *result = malloc(nb_size_add(list_bytes, sizeof *result + sizes.end));
    if (!result)
        return NB_FAIL_MEMORY();
    nb_text *texts = (nb_text *)(result + 1);
    splitter copy = {.names = texts, .parts = texts + count, .bytes = (char *)(texts + sizes.pieces)};
    *result = (nb_placeholders){count, copy.names, copy.parts};
    *found = result;
    return split(prompt, &copy);
}
