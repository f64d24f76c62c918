#include "engine/session/token_list.h"

#include "backend/ops.h"

nb_status nb_token_list_create(nb_token_list *list, nb_arena *arena, uint32_t capacity) {
    *list = (nb_token_list){.ids = nb_arena_array(arena, capacity, sizeof *list->ids),
                            .page_hashes =
                                nb_arena_array(arena, capacity / NB_PAGE_TOKENS, sizeof *list->page_hashes)};
    return list->ids && list->page_hashes ? NB_OK : NB_ERROR_MEMORY;
}

/* FNV-1a, a token at a time, going on from the page before. */
static void hash_page(nb_token_list *list, size_t page) {
    uint64_t hash = page ? list->page_hashes[page - 1] : 0xcbf29ce484222325;
    for (size_t i = page * NB_PAGE_TOKENS; i < (page + 1) * NB_PAGE_TOKENS; i++)
        hash = (hash ^ (uint32_t)list->ids[i]) * 0x100000001b3;
    list->page_hashes[page] = hash;
}

void nb_token_list_append(nb_token_list *list, nb_tokens added) {
    size_t first_new_page = list->length / NB_PAGE_TOKENS;
    for (size_t i = 0; i < added.count; i++)
        list->ids[list->length++] = added.ids[i];
    for (size_t page = first_new_page; page < list->length / NB_PAGE_TOKENS; page++)
        hash_page(list, page);
}

void nb_token_list_copy(nb_token_list *to, const nb_token_list *from) {
    to->length = from->length;
    memcpy(to->ids, from->ids, from->length * sizeof *from->ids);
    memcpy(to->page_hashes, from->page_hashes, from->length / NB_PAGE_TOKENS * sizeof *from->page_hashes);
}

uint32_t nb_hashed_prefix(const nb_token_list *a, const nb_token_list *b) {
    uint32_t length = NB_MIN(a->length, b->length);
    uint32_t shared_pages = 0, max_pages = length / NB_PAGE_TOKENS;
    while (shared_pages < max_pages) {
        uint32_t middle = shared_pages + (max_pages - shared_pages) / 2;
        if (a->page_hashes[middle] == b->page_hashes[middle])
            shared_pages = middle + 1;
        else
            max_pages = middle;
    }
    uint32_t shared = shared_pages * NB_PAGE_TOKENS;
    while (shared < length && a->ids[shared] == b->ids[shared])
        shared++;
    return shared;
}
