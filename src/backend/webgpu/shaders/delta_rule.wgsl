// The delta rule. A matrix's columns do not depend on one another, so one workgroup takes a tile of 32
// columns of one head through all of one sequence's tokens. Each token's values in `heads` are replaced by
// what its query finds.
//
//                   columns 0-3   4-7    ...   28-31
//     keys  0-15    thread 0      1      ...   7
//     keys 16-31    thread 8      9      ...   15
//     ...
//
// A thread's 16 x 4 entries stay in registers, so the state is read and written once however many the tokens.
// They are named and not indexed in a loop, which a compiler may not unroll. In memory a tile is
// [16 keys][thread] of vec4f, so that neighbouring threads touch neighbouring words. Each token is fetched
// while the one before it is worked on.

const ACROSS = 8u; // threads across a tile

// Each matrix is four keys' entries.
struct Block {
    a: mat4x4f,
    b: mat4x4f,
    c: mat4x4f,
    d: mat4x4f,
}

// A thread's part of a token.
struct Token {
    query: mat4x4f,
    key: mat4x4f,
    value: vec4f, // zeros but for the first row of threads, so that a sum down the tile counts it once
}

var<workgroup> decays_and_strengths: array<vec2f, THREADS>; // of the next THREADS tokens

// ---- The state ----

fn load_four_keys(place: u32) -> mat4x4f {
    return mat4x4f(states[place], states[place + THREADS], states[place + 2u * THREADS],
                   states[place + 3u * THREADS]);
}

fn load_block(place: u32) -> Block {
    return Block(load_four_keys(place), load_four_keys(place + 4u * THREADS),
                 load_four_keys(place + 8u * THREADS), load_four_keys(place + 12u * THREADS));
}

fn store_four_keys(place: u32, entries: mat4x4f) {
    states[place] = entries[0];
    states[place + THREADS] = entries[1];
    states[place + 2u * THREADS] = entries[2];
    states[place + 3u * THREADS] = entries[3];
}

fn store_block(place: u32, block: Block) {
    store_four_keys(place, block.a);
    store_four_keys(place + 4u * THREADS, block.b);
    store_four_keys(place + 8u * THREADS, block.c);
    store_four_keys(place + 12u * THREADS, block.d);
}

// vector * block
fn look_up(block: Block, vector: mat4x4f) -> vec4f {
    let first_half = add_product(block.a * vector[0], block.b, vector[1]);
    let second_half = add_product(block.c * vector[2], block.d, vector[3]);
    return first_half + second_half;
}

fn outer_product(key: vec4f, delta: vec4f) -> mat4x4f {
    return mat4x4f(key.x * delta, key.y * delta, key.z * delta, key.w * delta);
}

fn updated(block: Block, decay: f32, key: mat4x4f, delta: vec4f) -> Block {
    return Block(block.a * decay + outer_product(key[0], delta),
                 block.b * decay + outer_product(key[1], delta),
                 block.c * decay + outer_product(key[2], delta),
                 block.d * decay + outer_product(key[3], delta));
}

// ---- Tokens ----

// log(1 + exp(x)). The built-in log has an absolute error near 1, which would swamp a small result.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let z = small / (2.0 + small);
    let series = 2.0 * z * (1.0 + z * z * (1.0 / 3.0 + z * z * (1.0 / 5.0 + z * z / 7.0)));
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.3);
}

// exp(x), for x <= 0. Near 1 the built-in may err the same way at every token, which a slow decay adds up.
fn decay_factor(x: f32) -> f32 {
    let change = x * (1.0 + x / 2.0 * (1.0 + x / 3.0 * (1.0 + x / 4.0 * (1.0 + x / 5.0))));
    return select(exp(x), 1.0 + change, x > -0.0625);
}

fn decay_and_strength(row: u32, head: u32) -> vec2f {
    let index = row * p.value_heads + head;
    let interval = softplus(decays[at.decays + index] + decay_biases[at.decay_biases + head]);
    let decay = decay_factor(decay_rates[at.decay_rates + head] * interval);
    return vec2f(decay, sigmoid(strengths[at.strengths + index]));
}

fn load_query_or_key(row: u32, head: u32) -> mat4x4f {
    let place = at.heads + query_or_key_place(row, head) / 4u + thread / ACROSS * 4u;
    return mat4x4f(heads[place], heads[place + 1u], heads[place + 2u], heads[place + 3u]);
}

// For the first row of threads.
fn own_value_place(row: u32, head: u32, tile: u32) -> u32 {
    return at.heads + value_place(row, head) / 4u + tile * ACROSS + thread;
}

fn load_token(row: u32, head: u32, tile: u32) -> Token {
    let key_head = head % p.key_heads;
    var token = Token();
    token.query = load_query_or_key(row, key_head);
    token.key = load_query_or_key(row, p.key_heads + key_head);
    if thread < ACROSS {
        token.value = heads[own_value_place(row, head, tile)];
    }
    return token;
}

fn run(workgroup: u32) {
    let tiles = p.padded_value_size / (4u * ACROSS);
    let tile = workgroup % tiles;
    let head = workgroup / tiles % p.value_heads;
    let stretch = stretch_of(workgroup / tiles / p.value_heads);
    if is_empty(stretch) {
        return;
    }
    let place = stretch.state + (head * tiles + tile) * 16u * THREADS + thread;
    var block = Block();
    if stretch.first_position != 0u {
        block = load_block(place);
    }

    let last_row = stretch.end_row - 1u;
    var next = load_token(stretch.first_row, head, tile);
    for (var first = stretch.first_row; first <= last_row; first += THREADS) {
        decays_and_strengths[thread] = decay_and_strength(min(first + thread, last_row), head);
        workgroupBarrier();
        for (var row = first; row < min(first + THREADS, stretch.end_row); row++) {
            let token = next;
            next = load_token(min(row + 1u, last_row), head, tile);
            let decay = decays_and_strengths[row - first].x;
            let strength = decays_and_strengths[row - first].y;

            let miss = sum_across(token.value - decay * look_up(block, token.key), ACROSS);
            block = updated(block, decay, token.key, strength * miss);
            let found = sum_across(look_up(block, token.query), ACROSS);
            if thread < ACROSS {
                heads[own_value_place(row, head, tile)] = found;
            }
        }
    }
    store_block(place, block);
}
