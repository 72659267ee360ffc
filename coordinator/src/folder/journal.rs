//! The journal: each step's fitness, in one file for each snapshot.
//!
//! A file is a magic string with the version, and then records. A record is a 32-bit length, 8 bytes of its body's
//! BLAKE3, and the body. Reading ends at the first record that is torn or does not continue the chain.

use std::path::{Path, PathBuf};

use brood_es::Fitness;
use brood_proto::Error;
use brood_proto::wire::{Bytes, RolloutStats};
use prost::Message;

use super::files::{self, Log, NumberedFiles};
use super::lock::LockedDir;
use crate::machine::{Cost, Entry, History, Position};

pub(super) const JOURNALS: NumberedFiles = NumberedFiles("journal");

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
    confirmations: u32,
    #[prost(oneof = "ObjectiveSum", tags = "5, 10")]
    objective_sum: Option<ObjectiveSum>,
    #[prost(uint32, tag = "6")]
    pairs: u32,
    #[prost(bytes = "bytes", tag = "7")]
    fitness: Bytes,
    #[prost(uint32, tag = "8")]
    workers: u32,
    /// Total, step, forward and update.
    #[prost(double, repeated, tag = "9")]
    seconds: Vec<f64>,
    /// This and the next two are only in folders of version 2.
    #[prost(uint64, optional, tag = "11")]
    steps: Option<u64>,
    #[prost(message, optional, tag = "12")]
    rollouts: Option<RolloutStats>,
    #[prost(double, optional, tag = "13")]
    base_score: Option<f64>,
}

/// The first release stored only the first form, and left out a sum of 0.
#[derive(Clone, Copy, prost::Oneof)]
enum ObjectiveSum {
    #[prost(uint64, tag = "5")]
    Unsigned(u64),
    #[prost(double, tag = "10")]
    Any(f64),
}

impl ObjectiveSum {
    fn new(sum: f64) -> Self {
        if sum as u64 as f64 == sum { Self::Unsigned(sum as u64) } else { Self::Any(sum) }
    }

    fn get(self) -> f64 {
        match self {
            Self::Unsigned(sum) => sum as f64,
            Self::Any(sum) => sum,
        }
    }
}

/// Where the readable journal ends: in the file of a step, at a length.
#[derive(Clone, Copy, Debug)]
pub(super) struct JournalEnd {
    file: u64,
    length: usize,
    /// Whether anything unreadable follows.
    pub torn: bool,
}

impl JournalEnd {
    /// Of a journal that starts at `step` and has no file yet.
    pub fn empty(step: u64) -> Self {
        Self { file: step, length: 0, torn: false }
    }

    /// The file that the journal should go on in, if it is not there.
    pub fn missing_file(self, dir: &Path) -> Option<PathBuf> {
        Some(JOURNALS.path(dir, self.file)).filter(|path| !path.exists())
    }

    /// Cuts off all that follows, and opens the journal for appending.
    pub fn open(self, dir: &LockedDir) -> Result<Log, Error> {
        JOURNALS.retain(dir, |step| step <= self.file)?;
        let mut log = Log::open(dir, JOURNALS.path(dir, self.file), self.length as u64)?;
        if self.length == 0 {
            log.pending.extend(MAGIC);
        }
        Ok(log)
    }
}

pub(super) fn append(log: &mut Log, entry: &Entry) {
    let cost = entry.cost;
    let body = Body {
        step: entry.from.step,
        chain: entry.from.chain,
        digest: entry.digest,
        confirmations: entry.confirmations,
        objective_sum: Some(ObjectiveSum::new(entry.objective_sum)),
        pairs: entry.pairs,
        fitness: entry.fitness.clone(),
        workers: cost.workers,
        seconds: vec![cost.total, cost.step, cost.forward, cost.update],
        steps: entry.steps,
        rollouts: entry.rollouts.clone(),
        base_score: entry.base_score,
    };
    let body = body.encode_to_vec();
    log.pending.extend((body.len() as u32).to_le_bytes());
    log.pending.extend(&blake3::hash(&body).as_bytes()[..8]);
    log.pending.extend(body);
}

/// Extends `history` from the journal, but not past state `limit`.
pub(super) fn read(dir: &Path, history: &mut History, limit: u64) -> Result<JournalEnd, Error> {
    let mut end = JournalEnd::empty(history.head().step);
    while let Some(bytes) = files::read(&JOURNALS.path(dir, history.head().step))? {
        end = JournalEnd::empty(history.head().step);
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

fn parse(bytes: &[u8], from: Position) -> Option<(Entry, &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (hash, rest) = rest.split_first_chunk::<8>()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    if !blake3::hash(body).as_bytes().starts_with(hash) {
        return None;
    }
    let body = Body::decode(body).ok().filter(|body| (body.step, body.chain) == (from.step, from.chain))?;
    let fitness = Fitness::from_packed(body.fitness.to_vec(), body.pairs as usize)?;
    let &[total, step, forward, update] = body.seconds.first_chunk()?;
    let cost = Cost { total, step, forward, update, workers: body.workers };
    let Body { digest, confirmations, steps, rollouts, base_score, .. } = body;
    let objective_sum = body.objective_sum.map_or(0.0, ObjectiveSum::get);
    let mut entry = Entry { digest, confirmations, objective_sum, cost, rollouts, base_score, ..Entry::default() };
    entry.set_update(from, &fitness, steps);
    Some((entry, rest))
}
