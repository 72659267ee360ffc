//! The thread that writes the run folder and passes events on, so that no step waits for a disk or a terminal.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};
use std::time::{Duration, Instant};

use brood_gateway::WorkerEvent;
use brood_proto::Error;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::event::Event;
use crate::folder::{EventLog, RunFolder, Writer};
use crate::machine::Record;
use crate::summary::Summary;

/// The queue holds this many KiB, and an item counts as at least `MIN_ITEM_KIB`. When it is full the run waits.
const QUEUE_KIB: usize = 128 << 10;
const MIN_ITEM_KIB: usize = 8;

/// Snapshots are counted apart, since a large model's would fill the queue and hold up every step until it is synced.
const MAX_QUEUED_SNAPSHOTS: usize = 2;

/// The recorder looks at its queue this often. Waking it for each step would cost that step a system call.
const POLL: Duration = Duration::from_millis(10);

/// How often the folder is checked to be still this run's, and marked as in use for those who watch it.
const TOUCH_EVERY: Duration = Duration::from_secs(1);

pub(crate) enum Item {
    Record(Record),
    Event(Event),
    /// A decode worker's joining or leaving. The gateway has logged it.
    DecodeWorkerEvent(WorkerEvent),
    /// The machine has stopped, with this many steps journaled.
    Stopped {
        step: u64,
    },
}

pub(crate) struct Queue {
    items: SyncSender<(Item, OwnedSemaphorePermit)>,
    capacity: Arc<Semaphore>,
    snapshots: Arc<Semaphore>,
}

impl Queue {
    pub async fn push(&self, item: Item) {
        let (room, needed) = match &item {
            Item::Record(Record::Snapshot { .. }) => (&self.snapshots, 1),
            Item::Record(Record::Entry(entry)) => {
                (&self.capacity, (entry.fitness.len() >> 10).clamp(MIN_ITEM_KIB, QUEUE_KIB))
            }
            _ => (&self.capacity, MIN_ITEM_KIB),
        };
        if let Ok(capacity) = room.clone().acquire_many_owned(needed as u32).await {
            // If the recorder has failed, its result says why.
            let _ = self.items.send((item, capacity));
        }
    }

    /// Pushes a small item unless that would have to wait, and says whether it did.
    pub fn try_push(&self, item: Item) -> bool {
        let capacity = self.capacity.clone().try_acquire_many_owned(MIN_ITEM_KIB as u32);
        capacity.is_ok_and(|capacity| self.items.try_send((item, capacity)).is_ok())
    }
}

pub(crate) struct Recorder {
    pub folder: RunFolder,
    pub writer: Option<Writer>,
    pub event_log: EventLog,
    pub events: SyncSender<Event>,
    /// Fired once the summary is on disk, and dropped if writing fails.
    pub finished: Option<oneshot::Sender<()>>,
}

pub(crate) type Items = Receiver<(Item, OwnedSemaphorePermit)>;

pub(crate) fn queue() -> (Queue, Items) {
    let (items, receiver) = mpsc::sync_channel(QUEUE_KIB / MIN_ITEM_KIB + MAX_QUEUED_SNAPSHOTS);
    let [capacity, snapshots] = [QUEUE_KIB, MAX_QUEUED_SNAPSHOTS].map(|permits| Arc::new(Semaphore::new(permits)));
    (Queue { items, capacity, snapshots }, receiver)
}

impl Recorder {
    /// Writes until the queue is dropped, then syncs. Returns the summary if it wrote one.
    pub fn run(mut self, items: Items) -> Result<Option<Summary>, Error> {
        let mut summary: Option<Summary> = None;
        let mut unflushed_kib = 0;
        let mut touched: Option<Instant> = None;
        loop {
            if touched.is_none_or(|at| at.elapsed() > TOUCH_EVERY) {
                self.folder.dir().touch();
                // The logs are open files, so they alone would go on into a deleted folder without an error.
                if let Some(writer) = self.writer.as_mut().filter(|_| summary.is_none()) {
                    writer.flush()?;
                    self.folder.dir().check()?;
                }
                touched = Some(Instant::now());
            }
            let next = items.try_recv();
            if next.is_err() || unflushed_kib > QUEUE_KIB / 16 {
                if let Some(writer) = &mut self.writer {
                    writer.flush()?;
                }
                self.event_log.flush()?;
                unflushed_kib = 0;
            }
            match next {
                Ok((Item::Event(event), _)) => self.emit(event),
                Ok((Item::DecodeWorkerEvent(event), _)) => self.event_log.add_decode_worker_event(event),
                Ok((Item::Stopped { step }, _)) => self.event_log.stop_after(step),
                Ok((Item::Record(record), capacity)) => {
                    unflushed_kib += capacity.num_permits();
                    summary = self.write(record)?.or(summary);
                }
                Err(TryRecvError::Empty) => std::thread::sleep(POLL),
                Err(TryRecvError::Disconnected) => break,
            }
        }
        if let Some(writer) = &mut self.writer {
            writer.sync()?;
        }
        self.event_log.close()?;
        Ok(summary)
    }

    fn write(&mut self, record: Record) -> Result<Option<Summary>, Error> {
        let Some(writer) = &mut self.writer else {
            if let Record::Start(spec, first) = record {
                self.writer = Some(self.folder.create(&spec, &first)?);
            }
            return Ok(None);
        };
        match record {
            Record::Start(spec, _) => self.folder.update_manifest(&spec.manifest)?,
            Record::Entry(entry) => writer.add_entry(&entry)?,
            Record::Rollouts(lines) => writer.add_rollouts(&lines),
            Record::Rewind(step) => writer.rewind(step)?,
            Record::Metrics(metrics) => {
                if writer.add_metrics(&metrics) {
                    self.emit(Event::Step(metrics));
                }
            }
            Record::Snapshot { snapshot, model, keep } => {
                writer.save(&snapshot, &model, keep)?;
                self.emit(Event::Saved { step: snapshot.position.step });
            }
            Record::Summary(summary) => {
                writer.finish(&summary)?;
                if let Some(finished) = self.finished.take() {
                    let _ = finished.send(());
                }
                let event = Event::Finished(summary.clone());
                self.event_log.add(&event);
                let _ = self.events.send(event);
                return Ok(Some(*summary));
            }
        }
        Ok(None)
    }

    /// A listener that has stopped reading loses events, and holds nothing up.
    fn emit(&mut self, event: Event) {
        self.event_log.add(&event);
        let _ = self.events.try_send(event);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::machine::{Entry, Snapshot};

    #[test]
    fn steps_go_on_while_a_large_snapshot_waits_for_the_disk() {
        let (queue, _unread) = queue();
        let is_taken = |record| queue.push(Item::Record(record)).now_or_never().is_some();
        let model = brood_proto::wire::Bytes::from(vec![0; 2 * QUEUE_KIB * 1024]);
        let snapshot = || Record::Snapshot { snapshot: Snapshot::default(), model: model.clone(), keep: false };
        assert!(is_taken(snapshot()));
        assert!((0..1000).all(|_| is_taken(Record::Entry(Entry::default()))));
        assert!(is_taken(snapshot()) && !is_taken(snapshot()), "memory stays bounded");
    }
}
