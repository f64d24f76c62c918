#include "text_file.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_GROWTH = 4 }; /* bytes of UTF-8 for one byte of another encoding */

enum { BOM_ROOM = 4 }; /* a byte order mark is no part of the first row's length */

/* ---- Opening ---- */

static bool fail_to_read(text_file *text) {
    text->failed = true;
    return fail("cannot read %s: %s", text->name, strerror(errno));
}

static bool copy_to_temporary(text_file *text) {
    FILE *source = text->file, *copy = temporary_file();
    if (!copy)
        return false;
    text->file = copy;
    size_t got = 1;
    while (got && !ferror(copy)) {
        got = fread(text->raw, 1, sizeof text->raw, source);
        fwrite(text->raw, 1, got, copy);
    }
    bool copied = ferror(source) ? fail_to_read(text)
                                 : (fflush(copy) == 0 && !ferror(copy)) ||
                                       fail("cannot write a temporary file: %s", strerror(errno));
    fclose(source);
    return copied;
}

bool is_encoding(const char *name) {
    iconv_t decoder = iconv_open("UTF-8", name);
    return (intptr_t)decoder != -1 && iconv_close(decoder) == 0;
}

static uint64_t current_stamp(const text_file *text) {
    struct stat facts;
    return fstat(fileno(text->file), &facts) == 0 ? hash_stamp(0, &facts) : 0;
}

bool open_text(text_file *text, const char *path, const char *encoding) {
    bool standard = strcmp(path, "-") == 0;
    text->name = standard ? "the input" : path;
    text->path = standard ? "/dev/stdin" : path;
    text->encoding = encoding ? encoding : "UTF-8";
    text->file = standard ? stdin : fopen(path, "rb");
    if (!text->file || fstat(fileno(text->file), &text->source) != 0)
        return fail_to_read(text);
    bool rereadable = S_ISREG(text->source.st_mode) && lseek(fileno(text->file), 0, SEEK_CUR) == 0;
    if (!rereadable && !copy_to_temporary(text))
        return false;
    text->stamp = current_stamp(text);
    return seek_line(text, 1);
}

void close_text(text_file *text) {
    if (text->file)
        fclose(text->file);
    if (text->decoder)
        iconv_close(text->decoder);
    free(text->window);
    free(text->block_hashes);
}

/* ---- Blocks of the file ---- */

/* The stamp vouches for the first pass, and that pass's hashes for the later ones. */
static bool is_unchanged(text_file *text, nb_text block) {
    uint64_t hash = hash_text(0, block);
    if (text->next_block < text->known_blocks)
        return hash == text->block_hashes[text->next_block];
    if (text->known_blocks == text->block_capacity) {
        text->block_capacity = 2 * text->block_capacity + 16;
        text->block_hashes = allocated(reallocarray(text->block_hashes, text->block_capacity, sizeof hash));
    }
    text->block_hashes[text->known_blocks++] = hash;
    return !text->at_end || current_stamp(text) == text->stamp;
}

static bool read_block(text_file *text) {
    char *block = text->raw + text->raw_length;
    off_t start = (off_t)text->next_block * TEXT_BLOCK_BYTES;
    size_t length = 0;
    while (length < TEXT_BLOCK_BYTES && !text->at_end) {
        ssize_t got =
            pread(fileno(text->file), block + length, TEXT_BLOCK_BYTES - length, start + (off_t)length);
        if (got < 0)
            return fail_to_read(text);
        length += (size_t)got;
        text->at_end = got == 0;
    }
    text->failed = !is_unchanged(text, (nb_text){block, length});
    text->raw_length += length;
    text->next_block++;
    return !text->failed || fail("%s has changed while it was read", text->name);
}

uint64_t hash_content(const text_file *text) {
    return hash_text(0, (nb_text){(const char *)text->block_hashes, text->known_blocks * sizeof(uint64_t)});
}

/* ---- Decoding ---- */

void forget_lines(text_file *text) {
    text->forgotten = text->place.offset;
}

static void make_room(text_file *text, size_t bytes) {
    size_t dropped = text->forgotten - text->window_offset;
    text->length -= dropped;
    text->window_offset += dropped;
    if (dropped)
        memmove(text->window, text->window + dropped, text->length);
    if (text->length + bytes > text->capacity) {
        text->capacity = 2 * text->length + bytes;
        text->window = allocated(realloc(text->window, text->capacity));
    }
}

/* glibc lets code points past U+10FFFF through. */
static size_t valid_bytes(const unsigned char *bytes, size_t length) {
    size_t at = 0;
    while (at < length && (bytes[at] < 0xf4 || (bytes[at] == 0xf4 && bytes[at + 1] < 0x90)))
        at++;
    return at;
}

static bool is_ascii(nb_text text) {
    unsigned char bits = 0;
    for (size_t i = 0; i < text.length; i++)
        bits |= (unsigned char)text.data[i];
    return bits < 0x80;
}

