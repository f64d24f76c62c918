// The start of every shader. Before it, pipeline.c declares what the launch names: its constants, its arrays,
// where each array's data begins (`at`, or ABSENT), and its values (`p`). A shader defines `run`.

const ABSENT = 0xffffffffu;

var<private> thread: u32;

// Workgroups are numbered along one line, which is folded to stay under the limit for a dimension.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u,
        @builtin(local_invocation_index) index: u32) {
    thread = index;
    let group = id.y * grid.x + id.x;
    if group < p.workgroups {
        run(group);
    }
}

fn ceil_div(value: u32, step: u32) -> u32 {
    return (value + step - 1u) / step;
}

fn total(values: vec4f) -> f32 {
    return values.x + values.y + values.z + values.w;
}

// sum + matrix * vector, in four instructions a lane where the operators would take five.
fn add_product(sum: vec4f, matrix: mat4x4f, vector: vec4f) -> vec4f {
    let half = fma(matrix[1], vector.yyyy, fma(matrix[0], vector.xxxx, sum));
    return fma(matrix[3], vector.wwww, fma(matrix[2], vector.zzzz, half));
}

fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(-x));
}

// A soft cap, if `cap` is above 0. The built-in tanh may be an approximation, or overflow.
fn capped(value: f32, cap: f32) -> f32 {
    if cap <= 0.0 {
        return value;
    }
    let x = value / cap;
    let series = x * (1.0 + x * x * (x * x * (2.0 / 15.0) - 1.0 / 3.0));
    return cap * select(1.0 - 2.0 / (exp(2.0 * x) + 1.0), series, abs(x) < 0.1);
}

// unpack2x16float, but never flushing a subnormal.
fn unpack_pair(word: u32) -> vec2f {
    if !SLOW_UNPACK {
        return unpack2x16float(word);
    }
    let halves = vec2u(word, word >> 16u);
    let magnitudes = bitcast<vec2u>(vec2f(halves & vec2u(0x3ffu)) * 0x1p-24f);
    let subnormals = bitcast<vec2f>(magnitudes | ((halves & vec2u(0x8000u)) << vec2u(16u)));
    return select(unpack2x16float(word), subnormals, (halves & vec2u(0x7c00u)) == vec2u());
}

// The low halves of four words, then the high ones.
fn unpack_halves(words: vec4u) -> mat2x4f {
    return transpose(mat4x2f(unpack_pair(words.x), unpack_pair(words.y), unpack_pair(words.z),
                             unpack_pair(words.w)));
}

// An f32's bits as an f16's, to nearest with ties to even. WGSL's own conversions may round either way.
fn half_bits(bits: u32) -> u32 {
    let magnitude = bits & 0x7fffffffu;
    let normal = (magnitude - (112u << 23u) + 0xfffu + ((magnitude >> 13u) & 1u)) >> 13u;
    let subnormal = bitcast<u32>(bitcast<f32>(magnitude) + 0.5) & 0x7ffu;
    let finite = min(select(normal, subnormal, magnitude < 0x38800000u), 0x7c00u);
    return ((bits >> 16u) & 0x8000u) | select(finite, 0x7e00u, magnitude > 0x7f800000u);
}

var<workgroup> partial_sums: array<vec4f, THREADS>;

// The sum over the threads whose numbers are equal modulo `stride`, a power of two. All threads must call it.
fn sum_across(value: vec4f, stride: u32) -> vec4f {
    partial_sums[thread] = sum_in_subgroup(value, stride);
    workgroupBarrier();
    var sum = vec4f();
    let step = max(stride, subgroup_threads());
    for (var i = thread & (stride - 1u); i < THREADS; i += step) {
        sum += partial_sums[i];
    }
    workgroupBarrier();
    return sum;
}
