//! The folder, written as a run writes it and then damaged.

use brood_egg::{Context, Request, Rule};
use brood_proto::wire::Bytes;
use tempfile::TempDir;

use super::*;

struct Fixture {
    dir: TempDir,
    manifest: Manifest,
}

fn entry(from: Mark) -> Entry {
    let advantages = [from.step as i32, -3, 40, 0, -(from.step as i32)];
    Entry {
        digest: from.step,
        witnesses: 2,
        loss: 9,
        ..Entry::new(from, &Fitness::shape(Rule::Accumulate.shaping(), &advantages))
    }
}

/// Goes on from `head` to `steps`, with a snapshot at every tenth.
fn train(writer: &mut Writer, mut head: Mark, steps: u64) {
    while head.step < steps {
        writer.add_metrics(&Metrics { step: head.step, ..Metrics::default() });
        if head.step > 0 && head.step.is_multiple_of(10) {
            let snapshot =
                Snapshot { mark: head, seconds: 0.0, state: Some((head.step, Bytes::from_static(b"state"))) };
            writer.save(&snapshot, b"model", false).unwrap();
        }
        writer.add_entry(&entry(head));
        head = entry(head).to;
    }
    writer.flush().unwrap();
}

impl Fixture {
    fn new(steps: u64) -> Self {
        let (dir, request) = (tempfile::tempdir().unwrap(), Request::default());
        let settings = request.resolve(&Context::default()).unwrap();
        let corpus_hash = brood_corpus::Hash([0; 32]);
        let manifest =
            Manifest { version: VERSION, id: 5, settings, request, corpus_hash, held_out: true, init_from: None };
        let first = Snapshot { mark: Mark { step: 0, chain: 5 }, ..Snapshot::default() };
        train(&mut Folder::lock(dir.path()).unwrap().create(&manifest, &first).unwrap(), first.mark, steps);
        Self { dir, manifest }
    }

    fn resume(&self) -> Result<(History, Writer, Vec<String>), Error> {
        let mut warnings = Vec::new();
        let (history, writer) = Folder::lock(self.dir.path())?.resume(&self.manifest, &mut warnings)?;
        Ok((history, writer, warnings))
    }

    fn edit(&self, name: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = fs::read(self.dir.path().join(name)).unwrap();
        edit(&mut bytes);
        fs::write(self.dir.path().join(name), bytes).unwrap();
    }

    fn metrics_steps(&self) -> Vec<u64> {
        let text = fs::read_to_string(self.dir.path().join(metrics::FILE)).unwrap();
        text.lines().map(|line| serde_json::from_str::<Metrics>(line).unwrap().step).collect()
    }

    /// Resumes to `steps`, and checks that every step is there once. Returns the step that it resumed from.
    fn go_on_to(&self, steps: u64) -> u64 {
        let (history, mut writer, _) = self.resume().unwrap();
        train(&mut writer, history.head(), steps);
        let expected = (0..steps).fold(Mark { step: 0, chain: 5 }, |mark, _| entry(mark).to);
        assert_eq!(self.resume().unwrap().0.head(), expected);
        assert_eq!(self.metrics_steps(), (1..steps).collect::<Vec<_>>());
        history.head().step
    }
}

#[test]
fn only_two_snapshots_and_their_journals_are_kept() {
    let fixture = Fixture::new(55);
    assert_eq!(SNAPSHOTS.steps(fixture.dir.path()).unwrap(), [40, 50]);
    assert_eq!(JOURNALS.steps(fixture.dir.path()).unwrap(), [40, 50]);
    let (history, _, warnings) = fixture.resume().unwrap();
    assert_eq!((history.entries().len(), warnings.len()), (5, 0));
    assert!(history.entries().iter().all(|stored| *stored == entry(stored.from)));
    let saved = read_saved(fixture.dir.path()).unwrap();
    assert_eq!((saved.step, saved.state.unwrap(), saved.fitness.len()), (50, b"state".to_vec(), 5));
}

#[test]
fn a_journal_cut_or_changed_at_any_byte_loses_only_what_follows() {
    let fixture = Fixture::new(3);
    let whole = fs::read(JOURNALS.path(fixture.dir.path(), 0)).unwrap();
    let record_end = |&start: &usize| Some(start + 12 + usize::from(*whole.get(start)?));
    let ends: Vec<usize> = std::iter::successors(Some(16), record_end).collect();
    for at in 0..whole.len() {
        let intact = ends.iter().skip(1).filter(|&&end| end <= at).count();
        let flipped = [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
        for damaged in [&whole[..at], &flipped] {
            fs::write(JOURNALS.path(fixture.dir.path(), 0), damaged).unwrap();
            assert_eq!(read_saved(fixture.dir.path()).unwrap().fitness.len(), intact, "at byte {at}");
        }
    }
    assert!(fixture.resume().unwrap().2[0].contains("torn after step 2"));
    assert_eq!(fixture.go_on_to(12), 2);
}

#[test]
fn a_damaged_snapshot_falls_back_to_the_one_before_with_no_step_lost() {
    for steps in [15, 25] {
        let fixture = Fixture::new(steps);
        let newest = format!("snapshot-{:08}", steps - 5);
        fixture.edit(&newest, |bytes| *bytes.last_mut().unwrap() ^= 1);
        assert!(fixture.resume().unwrap().2[0].contains(&newest));
        assert_eq!(fixture.go_on_to(steps + 7), steps);
        assert!(!fixture.dir.path().join(newest).exists(), "the spare must be a good one");
    }
}

#[test]
fn with_every_snapshot_damaged_nothing_is_touched() {
    let fixture = Fixture::new(25);
    ["snapshot-00000010", "snapshot-00000020"].into_iter().for_each(|name| fixture.edit(name, Vec::clear));
    assert!(fixture.resume().err().unwrap().to_string().contains("no undamaged snapshot"));
    assert_eq!((fixture.metrics_steps().len(), JOURNALS.steps(fixture.dir.path()).unwrap().len()), (24, 2));
}

#[test]
fn metrics_behind_the_journal_leave_no_gap() {
    let fixture = Fixture::new(28);
    fixture.edit(metrics::FILE, |bytes| {
        bytes.truncate(bytes.len() * 23 / 27 + 20);
        bytes.resize(600_000, 0);
    });
    assert_eq!(fixture.go_on_to(29), 24);
}

#[test]
fn a_rewind_forgets_entries_and_metrics() {
    let fixture = Fixture::new(18);
    fixture.resume().unwrap().1.rewind(13).unwrap();
    assert_eq!(fixture.metrics_steps().last(), Some(&12));
    assert_eq!(fixture.go_on_to(19), 13);
}

#[test]
fn a_stored_loss_reads_back_to_its_last_bit() {
    let fixture = Fixture::new(0);
    let mut writer = fixture.resume().unwrap().1;
    for step in 1..=100 {
        let metrics =
            Metrics { step, train_bits_per_byte: 4.0 - step as f64 / f64::from(1 << 23), ..Metrics::default() };
        writer.add_metrics(&metrics);
        writer.flush().unwrap();
        assert_eq!(read_latest(fixture.dir.path()).unwrap(), Some(metrics));
    }
}

#[test]
fn a_newer_format_is_refused() {
    let fixture = Fixture::new(1);
    fixture.edit("run.json", |bytes| *bytes = br#"{"version": 2}"#.to_vec());
    assert!(read_saved(fixture.dir.path()).unwrap_err().to_string().contains("needs a newer brood"));
}
