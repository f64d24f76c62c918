#!/usr/bin/env bash
# What CI cannot do, for a machine with a GPU. Each part takes under ten minutes; with no arguments, all run.
# Usage: scripts/test-cuda.sh [PART...]
#
#   tests              every test that runs on CUDA
#   sm80               the kernels and the engine, on the code for cards other than Hopper
#   memcheck           the same, under compute-sanitizer
#   memcheck-hybrids   the same for Qwen 3.5, its snapshots, and Gemma 4's mixture of experts
#   racecheck          the kernels' use of shared memory
#   racecheck-layers   the same for wide layers, which only the engine reaches
#   racecheck-hybrids  the same for Qwen 3.5 and Gemma 4's mixture of experts
#
# It installs what is missing and builds, unless NIBBLE_BUILD_DIR names a finished build of the preset `test`.
set -euo pipefail
all_parts=(tests sm80 memcheck memcheck-hybrids racecheck racecheck-layers racecheck-hybrids)
parts=("$@")
[ ${#parts[@]} -gt 0 ] || parts=("${all_parts[@]}")
if [ -z "${NIBBLE_BUILD_DIR:-}" ]; then
    source "$(dirname "$0")/setup.sh"
    need_packages libcmocka-dev
    need_python tests/requirements.txt
    build build test
    export NIBBLE_BUILD_DIR=$PWD/build
else
    NIBBLE_BUILD_DIR=$(realpath "$NIBBLE_BUILD_DIR")
    cd "$(dirname "$0")/.."
fi
programs=$NIBBLE_BUILD_DIR/tests
export NIBBLE_REQUIRE_CUDA=1 NIBBLE_ONLY_DEVICE=cuda OMP_NUM_THREADS=1

# These three put their arguments before the programs that they run.
kernel_tests() {
    printf '%s\n' "$programs"/test_{kernels,ops,top_k,logprobs,sample} | xargs -P 5 -n 1 "$@"
}
engine_tests() {
    "$@" python -m pytest -q -n 4 -k cuda tests/python/models/test_{wide_layers,families,ranges}.py
}
hybrid_tests() {
    "$@" python -m pytest -q -n 4 -k 'cuda and not gemma3' tests/python/models/test_{qwen3_5,gemma4_experts}.py \
        tests/python/server/test_server_snapshots.py
}
sanitizer=(compute-sanitizer --error-exitcode 1 --launch-timeout 0 --target-processes all --tool)

for part in "${parts[@]}"; do
    printf '\n==== %s (at %d s)\n' "$part" "$SECONDS"
    case $part in
    tests)
        kernel_tests env
        "$programs/test_device"
        "$programs/test_kernel_edges"
        "$programs/test_layouts"
        "$programs/test_session"
        python -m pytest -q -n auto --maxprocesses 8 --dist loadfile -k cuda
        ;;
    sm80)
        kernel_tests env CUDA_FORCE_PTX_JIT=1
        engine_tests env CUDA_FORCE_PTX_JIT=1
        hybrid_tests env CUDA_FORCE_PTX_JIT=1
        ;;
    memcheck)
        kernel_tests "${sanitizer[@]}" memcheck
        engine_tests "${sanitizer[@]}" memcheck
        ;;
    memcheck-hybrids) hybrid_tests "${sanitizer[@]}" memcheck ;;
    racecheck) kernel_tests "${sanitizer[@]}" racecheck ;;
    racecheck-layers)
        "${sanitizer[@]}" racecheck python -m pytest -q -n 4 -k cuda tests/python/models/test_wide_layers.py
        ;;
    racecheck-hybrids)
        "${sanitizer[@]}" racecheck python -m pytest -q -n 4 -k 'cuda and (qwen3_5 or gemma4_moe)' \
            tests/python/models/test_{qwen3_5,families}.py::test_checkpoints
        ;;
    *)
        echo "There is no part '$part'. The parts are: ${all_parts[*]}." >&2
        exit 2
        ;;
    esac
done
printf '\n==== passed (at %d s)\n' "$SECONDS"
