/* A word is a linked list of symbols, and a heap holds the neighbours that could merge, best first.
 * Stale candidates are skipped when they surface, so n symbols take O(n log n). */
#include "text/merge.h"

#include "base/error.h"
#include "base/numbers.h"
#include "text/unicode.h"

enum { SPARE_TOKENS = 256 }; /* text that follows may merge with the last few */

typedef struct symbol {
    uint32_t start;
    int32_t id; /* -1 for a character that is not a token */
    uint32_t previous;
    uint32_t next; /* 0 once merged into the symbol before */
} symbol;

typedef struct candidate {
    uint64_t order; /* the rank, then the left symbol */
    uint32_t after; /* the symbol that follows the pair; it differs once either half has grown */
    int32_t merged;
} candidate;

typedef struct merging {
    const nb_vocabulary *vocabulary;
    nb_text word;
    symbol *symbols; /* one more than `count`, to mark the word's end */
    uint32_t count;
    candidate *heap;
    size_t heap_size;
} merging;

static void push(merging *job, candidate item) {
    size_t at = job->heap_size++;
    for (; at && item.order < job->heap[(at - 1) / 2].order; at = (at - 1) / 2)
        job->heap[at] = job->heap[(at - 1) / 2];
    job->heap[at] = item;
}

static candidate pop(merging *job) {
    candidate best = job->heap[0];
    candidate last = job->heap[--job->heap_size];
    size_t at = 0;
    for (size_t child = 1; child < job->heap_size; child = 2 * at + 1) {
        bool right_is_better =
            child + 1 < job->heap_size && job->heap[child + 1].order < job->heap[child].order;
        child += right_is_better;
        if (last.order <= job->heap[child].order)
            break;
        job->heap[at] = job->heap[child];
        at = child;
    }
    job->heap[at] = last;
    return best;
}

/* Higher scores get lower ranks. Adding zero makes -0 and 0 the same. */
static uint32_t rank_of_score(float score) {
    uint32_t bits = nb_float_bits(score + 0.0F);
    return bits >> 31 ? bits : 0x7fffffff - bits;
}

static void consider(merging *job, uint32_t left) {
    const nb_vocabulary *vocabulary = job->vocabulary;
    const symbol *first = &job->symbols[left];
    if (first->next == job->count)
        return;
    const symbol *second = &job->symbols[first->next];
    uint32_t rank;
    int32_t merged;
    if (vocabulary->scores) {
        merged = nb_vocabulary_find(vocabulary,
                                    nb_text_part(job->word, first->start, job->symbols[second->next].start));
        rank = merged < 0 ? 0 : rank_of_score(vocabulary->scores[merged]);
    } else {
        const nb_pair_entry *entry =
            nb_pair_map_find(&vocabulary->merges, (uint32_t)first->id, (uint32_t)second->id);
        rank = entry->number;
        merged = rank ? entry->token : -1;
    }
    /* Only SentencePiece can merge its way to a marker, whose name must stay text here. */
    if (merged >= 0 && (vocabulary->byte_level || !vocabulary->tokens[merged].is_marker))
        push(job, (candidate){(uint64_t)rank << 32 | left, second->next, merged});
}

static void merge_all(merging *job) {
    symbol *symbols = job->symbols;
    for (uint32_t left = 0; left < job->count; left++)
        consider(job, left);
    while (job->heap_size) {
        candidate best = pop(job);
        uint32_t left = (uint32_t)best.order;
        uint32_t right = symbols[left].next;
        if (!right || symbols[right].next != best.after)
            continue;
        symbols[left].id = best.merged;
        symbols[left].next = best.after;
        symbols[right].next = 0;
        symbols[best.after].previous = left;
        if (left)
            consider(job, symbols[left].previous);
        consider(job, left);
    }
}

/* A byte or a character: what merging starts from. */
static nb_text unit_at(const merging *job, size_t at) {
    uint32_t code;
    return nb_text_part(job->word, at,
                        at + (job->vocabulary->byte_level ? 1 : nb_utf8_read(job->word, at, &code)));
}

static bool has_byte_tokens(const nb_vocabulary *vocabulary, nb_text unit) {
    for (size_t i = 0; i < unit.length; i++)
        if (vocabulary->byte_tokens[(uint8_t)unit.data[i]] < 0)
            return false;
    return true;
}

