// Reads the step's `spans`. pipeline.c declares where the fields of nb_span lie.

struct Span {
    first_token: u32,
    tokens: u32,
    first_position: u32,
    page_tables: vec2u,
    state: u32,
}

fn span_at(index: u32) -> Span {
    let start = at.spans + index * SPAN_WORDS;
    let tables = start + SPAN_PAGE_TABLES;
    return Span(spans[start + SPAN_FIRST_TOKEN], spans[start + SPAN_TOKENS],
                spans[start + SPAN_FIRST_POSITION], vec2u(spans[tables], spans[tables + 1u]),
                spans[start + SPAN_STATE]);
}
