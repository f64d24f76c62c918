// Stores eight values one by one, as far as `room` goes.

fn store_eight(index: u32, room: u32, low: vec4u, high: vec4u) {
    for (var i = 0u; i < min(room, 8u); i++) {
        store(index + i, select(low, high, i >= 4u)[i % 4u]);
    }
}
