// One workgroup multiplies one tile by one input: four threads across its quads, the rest across its groups.
// Codes are multiplied as they are and each group's sum is scaled once. Workgroups that share a tile are
// neighbours, so several inputs read it from the cache.

fn half_group(quad: u32, group: u32, i: u32, start: u32, inputs: ptr<function, vec4f>) -> vec4f {
    let x = mat4x4f(input[start + i], input[start + i + 1u], input[start + i + 2u], input[start + i + 3u]);
    *inputs += x[0] + x[1] + x[2] + x[3];
    var sum = unscaled(quad, group, i) * x[0];
    sum = add_product(sum, unscaled(quad, group, i + 1u), x[1]);
    sum = add_product(sum, unscaled(quad, group, i + 2u), x[2]);
    return add_product(sum, unscaled(quad, group, i + 3u), x[3]);
}

fn group_sum(quad: u32, group: u32, first_input: u32) -> vec4f {
    let both = group_scales(quad, group);
    var inputs = vec4f();
    var sum = half_group(quad, group, 0u, first_input + group * 8u, &inputs) * both.scales[0];
    if HAS_MINIMUMS && HAS_HALF_SCALES {
        sum += total(inputs) * both.offsets[0];
        inputs = vec4f();
    }
    sum += half_group(quad, group, 4u, first_input + group * 8u, &inputs) * both.scales[1];
    if HAS_MINIMUMS {
        sum += total(inputs) * both.offsets[1];
    }
    return sum;
}

fn run(workgroup: u32) {
    let route = workgroup % p.routes;
    let place = workgroup / p.routes;
    var expert = 0u;
    var first_row = (p.first_tile + place) * 16u;
    if at.experts != ABSENT {
        expert = experts[at.experts + route];
        first_row = place * 16u;
    } else if at.selected != ABSENT {
        first_row = selected[at.selected + place];
    }
    let tile = expert * ceil_div(p.rows, 16u) + first_row / 16u - p.first_tile;
    if tile >= p.tiles {
        return;
    }

    let quad = quad_start(tile, thread % 4u);
    let first_input = at.input + route / p.routes_per_input * p.groups * 8u;
    var sum = vec4f();
    for (var group = thread / 4u; group < p.groups; group += THREADS / 4u) {
        sum += group_sum(quad, group, first_input);
    }
    sum = sum_across(sum, 4u);

    let row = first_row / 16u * 16u + thread % 4u * 4u + thread / 4u;
    let selects = at.selected != ABSENT;
    if thread < 16u && select(row < p.rows, row == first_row, selects) {
        finish(sum[thread / 4u], route, select(row, place, selects), expert * p.rows + row);
    }
}
