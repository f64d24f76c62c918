/* The operations of every back end and CPU tier against the reference: see ops/trial.h. test_reference.c
 * checks the reference itself. EXPAND and GATHER run only as public kernels, so test_kernels.c compares
 * those. */
#include "devices.h"
#include "ops/cases.h"

/* For sizes that only a GPU treats in another way. The best CPU tier keeps these cases running in CI. */
#define ON_GPUS_AND_ONE_TIER(test)                                                                           \
    ON_DEVICE(test, "cpu"), ON_DEVICE(test, "cuda"), ON_DEVICE(test, WEBGPU_HARDWARE)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EVERY_DEVICE(embeddings),
        ON_EVERY_DEVICE(angles),
        ON_EVERY_DEVICE(norms),
        ON_EVERY_DEVICE(routes),
        ON_EVERY_DEVICE(picked_rows),
        ON_EVERY_DEVICE(linear_products),
        ON_EVERY_DEVICE(logits),
        ON_EVERY_DEVICE(expert_products),
        ON_GPUS_AND_ONE_TIER(large_products),
        ON_EVERY_DEVICE(attention_options),
        ON_FAST_DEVICES(attention_sizes),
        ON_GPUS_AND_ONE_TIER(long_contexts),
        ON_DEVICE(long_prompts_on_a_gpu, "cuda"),
        ON_DEVICE(long_contexts_repeat_their_bits, "cpu"),
        ON_DEVICE(long_contexts_repeat_their_bits, "cuda"),
        ON_EVERY_TIER(decoding_has_the_bits_of_prefill),
        ON_EVERY_TIER(coded_cache_options),
        ON_DEVICE(coded_caches_in_brief, "webgpu:binding=8192"), /* which takes the pages in turns */
        ON_DEVICE(coded_cache_options, WEBGPU_HARDWARE),
        ON_EVERY_TIER(coded_cache_sizes),
        ON_DEVICE(coded_cache_sizes, WEBGPU_HARDWARE),
        ON_EVERY_TIER(coded_decoding_has_the_bits_of_prefill),
        ON_EVERY_DEVICE(delta_steps),
        ON_DEVICE(delta_steps, "webgpu:binding=49152,groups=61,no-subgroups"), /* a few states to a binding */
        ON_EVERY_DEVICE(delta_sizes),
        ON_DEVICE(long_delta_sequences, "cpu"),
        ON_DEVICE(long_delta_sequences, "cuda"),
        ON_DEVICE(long_delta_sequences, "webgpu"),
        ON_EVERY_TIER(delta_has_the_same_bits_in_any_steps),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
