#include "base/cgroup.h"
#include "base/cores.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/numbers.h"
#include "base/pool.h"
#include "devices.h"
#include "tree.h"

#include <math.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static void halves_round_to_nearest_even(void **state) {
    (void)state;
    for (uint16_t bits = 0; bits < 0x7c00; bits++) {
        int exponent = bits >> 10;
        double step = ldexp(1, exponent + !exponent - 25),
               value = ((bits & 1023) + (exponent ? 1024 : 0)) * step;
        assert_true(nb_half_to_float(bits) == value && nb_half_to_float(bits | 0x8000) == -value);
        float middle = (float)(value + step / 2);
        assert_int_equal(nb_float_to_half(nextafterf(middle, 0)), bits);
        assert_int_equal(nb_float_to_half(-middle), 0x8000 | (bits + bits % 2));
        assert_int_equal(nb_float_to_half(nextafterf(middle, INFINITY)), bits + 1);
    }
    assert_true(isinf(nb_half_to_float(nb_float_to_half(1e9F))) &&
                isnan(nb_half_to_float(nb_float_to_half(NAN))));
}

static void a_struct_has_the_librarys_size(void **state) {
    (void)state;
    struct {
        size_t size, known;
    } current;
    size_t given[] = {sizeof current, 7, 0};
    assert_ok(NB_READ_SIZED(current, given));
    assert_int_equal(current.known, 7);
    for (given[0] = 0; given[0] <= sizeof given; given[0]++)
        if (given[0] != sizeof current)
            assert_int_equal(NB_READ_SIZED(current, given), NB_ERROR_ARGUMENT);
}

static void count_visit(void *context, size_t item) {
    atomic_fetch_add((atomic_uint *)context + item, 1);
}

static bool runs_each_item_once(nb_pool *pool, size_t jobs) {
    enum { MOST = 37 };
    for (size_t job = 0; job < jobs; job++) {
        atomic_uint visits[MOST] = {0};
        nb_pool_run(pool, job % MOST, count_visit, visits);
        for (size_t i = 0; i < MOST; i++)
            if (visits[i] != (i < job % MOST))
                return false;
    }
    return true;
}

static void pool_with_more_threads_than_cores(void **state) {
    (void)state;
    nb_pool *pool;
    assert_ok(nb_pool_create(NB_MIN(8 * nb_usable_cores(), NB_MAX_THREADS), &pool));
    assert_true(runs_each_item_once(pool, 200000));
    nb_pool_free(pool);
}

static void idle_pool_sleeps_and_survives_a_fork(void **state) {
    (void)state;
    nb_pool *pool;
    assert_ok(nb_pool_create(4, &pool));
    assert_true(runs_each_item_once(pool, 100));
    usleep(100000);
    clock_t before = clock();
    usleep(200000);
    assert_in_range(clock() - before, 0, CLOCKS_PER_SEC / 50);
    pid_t child = fork();
    bool works = runs_each_item_once(pool, 100);
    nb_pool_free(pool);
    if (child == 0)
        _exit(!works);
    int status = -1;
    waitpid(child, &status, 0);
    assert_true(works && status == 0);
}

