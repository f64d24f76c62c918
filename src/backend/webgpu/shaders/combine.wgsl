// Sums the results of each row's experts, in order and each by its share.

fn run(workgroup: u32) {
    let slabs = ceil_div(p.width, THREADS);
    let row = workgroup / slabs;
    let column = workgroup % slabs * THREADS + thread;
    if column >= p.width {
        return;
    }
    var sum = 0.0;
    for (var route = row * p.slots; route < (row + 1u) * p.slots; route++) {
        sum += results[at.results + route * p.width + column] * shares[at.shares + route];
    }
    if at.previous != ABSENT {
        sum += previous[at.previous + row * p.width + column];
    }
    store(row * p.width + column, bitcast<u32>(sum));
}
