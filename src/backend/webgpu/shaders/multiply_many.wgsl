// One workgroup multiplies 64 rows by 64 inputs. It decodes a group of 32 columns into workgroup memory once,
// and each thread then keeps the sums of a quad by eight inputs in registers.

var<workgroup> panel: array<vec4f, 32 * 16>;  // [column][quad]
var<workgroup> inputs: array<vec4f, 64 * 8>;  // [input][four columns]

fn add_four(sums: mat4x4f, four: mat4x4f, start: u32) -> mat4x4f {
    return mat4x4f(add_product(sums[0], four, inputs[start]), add_product(sums[1], four, inputs[start + 8u]),
                   add_product(sums[2], four, inputs[start + 16u]),
                   add_product(sums[3], four, inputs[start + 24u]));
}

fn load_input(route: u32, group: u32) -> vec4f {
    return input[at.input + (min(route, p.routes - 1u) * p.groups + group) * 8u + thread % 8u];
}

fn run(workgroup: u32) {
    let batches = ceil_div(p.routes, 64u);
    let first_route = workgroup % batches * 64u;
    let across = thread % 16u;
    let down = thread / 16u;
    let tile = workgroup / batches * 4u + across / 4u;
    let quad = quad_start(min(tile, p.tiles - 1u), across % 4u);
    var first = mat4x4f();
    var second = mat4x4f();
    for (var group = 0u; group < p.groups; group++) {
        let route = first_route + thread / 8u;
        let x = mat4x4f(load_input(route, group), load_input(route + 16u, group),
                        load_input(route + 32u, group),
                        load_input(route + 48u, group));
        let own = decoded(quad, group, down);
        workgroupBarrier();
        panel[down * 64u + across] = own[0];
        panel[down * 64u + across + 16u] = own[1];
        panel[down * 64u + across + 32u] = own[2];
        panel[down * 64u + across + 48u] = own[3];
        inputs[thread] = x[0];
        inputs[thread + 128u] = x[1];
        inputs[thread + 256u] = x[2];
        inputs[thread + 384u] = x[3];
        workgroupBarrier();
        for (var i = 0u; i < 8u; i++) {
            let start = i * 64u + across;
            let four = mat4x4f(panel[start], panel[start + 16u], panel[start + 32u], panel[start + 48u]);
            first = add_four(first, four, down * 64u + i);
            second = add_four(second, four, down * 64u + 32u + i);
        }
    }

    for (var i = 0u; i < 32u; i++) {
        let route = first_route + down * 8u + i / 4u;
        let row = (p.first_tile + tile) * 16u + across % 4u * 4u + i % 4u;
        if route < p.routes && tile < p.tiles && row < p.rows {
            finish(first[0][i % 4u], route, row, row);
        }
        if i % 4u == 3u { // an index that varies would move the sums out of the registers
            first = mat4x4f(first[1], first[2], first[3], second[0]);
            second = mat4x4f(second[1], second[2], second[3], vec4f());
        }
    }
}