static void cgroup_quotas(void **state) {
    (void)state;
    static const tree_entry tree[] = {{"a/cpu.max", "350000 100000\n"},
                                      {"a/b/cpu.max", "max 100000\n"},
                                      {"cpu,cpuacct/cpu.cfs_quota_us", "50000\n"},
                                      {"cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
                                      {"version2", "0::/a/b\n"},
                                      {"version1", "4:memory:/a\n1:cpu,cpuacct:/docker/1\n"},
                                      {"unlimited", "0::/\n"}};
    char *root = enter_tree(tree, NB_COUNT(tree));
    assert_int_equal(nb_cgroup_cores("version2", "."), 3);
    assert_int_equal(nb_cgroup_cores("version1", "."), 1);
    assert_int_equal(nb_cgroup_cores("unlimited", "."), UINT32_MAX);
    leave_tree(root);
}

static void usable_memory(void **state) {
    (void)state;
    static const tree_entry tree[] = {
        {"meminfo", "MemTotal:  64 kB\nMemFree:  1 kB\nMemAvailable:  20 kB\n"},
        {"a/memory.max", "9000\n"},
        {"a/memory.high", "max\n"},
        {"a/memory.current", "8000\n"},
        {"a/memory.stat", "anon 4000\nfile 4000\nshmem 800\ninactive_file 3000\nactive_file 200\n"},
        {"a/open/memory.max", "max\n"},
        {"a/open/memory.current", "7000\n"},
        {"a/high/memory.max", "5000\n"},
        {"a/high/memory.high", "3000\n"},
        {"a/high/memory.current", "500\n"},
        {"a/past/memory.high", "100\n"},
        {"a/past/memory.current", "150\n"},
        /* as in a container, which sees its own group as the root */
        {"memory/memory.limit_in_bytes", "7000\n"},
        {"memory/memory.usage_in_bytes", "6000\n"},
        {"memory/memory.stat",
         "inactive_file 1\nactive_file 2\ntotal_inactive_file 40\ntotal_active_file 300\n"},
        {"strict/meminfo", "MemAvailable:  20 kB\nCommitLimit:  30 kB\nCommitted_AS:  25 kB\n"},
        {"strict/sys/vm/overcommit_memory", "2\n"},
        {"strict/sys/vm/admin_reserve_kbytes", "1\n"},
        {"parent", "0::/a/open\n"},
        {"high", "0::/a/high\n"},
        {"past", "0::/a/past\n"},
        {"version1", "4:memory:/docker/1\n1:cpu,cpuacct:/a\n0::/\n"},
        {"unlimited", "0::/\n"}};
    char *root = enter_tree(tree, NB_COUNT(tree));
    assert_int_equal(nb_usable_memory_in(".", "unlimited", "."), 20480);
    assert_int_equal(nb_usable_memory_in(".", "parent", "."), 4200);
    assert_int_equal(nb_usable_memory_in(".", "high", "."), 2500);
    assert_int_equal(nb_usable_memory_in(".", "past", "."), 0);
    assert_int_equal(nb_usable_memory_in(".", "version1", "."), 1340);
    assert_int_equal(nb_usable_memory_in("strict", "unlimited", "."), 4096);
    assert_int_equal(nb_usable_memory_in("absent", "absent", "."), UINT64_MAX);
    leave_tree(root);
    assert_in_range(nb_usable_memory(), 1,
                    (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE));
}

/* The kernel itself says whether the figure is right: a little less can be mapped, and a little more not. */
static void usable_memory_under_rlimits(void **state) {
    (void)state;
    enum { ROOM = 16 << 20, SLACK = 1 << 20 };
    static const struct {
        int resource;
        const char *mapped;
    } limits[] = {{RLIMIT_AS, "VmSize:"}, {RLIMIT_DATA, "VmData:"}};
    for (size_t i = 0; i < NB_COUNT(limits); i++) {
        struct rlimit before;
        int64_t kibibytes[2] = {0};
        nb_read_file_numbers("/proc/self", "status", limits[i].mapped, kibibytes);
        assert_int_equal(getrlimit(limits[i].resource, &before), 0);
        struct rlimit lower = {(rlim_t)kibibytes[0] * 1024 + ROOM, before.rlim_max};
        assert_int_equal(setrlimit(limits[i].resource, &lower), 0);
        struct rlimit now;
        if (getrlimit(limits[i].resource, &now) != 0 || now.rlim_cur != lower.rlim_cur)
            skip(); /* an emulator ignores these limits */
        uint64_t usable = nb_usable_memory();
        void *more = mmap(NULL, usable + SLACK, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        void *less = mmap(NULL, usable - SLACK, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        assert_int_equal(setrlimit(limits[i].resource, &before), 0);
        assert_true(more == MAP_FAILED && less != MAP_FAILED);
        munmap(less, usable - SLACK);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(halves_round_to_nearest_even),
                                       cmocka_unit_test(a_struct_has_the_librarys_size),
                                       cmocka_unit_test(pool_with_more_threads_than_cores),
                                       cmocka_unit_test(idle_pool_sleeps_and_survives_a_fork),
                                       cmocka_unit_test(cgroup_quotas),
                                       cmocka_unit_test(usable_memory),
                                       cmocka_unit_test(usable_memory_under_rlimits)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
