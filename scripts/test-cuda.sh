#!/usr/bin/env bash
# What CI cannot do, for a machine with a GPU: the tests on it, then on the code for older cards, then under
# compute-sanitizer. Arguments go to CMake.
set -euo pipefail
export NIBBLE_REQUIRE_CUDA=1
source "$(dirname "$0")/test.sh"

# Through the engine, the wide layers and the families reach every kernel that the C tests do not.
# Under racecheck, one of those tests can take minutes.
engine_tests=(python -m pytest -q -k cuda tests/python/models/test_{wide_layers,families,ranges}.py)
for prefix in "env CUDA_FORCE_PTX_JIT=1" "compute-sanitizer --error-exitcode 1 --tool "{memcheck,racecheck}; do
    for test in test_kernels test_ops test_top_k test_logprobs test_sample; do
        $prefix "build/tests/$test"
    done
    $prefix "${engine_tests[@]}"
done
