/* The name of a key or a tensor, held by value. Names are made of our own words and a few numbers. */
#ifndef NB_MODEL_NAME_H
#define NB_MODEL_NAME_H

enum { NB_NO_LAYER = -1, NB_MAX_LAYERS = 1024, NB_MAX_HEADS = 1024, NB_NAME_BYTES = 128 };

typedef struct nb_name {
    char text[NB_NAME_BYTES];
} nb_name;

nb_name nb_name_of(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Our own names with commas between them, for a message. A zeroed list is empty. */
typedef struct nb_name_list {
    char text[3 * NB_NAME_BYTES];
} nb_name_list;

void nb_name_list_add(nb_name_list *list, const char *name);

#endif
