//! The KV caches of earlier sequences, found by their tokens.
//!
//! Keys are kept in lexical order, so of all keys those beside a prompt share the most with it.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use crate::engine::Prefix;

/// Entries that share all their blocks take none of the pool, so their number has a limit of its own.
const MAX_ENTRIES: usize = 4096;

pub(crate) fn common_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// The one or two entries of `map` that share the most with `tokens`, each with how many tokens that is.
pub(super) fn neighbours<'a, V>(
    map: &'a BTreeMap<Arc<[u32]>, V>,
    tokens: &[u32],
) -> impl Iterator<Item = (usize, &'a Arc<[u32]>, &'a V)> + use<'a, V> {
    let before = map.range::<[u32], _>((Unbounded, Included(tokens))).next_back();
    let after = map.range::<[u32], _>((Excluded(tokens), Unbounded)).next();
    [before, after].map(|entry| entry.map(|(key, value)| (common_len(key, tokens), key, value))).into_iter().flatten()
}

#[derive(Default)]
pub(super) struct PrefixCache {
    /// Each with the time of its last use.
    entries: BTreeMap<Arc<[u32]>, (Prefix, u64)>,
    by_last_use: BTreeMap<u64, Arc<[u32]>>,
    clock: u64,
}

impl PrefixCache {
    /// `prefix` is of the first of `tokens`.
    pub(super) fn insert(&mut self, tokens: &[u32], prefix: Prefix) {
        let key = &tokens[..prefix.tokens()];
        let covered = neighbours(&self.entries, key)
            .find(|&(common, other, _)| common == other.len() && (prefix.can_shorten() || common == key.len()));
        if let Some(covered) = covered.map(|(_, other, _)| other.clone()) {
            self.remove(&covered);
        }
        self.put(key.into(), prefix);
        if self.entries.len() > MAX_ENTRIES {
            self.evict();
        }
    }

    /// The most of `tokens` that any entry starts with, whether or not it can be shortened to them.
    pub(super) fn most_in_common(&self, tokens: &[u32]) -> usize {
        neighbours(&self.entries, tokens).map(|(common, ..)| common).max().unwrap_or(0)
    }

    /// The entry that gives the longest start of `tokens`, and that start's length.
    pub(super) fn find(&mut self, mut tokens: &[u32]) -> Option<(Prefix, usize)> {
        let mut best: Option<(usize, Arc<[u32]>)> = None;
        // An entry that cannot be shortened may hide a shorter one, which is then the neighbour of a shorter start.
        while tokens.len() > best.as_ref().map_or(0, |(len, _)| *len) {
            let mut shorter = 0;
            for (common, key, (prefix, _)) in neighbours(&self.entries, tokens) {
                let is_usable = prefix.can_shorten() || common == key.len();
                if is_usable && common > best.as_ref().map_or(0, |(len, _)| *len) {
                    best = Some((common, key.clone()));
                }
                if common < tokens.len() {
                    shorter = shorter.max(common);
                }
            }
            tokens = &tokens[..shorter];
        }
        let (len, key) = best?;
        let prefix = self.remove(&key)?;
        self.put(key, prefix.clone());
        Some((prefix, len))
    }

    /// Drops the entry that was used least recently, if there is any.
    pub(super) fn evict(&mut self) -> bool {
        self.by_last_use.pop_first().is_some_and(|(_, key)| self.entries.remove(&key).is_some())
    }

    fn put(&mut self, key: Arc<[u32]>, prefix: Prefix) {
        self.clock += 1;
        self.by_last_use.insert(self.clock, key.clone());
        self.entries.insert(key, (prefix, self.clock));
    }

    fn remove(&mut self, key: &[u32]) -> Option<Prefix> {
        let (prefix, last_use) = self.entries.remove(key)?;
        self.by_last_use.remove(&last_use);
        Some(prefix)
    }
}
