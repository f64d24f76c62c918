#!/usr/bin/env bash
# Installs the last commit with pip, and then a wheel of the checkout, each into a new environment, and runs a real
# model in both. Arguments go to wheel.sh.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
need_packages git
make_scratch
model=${NIBBLE_TEST_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
question='What is the capital of France?'

# Makes the environment $1; the other arguments go to pip install.
install_and_run() (
    cd "$scratch"
    python3 -m venv "$1"
    export PATH=$scratch/$1/bin:$PATH NIBBLE_CACHE=$scratch/cache
    pip install --quiet "${@:2}"
    nibble run "$model" "$question" -n 16 | grep Paris
    python -I -c 'import importlib.metadata, sys, nibble
assert nibble.__version__ == importlib.metadata.version("nibble")
print("".join(nibble.Model(sys.argv[1]).generate(sys.argv[2], 16)))' "$model" "$question" | grep Paris
)

# The CUDA code takes minutes to compile; the wheel covers it.
install_and_run from-git --config-settings=cmake.define.NIBBLE_CUDA=OFF "git+file://$PWD"

NIBBLE_DIST=$scratch/dist scripts/wheel.sh "$@"
install_and_run from-wheel "$scratch"/dist/*.whl
[ "${NIBBLE_REQUIRE_WEBGPU:-}" != 1 ] || "$scratch"/from-wheel/bin/nibble devices | grep webgpu
if ldd "$scratch"/from-wheel/lib/*/site-packages/nibble/nibble | grep '=>' |
    grep -vE "=> $scratch/|lib(c|m|dl|rt|pthread|resolv|z|gcc_s)\.so"; then
    echo "The wheel lacks these libraries." >&2
    exit 1
fi
