//! The folder, written as a run writes it and then damaged.

use brood_es::{Fitness, Shaping};
use brood_proto::wire::Bytes;
use tempfile::TempDir;

use super::*;
use crate::run::SavedState;
use crate::toy;

struct Fixture {
    dir: TempDir,
    spec: RunSpec,
}

fn entry(from: Position) -> Entry {
    let advantages = [from.step as i32, -3, 40, 0, -(from.step as i32)];
    let mut entry = Entry {
        digest: from.step,
        confirmations: 2,
        // Whole or not, and of either sign.
        objective_sum: (from.step % 7) as f64 * 1.5 - 3.0,
        ..Entry::default()
    };
    entry.set_update(from, &Fitness::shape(Shaping::MeanMagnitude, &advantages), None);
    entry
}

/// Goes on from `head` to `steps`, with a snapshot at every tenth.
fn train(writer: &mut Writer, mut head: Position, steps: u64) {
    while head.step < steps {
        writer.add_metrics(&Metrics { step: head.step, ..Metrics::default() });
        if writer.has_snapshots && head.step > 0 && head.step.is_multiple_of(10) {
            let snapshot = Snapshot {
                position: head,
                seconds: 0.0,
                state: Some(SavedState { digest: head.step, bytes: Bytes::from_static(b"state") }),
            };
            writer.save(&snapshot, b"model", false).unwrap();
        }
        writer.add_entry(&entry(head)).unwrap();
        head = entry(head).to;
    }
    writer.flush().unwrap();
}

impl Fixture {
    fn new(steps: u64) -> Self {
        Self::of(toy::loss_profile(5, 1000), steps)
    }

    fn of(profile: Profile, steps: u64) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let spec = toy::spec(profile);
        let first = spec.first_snapshot();
        train(&mut RunFolder::lock(dir.path()).unwrap().create(&spec, &first).unwrap(), first.position, steps);
        Self { dir, spec }
    }

    fn resume(&self) -> Result<(History, Writer, Vec<String>), Error> {
        let mut warnings = Vec::new();
        let (history, writer) = RunFolder::lock(self.dir.path())?.resume(&self.spec, &mut warnings)?;
        Ok((history, writer, warnings))
    }

    fn edit(&self, name: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = fs::read(self.dir.path().join(name)).unwrap();
        edit(&mut bytes);
        fs::write(self.dir.path().join(name), bytes).unwrap();
    }

    fn metrics_steps(&self) -> Vec<u64> {
        let text = fs::read_to_string(self.dir.path().join(metrics::FILE)).unwrap();
        text.lines().map(|line| serde_json::from_str::<JsonObject>(line).unwrap()["step"].as_u64().unwrap()).collect()
    }

    /// Resumes to `steps`, and checks that every step is there once. Returns the step that it resumed from.
    fn go_on_to(&self, steps: u64) -> u64 {
        let (history, mut writer, _) = self.resume().unwrap();
        train(&mut writer, history.head(), steps);
        drop(writer);
        let expected = (0..steps).fold(self.spec.first_snapshot().position, |position, _| entry(position).to);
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
    assert_eq!((saved.step, saved.state.unwrap(), saved.journal.len()), (50, b"state".to_vec(), 5));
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
            assert_eq!(read_saved(fixture.dir.path()).unwrap().journal.len(), intact, "at byte {at}");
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
fn metrics_behind_the_journal_are_rebuilt_from_it() {
    let fixture = Fixture::new(28);
    fixture.edit(metrics::FILE, |bytes| {
        bytes.truncate(bytes.len() * 23 / 27 + 20);
        bytes.resize(600_000, 0);
    });
    assert!(fixture.resume().unwrap().2[0].contains("lacked steps 24 to 27"));
    assert_eq!(fixture.go_on_to(29), 28);
}

#[test]
fn no_log_shortens_the_journal() {
    for (profile, first_line) in [(toy::loss_profile(5, 1000), 21), (toy::reward_profile(5, 1000), 1)] {
        let fixture = Fixture::of(profile, 28);
        let journal = JOURNALS.path(fixture.dir.path(), first_line - 1);
        let whole = fs::read(&journal).unwrap();
        fs::remove_file(fixture.dir.path().join(metrics::FILE)).unwrap();
        let (history, mut writer, warnings) = fixture.resume().unwrap();
        writer.flush().unwrap();
        assert_eq!((history.head().step, fs::read(&journal).unwrap()), (28, whole));
        assert_eq!(fixture.metrics_steps(), (first_line..28).collect::<Vec<_>>());
        assert_eq!(warnings[0].contains("has lost steps 1 to 20"), first_line > 1);
    }
}

#[test]
fn a_missing_or_short_journal_is_reported() {
    let fixture = Fixture::new(28);
    fixture.edit("journal-00000020", |bytes| bytes.truncate(16));
    assert!(fixture.resume().unwrap().2[0].contains("the journal ends at step 20, and the metrics at 27"));
    assert_eq!(fixture.go_on_to(28), 20);
    fs::remove_file(JOURNALS.path(fixture.dir.path(), 20)).unwrap();
    assert!(read_saved(fixture.dir.path()).unwrap().loss.unwrap().contains("missing or damaged after step 20"));
    assert!(fixture.resume().unwrap().2[0].contains("journal-00000020 is missing"));
    assert_eq!(fixture.go_on_to(28), 20);
}

#[test]
fn nothing_is_written_to_another_folder_under_the_same_name() {
    let files = |dir: &Path| -> Vec<_> {
        let paths = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
        paths.map(|path| (fs::read(&path).unwrap(), path)).collect()
    };
    for keeps_the_directory in [false, true] {
        let fixture = Fixture::new(15);
        let dir = fixture.dir.path();
        let (history, mut writer, _) = fixture.resume().unwrap();
        files(dir).iter().for_each(|(_, path)| fs::remove_file(path).unwrap());
        if !keeps_the_directory {
            fs::remove_dir(dir).unwrap();
        }
        let first = fixture.spec.first_snapshot();
        train(&mut RunFolder::lock(dir).unwrap().create(&fixture.spec, &first).unwrap(), first.position, 25);
        let before = files(dir);
        writer.add_entry(&entry(history.head())).unwrap();
        for refused in [writer.save(history.base(), b"other", true), writer.rewind(12)] {
            assert!(refused.unwrap_err().to_string().contains("was deleted, moved or replaced"));
        }
        assert!(files(dir) == before);
    }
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
        let metrics = Metrics { step, train: 4.0 - step as f64 / f64::from(1 << 23), ..Metrics::default() };
        writer.add_metrics(&metrics);
        writer.flush().unwrap();
        assert_eq!(read_latest(fixture.dir.path()).unwrap().unwrap()["train_nats"], metrics.train);
    }
}

