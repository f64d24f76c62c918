// Finds a head's part of a KV page. Only a window of the pages is bound.
//
// An f16 cache is vec4u of eight halves: keys as [octet][slot], because a thread takes a key, and then values
// as [slot][octet], because a thread takes an octet.
//
// A q8 or q4 cache (backend/cache_codes.h) is words of codes, in the same two orders, with low codes first. Of
// the five words that hold 32 codes of five bits, the last has the top bits. Then come halves: each key's scale
// and share, and each value's scale.

const OCTETS = PADDED_SIZE / 8u;
const LOWEST = -3e38;

const KEY_WORDS = PADDED_SIZE * KEY_BITS / 32u;
const VALUE_WORDS = PADDED_SIZE * VALUE_BITS / 32u;
const KEY_HALF = f32(1u << (KEY_BITS - 1u));
const VALUE_HALF = f32(1u << (VALUE_BITS - 1u));
const KEY_FACTORS = 32u * (KEY_WORDS + VALUE_WORDS);
const VALUE_SCALES = KEY_FACTORS + 32u;

// ABSENT for a page outside the window.
fn head_start(page: u32, kv_head: u32) -> u32 {
    let own = page - p.first_page;
    return select(ABSENT, at.cache + own * p.page_stride + kv_head * p.head_stride, own < p.window_pages);
}

fn key_place(slot: u32, item: u32) -> u32 {
    return item * 32u + slot;
}

fn value_place(slot: u32, item: u32) -> u32 {
    if HAS_CODES {
        return 32u * KEY_WORDS + slot * VALUE_WORDS + item;
    }
    return (32u + slot) * OCTETS + item;
}

// ---- The basis of codes ----

var<workgroup> head_values: array<f32, PADDED_SIZE>;

fn cache_sign(column: u32) -> f32 {
    return select(1.0, -1.0, column * column * 0x9e3779b9u >= 0x80000000u);
}

// Of head_values, in place. All threads must call it.
fn hadamard() {
    for (var gap = 1u; gap < PADDED_SIZE; gap *= 2u) {
        workgroupBarrier();
        for (var pair = thread; pair < PADDED_SIZE / 2u; pair += THREADS) {
            let first = pair * 2u - (pair & (gap - 1u));
            let both = vec2f(head_values[first], head_values[first + gap]);
            head_values[first] = both.x + both.y;
            head_values[first + gap] = both.x - both.y;
        }
    }
    workgroupBarrier();
}
