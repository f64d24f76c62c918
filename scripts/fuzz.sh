#!/usr/bin/env bash
# Fuzzes each parser under AddressSanitizer and UndefinedBehaviorSanitizer.
#   scripts/fuzz.sh                        a short run from the seeds, with a fixed random seed
#   scripts/fuzz.sh SECONDS [TARGET...]    that long for each target, going on from build-fuzz/corpus
# An input that fails is left in build-fuzz/findings. To run it again, in build-fuzz:
#   NIBBLE_FUZZ_SCRATCH=/tmp ./TARGET findings/FILE
set -euo pipefail
source "$(dirname "$0")/setup.sh"
need_packages clang libclang-rt-dev llvm
need_python tests/requirements.txt
cmake -S tests/fuzz -B build-fuzz -G Ninja -DCMAKE_C_COMPILER=clang --log-level=WARNING >/dev/null
cmake --build build-fuzz >&2
PYTHONPATH=tests/python/support python tests/fuzz/seeds.py build-fuzz

cd build-fuzz
NIBBLE_FUZZ_SCRATCH=$(mktemp -d -p /dev/shm)
export NIBBLE_FUZZ_SCRATCH
trap 'rm -rf "$NIBBLE_FUZZ_SCRATCH"' EXIT
targets=("${@:2}")
[ ${#targets[@]} -gt 0 ] || targets=(gguf safetensors lora settings litert tokenizer jinja calls regex schema requests table hub saved_chat)

# Takes the seconds, which are empty for the short run, and the target.
fuzz() {
    local target=$2 corpus=$NIBBLE_FUZZ_SCRATCH/corpus-$2 length=(-seed=1 -runs=3000)
    [ "$target" != calls ] || length=(-seed=1 -runs=500) # each compiles a grammar and makes many masks
    [ -z "$1" ] || corpus=corpus/$target length=(-max_total_time="$1" -entropic_scale_per_exec_time=1)
    mkdir -p "$corpus" findings "$NIBBLE_FUZZ_SCRATCH/$target"
    NIBBLE_FUZZ_SCRATCH=$NIBBLE_FUZZ_SCRATCH/$target "./$target" "${length[@]}" -timeout=60 -dict="seeds/$target.dict" \
        -artifact_prefix="findings/$target-" "$corpus" "seeds/$target" 2>"$target.log" ||
        { tail -n 60 "$target.log" >&2; return 1; }
    echo "$target: $(grep DONE "$target.log")"
}
export -f fuzz
printf '%s\n' "${targets[@]}" | xargs -P "$(nproc)" -n 1 bash -c 'fuzz "$@"' fuzz "${1:-}"
