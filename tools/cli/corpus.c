#include "corpus.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>

enum { BLOCK_BYTES = 1 << 16, LONGEST_CHARACTER = 4 };

static bool check_meaning(const corpus *text, const int32_t *ids, size_t count) {
    char *ours = NULL, *theirs = NULL;
    size_t our_length, their_length;
    bool same = check(nb_detokenize(text->tokenizer, ids, count, &ours, &our_length)) &&
                check(nb_detokenize(text->reference, ids, count, &theirs, &their_length)) &&
                ((our_length == their_length && memcmp(ours, theirs, our_length) == 0) ||
                 fail("the two models have different vocabularies: the same ids stand for other text"));
    nb_free(ours);
    nb_free(theirs);
    return same;
}

static bool append(corpus *text, const int32_t *ids, size_t count) {
    text->tokens += count;
    return (!text->reference || check_meaning(text, ids, count)) &&
           (fwrite(ids, sizeof *ids, count, text->ids) == count ||
            fail("cannot write a temporary file: %s", strerror(errno)));
}

/* The first `overlap` bytes were the end of the block before. They are there so that the tokenizer does not
 * take the rest for the start of a text, and put a space before it. */
static bool add_block(corpus *text, nb_text block, size_t overlap, uint64_t offset) {
    int32_t *ids = NULL, *repeated = NULL;
    size_t count, skipped;
    bool done = nb_tokenize(text->tokenizer, block, 0, &ids, &count) == NB_OK &&
                nb_tokenize(text->tokenizer, (nb_text){block.data, overlap}, 0, &repeated, &skipped) == NB_OK;
    if (!done && offset)
        fail("%s, counting from byte %" PRIu64 ": %s", text->name, offset, nb_error_message());
    else if (!done)
        fail("%s: %s", text->name, nb_error_message());
    else if (count > skipped)
        done = append(text, ids + skipped, count - skipped);
    nb_free(ids);
    nb_free(repeated);
    return done;
}

static size_t character_start(const unsigned char *bytes, size_t at) {
    for (int i = 1; i < LONGEST_CHARACTER && (bytes[at] & 0xc0) == 0x80; i++)
        at--;
    return at;
}

/* Tokens end between a word and a space. A block with no such place is cut between any two characters. */
static size_t find_cut(const unsigned char *bytes, size_t *overlap) {
    for (size_t cut = BLOCK_BYTES - 1; cut > BLOCK_BYTES / 2; cut--)
        if (bytes[cut] == ' ' && (isalnum(bytes[cut - 1]) || bytes[cut - 1] >= 0x80)) {
            *overlap = cut - character_start(bytes, cut - 1);
            return cut;
        }
    *overlap = 0;
    return character_start(bytes, BLOCK_BYTES - 1);
}

static bool add_bos(corpus *text) {
    int32_t *ids;
    size_t count;
    if (!check(nb_tokenize(text->tokenizer, (nb_text){"", 0}, NB_TOKENIZE_ADD_SPECIAL, &ids, &count)))
        return false;
    text->bos = count ? ids[0] : -1;
    nb_free(ids);
    return !count || append(text, &text->bos, 1);
}

/* Reads the first bytes, and returns how many: none if they are a BOM. */
static size_t read_start(char *block, FILE *file) {
    static const char bom[] = "\uFEFF";
    size_t length = fread(block, 1, strlen(bom), file);
    return length == strlen(bom) && memcmp(block, bom, length) == 0 ? 0 : length;
}

bool read_corpus(corpus *text, FILE *file) {
    static char block[BLOCK_BYTES];
    text->ids = temporary_file();
    if (!text->ids || !add_bos(text))
        return false;
    size_t length = read_start(block, file), overlap = 0;
    for (uint64_t offset = 0; text->tokens < text->max_tokens;) {
        length += fread(block + length, 1, sizeof block - length, file);
        if (ferror(file))
            return fail("cannot read %s: %s", text->name, strerror(errno));
        if (!length)
            return fail("%s is empty", text->name);
        size_t next_overlap = 0;
        size_t cut = length < sizeof block ? length : find_cut((unsigned char *)block, &next_overlap);
        if (!add_block(text, (nb_text){block, cut}, overlap, offset))
            return false;
        if (cut == length)
            break;
        overlap = next_overlap;
        offset += cut - overlap;
        length -= cut - overlap;
        memmove(block, block + cut - overlap, length);
    }
    return fseek(text->ids, 0, SEEK_SET) == 0 || fail("cannot write a temporary file: %s", strerror(errno));
}
