/* A request's memory, and the budget that all requests share. */
#include "exchange.h"

#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

typedef struct allocation {
    LIST_ENTRY(allocation) link;
    size_t bytes; /* with this head */
    alignas(max_align_t) char data[];
} allocation;

/* ---- The budget ---- */

/* How much of what a request has taken counts. The cap lets one request at a time be as large as its own
 * limits allow, so that a 503 is always worth another try, and leaves a quarter for the others meanwhile. */
static size_t charge_for(const memory_budget *budget, size_t taken_bytes) {
    size_t cap = budget->max_bytes / 4 * 3;
    size_t counted = taken_bytes - MIN(taken_bytes, budget->uncounted_bytes);
    return MIN(counted, cap);
}

static bool charge(memory_budget *budget, size_t bytes) {
    size_t taken = budget->taken_bytes;
    while (taken + bytes <= budget->max_bytes)
        if (atomic_compare_exchange_weak(&budget->taken_bytes, &taken, taken + bytes))
            return true;
    return false;
}

bool reserve_memory(exchange *request, size_t bytes) {
    request_memory *own = &request->memory;
    size_t before = charge_for(own->budget, own->taken_bytes);
    size_t after = charge_for(own->budget, own->taken_bytes + bytes);
    if (after > before && !charge(own->budget, after - before))
        return refuse(request, MHD_HTTP_SERVICE_UNAVAILABLE, NULL,
                      "other requests have taken the memory for requests (--request-memory); try again");
    own->taken_bytes += bytes;
    return true;
}

void return_memory(exchange *request, size_t bytes) {
    request_memory *own = &request->memory;
    size_t before = charge_for(own->budget, own->taken_bytes);
    own->taken_bytes -= bytes;
    own->budget->taken_bytes -= before - charge_for(own->budget, own->taken_bytes);
}

/* ---- The library's part ---- */

static bool take_for_library(void *user, size_t bytes) {
    exchange *request = user;
    if (!reserve_memory(request, bytes))
        return false;
    request->memory.library_bytes += bytes;
    return true;
}

static void give_back_for_library(void *user, size_t bytes) {
    exchange *request = user;
    size_t own = MIN(bytes, request->memory.library_bytes);
    request->memory.library_bytes -= own;
    return_memory(request, own);
}

void start_metering(exchange *request) {
    nb_set_memory_meter((nb_memory_meter){take_for_library, give_back_for_library, request});
}

void stop_metering(void) {
    nb_set_memory_meter((nb_memory_meter){0});
}

/* ---- Allocations ---- */

static allocation *allocation_of(void *memory) {
    return memory ? (allocation *)(void *)((char *)memory - offsetof(allocation, data)) : NULL;
}

void *reallocate(exchange *request, void *memory, size_t bytes) {
    allocation *old = allocation_of(memory);
    size_t old_bytes = old ? old->bytes : 0, new_bytes = sizeof *old + bytes;
    if (new_bytes <= old_bytes)
        return memory;
    if (!reserve_memory(request, new_bytes - old_bytes))
        return NULL;
    if (old)
        LIST_REMOVE(old, link);
    allocation *moved = realloc(old, new_bytes), *kept = moved ? moved : old;
    if (kept)
        LIST_INSERT_HEAD(&request->memory.allocations, kept, link);
    if (!moved) {
        return_memory(request, new_bytes - old_bytes);
        refuse_for_memory(request);
        return NULL;
    }
    moved->bytes = new_bytes;
    return moved->data;
}

void *allocate(exchange *request, size_t count, size_t size) {
    void *memory = reallocate(request, NULL, count * size);
    return memory ? memset(memory, 0, count * size) : NULL;
}

void deallocate(exchange *request, void *memory) {
    allocation *old = allocation_of(memory);
    if (!old)
        return;
    return_memory(request, old->bytes);
    LIST_REMOVE(old, link);
    free(old);
}

void free_request_memory(exchange *request) {
    for (allocation *at = LIST_FIRST(&request->memory.allocations), *next; at; at = next) {
        next = LIST_NEXT(at, link);
        free(at);
    }
    return_memory(request, request->memory.taken_bytes);
}

static void *allocate_json(void *request, size_t bytes) {
    return reallocate(request, NULL, bytes);
}

static void *reallocate_json(void *request, void *memory, size_t old_bytes, size_t bytes) {
    (void)old_bytes;
    return reallocate(request, memory, bytes);
}

static void deallocate_json(void *request, void *memory) {
    deallocate(request, memory);
}

yyjson_alc json_allocator(exchange *request) {
    return (yyjson_alc){allocate_json, reallocate_json, deallocate_json, request};
}

/* ---- Texts ---- */

bool append_text(exchange *request, growing_text *to, nb_text text) {
    size_t length = to->length + text.length;
    if (length >= to->capacity) {
        size_t capacity = length + to->length / 2 + 1;
        char *data = reallocate(request, to->data, capacity);
        if (!data)
            return false;
        *to = (growing_text){data, to->length, capacity};
    }
    if (text.length)
        memcpy(to->data + to->length, text.data, text.length);
    to->length = length;
    to->data[length] = '\0';
    return true;
}

nb_text keep_text(exchange *request, nb_text text) {
    growing_text copy = {0};
    append_text(request, &copy, text);
    return text_so_far(&copy);
}
