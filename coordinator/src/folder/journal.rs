//! The journal: each step's fitness, in one file for each snapshot.
//!
//! A file is a magic string with the version, and then records. A record is a 32-bit length, 8 bytes of its body's
//! BLAKE3, and the body. Reading ends at the first record that is torn or does not continue the chain.

use std::path::Path;

use brood_es::Fitness;
use brood_proto::Error;
use brood_proto::wire::Bytes;
use prost::Message;

use super::files::{self, Log, Series};
use crate::machine::{Cost, Entry, History, Mark};

pub(super) const JOURNALS: Series = Series("journal");

const MAGIC: &[u8; 16] = b"brood journal 1\n";

/// An [`Entry`] as it is stored.
#[derive(Message)]
struct Body {
    #[prost(uint64, tag = "1")]
    step: u64,
    #[prost(fixed64, tag = "2")]
    chain: u64,
    #[prost(fixed64, tag = "3")]
    digest: u64,
    #[prost(uint32, tag = "4")]
    witnesses: u32,
    #[prost(uint64, tag = "5")]
    loss: u64,
    #[prost(uint32, tag = "6")]
    pairs: u32,
    #[prost(bytes = "bytes", tag = "7")]
    fitness: Bytes,
    #[prost(uint32, tag = "8")]
    workers: u32,
    /// Total, step, forward and update.
    #[prost(double, repeated, tag = "9")]
    seconds: Vec<f64>,
}

/// Where the readable journal ends: in the file of a step, at a length.
#[derive(Clone, Copy, Debug)]
pub(super) struct End {
    file: u64,
    length: usize,
    /// Whether anything unreadable follows.
    pub torn: bool,
}

impl End {
    /// Of a journal that starts at `step` and has no file yet.
    pub fn empty(step: u64) -> Self {
        Self { file: step, length: 0, torn: false }
    }

    /// Cuts off all that follows, and opens the journal for appending.
    pub fn open(self, dir: &Path) -> Result<Log, Error> {
        JOURNALS.retain(dir, |step| step <= self.file)?;
        let mut log = Log::open(JOURNALS.path(dir, self.file), self.length as u64)?;
        if self.length == 0 {
            log.pending.extend(MAGIC);
        }
        Ok(log)
    }
}

pub(super) fn append(log: &mut Log, entry: &Entry) {
    let Entry { from: Mark { step, chain }, digest, witnesses, loss, pairs, cost, .. } = *entry;
    let (fitness, seconds) = (entry.fitness.clone(), vec![cost.total, cost.step, cost.forward, cost.update]);
    let body = Body { step, chain, digest, witnesses, loss, pairs, fitness, workers: cost.workers, seconds };
    let body = body.encode_to_vec();
    log.pending.extend((body.len() as u32).to_le_bytes());
    log.pending.extend(&blake3::hash(&body).as_bytes()[..8]);
    log.pending.extend(body);
}

/// Extends `history` from the journal, but not past state `limit`.
pub(super) fn read(dir: &Path, history: &mut History, limit: u64) -> Result<End, Error> {
    let mut end = End::empty(history.head().step);
    while let Some(bytes) = files::read(&JOURNALS.path(dir, history.head().step))? {
        end = End::empty(history.head().step);
        if let Some(mut rest) = bytes.strip_prefix(MAGIC) {
            while history.head().step < limit
                && let Some((entry, after)) = parse(rest, history.head())
            {
                history.push(entry);
                rest = after;
            }
            end.length = bytes.len() - rest.len();
        }
        end.torn = end.length < bytes.len() && history.head().step < limit;
        if end.length < bytes.len() || end.file == history.head().step {
            break;
        }
    }
    Ok(end)
}

fn parse(bytes: &[u8], from: Mark) -> Option<(Entry, &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (hash, rest) = rest.split_first_chunk::<8>()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    let body = Some(body).filter(|body| blake3::hash(body).as_bytes().starts_with(hash))?;
    let body = Body::decode(body).ok().filter(|body| (body.step, body.chain) == (from.step, from.chain))?;
    let fitness = Fitness::from_packed(body.fitness.to_vec(), body.pairs as usize)?;
    let &[total, step, forward, update] = body.seconds.first_chunk()?;
    let cost = Cost { total, step, forward, update, workers: body.workers };
    let Body { digest, witnesses, loss, .. } = body;
    Some((Entry { digest, witnesses, loss, cost, ..Entry::new(from, &fitness) }, rest))
}
