#include "base/cores.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/pool.h"
#include "devices.h"

#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>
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
    /* A name, then a file's text, or NULL for a folder. */
    static const char *const tree[][2] = {{"a", NULL},
                                          {"a/b", NULL},
                                          {"a/cpu.max", "350000 100000\n"},
                                          {"a/b/cpu.max", "max 100000\n"},
                                          {"cpu,cpuacct", NULL},
                                          {"cpu,cpuacct/cpu.cfs_quota_us", "50000\n"},
                                          {"cpu,cpuacct/cpu.cfs_period_us", "100000\n"},
                                          {"version2", "0::/a/b\n"},
                                          {"version1", "4:memory:/a\n1:cpu,cpuacct:/docker/1\n"},
                                          {"unlimited", "0::/\n"}};
    char root[] = "cgroup-XXXXXX";
    assert_true(mkdtemp(root) && chdir(root) == 0);
    for (size_t i = 0; i < NB_COUNT(tree); i++) {
        FILE *file = tree[i][1] ? fopen(tree[i][0], "w") : NULL;
        assert_true(file ? fputs(tree[i][1], file) >= 0 && fclose(file) == 0 : mkdir(tree[i][0], 0700) == 0);
    }
    assert_int_equal(nb_cgroup_cores("version2", "."), 3);
    assert_int_equal(nb_cgroup_cores("version1", "."), 1);
    assert_int_equal(nb_cgroup_cores("unlimited", "."), UINT32_MAX);
    for (size_t i = NB_COUNT(tree); i-- > 0;)
        remove(tree[i][0]);
    assert_true(chdir("..") == 0 && rmdir(root) == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(halves_round_to_nearest_even), cmocka_unit_test(a_struct_has_the_librarys_size),
        cmocka_unit_test(pool_with_more_threads_than_cores),
        cmocka_unit_test(idle_pool_sleeps_and_survives_a_fork), cmocka_unit_test(cgroup_quotas)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
