#ifndef NIBBLE_CLI_BENCH_H
#define NIBBLE_CLI_BENCH_H

#include "common/common.h"

/* Times the cases whose names hold `filter`, or all of them if it is NULL. */
bool bench_kernels(const char *filter);

#endif
