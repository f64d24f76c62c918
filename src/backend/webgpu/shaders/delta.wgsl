// What the three shaders of a delta net share. They work on a run of the step's rows, which they number from
// 0, and on the sequences whose states lie in the bound window of the pool.
//
// A row of `heads` is a token's queries, keys and values, with each head padded by zeros. The past input of
// position i is in row i % TAPS of the state's ring.

// The rows of the run that are one sequence's. There are none if its state is outside the window.
struct Stretch {
    first_row: u32,
    end_row: u32,
    first_position: u32,
    state: u32, // where its state begins in `states`
}

fn stretch_of(sequence: u32) -> Stretch {
    let first_span = span_at(first_spans[at.first_spans + sequence]);
    let last_span = span_at(first_spans[at.first_spans + sequence + 1u] - 1u);
    let first = max(first_span.first_token, p.first_token);
    let end = min(last_span.first_token + last_span.tokens, p.first_token + p.tokens);
    let state = first_span.state - p.first_state;
    if first >= end || state >= p.window_states {
        return Stretch();
    }
    let position = first_span.first_position + first - first_span.first_token;
    return Stretch(first - p.first_token, end - p.first_token, position, at.states + state * p.state_stride);
}

fn is_empty(stretch: Stretch) -> bool {
    return stretch.first_row == stretch.end_row;
}

fn sequence_of(row: u32) -> u32 {
    var first = 0u;
    var end = p.sequences;
    while first + 1u < end {
        let middle = (first + end) / 2u;
        if span_at(first_spans[at.first_spans + middle]).first_token <= p.first_token + row {
            first = middle;
        } else {
            end = middle;
        }
    }
    return first;
}

fn position_of(stretch: Stretch, row: u32) -> u32 {
    return stretch.first_position + row - stretch.first_row;
}

// These three give places in floats.

fn past_input_place(stretch: Stretch, position: u32, channel: u32) -> u32 {
    return stretch.state + p.past_inputs + position % TAPS * p.channels + channel;
}

// The query heads come first, and then the key heads.
fn query_or_key_place(row: u32, head: u32) -> u32 {
    return row * p.padded_channels + head * p.padded_key_size;
}

fn value_place(row: u32, head: u32) -> u32 {
    return query_or_key_place(row, 2u * p.key_heads) + head * p.padded_value_size;
}