static void make_symbols(merging *job, bool drop_unknown) {
    const nb_vocabulary *vocabulary = job->vocabulary;
    for (size_t at = 0; at < job->word.length;) {
        nb_text unit = unit_at(job, at);
        int32_t id = vocabulary->byte_level ? vocabulary->byte_tokens[(uint8_t)unit.data[0]]
                                            : nb_vocabulary_find(vocabulary, unit);
        /* As in tokenizer.json's own library, what stood on both sides of a dropped unit may merge. */
        if (id >= 0 || !drop_unknown || has_byte_tokens(vocabulary, unit)) {
            job->symbols[job->count] = (symbol){(uint32_t)at, id, job->count - 1, job->count + 1};
            job->count++;
        }
        at += unit.length;
    }
    job->symbols[job->count] = (symbol){.start = (uint32_t)job->word.length};
}

static nb_status emit(nb_merger *merger, int32_t id, nb_text source) {
    if (merger->spans) {
        size_t start = (size_t)(source.data - merger->origin);
        nb_token_span span = {id, start, start + source.length - 1};
        NB_TRY(nb_buffer_append(merger->spans, &span, sizeof span));
    }
    return nb_buffer_append(merger->ids, &id, sizeof id);
}

static void lengthen_last_span(nb_merger *merger, size_t bytes) {
    if (merger->spans)
        ((nb_token_span *)(void *)(merger->spans->data + merger->spans->length))[-1].end += bytes;
}

static nb_status emit_symbols(nb_merger *merger, const merging *job) {
    bool after_unknown = false;
    for (uint32_t at = 0; at < job->count; at = job->symbols[at].next) {
        symbol each = job->symbols[at];
        nb_text unit = unit_at(job, each.start);
        bool unknown = each.id < 0 && !has_byte_tokens(job->vocabulary, unit);
        if (each.id >= 0)
            NB_TRY(emit(merger, each.id, nb_text_part(job->word, each.start, job->symbols[each.next].start)));
        else if (!unknown)
            for (size_t i = 0; i < unit.length; i++)
                NB_TRY(emit(merger, job->vocabulary->byte_tokens[(uint8_t)unit.data[i]],
                            nb_text_part(unit, i, i + 1)));
        else if (after_unknown && merger->rules.fuse_unknown)
            lengthen_last_span(merger, unit.length);
        else
            NB_TRY(emit(merger, merger->rules.unknown, unit));
        after_unknown = unknown;
    }
    return NB_OK;
}

/* A token covers at most `max_token_bytes`. Units that have no token may be dropped, so they do not count. */
static nb_status check_room(const nb_merger *merger, nb_text word) {
    const nb_vocabulary *vocabulary = merger->vocabulary;
    const merging job = {.vocabulary = vocabulary, .word = word};
    uint64_t max_tokens = (uint64_t)merger->context + SPARE_TOKENS;
    uint64_t room = max_tokens * vocabulary->max_token_bytes;
    uint64_t taken = merger->ids->length / sizeof(int32_t) * (uint64_t)vocabulary->max_token_bytes;
    for (size_t at = 0; taken <= room && taken + (word.length - at) > room;) {
        nb_text unit = unit_at(&job, at);
        if (has_byte_tokens(vocabulary, unit) || nb_vocabulary_find(vocabulary, unit) >= 0)
            taken += unit.length;
        at += unit.length;
    }
    if (taken > room)
        return NB_FAIL(NB_ERROR_CONTEXT, "the text has more than %llu tokens, but the context is %u",
                       (unsigned long long)max_tokens, merger->context);
    return NB_OK;
}

nb_status nb_merge_word(nb_merger *merger, nb_text word) {
    if (merger->context)
        NB_TRY(check_room(merger, word));
    int32_t whole = merger->rules.whole_words ? nb_vocabulary_find(merger->vocabulary, word) : -1;
    if (whole >= 0)
        return emit(merger, whole, word);
    /* Each merge takes one candidate and adds at most two. */
    size_t heap_bytes = 2 * word.length * sizeof(candidate);
    NB_TRY(nb_buffer_reserve(&merger->scratch, heap_bytes + (word.length + 1) * sizeof(symbol)));
    merging job = {.vocabulary = merger->vocabulary,
                   .word = word,
                   .heap = (candidate *)merger->scratch.data,
                   .symbols = (symbol *)(merger->scratch.data + heap_bytes)};
    make_symbols(&job, merger->rules.unknown < 0);
    merge_all(&job);
    return emit_symbols(merger, &job);
}
