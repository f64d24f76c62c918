// MXFP4 to floats, four values a thread. The bits are built with integers, so that subnormals survive.

fn expanded(code: u32, exponent: u32) -> u32 {
    let sign = (code & 8u) << 28u;
    let magnitude = code & 7u;
    if exponent == 255u && p.ocp_scales != 0u {
        return 0x7fc00000u;
    } else if magnitude == 0u || (exponent % 255u == 0u && p.ocp_scales == 0u) {
        return sign;
    }
    let biased = i32(exponent + magnitude / 2u) - 1;
    let fraction = select((magnitude & 1u) << 22u, 0u, magnitude == 1u);
    let subnormal = (0x800000u | fraction) >> u32(1 - biased);
    return sign | select(min((u32(biased) << 23u) | fraction, 0x7f800000u), subnormal, biased < 1);
}

// Values change hands here, so that neighbouring threads write neighbouring places.
var<workgroup> fours: array<vec4u, THREADS>;

fn run(workgroup: u32) {
    let count = p.rows * p.groups * 32u;
    let four = min(workgroup * THREADS + thread, count / 4u - 1u);
    let row = four / 8u / p.groups;
    let group = four / 8u - row * p.groups;
    let codes = stored_codes(row, group, four % 8u * 4u);
    let exponent = stored_group_scale(row, group);
    fours[thread] = vec4u(expanded(codes, exponent), expanded(codes >> 8u, exponent),
                          expanded(codes >> 16u, exponent), expanded(codes >> 24u, exponent));
    workgroupBarrier();
    let first = workgroup * 4u * THREADS;
    for (var i = thread; i < min(4u * THREADS, count - first); i += THREADS) {
        store(first + i, fours[i / 4u][i % 4u]);
    }
}
