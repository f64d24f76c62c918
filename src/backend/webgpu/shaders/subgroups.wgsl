// The first part of `sum_across`, on an adapter with subgroups.

fn subgroup_threads() -> u32 {
    return subgroupAdd(1u);
}

fn sum_in_subgroup(value: vec4f, stride: u32) -> vec4f {
    var sum = value;
    let threads = subgroup_threads();
    for (var distance = stride; distance < threads; distance *= 2u) {
        sum += subgroupShuffleXor(sum, distance);
    }
    return sum;
}
