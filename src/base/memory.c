#include "base/memory.h"

#include "base/cgroup.h"
#include "base/numbers.h"

enum { KIB = 1024, NEVER_OVERCOMMIT = 2 };

static int64_t read_number(const char *folder, const char *name, const char *key, int64_t absent) {
    int64_t numbers[2] = {absent};
    nb_read_file_numbers(folder, name, key, numbers);
    return numbers[0];
}

static uint64_t room_under(int64_t limit, int64_t held) {
    if (limit == INT64_MAX)
        return UINT64_MAX;
    return held < limit ? (uint64_t)(limit - NB_MAX(held, 0)) : 0;
}

/* A version's names. Past `high` the kernel does not kill, but swaps and throttles. */
typedef struct cgroup_names {
    const char *max, *high, *used, *active_files, *inactive_files;
} cgroup_names;

/* The lists of file pages leave out tmpfs and shared memory, which the count of the cache takes in. */
static const cgroup_names versions[] = {
    {"memory.max", "memory.high", "memory.current", "active_file ", "inactive_file "},
    {"memory.limit_in_bytes", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file ",
     "total_inactive_file "},
};

static uint64_t folder_room(const char *folder) {
    for (const cgroup_names *names = versions; names < versions + NB_COUNT(versions); names++) {
        int64_t max = read_number(folder, names->max, "", INT64_MAX);
        int64_t high = read_number(folder, names->high, "", INT64_MAX);
        int64_t limit = NB_MIN(max, high);
        if (limit == INT64_MAX)
            continue;
        int64_t held = read_number(folder, names->used, "", 0) -
                       read_number(folder, "memory.stat", names->active_files, 0) -
                       read_number(folder, "memory.stat", names->inactive_files, 0);
        return room_under(limit, held);
    }
    return UINT64_MAX;
}

static uint64_t available(const char *proc) {
    int64_t kibibytes = read_number(proc, "meminfo", "MemAvailable:", -1);
    return kibibytes < 0 ? UINT64_MAX : (uint64_t)kibibytes * KIB;
}

static uint64_t rlimit_room(const char *proc, const char *limit, const char *mapped) {
    return room_under(read_number(proc, "self/limits", limit, INT64_MAX),
                      read_number(proc, "self/status", mapped, 0) * KIB);
}

/* Under strict overcommit, memory counts from when it is mapped. */
static uint64_t commit_room(const char *proc) {
    if (read_number(proc, "sys/vm/overcommit_memory", "", 0) != NEVER_OVERCOMMIT)
        return UINT64_MAX;
    int64_t taken = read_number(proc, "meminfo", "Committed_AS:", 0) +
                    read_number(proc, "sys/vm/admin_reserve_kbytes", "", 0) +
                    read_number(proc, "sys/vm/user_reserve_kbytes", "", 0);
    return room_under(read_number(proc, "meminfo", "CommitLimit:", 0) * KIB, taken * KIB);
}

uint64_t nb_usable_memory_in(const char *proc, const char *membership, const char *root) {
    const uint64_t rooms[] = {available(proc), nb_cgroup_least(membership, root, "memory", folder_room),
                              rlimit_room(proc, "Max address space", "VmSize:"),
                              rlimit_room(proc, "Max data size", "VmData:"), commit_room(proc)};
    uint64_t least = UINT64_MAX;
    for (size_t i = 0; i < NB_COUNT(rooms); i++)
        least = NB_MIN(least, rooms[i]);
    return least;
}

uint64_t nb_usable_memory(void) {
    return nb_usable_memory_in("/proc", NB_CGROUP_MEMBERSHIP, NB_CGROUP_ROOT);
}