#[test]
fn without_snapshots_the_whole_journal_is_kept_and_a_summary_needs_no_model() {
    let fixture = Fixture::of(toy::reward_profile(5, 40), 25);
    assert_eq!(fixture.go_on_to(40), 25);
    let (history, mut writer, _) = fixture.resume().unwrap();
    assert_eq!((history.base().position.step, history.entries().len()), (0, 40));
    assert!(history.entries().iter().all(|stored| *stored == entry(stored.from)));

    let profile = &fixture.spec.profile;
    let summary = Summary {
        steps: 40,
        tokens: 1,
        seconds: 2.0,
        tokens_per_second: 0.5,
        objective: profile.objective.clone(),
        valid: -0.25,
        weights_hash: "ab".into(),
        facts: fixture.spec.summary_facts.clone(),
        settings: profile.settings.clone(),
        workers: Vec::new(),
    };
    writer.finish(&summary).unwrap();
    drop(writer);
    assert!(fs::read_to_string(fixture.dir.path().join(SUMMARY)).unwrap().contains(r#""valid_reward": -0.25"#));
    assert_eq!(RunFolder::lock(fixture.dir.path()).unwrap().summary(profile, &mut Vec::new()).unwrap(), Some(summary));
}

#[test]
fn a_manifest_names_its_task_and_one_without_a_name_is_eggs() {
    let fixture = Fixture::new(0);
    let read = || Manifest::read(fixture.dir.path()).unwrap().unwrap();
    assert_eq!((&*read().task, &read().details::<JsonObject>().unwrap()["pairs"]), ("toy", &5.into()));
    fixture.edit("run.json", |bytes| *bytes = br#"{"version": 1, "id": 3, "settings": {}}"#.to_vec());
    assert_eq!(read().task, "egg");
}

#[test]
fn a_newer_format_is_refused() {
    let fixture = Fixture::new(1);
    fixture.edit("run.json", |bytes| *bytes = br#"{"version": 3}"#.to_vec());
    assert!(read_saved(fixture.dir.path()).unwrap_err().to_string().contains("needs a newer brood"));
}
