/* Every kernel of a tier. TIER_KERNELS fills the table. */
#include "backend/cpu/simd/activate.h"
#include "backend/cpu/simd/attend.h"
#include "backend/cpu/simd/decode.h"
#include "backend/cpu/simd/delta.h"
#include "backend/cpu/simd/log_sum_exp.h"
#include "backend/cpu/simd/multiply.h"
#include "backend/cpu/simd/prepare.h"
#include "backend/cpu/simd/rotate.h"

/* Several streams keep more lines in flight than one. */
static uint32_t scan(const uint8_t *memory, size_t bytes) {
    enum { STREAMS = 4 };
    words seen = {0};
    for (size_t at = 0; at < bytes / STREAMS; at += NB_LINE_BYTES) {
        UNROLL for (size_t stream = 0; stream < STREAMS; stream++) {
            const uint8_t *line = memory + stream * (bytes / STREAMS) + at;
            __builtin_prefetch(line + FAR_BYTES, 0, 2);
            seen ^= load_words(line);
        }
    }
    return seen[0];
}

#define TIER_KERNELS                                                                                         \
    inverse_rms, prepare, multiply, activate, apply_gates, rotate_and_store, attend, convolve,               \
        apply_delta_rule, log_sum_exp, expand, gather, scan
