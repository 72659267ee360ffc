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

/// The recorder looks at its queue this often. Waking it for each step would cost that step a system call.
const POLL: Duration = Duration::from_millis(10);

/// How often the folder is marked as in use, for those who watch a run whose steps take minutes.
const TOUCH_EVERY: Duration = Duration::from_secs(10);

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
}

impl Queue {
    pub async fn push(&self, item: Item) {
        let bytes = match &item {
            Item::Record(Record::Entry(entry)) => entry.fitness.len(),
            Item::Record(Record::Snapshot { snapshot, model, .. }) => {
                model.len() + snapshot.state.as_ref().map_or(0, |state| state.bytes.len())
            }
            _ => 0,
        };
        if let Ok(capacity) =
            self.capacity.clone().acquire_many_owned((bytes >> 10).clamp(MIN_ITEM_KIB, QUEUE_KIB) as u32).await
        {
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
    let (items, receiver) = mpsc::sync_channel(QUEUE_KIB / MIN_ITEM_KIB);
    (Queue { items, capacity: Arc::new(Semaphore::new(QUEUE_KIB)) }, receiver)
}

impl Recorder {
    /// Writes until the queue is dropped, then syncs. Returns the summary if it wrote one.
    pub fn run(mut self, items: Items) -> Result<Option<Summary>, Error> {
        let mut summary = None;
        let mut unflushed_kib = 0;
        let mut touched: Option<Instant> = None;
        loop {
            if touched.is_none_or(|at| at.elapsed() > TOUCH_EVERY) {
                self.folder.touch();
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
