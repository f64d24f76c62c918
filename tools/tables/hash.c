#include "hash.h"

enum { LANES = 8 }; /* products that do not wait for each other, since whole models are hashed */

uint64_t hash_number(uint64_t hash, uint64_t number) {
    hash = (hash ^ number) * 0xd6e8feb86659fd93U;
    return hash ^ hash >> 29;
}

uint64_t hash_text(uint64_t hash, nb_text text) {
    uint64_t lanes[LANES] = {0}, words[LANES];
    size_t at = 0;
    for (; at + sizeof words <= text.length; at += sizeof words) {
        memcpy(words, text.data + at, sizeof words);
        for (int i = 0; i < LANES; i++)
            lanes[i] = hash_number(lanes[i] + 1, words[i]);
    }
    memset(words, 0, sizeof words);
    if (at < text.length)
        memcpy(words, text.data + at, text.length - at);
    hash = hash_number(hash + 1, text.length);
    for (int i = 0; i < LANES; i++)
        hash = hash_number(hash, hash_number(lanes[i] + 1, words[i]));
    return hash;
}

uint64_t hash_stamp(uint64_t hash, const struct stat *facts) {
    hash = hash_number(hash, facts->st_ino);
    hash = hash_number(hash, (uint64_t)facts->st_size);
    hash = hash_number(hash, (uint64_t)facts->st_mtim.tv_sec);
    return hash_number(hash, (uint64_t)facts->st_mtim.tv_nsec);
}
