#include "text/chat/results.h"

#include "base/error.h"
#include "text/calls/format.h"

#include <stdlib.h>

static const char id_characters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
enum { ID_RADIX = sizeof id_characters - 1 };

static bool is_short_id(nb_text id) {
    for (size_t i = 0; i < id.length; i++)
        if (!memchr(id_characters, id.data[i], ID_RADIX))
            return false;
    return id.length == NB_CALL_ID_LENGTH;
}

/* By FNV-1a, so that an id is the same in every request of a chat, and the prompt cache survives. */
static nb_status shorten_id(nb_chat *chat, nb_text *id) {
    if (is_short_id(*id))
        return NB_OK;
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t i = 0; i < id->length; i++)
        hash = (hash ^ (uint8_t)id->data[i]) * 0x100000001b3;
    char digits[NB_CALL_ID_LENGTH];
    for (size_t i = 0; i < sizeof digits; i++, hash /= ID_RADIX)
        digits[i] = id_characters[hash % ID_RADIX];
    return nb_chat_join(chat, &(nb_text){digits, sizeof digits}, 1, id);
}

static nb_status shorten_ids(nb_chat *chat) {
    for (nb_turn *turn = chat->turns; turn < chat->turns + chat->count; turn++) {
        if (nb_turn_is_result(turn))
            NB_TRY(shorten_id(chat, &turn->call_id));
        for (size_t i = 0; i < turn->call_count; i++)
            NB_TRY(shorten_id(chat, &turn->calls[i].id));
    }
    return NB_OK;
}

static nb_status name_calls(nb_chat *chat, nb_turn *turn, size_t *unnamed) {
    for (size_t i = 0; i < turn->call_count; i++) {
        if (turn->calls[i].id.length)
            continue;
        const char *id = nb_arena_format(&chat->memory->arena, "call%05zu", (*unnamed)++);
        if (!id)
            return NB_ERROR_MEMORY;
        turn->calls[i].id = nb_text_of(id);
    }
    return NB_OK;
}

static bool has_id(const nb_past_call *call, nb_text id) {
    return call->id.length == id.length && memcmp(call->id.data, id.data, id.length) == 0;
}

/* Of calls that share an id, each takes one result, and the last takes any more. */
static void pair_result(nb_turn *caller, nb_turn *result) {
    result->call_place = caller->call_count;
    for (size_t i = 0; i < caller->call_count; i++) {
        nb_past_call *call = &caller->calls[i];
        if (result->call_id.length && !has_id(call, result->call_id))
            continue;
        result->call_place = i;
        if (!call->has_result)
            break;
    }
    if (result->call_place == caller->call_count)
        return;
    nb_past_call *call = &caller->calls[result->call_place];
    call->has_result = true;
    result->call_id = call->id;
    result->name = call->name;
}

static int compare_results(const void *first, const void *second) {
    const nb_turn *a = first, *b = second;
    if (a->call_place != b->call_place)
        return a->call_place < b->call_place ? -1 : 1;
    return (a->origin > b->origin) - (a->origin < b->origin);
}

nb_status nb_pair_results(nb_chat *chat, bool short_ids) {
    nb_turn *turns = chat->turns, *caller = NULL;
    size_t unnamed = 0;
    for (size_t first = 0, end; first < chat->count; first = end + 1) {
        for (end = first; end < chat->count && nb_turn_is_result(&turns[end]); end++)
            if (caller)
                pair_result(caller, &turns[end]);
        qsort(turns + first, end - first, sizeof *turns, compare_results);
        if (end < chat->count && turns[end].call_count) {
            caller = &turns[end];
            NB_TRY(name_calls(chat, caller, &unnamed));
        }
    }
    return short_ids ? shorten_ids(chat) : NB_OK;
}

nb_status nb_separate_calls(nb_chat *chat) {
    size_t room = chat->count, count = 0;
    for (size_t i = 0; i < chat->count; i++)
        room += chat->turns[i].call_count;
    nb_turn *turns = nb_arena_array(&chat->memory->arena, room, sizeof *turns);
    if (!turns)
        return NB_ERROR_MEMORY;
    for (const nb_turn *next = chat->turns, *end = next + chat->count; next < end;) {
        nb_turn turn = *next++;
        if (!turn.call_count)
            turns[count++] = turn;
        for (size_t i = 0; i < turn.call_count; i++) {
            nb_turn *single = &turns[count++];
            *single = i == 0 ? turn : (nb_turn){.role = turn.role, .origin = turn.origin};
            single->calls = &turn.calls[i];
            single->call_count = 1;
            while (next < end && nb_turn_is_result(next) && next->call_place == i)
                turns[count++] = *next++;
        }
    }
    chat->turns = turns;
    chat->count = count;
    return NB_OK;
}
