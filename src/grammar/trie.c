/* Builds the tries. Once tokens are sorted by their bytes, each adds a node for every byte past those that it
 * shares with the token before. */
#include "grammar/trie.h"

#include "base/error.h"
#include "base/numbers.h"
#include "grammar/nodes.h"
#include "text/tokenizer.h"
#include "text/unicode.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct entry {
    nb_text bytes;
    uint32_t token;
    uint32_t characters; /* 0 if it is not plain */
} entry;

static bool is_plain(uint32_t code) {
    for (size_t i = 0; i < NB_PLAIN_RANGES; i++)
        if (code <= nb_plain_ranges[i].last)
            return code >= nb_plain_ranges[i].first;
    return false;
}

static uint32_t plain_characters(nb_text bytes) {
    uint32_t count = 0, code;
    for (size_t at = 0, length; at < bytes.length; at += length, count++)
        if (!(length = nb_utf8_read(bytes, at, &code)) || !is_plain(code))
            return 0;
    return count;
}

static size_t shared_bytes(nb_text a, nb_text b) {
    size_t count = 0;
    while (count < a.length && count < b.length && a.data[count] == b.data[count])
        count++;
    return count;
}

/* The plain tokens come last. */
static int compare_entries(const void *first, const void *second) {
    const entry *a = first, *b = second;
    if (!a->characters != !b->characters)
        return a->characters ? 1 : -1;
    size_t shared = shared_bytes(a->bytes, b->bytes);
    if (shared < a->bytes.length && shared < b->bytes.length)
        return (uint8_t)a->bytes.data[shared] - (uint8_t)b->bytes.data[shared];
    return (a->bytes.length > shared) - (b->bytes.length > shared);
}

/* The depth at which a token leaves the one before. Its last byte is always its own. */
static size_t fork_depth(const entry *entries, size_t i) {
    size_t shared = i ? shared_bytes(entries[i - 1].bytes, entries[i].bytes) : 0;
    return NB_MIN(shared, entries[i].bytes.length - 1);
}

/* `path` has room for a node at each depth. */
static nb_status build_trie(nb_token_tries *tries, nb_trie *trie, const entry *entries, size_t count,
                            uint32_t *path) {
    size_t node_count = 0;
    for (size_t i = 0; i < count; i++)
        node_count += entries[i].bytes.length - fork_depth(entries, i);
    nb_trie_node *nodes = trie->nodes = nb_arena_array(&tries->arena, node_count + 1, sizeof *nodes);
    if (!nodes)
        return NB_ERROR_MEMORY;
    uint32_t next = 0, spare = tries->words * 32;
    for (size_t i = 0; i < count; i++) {
        nb_text bytes = entries[i].bytes;
        for (size_t depth = fork_depth(entries, i); depth < bytes.length; depth++) {
            path[depth] = next;
            nodes[next++] = (nb_trie_node){(uint8_t)bytes.data[depth], 0, (uint16_t)depth, spare, 0};
        }
        nodes[next - 1].token = entries[i].token;
        uint8_t longest =
            entries[i].characters ? (uint8_t)NB_MIN(entries[i].characters, UINT8_MAX) : UINT8_MAX;
        for (size_t depth = 0; depth < bytes.length; depth++) {
            nb_trie_node *node = &nodes[path[depth]];
            node->end = next;
            node->longest = NB_MAX(node->longest, longest);
        }
        trie->starts[(uint8_t)bytes.data[0] + 1] = next;
    }
    for (size_t byte = 1; byte < NB_COUNT(trie->starts); byte++)
        trie->starts[byte] = NB_MAX(trie->starts[byte], trie->starts[byte - 1]);
    return NB_OK;
}

