#include "grammar/ranges.h"

#include "base/numbers.h"

#include <stdlib.h>

void nb_ranges_add(nb_grammar *grammar, nb_ranges *ranges, const nb_code_range *added, size_t count) {
    for (size_t i = 0; i < count && nb_spend(grammar, 8); i++) {
        nb_code_range range = {added[i].first, NB_MIN(added[i].last, NB_LAST_CODE_POINT)};
        if (range.first <= range.last)
            NB_PUSH(grammar, *ranges, range);
    }
}

static int compare_ranges(const void *first, const void *second) {
    const nb_code_range *a = first, *b = second;
    return (a->first > b->first) - (a->first < b->first);
}

void nb_ranges_tidy(nb_grammar *grammar, nb_ranges *ranges) {
    if (ranges->count < 2)
        return;
    nb_spend(grammar, 4 * (size_t)ranges->count);
    nb_code_range *items = ranges->items, *last = items;
    qsort(items, ranges->count, sizeof *items, compare_ranges);
    for (uint32_t i = 1; i < ranges->count; i++) {
        if (items[i].first <= last->last + 1)
            last->last = NB_MAX(last->last, items[i].last);
        else
            *++last = items[i];
    }
    ranges->count = (uint32_t)(last - items) + 1;
}

void nb_ranges_invert(nb_grammar *grammar, nb_ranges *ranges) {
    nb_ranges_tidy(grammar, ranges);
    uint32_t count = 0, next = 0;
    for (uint32_t i = 0; i < ranges->count; i++) {
        nb_code_range range = ranges->items[i];
        if (range.first > next)
            ranges->items[count++] = (nb_code_range){next, range.first - 1};
        next = range.last + 1;
    }
    ranges->count = count;
    nb_ranges_add(grammar, ranges, &(nb_code_range){next, NB_LAST_CODE_POINT}, 1);
}

const nb_code_range *nb_ranges_find(const nb_ranges *ranges, uint32_t code) {
    uint32_t low = 0, high = ranges->count;
    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (ranges->items[middle].last < code)
            low = middle + 1;
        else
            high = middle;
    }
    return low < ranges->count ? &ranges->items[low] : NULL;
}

bool nb_ranges_hold(const nb_ranges *ranges, uint32_t first, uint32_t last) {
    const nb_code_range *range = nb_ranges_find(ranges, first);
    return range && range->first <= first && range->last >= last;
}
