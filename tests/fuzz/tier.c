/* Takes the place of tiers.c, so that the other tiers need not be built. */
#include "backend/cpu/cpu.h"

nb_status nb_cpu_find_tier(const char *name, const nb_cpu_tier **tier) {
    (void)name;
    *tier = &nb_tier_portable;
    return NB_OK;
}
