#include "hub/header.h"

#include "base/numbers.h"

/* The position may pass the end, where all reads give 0. */
typedef struct cursor {
    nb_text text;
    uint64_t position;
} cursor;

static bool has_more(const cursor *in) {
    return in->position <= in->text.length;
}

static void skip(cursor *in, uint64_t count, uint64_t item_bytes) {
    in->position = nb_size_add(in->position, nb_size_mul(count, item_bytes));
}

static uint64_t take_integer(cursor *in, size_t bytes) {
    uint64_t value = 0;
    skip(in, 1, bytes);
    if (has_more(in))
        memcpy(&value, in->text.data + in->position - bytes, bytes);
    return value;
}

static void skip_string(cursor *in) {
    skip(in, take_integer(in, 8), 1);
}

static void skip_gguf_value(cursor *in) {
    enum { STRING = 8, ARRAY = 9 };
    static const uint8_t number_bytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    uint64_t type = take_integer(in, 4), count = 1;
    if (type == ARRAY) {
        type = take_integer(in, 4);
        count = take_integer(in, 8);
    }
    if (type == STRING)
        for (uint64_t i = 0; i < count && has_more(in); i++)
            skip_string(in);
    else if (type < NB_COUNT(number_bytes) && type != ARRAY)
        skip(in, count, number_bytes[type]);
    else
        in->position = UINT64_MAX;
}

static void skip_gguf_header(cursor *in) {
    skip(in, 2, 4); /* the magic and the version */
    uint64_t tensors = take_integer(in, 8);
    uint64_t keys = take_integer(in, 8);
    for (uint64_t i = 0; i < keys && has_more(in); i++) {
        skip_string(in);
        skip_gguf_value(in);
    }
    for (uint64_t i = 0; i < tensors && has_more(in); i++) {
        skip_string(in);
        skip(in, take_integer(in, 4), 8); /* the dimensions */
        skip(in, 1, 4 + 8);               /* the type and the offset */
    }
}

uint64_t hub_header_bytes(nb_text start) {
    enum { ENOUGH_TO_TELL = 9 };
    cursor in = {.text = start};
    if (start.length < ENOUGH_TO_TELL)
        return ENOUGH_TO_TELL;
    if (memcmp(start.data, "GGUF", 4) == 0)
        skip_gguf_header(&in);
    else if (start.data[8] == '{') /* safetensors: a length, and that much JSON */
        skip_string(&in);
    else
        return UINT64_MAX;
    return in.position;
}
