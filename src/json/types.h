/* The types of JSON values, as bits of a set. */
#ifndef NB_JSON_TYPES_H
#define NB_JSON_TYPES_H

enum {
    NB_TYPE_NULL = 1,
    NB_TYPE_FALSE = 2,
    NB_TYPE_TRUE = 4,
    NB_TYPE_NUMBER = 8,
    NB_TYPE_STRING = 16,
    NB_TYPE_ARRAY = 32,
    NB_TYPE_OBJECT = 64,
    NB_TYPE_BOOLEAN = NB_TYPE_FALSE | NB_TYPE_TRUE,
    NB_TYPE_ANY = 127,
};

#endif
