/* Reads every cut copy of a LiteRT file, and seeded changed ones, and gathers from each table that they
 * give. Each copy is a heap block of its exact size, so that the sanitizers see any read past it.
 * Prints how many cut copies opened, how many changed ones did, and how many tables were gathered. */
#include "base/numbers.h"
#include "format/litert.h"
#include "uses.h"

#include <stdio.h>
#include <stdlib.h>

static nb_device *device;
static unsigned gathered;

static void require(bool condition, const char *what) {
    if (condition)
        return;
    fprintf(stderr, "%s (%s)\n", what, nb_error_message());
    exit(2);
}

static void gather_both_ends(const nb_int4_table *table) {
    require(use_table(table, device, &(uint64_t){0}) == NB_OK, "the gather refused a table");
    gathered++;
}

/* Frees the copy. */
static bool opens(uint8_t *copy, size_t bytes) {
    nb_litert *file = calloc(1, sizeof *file);
    require(file, "out of memory");
    file->mapping = (nb_mapping){copy, bytes};
    bool opened = nb_litert_read(file) == NB_OK && nb_litert_find_tables(file) == NB_OK;
    require(opened || !strstr(nb_error_message(), "memory"), "a small file used up the memory");
    const char *name;
    for (size_t i = 0; opened && (name = nb_litert_table_name(file, i)); i++) {
        const nb_int4_table *table;
        nb_status status = nb_litert_get_table(file, name, &table);
        require(status == NB_OK || status == NB_ERROR_UNSUPPORTED, "a listed table was not found");
        if (status == NB_OK)
            gather_both_ends(table);
    }
    file->mapping = (nb_mapping){0};
    nb_litert_close(file);
    free(copy);
    return opened;
}

static uint8_t *copy_of(nb_mapping whole, size_t bytes) {
    uint8_t *copy = malloc(bytes);
    require(copy, "out of memory");
    return memcpy(copy, whole.data, bytes);
}

/* Skips the runs of zeros between a bundle's sections. */
static size_t pick_place(nb_mapping whole, unsigned *seed) {
    static const uint8_t zeros[16];
    for (;;) {
        size_t place = (size_t)rand_r(seed) % whole.bytes;
        if (memcmp(whole.data + place, zeros, NB_MIN(sizeof zeros, whole.bytes - place)) != 0 ||
            rand_r(seed) % 256 == 0)
            return place;
    }
}

int main(int count, char **arguments) {
    require(count == 3, "usage: probe_litert FILE CHANGES");
    nb_mapping whole;
    require(nb_mapping_open(arguments[1], &whole) == NB_OK && nb_device_open("cpu", 1, &device) == NB_OK,
            "cannot start");
    unsigned cut = 0, changed = 0, seed = 1;
    for (size_t bytes = 1; bytes < whole.bytes; bytes++)
        cut += opens(copy_of(whole, bytes), bytes);
    static const uint8_t telling[] = {0, 1, 2, 4, 8, 17, 20, 0x7f, 0x80, 0xff};
    for (long i = strtol(arguments[2], NULL, 10); i > 0; i--) {
        uint8_t *copy = copy_of(whole, whole.bytes);
        for (long change = 0; change <= i % 3; change++) {
            int value = rand_r(&seed);
            copy[pick_place(whole, &seed)] = i % 2 ? (uint8_t)value : telling[value % sizeof telling];
        }
        changed += opens(copy, whole.bytes);
    }
    printf("%u %u %u\n", cut, changed, gathered);
    nb_device_close(device);
    nb_mapping_close(&whole);
    return 0;
}
