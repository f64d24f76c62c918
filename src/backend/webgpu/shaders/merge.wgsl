// One workgroup joins the parts that attend.wgsl left for one head of one token, and the head's sink.
// It then applies the gates, if there are any.

fn run(head: u32) {
    var largest = -3e38;
    var weight = 0.0;
    var sum = vec4f();
    if thread * 4u >= p.size {
        return;
    }
    if at.sinks != ABSENT {
        largest = sinks[at.sinks + head % p.heads];
        weight = 1.0;
    }
    for (var split = 0u; split < p.splits; split++) {
        let part = at.parts + (head * p.splits + split) * p.part_stride;
        let own = parts[part];
        let raised = max(largest, own.x);
        let fades = exp(vec2f(largest, own.x) - raised);
        largest = raised;
        weight = weight * fades.x + own.y * fades.y;
        sum = sum * fades.x + parts[part + 1u + thread] * fades.y;
    }
    for (var i = 0u; i < min(4u, p.size - thread * 4u); i++) {
        let index = head * p.size + thread * 4u + i;
        var value = sum[i] / weight;
        if at.gates != ABSENT {
            value *= sigmoid(gates[at.gates + index]);
        }
        output[at.output + index] = value;
    }
}
