//! Runs the state machine against real workers, a real clock and a real folder.
//!
//! In a small fleet the sockets and the machine share one thread, so a step's last answer becomes the next step's
//! orders without a thread hop. A large fleet's sockets get threads of their own. Another thread writes the folder, and
//! the caller's own gets the events.

use std::collections::HashMap;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brood_corpus::Corpus;
use brood_gateway::handshake::send_failure_reason;
use brood_gateway::{Gateway, LINGER, Listener, RunningServer, WorkerEvent, cannot_serve};
use brood_proto::wire::LIVE;
use brood_proto::{Error, Stop};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, oneshot};

use crate::event::Event;
use crate::machine::{Command, Input, StateMachine, TICK, WorkerId};
use crate::metrics::MetricsTable;
use crate::options::FleetOptions;
use crate::recorder::{self, Item, Queue, Recorder};
use crate::run::{Calibration, Run, RunOptions};
use crate::service::{self, DriverMessage, Outgoing, Session, Training};
use crate::status::{Fleet, LiveRun, Pages};
use crate::summary::Summary;
use crate::viewers::Viewers;

const MAX_MESSAGES: usize = 256;
const MAX_EVENTS: usize = 4096;

/// The thread that runs the machine has this name.
pub(crate) const MACHINE_THREAD: &str = "machine";

/// The workers that a thread for sockets is started for, and the most such threads.
const WORKERS_PER_THREAD: usize = 64;
const MAX_SOCKET_THREADS: usize = 16;

/// How [`coordinate`] ended.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// The run is finished.
    Finished(Box<Summary>),
    /// It was stopped, with this many steps saved.
    #[allow(missing_docs)]
    Stopped { step: u64 },
}

