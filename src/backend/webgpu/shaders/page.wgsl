// A head's part of a KV page, in vec4u of eight halves: keys as [octet][slot], because a thread takes a key,
// and then values as [slot][octet], because a thread takes an octet. Only a window of the pages is bound.

const OCTETS = PADDED_SIZE / 8u;
const LOWEST = -3e38;

// ABSENT for a page outside the window.
fn head_start(page: u32, kv_head: u32) -> u32 {
    let own = page - p.first_page;
    return select(ABSENT, at.cache + own * p.page_stride + kv_head * 64u * OCTETS, own < p.window_pages);
}

fn key_place(slot: u32, octet: u32) -> u32 {
    return octet * 32u + slot;
}

fn value_place(slot: u32, octet: u32) -> u32 {
    return (32u + slot) * OCTETS + octet;
}
