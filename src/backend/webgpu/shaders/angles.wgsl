// One workgroup for each token. WGSL's sine is only good from -pi to pi, so whole turns are taken off first,
// with 2 pi in three parts whose products hardly round.

fn run(token: u32) {
    let position = f32(tokens[at.tokens + token].y);
    for (var pair = thread; pair < p.pairs; pair += THREADS) {
        let angle = position * frequencies[at.frequencies + pair];
        let turns = -round(angle * 0.159154943);
        let rest = fma(turns, 3.01991598e-7, fma(turns, 0.00193500518798828125, fma(turns, 6.28125, angle)));
        let place = at.output + (token * p.pairs + pair) * 2u;
        let magnitude = select(p.magnitude, 1.0, frequencies[at.frequencies + pair] == 0.0);
        output[place] = cos(rest) * magnitude;
        output[place + 1u] = sin(rest) * magnitude;
    }
}
