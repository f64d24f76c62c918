#include "backend/cpu/cpu.h"
#include "base/error.h"

#ifdef __x86_64__
#include <cpuid.h>

/* The builtin also checks that the system saves the wide registers, but not every compiler's knows F16C. */
static bool has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

nb_status nb_cpu_find_tier(const char *name, const nb_cpu_tier **tier) {
    const struct {
        const nb_cpu_tier *tier;
        bool runs;
    } tiers[] = {
#ifdef __x86_64__
        {&nb_tier_avx512vnni, has_avx512() && __builtin_cpu_supports("avx512vnni")},
        {&nb_tier_avx512, has_avx512()},
        {&nb_tier_avx2, has_avx2()},
#elif defined(__aarch64__)
        {&nb_tier_neon, getauxval(AT_HWCAP) & HWCAP_ASIMDDP},
#endif
        {&nb_tier_portable, true},
    };
    for (size_t i = 0; i < NB_COUNT(tiers); i++) {
        if (tiers[i].runs && (!name || strcmp(name, tiers[i].tier->name) == 0)) {
            *tier = tiers[i].tier;
            return NB_OK;
        }
    }
    static const char *const elsewhere[] = {"avx2", "avx512", "avx512vnni", "neon"};
    for (size_t i = 0; name && i < NB_COUNT(elsewhere); i++)
        if (strcmp(name, elsewhere[i]) == 0)
            return NB_FAIL(NB_ERROR_DEVICE, "device cpu:%s is not available on this processor", name);
    return NB_FAIL(NB_ERROR_ARGUMENT,
                   "unknown device \"cpu:%s\": give portable, avx2, avx512, avx512vnni or neon",
                   name ? name : "");
}