/* Moves what it can of the raw bytes to `start`. Returns how many bytes that makes. */
static size_t decode(text_file *text, char *start, size_t room) {
    size_t raw_length = text->raw_length;
    /* A file is read several times, and iconv is many times slower than a copy. */
    if (strcasecmp(text->encoding, "UTF-8") == 0 && is_ascii((nb_text){text->raw, raw_length})) {
        memcpy(start, text->raw, raw_length);
        text->raw_length = 0;
        return raw_length;
    }
    char *from = text->raw, *to = start;
    /* With nothing left to read, this gives up a letter that the decoder holds for a possible accent. */
    if (iconv(text->decoder, raw_length ? &from : NULL, &text->raw_length, &to, &room) == (size_t)-1)
        text->undecodable = errno == EILSEQ || (errno == EINVAL && text->at_end);
    memmove(text->raw, from, text->raw_length);
    size_t added = valid_bytes((unsigned char *)start, (size_t)(to - start));
    text->undecodable |= start + added < to;
    return added;
}

/* Adds to the window. False if no more will come. */
static bool decode_more(text_file *text) {
    if (text->undecodable || text->failed)
        return false;
    bool wants_block = !text->at_end && text->raw_length <= MAX_CHARACTER_BYTES;
    if (wants_block && !read_block(text))
        return false;
    size_t room = MAX_GROWTH * sizeof text->raw;
    make_room(text, room);
    size_t added = decode(text, text->window + text->length, room);
    text->length += added;
    return wants_block || added;
}

/* ---- Lines ---- */

static size_t unread_bytes(const text_file *text) {
    return text->window_offset + text->length - text->place.offset;
}

static const char *unread(const text_file *text) {
    return text->window + (text->place.offset - text->window_offset);
}

/* The first LF or CR from `at` on, or `end`. It looks a stretch at a time, as a file may lack either kind. */
static size_t find_break(const text_file *text, size_t at, size_t end) {
    enum { STRETCH_BYTES = 512 };
    for (; at < end; at += STRETCH_BYTES) {
        size_t bytes = end - at < STRETCH_BYTES ? end - at : STRETCH_BYTES;
        const char *stretch = unread(text) + at;
        const char *feed = memchr(stretch, '\n', bytes);
        const char *carriage_return = memchr(stretch, '\r', feed ? (size_t)(feed - stretch) : bytes);
        if (carriage_return || feed)
            return at + (size_t)((carriage_return ? carriage_return : feed) - stretch);
    }
    return end;
}

/* The length of the next line, all of which is then in the window. */
static size_t find_line_end(text_file *text) {
    for (size_t length = 0;;) {
        size_t available = unread_bytes(text);
        length = find_break(text, length, available);
        if (length < available)
            return length;
        if (length > MAX_ROW_BYTES + BOM_ROOM) {
            text->length -= length - (MAX_ROW_BYTES + BOM_ROOM);
            length = unread_bytes(text);
        }
        if (!decode_more(text))
            return length;
    }
}

bool read_line(text_file *text, nb_text *line) {
    size_t length = find_line_end(text);
    bool last = length == unread_bytes(text);
    if (last && text->undecodable && !text->failed) {
        text->failed = true;
        fail("%s, line %" PRIu64
             ": the text is not %s; name the encoding that it was saved in with --encoding",
             text->name, text->place.line + 1, text->encoding);
    }
    if (text->failed || (last && !length))
        return false;
    if (unread_bytes(text) == length + 1)
        decode_more(text); /* an LF may follow a CR */
    *line = (nb_text){unread(text), length};
    bool crlf = unread_bytes(text) > length + 1 && memcmp(line->data + length, "\r\n", 2) == 0;
    text->place.offset += length + !last + crlf;
    text->place.line++;
    *line = without_bom(*line); /* files that were joined have several */
    return true;
}

bool read_filled_line(text_file *text, nb_text *line) {
    do {
        forget_lines(text);
        if (!read_line(text, line))
            return false;
    } while (!trimmed(*line).length);
    return true;
}

bool seek_line(text_file *text, uint64_t line) {
    iconv_t decoder = iconv_open("UTF-8", text->encoding);
    if ((intptr_t)decoder == -1)
        return fail_to_read(text);
    if (text->decoder)
        iconv_close(text->decoder);
    text->decoder = decoder;
    text->place = (text_place){0};
    text->next_block = text->raw_length = text->length = text->window_offset = text->forgotten = 0;
    text->at_end = text->undecodable = false;
    for (nb_text skipped; text->place.line + 1 < line && read_line(text, &skipped);)
        forget_lines(text);
    return !text->failed;
}

bool read_whole_text(text_file *text, size_t max_bytes, nb_text *whole) {
    bool more = seek_line(text, 1);
    while (more && text->length <= max_bytes)
        more = decode_more(text);
    *whole = (nb_text){text->window, text->length};
    return text->undecodable ? seek_line(text, UINT64_MAX) /* fails at the line */ : !text->failed;
}

nb_text trimmed(nb_text text) {
    while (text.length && isspace((unsigned char)text.data[text.length - 1]))
        text.length--;
    while (text.length && isspace((unsigned char)text.data[0]))
        text = (nb_text){text.data + 1, text.length - 1};
    return text;
}
