// Which tokens a query sees, and where a cache keeps them. `llm/kv/ring.rs` explains it.
#pragma once
#include "types.cuh"

struct Ring {
    u64 sinks, context, window, len;
};

DEVICE u64 place_of(const Ring& ring, u64 position) {
    return position < ring.sinks + ring.len ? position : ring.sinks + (position - ring.sinks) % ring.len;
}

// Some neighbouring positions.
struct Span {
    u64 first;
    u32 count;
};

DEVICE Span between(u64 first, u64 end) { return {first, first < end ? u32(end - first) : 0}; }

DEVICE u64 minus(u64 a, u64 b) { return a > b ? a - b : 0; }

// The position that a query is rotated to for the sinks.
DEVICE u64 held_position(const Ring& ring, u64 position) { return min(position, ring.context - 1); }

// Here and below, `end` is the position after the query's.
DEVICE Span sinks_seen(const Ring& ring, u64 held, u64 end) {
    return between(minus(held + 1, ring.window), min(ring.sinks, end));
}

DEVICE Span newest_seen(const Ring& ring, u64 end) {
    return between(max(minus(end, min(ring.window, ring.context - ring.sinks)), ring.sinks), end);
}

// What the query at `position` sees of the sinks, or of the other tokens.
DEVICE Span seen_from(const Ring& ring, u64 position, bool of_sinks) {
    return of_sinks ? sinks_seen(ring, held_position(ring, position), position + 1) : newest_seen(ring, position + 1);
}

// The same for all the queries from position `oldest` to `newest` together.
DEVICE Span seen_by_any(const Ring& ring, u64 oldest, u64 newest, bool of_sinks) {
    return between(seen_from(ring, oldest, of_sinks).first, of_sinks ? min(ring.sinks, newest + 1) : newest + 1);
}
