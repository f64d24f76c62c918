// Each thread unpacks its number from f16 subnormals, as packed.wgsl does a code, and stores it as one.

fn run(workgroup: u32) {
    let pair = unpack_pair(thread * 0x10001u) * 16777216.0;
    store(thread * 2u, bitcast<u32>(min(pair.x, pair.y)));
    store(thread * 2u + 1u, bitcast<u32>(f32(thread) * 0x1p-24f));
}
