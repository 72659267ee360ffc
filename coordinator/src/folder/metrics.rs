//! `metrics.jsonl`, with one line a step, and `rollouts.jsonl`, with a few. Neither has a step twice.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use brood_proto::Error;
use serde::Deserialize;

use super::files::{Log, cannot_read};
use super::lock::LockedDir;
use crate::metrics::{Metrics, MetricsTable};

/// Its name in a run folder.
pub const FILE: &str = "metrics.jsonl";
pub(super) const ROLLOUTS_FILE: &str = "rollouts.jsonl";

/// The file is searched from its end in blocks of this size, which overlap by more than a line.
const BLOCK: u64 = 1 << 18;
const OVERLAP: u64 = 1 << 16;

#[derive(Deserialize)]
struct Line {
    step: u64,
}

pub(super) struct MetricsLog {
    pub log: Log,
    /// The step of the last line, or 0.
    pub last: u64,
}

impl MetricsLog {
    /// Opens the file for appending, after dropping a torn line and the lines past `step`.
    pub fn open(dir: &LockedDir, step: u64) -> Result<Self, Error> {
        let (last, length) = last_line(&dir.join(FILE), step)?;
        Ok(Self { log: Log::open(dir, dir.join(FILE), length)?, last })
    }

    /// Adds a line, and returns whether its step was new.
    pub fn append(&mut self, table: &MetricsTable, metrics: &Metrics) -> bool {
        let new = metrics.step > self.last;
        if new {
            self.last = metrics.step;
            serde_json::to_writer(&mut self.log.pending, &table.row(metrics)).expect("metrics are plain numbers");
            self.log.pending.push(b'\n');
        }
        new
    }
}

/// Opens `rollouts.jsonl` for appending, after dropping a torn line and the lines past `step`.
pub(super) fn open_rollouts(dir: &LockedDir, step: u64) -> Result<Log, Error> {
    let path = dir.join(ROLLOUTS_FILE);
    let (_, length) = last_line(&path, step)?;
    Log::open(dir, path, length)
}

/// The step of the last whole line that is not past `step`, and where that line ends. Both are 0 if there is none.
pub(super) fn last_line(path: &Path, step: u64) -> Result<(u64, u64), Error> {
    match File::open(path).and_then(|file| search(file, step)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok((0, 0)),
        found => found.map_err(cannot_read(path)),
    }
}

fn search(mut file: File, most: u64) -> io::Result<(u64, u64)> {
    let mut end = file.metadata()?.len();
    loop {
        let start = end.saturating_sub(BLOCK);
        let mut block = vec![0; (end - start) as usize];
        file.seek(SeekFrom::Start(start))?;
        file.read_exact(&mut block)?;
        for line in block.split_inclusive(|&byte| byte == b'\n').rev() {
            match serde_json::from_slice(line) {
                Ok(Line { step }) if step <= most && line.ends_with(b"\n") => return Ok((step, end)),
                _ => end -= line.len() as u64,
            }
        }
        if start == 0 {
            return Ok((0, 0));
        }
        end = start + OVERLAP;
    }
}
