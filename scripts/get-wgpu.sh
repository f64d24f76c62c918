#!/usr/bin/env bash
# Installs conda-forge's wgpu-native 27 and its headers into .wgpu, where the build looks for them. It needs no conda:
# py-rattler, the conda project's own client on PyPI, is installed for the occasion. CONDA_CHANNEL_ALIAS may name a
# mirror.
set -euo pipefail
cd "$(dirname "$0")/.."
[ ! -e .wgpu/lib/libwgpu_native.so ] || exit 0
if [ "$(uname -sm)" != "Linux x86_64" ]; then
    echo "This fetches wgpu-native for x86-64 Linux only; docs/webgpu.md says how to use another build." >&2
    exit 1
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
python3 -m venv "$scratch/venv"
"$scratch/venv/bin/pip" install --quiet --disable-pip-version-check py-rattler==0.30.0
XDG_CACHE_HOME=$scratch "$scratch/venv/bin/python" - "${CONDA_CHANNEL_ALIAS:+$CONDA_CHANNEL_ALIAS/}conda-forge" \
    "$scratch/prefix" <<'END'
import asyncio, os, sys, rattler

WANTED = {
    "wgpu-native": "a4fe4bc45c9942b6d40cfa7cdf26b2383d0baca7ff7e4452b7940ce6ae0f8168",  # 27.0.4.0
    "webgpu-headers": "a5a2f936022d12868b621b494c0c66871dbdf5be07e58d6fec663b5328a1aa19",  # of 2024.11.12
}

async def install(channel, prefix):
    specs = [f"{name}[sha256={digest}]" for name, digest in WANTED.items()]
    solved = await rattler.solve([channel], specs, virtual_packages=rattler.VirtualPackage.detect())
    # Without conda's libgcc, which would take the place of the system's.
    await rattler.install([each for each in solved if each.name.normalized in WANTED], prefix, show_progress=False)

asyncio.run(install(*sys.argv[1:]))
os._exit(0)  # rattler's threads can crash an interpreter that is shutting down
END
rm -rf .wgpu
mv "$scratch/prefix" .wgpu
