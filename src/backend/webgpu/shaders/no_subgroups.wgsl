// Without subgroups, each thread is one of its own.

fn subgroup_threads() -> u32 {
    return 1u;
}

fn sum_in_subgroup(value: vec4f, stride: u32) -> vec4f {
    return value;
}
