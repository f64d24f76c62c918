// The first part of SAMPLE: one row's log total, and then its edits.

const BANNED_BITS = 0xff7fffffu;

// As nb_edited_logit. Overflow is caught by its bits.
fn edited(bits: u32, bias: u32, penalty: f32) -> u32 {
    let biased = bitcast<f32>(bits) + bitcast<f32>(bias);
    let penalised = bitcast<u32>(select(biased * penalty, biased / penalty, biased > 0.0));
    let clamped = (penalised & 0x80000000u) | min(penalised & 0x7fffffffu, 0x7f7fffffu);
    return select(bits, select(clamped, BANNED_BITS, bias == BANNED_BITS), is_finite(bits));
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
        logits[place] = edited(original, edits[edit + EDIT_BIAS], bitcast<f32>(edits[edit + EDIT_PENALTY]));
    }
}