/// Trains until the run is finished or `stop` is cancelled. `on_event` is called on this thread.
pub fn coordinate(
    run: Run,
    listener: Listener,
    pages: Pages,
    options: &FleetOptions,
    stop: &Stop,
    on_event: impl FnMut(Event),
) -> Result<Outcome, Error> {
    options.check()?;
    options.check_for(&run.plan.spec.profile)?;
    run.folder.write_address(listener.address())?;
    let mut event_log = run.folder.event_log(run.step())?;
    let Run { folder, writer, plan, history, calibration, warnings } = run;
    for warning in &warnings {
        event_log.add(&Event::Warning(warning.clone()));
    }
    let (events, emitted) = std::sync::mpsc::sync_channel(MAX_EVENTS);
    let (finished, recorded) = oneshot::channel();
    let (queue, items) = recorder::queue();
    let earlier_summary = plan.finished.clone();
    let driver = Driver {
        finished: earlier_summary.is_some().then(Instant::now),
        expected: plan.workers(),
        run_options: plan.options,
        released: 0,
        datasets: plan.spec.datasets.clone(),
        machine: StateMachine::new(plan, history, options.clone(), brood_proto::random_u64()),
        sessions: HashMap::new(),
        began: Instant::now(),
        queue: Arc::new(queue),
        calibration,
        dir: folder.dir().to_path_buf(),
    };
    let recorder = Recorder { folder, writer, event_log, events, finished: Some(finished) };
    let (step, summary) = std::thread::scope(|scope| {
        // Nothing is sent: the channel closes when the recorder has ended.
        let (saving, saved) = oneshot::channel();
        let recording = scope.spawn(|| {
            let _saving = saving;
            recorder.run(items)
        });
        let driving = std::thread::Builder::new().name(MACHINE_THREAD.into());
        let driving = driving.spawn_scoped(scope, || driver.serve(listener, pages, options, stop, recorded, saved));
        let driving = driving.expect("the system has room for a thread");
        warnings.into_iter().map(Event::Warning).chain(emitted).for_each(on_event);
        let step = driving.join().unwrap_or_else(|panic| resume_unwind(panic));
        let summary = recording.join().unwrap_or_else(|panic| resume_unwind(panic));
        (step, summary)
    });
    // The recorder's error comes first, since it is why the driver stopped.
    let summary = summary?.or(earlier_summary);
    let step = step?;
    Ok(match summary {
        Some(summary) => Outcome::Finished(Box::new(summary)),
        None => Outcome::Stopped { step },
    })
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// A runtime with threads to suit the fleet. The machine stays on the thread that calls `block_on`.
fn runtime_for(workers: usize) -> std::io::Result<Runtime> {
    match (workers / WORKERS_PER_THREAD).min(cores() - 1).min(MAX_SOCKET_THREADS) {
        0 => Builder::new_current_thread().enable_all().build(),
        threads => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    }
}

struct Driver {
    machine: StateMachine,
    sessions: HashMap<WorkerId, Session>,
    queue: Arc<Queue>,
    datasets: Vec<Corpus>,
    /// Until the machine has measured the speed.
    calibration: Option<Calibration>,
    run_options: RunOptions,
    dir: PathBuf,
    began: Instant,
    finished: Option<Instant>,
    /// The most workers that were asked for or seen at once, and how many have been told that the run is over.
    expected: usize,
    released: usize,
}

impl Driver {
    /// Returns the steps journaled.
    fn serve(
        mut self,
        listener: Listener,
        pages: Pages,
        options: &FleetOptions,
        stop: &Stop,
        recorded: oneshot::Receiver<()>,
        saved: oneshot::Receiver<()>,
    ) -> Result<u64, Error> {
        let runtime = runtime_for(self.expected).map_err(cannot_serve)?;
        let result = runtime.block_on(async {
            let (sender, messages) = mpsc::channel(MAX_MESSAGES);
            let &FleetOptions { worker_timeout, drain_timeout, keep_serving, .. } = options;
            // The reference is weak, so that a run is saved without waiting for the drain.
            let queue = Arc::downgrade(&self.queue);
            let record = move |event: &WorkerEvent| {
                queue.upgrade().is_some_and(|queue| queue.try_push(Item::DecodeWorkerEvent(event.clone())))
            };
            let gateway = Gateway::new(worker_timeout, &[LIVE.into()], Box::new(record));
            let metrics = MetricsTable::new(self.machine.profile());
            let viewers = Viewers::default();
            let run = LiveRun { dir: self.dir.clone(), metrics, viewers: viewers.clone(), driver: sender.clone() };
            let fleet = Fleet::new(gateway.clone(), Some(run));
            let training = Training::new(self.datasets.clone(), sender, drain_timeout);
            let routes = service::routes(Some(training), fleet.clone(), pages(fleet));
            let server = RunningServer::start(listener, &gateway, routes, Vec::new())?;
            let result = self.drive(messages, recorded, keep_serving, stop).await.map(|()| self.machine.step());
            self.queue.push(Item::Stopped { step: self.machine.step() }).await;
            let finished = self.finished.is_some() && !keep_serving;
            // This ends the training sessions, and has the journal synced while the last answers are written.
            drop(self);
            let (had_clients, ()) = tokio::join!(gateway.drain(drain_timeout, finished), viewers.show_end(saved));
            // A scheduler signals the workers too, so a stopped coordinator does not wait for them.
            if had_clients || !stop.is_cancelled() {
                server.close().await;
            }
            result
        });
        runtime.shutdown_background();
        result
    }

    async fn drive(
        &mut self,
        mut messages: mpsc::Receiver<DriverMessage>,
        mut recorded: oneshot::Receiver<()>,
        keep_serving: bool,
        stop: &Stop,
    ) -> Result<(), Error> {
        // A tick looks at every worker, which in a large fleet would take a good share of this thread.
        let tick = TICK * (1 + self.expected / 128).min(10) as f64;
        let mut ticks = tokio::time::interval(Duration::from_secs_f64(tick));

        let mut stopped = std::pin::pin!(stop.cancelled());
        let core_to_spare = cores() >= 8;
        while keep_serving || !self.is_done() {
            let polls = core_to_spare && self.machine.expects_answers_soon();
            tokio::select! {
                biased;
                () = &mut stopped => break,
                written = &mut recorded, if self.finished.is_none() => {
                    // If writing has failed, the recorder's result says why.
                    let Ok(()) = written else { break };
                    self.finished = Some(Instant::now());
                    self.released = self.sessions.len();
                    self.handle(Input::Recorded);
                }
                _ = ticks.tick() => {
                    self.handle(Input::Tick);
                    // Counted from now, so that a huge fleet's ticks cannot crowd its answers out.
                    ticks.reset();
                }
                Some(message) = messages.recv() => self.receive(message).await,
                // Yielding looks at the sockets without sleeping.
                () = tokio::task::yield_now(), if polls => {}
            }
            self.execute_commands().await?;
        }
        Ok(())
    }

    /// After the run, workers that were reconnecting get a moment to hear of it.
    fn is_done(&self) -> bool {
        self.finished.is_some_and(|finished| self.released >= self.expected || finished.elapsed() > LINGER)
    }

    fn handle(&mut self, input: Input) {
        self.machine.handle(self.began.elapsed().as_secs_f64(), input);
    }

    async fn receive(&mut self, message: DriverMessage) {
        match message {
            DriverMessage::Input(input) => self.handle(input),
            DriverMessage::Session(id, hello, session) => {
                self.sessions.insert(id, session);
                self.expected = self.expected.max(self.sessions.len());
                self.released += usize::from(self.finished.is_some());
                self.handle(Input::Joined(id, hello));
            }
            DriverMessage::Warning(warning) => self.queue.push(Item::Event(Event::Warning(warning))).await,
            DriverMessage::Status(ask) => drop(ask.send(self.machine.status())),
        }
    }

    async fn execute_commands(&mut self) -> Result<(), Error> {
        while let commands = self.machine.commands()
            && !commands.is_empty()
        {
            for command in commands {
                match command {
                    Command::Send(id, order) => self.send(id, Outgoing::Order(order)),
                    Command::Stream(id, bytes) => self.send(id, Outgoing::Chunks(bytes)),
                    Command::Disconnect(id) => drop(self.sessions.remove(&id)),
                    Command::Record(record) => self.queue.push(Item::Record(record)).await,
                    Command::Emit(event) => self.queue.push(Item::Event(event)).await,
                    Command::Fail(error) => return Err(error),
                    Command::Calibrated(measured) => {
                        let calibration = self.calibration.take().expect("only a run that has one calibrates");
                        let plan;
                        (plan, self.calibration) = (calibration.resolve)(measured)?.into_plan(self.run_options);
                        self.machine.replan(plan);
                    }
                }
            }
        }
        Ok(())
    }

    fn send(&mut self, id: WorkerId, item: Outgoing) {
        let Some(session) = self.sessions.get(&id) else { return };
        let Err(error) = session.orders.try_send(item) else { return };
        self.sessions.remove(&id);
        self.handle(Input::Left(id, send_failure_reason(&error).into()));
    }
}
