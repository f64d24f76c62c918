// Reads 32 bytes a thread. The write changes nothing, but keeps the compiler from dropping the reads.

fn run(workgroup: u32) {
    let first = at.input + workgroup * 2u * THREADS + thread;
    let words = input[first];
    if all(words + input[first + THREADS] == vec4u(p.workgroups)) {
        input[first] = words;
    }
}
