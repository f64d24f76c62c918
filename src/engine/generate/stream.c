#include "engine/generate/stream.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/unicode.h"

static const char replacement[] = "\xef\xbf\xbd";
enum { REPLACEMENT_BYTES = sizeof replacement - 1 };

static nb_status copy_stop(const char *stop, nb_arena *arena, nb_text *copy) {
    NB_REQUIRE(stop && *stop, "a stop string is empty");
    size_t length = strlen(stop);
    if (length > NB_LONGEST_STOP)
        return NB_FAIL(NB_ERROR_LIMIT, "a stop string has %zu bytes; the limit is %d", length,
                       NB_LONGEST_STOP);
    NB_REQUIRE(nb_utf8_check((nb_text){stop, length}) == NB_OK, "a stop string is not valid UTF-8");
    *copy = (nb_text){nb_arena_string(arena, stop, length), length};
    return copy->data ? NB_OK : NB_ERROR_MEMORY;
}

nb_status nb_stream_init(nb_stream *stream, const char *const *stops, size_t stop_count, size_t longest_push,
                         nb_arena *arena) {
    NB_REQUIRE(stops || !stop_count, "stop is NULL");
    if (stop_count > NB_MAX_STOPS)
        return NB_FAIL(NB_ERROR_LIMIT, "there are %zu stop strings; the limit is %d", stop_count,
                       NB_MAX_STOPS);
    size_t capacity = NB_LONGEST_STOP + (longest_push + sizeof stream->character) * REPLACEMENT_BYTES;
    *stream = (nb_stream){.stops = nb_arena_array(arena, stop_count + 1, sizeof(nb_text)),
                          .stop_count = stop_count,
                          .text = nb_arena_array(arena, capacity, 1)};
    if (!stream->stops || !stream->text)
        return NB_ERROR_MEMORY;
    for (size_t i = 0; i < stop_count; i++)
        NB_TRY(copy_stop(stops[i], arena, &stream->stops[i]));
    return NB_OK;
}

static bool ends_with(const nb_stream *stream, const char *text, size_t length) {
    return length <= stream->length && memcmp(stream->text + stream->length - length, text, length) == 0;
}

static void add_character(nb_stream *stream, const void *bytes, size_t length) {
    stream->character_length = 0;
    if (stream->met.data)
        return;
    memcpy(stream->text + stream->length, bytes, length);
    stream->length += length;
    for (size_t i = 0; i < stream->stop_count; i++) {
        nb_text stop = stream->stops[i];
        if (stop.length > stream->met.length && ends_with(stream, stop.data, stop.length))
            stream->met = stop;
    }
    stream->length -= stream->met.length;
    stream->total = stream->total + length - stream->met.length;
}

/* The length of the character that would begin with the unfinished bytes and then `byte`; 0 if there
 * is none. Only a second byte has a range of its own, which always holds 0x80 or 0xbf. */
static size_t length_with(const nb_stream *stream, uint8_t byte) {
    uint8_t low[4] = {0, 0x80, 0x80, 0x80}, high[4] = {0, 0xbf, 0xbf, 0xbf};
    for (size_t i = 0; i < sizeof low && i <= stream->character_length; i++)
        low[i] = high[i] = i < stream->character_length ? stream->character[i] : byte;
    uint32_t code;
    size_t length = nb_utf8_read((nb_text){(const char *)low, sizeof low}, 0, &code);
    return length ? length : nb_utf8_read((nb_text){(const char *)high, sizeof high}, 0, &code);
}

static void add_byte(nb_stream *stream, uint8_t byte) {
    if (stream->character_length && length_with(stream, byte) == 0)
        add_character(stream, replacement, REPLACEMENT_BYTES);
    size_t length = length_with(stream, byte);
    stream->character[stream->character_length++] = byte;
    if (length == 0)
        add_character(stream, replacement, REPLACEMENT_BYTES);
    else if (length == stream->character_length)
        add_character(stream, stream->character, stream->character_length);
}

static size_t undecided_bytes(const nb_stream *stream) {
    size_t held = 0;
    for (size_t i = 0; i < stream->stop_count; i++)
        for (size_t length = NB_MIN(stream->stops[i].length - 1, stream->length); length > held; length--)
            if (ends_with(stream, stream->stops[i].data, length)) {
                held = length;
                break;
            }
    return held;
}

nb_text nb_stream_push(nb_stream *stream, nb_text bytes, bool last) {
    stream->length -= stream->released;
    memmove(stream->text, stream->text + stream->released, stream->length);
    for (size_t i = 0; i < bytes.length; i++)
        add_byte(stream, (uint8_t)bytes.data[i]);
    if (last && stream->character_length)
        add_character(stream, replacement, REPLACEMENT_BYTES);
    stream->released = stream->length - (last || stream->met.data ? 0 : undecided_bytes(stream));
    return (nb_text){stream->text, stream->released};
}

size_t nb_stream_offset(const nb_stream *stream, nb_text bytes) {
    bool breaks_character =
        stream->character_length && bytes.length && length_with(stream, (uint8_t)bytes.data[0]) == 0;
    return stream->total + (breaks_character ? REPLACEMENT_BYTES : 0);
}
