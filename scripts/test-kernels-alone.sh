#!/usr/bin/env bash
# Builds, installs and uses the kernel library with nothing in sight but a C compiler and CMake. Arguments go to CMake.
set -euo pipefail
source "$(dirname "$0")/setup.sh"
make_scratch
mkdir "$scratch/path"
for tool in cc as ld ar ranlib objcopy uname cmake ninja; do
    ln -s "$(command -v $tool)" "$scratch/path"
done
cp -r CMakeLists.txt CHANGELOG.md LICENSE cmake docs include src examples/kernels.c "$scratch"
cd "$scratch"

bare() { env -i PATH="$scratch/path" "$@"; }
bare cmake -B build -G Ninja --log-level=WARNING -DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF -DCMAKE_INSTALL_LIBDIR=lib \
    -DNIBBLE_ENGINE=OFF -DNIBBLE_CUDA=OFF "$@"
bare cmake --build build
bare cmake --install build --prefix usr
bare cc kernels.c -Iusr/include -Lusr/lib -lnibble-kernels -Wl,-rpath,"$PWD/usr/lib" -o kernels
./kernels | grep ': 20.00 60.00'
if ldd usr/lib/libnibble-kernels.so | grep -vE 'linux-vdso|ld-linux|lib(c|m|dl|pthread)\.so'; then
    echo "The kernel library needs more than libc." >&2
    exit 1
fi
