// One workgroup normalises and rotates one head of one token: a query in place, a key or a value into the
// cache, through write_halves.wgsl or write_codes.wgsl.

const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;

fn load(role: u32, place: u32) -> f32 {
    if role == QUERY {
        return queries[at.queries + place];
    } else if role == KEY {
        return keys[at.keys + place];
    }
    return values[at.values + place];
}

fn norm_weight(role: u32, column: u32) -> f32 {
    if role == QUERY && at.query_norm != ABSENT {
        return query_norm[at.query_norm + column];
    } else if role == KEY && at.key_norm != ABSENT {
        return key_norm[at.key_norm + column];
    }
    return 1.0;
}

fn run(workgroup: u32) {
    let token = workgroup / p.jobs;
    let own = tokens[at.tokens + token];
    let slot = own.y % 32u;
    if slot < p.first_slot || slot >= p.end_slot {
        return;
    }
    let job = p.first_job + workgroup % p.jobs;
    let role = select(KEY + (job - p.heads) / p.kv_heads, QUERY, job < p.heads);
    let index = select((job - p.heads) % p.kv_heads, job, role == QUERY);
    let start = (token * select(p.kv_heads, p.heads, role == QUERY) + index) * p.size;

    var factor = 1.0;
    if vec3<bool>(at.query_norm != ABSENT, at.key_norm != ABSENT, p.normalizes_values != 0u)[role] {
        var squares = 0.0;
        for (var column = thread; column < p.size; column += THREADS) {
            let value = load(role, start + column);
            squares += value * value;
        }
        factor = inverseSqrt(sum_across(vec4f(squares), 1u).x / f32(p.size) + p.epsilon);
    }
    if role == QUERY && p.query_growth != 0.0 {
        factor *= 1.0 + p.query_growth * log(f32(own.y / p.growth_period) + 1.0);
    }
    let pairs = p.size / 2u;
    for (var pair = thread; pair < pairs; pair += THREADS) {
        let columns = select(vec2u(2u * pair, 2u * pair + 1u), vec2u(pair, pair + pairs),
                             p.split_halves != 0u);
        var x = factor * vec2f(load(role, start + columns.x) * norm_weight(role, columns.x),
                               load(role, start + columns.y) * norm_weight(role, columns.y));
        if role != VALUE {
            let angle = at.angles + (token * pairs + pair) * 2u;
            x = x * angles[angle] + vec2f(-x.y, x.x) * angles[angle + 1u];
        }
        if role == QUERY {
            queries[at.queries + start + columns.x] = x.x;
            queries[at.queries + start + columns.y] = x.y;
        }
        head_values[columns.x] = x.x;
        head_values[columns.y] = x.y;
    }
    workgroupBarrier();

    let page = head_start(own[2u + p.pool], index);
    if role != QUERY && page != ABSENT {
        write_head(role == KEY, page, slot);
    }
}
