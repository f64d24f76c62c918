"""What `cmake --install` gives, used from outside the checkout."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from conftest import present

pytestmark = pytest.mark.unsanitized
ROOT = Path(__file__).resolve().parents[2]
HEADERS = sorted(header.name for header in (ROOT / "include/nibble").glob("*.h"))
LIBRARIES = {"nibble-kernels": ["kernels.h"], "nibble": [name for name in HEADERS if name != "hub.h"]}
WITH_HUB = LIBRARIES | {"nibble-hub": ["hub.h"]}
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def run(*command, cwd=None, **env):
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def dynamic(file, tag):
    return re.findall(rf"\({tag}\).*\[(.*)\]", run("readelf", "-d", file, LC_ALL="C"))


@pytest.fixture(scope="module")
def prefix(build_dir, tmp_path_factory):
    """Moved after installing, so that nothing in it can rely on an absolute path."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", build_dir, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def lib(prefix):
    return next(prefix.rglob("libnibble.so")).parent


@pytest.fixture(scope="module")
def examples(smollm):
    """For each library: a program, its arguments, and a pattern for what it prints."""
    return {
        "nibble-kernels": ((ROOT / "examples/kernels.c").read_text(), [], r".*: 20\.00 60\.00\n"),
        "nibble": (blocks("README.md", "c")[0], [smollm], r"Tokyo (1\.00|0\.9\d), Paris 0\.0\d\n"),
        "nibble-hub": (blocks("docs/hub.md", "c")[0], [smollm], re.escape(f"{smollm}: llama\n")),
    }


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize("compiler", ["cc -xc -std=c11", "c++ -xc++ -std=c++11", "c++ -xc++ -std=c++20"])
def test_a_header_stands_alone(prefix, tmp_path, header, compiler):
    (tmp_path / "user").write_text(f"#include <nibble/{header}>\n")
    run(*compiler.split(), *STRICT, "-fsyntax-only", f"-I{prefix}/include", tmp_path / "user")


@pytest.mark.parametrize("library", WITH_HUB)
def test_only_the_headers_names_are_global(prefix, lib, library):
    text = "".join((prefix / "include/nibble" / header).read_text() for header in WITH_HUB[library])
    declared = set(re.findall(r"^NB_API [^(]*?(\w+)\(", text, re.MULTILINE))
    for option, suffix in (("--dynamic", "so"), ("--extern-only", "a")):
        listing = run("nm", option, "--defined-only", lib / f"lib{library}.{suffix}")
        assert set(re.findall(r"^\w+ \w (.*)", listing, re.MULTILINE)) == declared
    assert dynamic(lib / f"lib{library}.so", "SONAME") == [f"lib{library}.so.1"]


def test_cpp_links_to_every_name(prefix, lib, tmp_path):
    names = run("nm", "--dynamic", "--defined-only", lib / "libnibble.so").split()[2::3]
    source = "".join(f"#include <nibble/{header}>\n" for header in HEADERS)
    source += "".join(f"auto *use_{name} = {name};\n" for name in names) + "int main() {}\n"
    (tmp_path / "user.cpp").write_text(source)
    run("c++", "user.cpp", f"-I{prefix}/include", f"-L{lib}", "-lnibble", cwd=tmp_path)


def test_only_the_hubs_library_needs_libcurl(lib):
    needs = {name: " ".join(dynamic(lib / f"lib{name}.so", "NEEDED")) for name in WITH_HUB}
    assert [name for name in needs if re.search("curl|tls|ssl", needs[name])] == ["nibble-hub"]


@pytest.mark.parametrize(  # distributions lack the archives for a static libcurl
    ("library", "static"), [(name, False) for name in WITH_HUB] + [(name, True) for name in LIBRARIES]
)
def test_pkg_config(lib, examples, tmp_path, library, static):
    source, arguments, expected = examples[library]
    (tmp_path / "app.c").write_text(source)
    options = ["--cflags", "--libs", *["--static"] * static]
    flags = run("pkg-config", *options, library, PKG_CONFIG_PATH=lib / "pkgconfig").split()
    run("cc", *STRICT, "app.c", *flags, "-static" if static else f"-Wl,-rpath,{lib}", cwd=tmp_path)
    assert re.fullmatch(expected, run(tmp_path / "a.out", *arguments))


