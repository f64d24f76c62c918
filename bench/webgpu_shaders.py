"""Times the four WGSL shaders that define the kernels, beside Nibble's own on the same adapter.

    pip install wgpu==0.29.0 numpy
    python bench/webgpu_shaders.py FOLDER_OF_SHADERS [--nibble build/nibble]

The shaders get every advantage: bind groups are made and commands encoded before the clock starts, and one
submission holds many dispatches. Nibble's times are of whole calls, from `nibble bench --kernels`.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np
import wgpu
from commands import NIBBLE, run

ROUNDS = 9
ROTATION_BYTES = 1 << 30
RNG = np.random.default_rng(0)


def words(*values):
    return np.array([*values, *[0] * (12 - len(values))], np.uint32)


def noise(count):
    """Bytes that are also small, finite halves."""
    return RNG.integers(0, 256, count, np.uint8) & 0x3B


def cases():
    """Nibble's name for a case, the shader, its workgroups, its traffic, and what makes its bindings."""
    one = int(np.float32(1).view(np.uint32))
    blocks = noise(128256 * 16 * 144)
    yield (
        "q4k 128256x4096, 1 input, 16-bit",
        ("q4k_gemv", 128256 // 32, blocks.nbytes),
        lambda: {0: words(1, 128256, 4096, one, 16), 1: noise(8192), 2: blocks, 4: 128256 * 2},
    )
    values = 5760 * 2880
    codes, scales = noise(values // 2), RNG.integers(118, 130, values // 32, np.uint8)
    yield (
        "mxfp4 expand 5760x2880 to f32",
        ("mxfp4_expert", values // 256, values * 4.5),
        lambda: {0: words(0, 1, 5760, 90, values), 1: codes, 2: scales, 3: values * 4},
    )
    table = noise(262144 * 1920)
    yield (
        "int4 gather 2048x3840 to f16",
        ("int4_gather", 2048 * 3840 // 256, 2048 * 3840 * 2.5),
        lambda: {
            0: words(2048, 3840, 262144, 0, 0, 3840),
            1: RNG.integers(0, 262144, 2048, np.uint32),
            2: table,
            4: 2048 * 3840 * 2,
        },
    )
    weights, hidden = noise(32000 * 4096 * 2), np.ones(4096, np.float32)
    yield (
        "selected logits 2 of f16 32000x4096",
        ("selected_logits", 2, ROTATION_BYTES + 1),  # one copy, as for Nibble
        lambda: {0: words(4096, 32000, 2, 0, 1), 1: hidden, 2: weights, 3: words(7, 20011), 4: 8},
    )


def time_shader(device, path, workgroups, traffic, bindings):
    code = path.read_text().replace("enable subgroups;", "")  # wgpu 27 takes them as a feature alone
    pipeline = device.create_compute_pipeline(
        layout="auto", compute={"module": device.create_shader_module(code=code)}
    )
    tables = {}

    def buffer(number, data):
        usage = "UNIFORM" if number == 0 else "STORAGE"
        if isinstance(data, int):
            return device.create_buffer(size=data, usage=usage)
        if data.nbytes > traffic:  # only a few of its rows are read, so the copies share it
            return tables.get(number) or tables.setdefault(
                number, device.create_buffer_with_data(data=data, usage=usage)
            )
        return device.create_buffer_with_data(data=data, usage=usage)

    groups = [
        device.create_bind_group(
            layout=pipeline.get_bind_group_layout(0),
            entries=[
                {"binding": n, "resource": {"buffer": buffer(n, data)}} for n, data in bindings().items()
            ],
        )
        for _ in range(int(ROTATION_BYTES // traffic) + 1)
    ]
    fence = device.create_buffer(size=4, usage="COPY_SRC")
    times, passes = [], 1
    for _ in range(1 + ROUNDS):
        encoder = device.create_command_encoder()
        commands = encoder.begin_compute_pass()
        commands.set_pipeline(pipeline)
        for group in groups * passes:
            commands.set_bind_group(0, group)
            commands.dispatch_workgroups(workgroups)
        commands.end()
        finished = encoder.finish()
        start = time.perf_counter()
        device.queue.submit([finished])
        device.queue.read_buffer(fence)
        times.append((time.perf_counter() - start) / (passes * len(groups)))
        passes = max(passes, int(0.1 / (times[-1] * len(groups))))
    return statistics.median(times[1:]) * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shaders", type=Path)
    parser.add_argument("--nibble", default=NIBBLE)
    arguments = parser.parse_args()
    adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    device = adapter.request_device_sync(required_features=["shader-f16", "subgroup"])
    print(f"{adapter.summary}\n{'kernel':40} {'shader, us':>12} {'Nibble, us':>12}")
    for name, (shader, workgroups, traffic), bindings in cases():
        theirs = time_shader(device, arguments.shaders / f"{shader}.wgsl", workgroups, traffic, bindings)
        command = [arguments.nibble, "bench", "--kernels", name, "--device", "webgpu", "--json"]
        ours = json.loads(run(*command))["kernels"][0]["microseconds"]
        print(f"{name:40} {theirs:12.1f} {ours:12.1f}", flush=True)


if __name__ == "__main__":
    main()
