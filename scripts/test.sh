#!/usr/bin/env bash
# Installs what is missing, builds build/nibble, and runs all tests. Arguments go to CMake.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
need_packages libcmocka-dev groff-base qemu-user locales libvulkan1 mesa-vulkan-drivers

# Installing keeps one core busy at most, so the build goes on beside it.
{
    need_python tests/requirements.txt
    scripts/get-llama-cpp.sh || echo "Going on without all of llama.cpp." >&2
} &
installing=$!
trap wait EXIT
build build test "$@"
wait "$installing"
use_python

ctest --test-dir build --parallel "$(nproc)" --output-on-failure
run_pytest
