// The first part of SAMPLE: one row's log total, and then its edits and its mask.

const BANNED_BITS = 0xff7fffffu;

// Overflow is caught by its bits.
fn clamped(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return (bits & 0x80000000u) | min(bits & 0x7fffffffu, 0x7f7fffffu);
}

// As nb_edited_logit.
fn edited(bits: u32, edit: u32) -> u32 {
    let bias = edits[edit + EDIT_BIAS];
    let penalty = bitcast<f32>(edits[edit + EDIT_PENALTY]);
    let biased = bitcast<f32>(bits) + bitcast<f32>(bias);
    let penalised = bitcast<f32>(clamped(select(biased * penalty, biased / penalty, biased > 0.0)));
    let lowered = clamped(penalised - bitcast<f32>(edits[edit + EDIT_DEDUCTION]));
    return select(bits, select(lowered, BANNED_BITS, bias == BANNED_BITS), is_finite(bits));
}

fn apply_mask(start: u32, number: u32) {
    let mask = at.masks + (number - 1u) * ((p.width + 31u) / 32u);
    for (var token = thread; token < p.width; token += THREADS) {
        let is_allowed = ((masks[mask + token / 32u] >> (token % 32u)) & 1u) != 0u;
        if !is_allowed && is_finite(logits[start + token]) {
            logits[start + token] = BANNED_BITS;
        }
    }
}

fn run(row: u32) {
    let sampling = sampling_of(row);
    let start = at.logits + row * p.width;
    // Its barriers may not be skipped, so a row that wants none sums nothing.
    let sum = find_log_total(start, select(0u, p.width, sampling.wants_log_total));
    if thread == 0u && sampling.wants_log_total {
        log_totals[at.log_totals + row] = select(bitcast<u32>(sum.largest + sum.rest), NAN_BITS, sum.damaged);
    }
    storageBarrier();
    for (var i = thread; i < sampling.edit_count; i += THREADS) {
        let edit = start_of_edit(sampling, i);
        let place = start + edits[edit + EDIT_TOKEN];
        let original = logits[place];
        edits[edit + EDIT_ORIGINAL] = original;
        logits[place] = edited(original, edit);
    }
    storageBarrier();
    if sampling.mask != 0u {
        apply_mask(start, sampling.mask);
    }
}
