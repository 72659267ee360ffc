//! The metrics again, as TensorBoard's event files.
//!
//! A file is a row of TFRecords, each an `Event` message. Every resume cuts off the steps that will be taken again, and
//! starts a new file: a TensorBoard that is running has read past the cut, and would never see what was added there.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::time::SystemTime;

use brood_proto::Error;
use prost::Message;

use super::events::unix_time;
use super::files::{Log, NumberedFiles, cannot_read};
use super::lock::LockedDir;
use crate::metrics::{Metrics, MetricsTable};

/// Numbered in the order that they were started, which is the order that TensorBoard reads them in.
const FILES: NumberedFiles = NumberedFiles("events.out.tfevents.brood");

/// The bytes around a record's data: its length and that length's checksum before, and the data's checksum after.
const HEAD: usize = 12;
const FOOT: usize = 4;
const MAX_RECORD_BYTES: u64 = 1 << 16;

/// The fields of TensorFlow's `Event` that scalars need.
#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// One of a `oneof`, so it is written even when it is 0.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

pub(super) struct EventFile {
    pub log: Log,
}

impl EventFile {
    /// Drops a torn record and the steps past `step` from the files so far, and starts another.
    pub fn open(dir: &LockedDir, step: u64) -> Result<Self, Error> {
        let numbers = FILES.steps(dir)?;
        for path in numbers.iter().rev().map(|&number| FILES.path(dir, number)) {
            let (last, length) =
                File::open(&path).and_then(|file| last_record(file, step)).map_err(cannot_read(&path))?;
            Log::open(dir, path, length)?;
            if last > 0 {
                break;
            }
        }
        let mut file = Self { log: Log::open(dir, FILES.path(dir, numbers.last().map_or(0, |last| last + 1)), 0)? };
        file.write(Event { file_version: Some("brain.Event:2".into()), ..Event::default() });
        Ok(file)
    }

    pub fn append(&mut self, table: &MetricsTable, metrics: &Metrics) {
        if metrics.valid.is_none() && !is_round(metrics.step) {
            return;
        }
        let mut values = Vec::new();
        for (column, value) in table.row(metrics).cells() {
            if let Some(tag) = &column.tensorboard {
                values.push(Scalar { tag: tag.clone(), simple_value: value.as_f64().map(|value| value as f32) });
            }
        }
        values.extend(metrics.named_means().map(|(tag, mean)| Scalar { tag, simple_value: Some(mean as f32) }));
        if let Some(score) = metrics.base_valid {
            let objective = table.objective();
            let tag = format!("{}/{}", objective.name, objective.valid_key());
            self.write_scalars(0, vec![Scalar { tag, simple_value: Some(score as f32) }]);
        }
        self.write_scalars(metrics.step, values);
    }

    fn write_scalars(&mut self, step: u64, values: Vec<Scalar>) {
        self.write(Event { step, summary: Some(Summary { values }), ..Event::default() });
    }

    fn write(&mut self, event: Event) {
        let data = Event { wall_time: unix_time(SystemTime::now()), ..event }.encode_to_vec();
        for part in [&(data.len() as u64).to_le_bytes()[..], &data] {
            self.log.pending.extend(part);
            self.log.pending.extend(checksum(part));
        }
    }
}

/// Whether a step has at most four significant digits. TensorBoard reads every step only to show a thousand of them,
/// and this leaves it 9,000 for each tenfold of the run's length.
fn is_round(step: u64) -> bool {
    step.is_multiple_of(10u64.pow(step.max(1).ilog10().saturating_sub(3)))
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// The step of the last good record that is not past `most`, and where that record ends.
fn last_record(file: File, most: u64) -> io::Result<(u64, u64)> {
    let mut reader = BufReader::new(file);
    let mut found = (0, 0);
    loop {
        match read_record(&mut reader) {
            Ok(Some((event, length))) if event.step <= most => found = (event.step, found.1 + length),
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
            _ => return Ok(found),
        }
    }
}

/// The next event and the bytes that it took, or `None` if it is damaged.
fn read_record(reader: &mut impl Read) -> io::Result<Option<(Event, u64)>> {
    let mut head = [0; HEAD];
    reader.read_exact(&mut head)?;
    let length = u64::from_le_bytes(head.as_chunks().0[0]);
    if length > MAX_RECORD_BYTES || head[8..] != checksum(&head[..8]) {
        return Ok(None);
    }
    let mut rest = vec![0; length as usize + FOOT];
    reader.read_exact(&mut rest)?;
    let (data, foot) = rest.split_at(length as usize);
    let event = Event::decode(data).ok().filter(|_| foot == checksum(data));
    Ok(event.map(|event| (event, (HEAD + rest.len()) as u64)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table() -> MetricsTable {
        MetricsTable::new(&crate::toy::loss_profile(1, 1))
    }

    fn write(dir: &LockedDir, after: u64, last: u64) {
        let mut file = EventFile::open(dir, after).unwrap();
        (after + 1..=last).for_each(|step| file.append(&table(), &Metrics { step, ..Metrics::default() }));
        file.log.flush().unwrap();
    }

    /// Every file must be whole records to its end.
    fn steps(dir: &LockedDir) -> Vec<u64> {
        let files = FILES.steps(dir).unwrap().into_iter().map(|number| std::fs::read(FILES.path(dir, number)).unwrap());
        let bytes = files.collect::<Vec<_>>().concat();
        let mut rest = &bytes[..];
        let events = std::iter::from_fn(|| (!rest.is_empty()).then(|| read_record(&mut rest).unwrap().unwrap().0));
        events.filter(|event| event.summary.is_some()).map(|event| event.step).collect()
    }

    #[test]
    fn no_step_is_there_twice_however_far_a_run_goes_back() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = &LockedDir::acquire(scratch.path(), false).unwrap();
        for (after, last) in [(0, 20), (15, 30), (30, 30), (30, 31), (7, 12), (0, 3)] {
            write(dir, after, last);
            assert_eq!(steps(dir), (1..=last).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_torn_record_is_dropped() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = &LockedDir::acquire(scratch.path(), false).unwrap();
        write(dir, 0, 5);
        let file = File::options().write(true).open(FILES.path(dir, 0)).unwrap();
        file.set_len(file.metadata().unwrap().len() - 3).unwrap();
        write(dir, 5, 6);
        assert_eq!(steps(dir), [1, 2, 3, 4, 6]);
    }

    #[test]
    fn a_long_run_is_thinned_but_for_its_scored_steps() {
        assert_eq!((1..=1_000_000).filter(|&step| is_round(step)).count(), 28_000);
        let scratch = tempfile::tempdir().unwrap();
        let dir = &LockedDir::acquire(scratch.path(), false).unwrap();
        let mut file = EventFile::open(dir, 0).unwrap();
        for step in 9_999..=10_011 {
            file.append(&table(), &Metrics { step, valid: (step == 10_003).then_some(2.0), ..Metrics::default() });
        }
        file.log.flush().unwrap();
        assert_eq!(steps(dir), [9_999, 10_000, 10_003, 10_010]);
    }
}