@pytest.mark.parametrize("library", WITH_HUB)
@pytest.mark.parametrize("form", ["", "-static"])
def test_the_cmake_package(prefix, examples, tmp_path, library, form):
    source, arguments, expected = examples[library]
    (tmp_path / "app.c").write_text(source)
    project = blocks("docs/install.md", "cmake")[0].replace("nibble::nibble", f"nibble::{library}{form}")
    (tmp_path / "CMakeLists.txt").write_text(project)
    run("cmake", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", ".", cwd=tmp_path)
    run("cmake", "--build", tmp_path)
    assert (f"lib{library}.so.1" in dynamic(tmp_path / "app", "NEEDED")) == (not form)
    assert re.fullmatch(expected, run(tmp_path / "app", *arguments))


@pytest.mark.parametrize("compiler", ["cc", "c++"])
def test_the_manuals_programs_build(prefix, lib, tmp_path, compiler):
    programs = [
        text for page in ROOT.glob("docs/**/*.md") for text in blocks(page, "c") if "int main(" in text
    ]
    assert programs
    for program in programs:
        (tmp_path / "app.c").write_text(program)
        libraries = [f"-L{lib}", *["-lnibble-hub"] * ("hub.h" in program), "-lnibble"]
        run(compiler, "-Wall", "-Werror", "app.c", f"-I{prefix}/include", *libraries, cwd=tmp_path)


def test_the_command_finds_its_own_library(prefix, lib, smollm):
    command = prefix / "bin/nibble"
    found = re.search(r"libnibble\.so\.\d+ => (\S+)", run("ldd", command))[1]
    assert Path(found).resolve().parent == lib
    assert "Paris" in run(command, "run", smollm, "What is the capital of France?", "-n", "16")


def test_the_installed_copy_loads_nothing_from_the_checkout(prefix, lib):
    present("webgpu")
    listing = run(prefix / "bin/nibble", "devices", LD_DEBUG="libs", LD_DEBUG_OUTPUT=prefix.parent / "log")
    log = "".join(path.read_text() for path in prefix.parent.glob("log.*"))
    loaded = {Path(path).resolve() for path in re.findall(r"calling init: (/.*)", log)}
    assert "webgpu" in listing and lib / "nibble/libwgpu_native.so" in loaded
    assert not any(path.is_relative_to(ROOT) for path in loaded)


def test_no_library_is_sought_in_the_current_folder(prefix, lib, build_dir):
    for file in (
        build_dir / "nibble",
        build_dir / "libnibble.so",
        prefix / "bin/nibble",
        lib / "libnibble.so",
        lib / "libnibble-hub.so",
    ):
        (path,) = dynamic(file, "RU?N?PATH")
        assert all(entry.startswith(("$ORIGIN", "/")) for entry in path.split(":")), path


def test_the_man_page_holds_all_of_the_help(prefix, cli):
    if not shutil.which("groff"):
        pytest.skip("needs groff")
    page = prefix / "share/man/man1/nibble.1"
    command = ["groff", "-man", "-ww", "-Tutf8", "-P-cbou", "-rLL=200n", page]
    shown = subprocess.run(command, capture_output=True, check=True)
    assert not shown.stderr
    text = " ".join(shown.stdout.decode().split())
    overview = cli("--help").stdout
    names = re.findall(r"^  (\w+)", overview.split("Example:")[0], re.MULTILINE)
    assert {"run", "perplexity", "serve"} <= set(names)
    for help in [overview, *(cli(name, "--help").stdout for name in names)]:
        assert " ".join(re.sub(r"^(Usage|Commands|Options):", "", help, flags=re.MULTILINE).split()) in text
