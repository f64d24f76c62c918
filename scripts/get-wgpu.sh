#!/usr/bin/env bash
# Unpacks conda-forge's wgpu-native 27 and its headers into .wgpu, where the build looks for them. It needs no conda:
# a package is a zip file around a tar file, and CMake reads both. CONDA_CHANNEL_ALIAS may name a mirror.
set -euo pipefail
cd "$(dirname "$0")/.."
[ ! -e .wgpu/lib/libwgpu_native.so ] || exit 0
if [ "$(uname -sm)" != "Linux x86_64" ]; then
    echo "This fetches wgpu-native for x86-64 Linux only; docs/webgpu.md says how to use another build." >&2
    exit 1
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
unpack() {
    curl -fsSL --retry 2 --connect-timeout 20 -o "$scratch/package" \
        "${CONDA_CHANNEL_ALIAS:-https://conda.anaconda.org}/conda-forge/$1/$2.conda"
    sha256sum --check --quiet <<<"$3  $scratch/package"
    cmake -E chdir "$scratch" cmake -E tar xf package
    cmake -E chdir "$scratch/prefix" cmake -E tar xf "../pkg-$2.tar.zst"
}
mkdir "$scratch/prefix"
unpack noarch webgpu-headers-0.0.0.2024.11.12.bac5208-h707e725_0 \
    a5a2f936022d12868b621b494c0c66871dbdf5be07e58d6fec663b5328a1aa19
unpack linux-64 wgpu-native-27.0.4.0-h10efecc_0 a4fe4bc45c9942b6d40cfa7cdf26b2383d0baca7ff7e4452b7940ce6ae0f8168
rm -rf .wgpu
mv "$scratch/prefix" .wgpu
