// Copies rows of words: all in order, or the chosen ones that lie in the bound window of the input.
// With an `order`, that names the input's column for each of the output's.

fn run(workgroup: u32) {
    let slabs = ceil_div(p.width, 4u * THREADS);
    let row = workgroup / slabs;
    var source = row;
    if at.chosen != ABSENT {
        source = chosen[at.chosen + row] - p.first_row;
    }
    if source >= p.window_rows {
        return;
    }
    // Past the end, threads copy the last word again.
    let columns = min(workgroup % slabs * 4u * THREADS + thread + vec4u(0u, 1u, 2u, 3u) * THREADS,
                      vec4u(p.width - 1u));
    var reads = columns;
    if at.order != ABSENT {
        let places = at.order + columns;
        reads = vec4u(order[places.x], order[places.y], order[places.z], order[places.w]);
    }
    reads += at.input + source * p.input_stride;
    let writes = at.output + row * p.width + columns;
    let words = vec4u(input[reads.x], input[reads.y], input[reads.z], input[reads.w]);
    output[writes.x] = words.x;
    output[writes.y] = words.y;
    output[writes.z] = words.z;
    output[writes.w] = words.w;
}