static nb_status build_plain_masks(nb_token_tries *tries, const entry *entries, size_t count) {
    size_t words = tries->words, long_count = 0;
    for (size_t i = 0; i < count; i++)
        long_count += entries[i].characters >= NB_PLAIN_MASKS;
    uint32_t *masks = tries->plain_masks =
        nb_arena_array(&tries->arena, NB_PLAIN_MASKS * words, sizeof *masks);
    tries->long_plain = nb_arena_array(&tries->arena, long_count + 1, sizeof *tries->long_plain);
    if (!masks || !tries->long_plain)
        return NB_ERROR_MEMORY;
    for (const entry *each = entries; each < entries + count; each++) {
        if (each->characters < NB_PLAIN_MASKS)
            nb_mask_allow(masks + each->characters * words, each->token);
        else
            tries->long_plain[tries->long_plain_count++] = (nb_long_token){each->token, each->characters};
    }
    for (size_t i = words; i < NB_PLAIN_MASKS * words; i++)
        masks[i] |= masks[i - words];
    return NB_OK;
}

static nb_status list_enders(nb_token_tries *tries, const nb_tokenizer *tokenizer) {
    uint32_t size = nb_tokenizer_size(tokenizer), count = 0;
    for (uint32_t token = 0; token < size; token++)
        count += nb_token_ends_turn(tokenizer, (int32_t)token);
    tries->enders = nb_arena_array(&tries->arena, count + 1, sizeof *tries->enders);
    if (!tries->enders)
        return NB_ERROR_MEMORY;
    for (uint32_t token = 0; token < size; token++)
        if (nb_token_ends_turn(tokenizer, (int32_t)token))
            tries->enders[tries->ender_count++] = token;
    return NB_OK;
}

static nb_status fill(nb_token_tries *tries, const nb_tokenizer *tokenizer, nb_arena *scratch) {
    uint32_t size = nb_tokenizer_size(tokenizer);
    entry *entries = nb_arena_array(scratch, size, sizeof *entries);
    uint32_t *path = nb_arena_array(scratch, nb_longest_token_bytes(tokenizer) + 1, sizeof *path);
    if (!entries || !path)
        return NB_ERROR_MEMORY;
    tries->words = (uint32_t)nb_ceil_div(size, 32);
    size_t count = 0, others = 0;
    for (uint32_t token = 0; token < size; token++) {
        nb_text bytes = nb_token_bytes(tokenizer, (int32_t)token);
        if (!bytes.length || nb_token_ends_turn(tokenizer, (int32_t)token) ||
            memchr(bytes.data, NB_TOKEN_MARK, bytes.length))
            continue;
        entries[count] = (entry){bytes, token, plain_characters(bytes)};
        others += !entries[count++].characters;
    }
    qsort(entries, count, sizeof *entries, compare_entries);
    NB_TRY(build_trie(tries, &tries->others, entries, others, path));
    NB_TRY(build_trie(tries, &tries->plain, entries + others, count - others, path));
    NB_TRY(build_plain_masks(tries, entries + others, count - others));
    return list_enders(tries, tokenizer);
}

static nb_status build(const nb_tokenizer *tokenizer, nb_arena **slot) {
    nb_token_tries tries = {0};
    nb_arena scratch = {0};
    nb_token_tries *kept = nb_arena_array(&tries.arena, 1, sizeof *kept);
    nb_status status = kept ? fill(&tries, tokenizer, &scratch) : NB_ERROR_MEMORY;
    nb_arena_free(&scratch);
    if (status != NB_OK) {
        nb_arena_free(&tries.arena);
        return status;
    }
    *kept = tries;
    *slot = &kept->arena;
    return NB_OK;
}

nb_status nb_token_tries_of(const nb_tokenizer *tokenizer, const nb_token_tries **tries) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    nb_arena **slot = nb_tokenizer_tries_slot(tokenizer);
    pthread_mutex_lock(&lock);
    nb_status status = *slot ? NB_OK : build(tokenizer, slot);
    *tries = (const nb_token_tries *)*slot;
    pthread_mutex_unlock(&lock);
    return status;
}
