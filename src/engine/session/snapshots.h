/* A delta net's state cannot be cut back, and a sliding window forgets. A snapshot keeps both as they were at
 * one position, so that a sequence can go back there without reading all its tokens again.
 *
 * Snapshots form a tree. Each sequence names its latest, and each snapshot the one before it, so forks share
 * them. One that nothing names is freed. When there are too many, the one that is worth least is dropped. */
#ifndef NB_ENGINE_SESSION_SNAPSHOTS_H
#define NB_ENGINE_SESSION_SNAPSHOTS_H

#include "engine/session/capacity.h"
#include "engine/session/pool.h"

enum { NB_SNAPSHOT_INTERVAL = 256 };

/* Why a snapshot is kept. A sequence has at most one of each of the last two, and they have most of the room.
 */
typedef enum nb_snapshot_use {
    NB_ON_THE_WAY,
    NB_BRANCH_POINT, /* a sequence has gone back to here before */
    NB_RESUME_POINT, /* one is expected to, as for a chat's next turn */
} nb_snapshot_use;

typedef struct nb_snapshot {
    struct nb_snapshot *parent; /* NULL for a sequence's first */
    uint32_t references;        /* by sequences and by children; 0 if it is unused */
    uint32_t position;          /* the number of tokens before it */
    nb_snapshot_use use;
    uint64_t last_use; /* by the clock */

    bool has_state;
    uint32_t state;
    uint32_t *pages; /* the window's, which end at the position */
    uint32_t page_count;
} nb_snapshot;

typedef struct nb_snapshots {
    nb_capacity room;
    nb_page_pool *window_pool, *states;
    nb_snapshot *all; /* one more than there is room for, so that a new one can be weighed against the rest */
    uint32_t count;
    nb_snapshot **latest;  /* of each sequence, or NULL */
    uint32_t *pins;        /* for each page of the window's pool, how many snapshots hold it */
    uint32_t pinned_pages; /* that any holds */
    uint64_t clock;        /* counts the tokens that have run */
} nb_snapshots;

nb_status nb_snapshots_create(nb_snapshots *snapshots, nb_arena *arena, nb_capacity room,
                              nb_page_pool *window_pool, nb_page_pool *states);

/* The sequence's last one with at most `length` tokens before it, or NULL. */
nb_snapshot *nb_snapshot_within(const nb_snapshots *snapshots, uint32_t sequence, size_t length);
/* `latest` may be NULL. */
void nb_snapshots_set_latest(nb_snapshots *snapshots, uint32_t sequence, nb_snapshot *latest);
/* Adds a sequence's latest, with the position, use, last_use and pages of `wanted`. Returns it, or NULL if it
 * is worth less than those it would displace. For a model with states, one is then free for the caller to
 * give it. */
nb_snapshot *nb_snapshots_add(nb_snapshots *snapshots, uint32_t sequence, nb_snapshot wanted);
/* It takes that use over from any before it. */
void nb_snapshot_set_use(nb_snapshot *snapshot, nb_snapshot_use use);

#endif
