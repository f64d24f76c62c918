// nb_sampling and nb_logit_edit, read from their words.

struct Sampling {
    first_edit: u32,
    edit_count: u32,
    top_k: u32,
    top_p: f32,
    log_min_p: f32,
    inverse_temperature: f32,
    seed: u32,
    given_token: u32, // or ABSENT
    wants_log_total: bool,
    mask: u32,
}

// The places of an edit's fields.
const EDIT_TOKEN = 0u;
const EDIT_BIAS = 1u;
const EDIT_PENALTY = 2u;
const EDIT_DEDUCTION = 3u;
const EDIT_ORIGINAL = 4u;

fn sampling_of(row: u32) -> Sampling {
    let first = at.samplings + row * 10u;
    return Sampling(samplings[first], samplings[first + 1u], samplings[first + 2u],
                    bitcast<f32>(samplings[first + 3u]), bitcast<f32>(samplings[first + 4u]),
                    bitcast<f32>(samplings[first + 5u]), samplings[first + 6u], samplings[first + 7u],
                    samplings[first + 8u] != 0u, samplings[first + 9u]);
}

fn start_of_edit(sampling: Sampling, index: u32) -> u32 {
    return at.edits + (sampling.first_edit + index) * 5u;
}

fn is_finite(bits: u32) -> bool {
    return (bits & 0x7fffffffu) < 0x7f800000u;
}
