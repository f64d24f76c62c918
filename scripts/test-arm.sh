#!/usr/bin/env bash
# Cross-builds the kernels for 64-bit Arm and runs their tests under qemu-user. Arguments go to CMake.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
if ! dpkg --print-foreign-architectures | grep -qx arm64; then
    if [ "$(id -u)" = 0 ]; then dpkg --add-architecture arm64; else sudo dpkg --add-architecture arm64; fi
fi
need_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross libcmocka-dev:arm64 qemu-user
build build-arm arm "$@"
QEMU_CPU=neoverse-n1 NIBBLE_ONLY_DEVICE=cpu:neon ctest --test-dir build-arm --output-on-failure -j "$(nproc)"
# Without the dot product, the library must choose the portable tier.
qemu-aarch64 -cpu cortex-a53 build-arm/tests/example_kernels | grep portable
