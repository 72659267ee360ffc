//! Runs the state machine against real workers, a real clock and a real folder.
//!
//! In a small fleet the sockets and the machine share one thread, so a step's last answer becomes the next step's orders
//! without a thread hop. A large fleet's sockets get threads of their own. Another thread writes the folder, and the
//! caller's own gets the events.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use brood_gateway::handshake::send_failure_reason;
use brood_gateway::{Gateway, LINGER, Listener, RunningServer, WorkerEvent, cannot_serve};
use brood_proto::wire::LIVE;
use brood_proto::{Error, Stop};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{mpsc, oneshot};

use crate::event::{Event, Summary};
use crate::machine::{Command, Input, Machine, TICK, WorkerId};
use crate::options::FleetOptions;
use crate::recorder::{self, Item, Queue, Recorder};
use crate::run::{Brief, Run};
use crate::service::{self, Arrival, Outgoing, Session, Training};
use crate::status::{Fleet, Pages};

const ARRIVALS: usize = 256;
const EVENTS: usize = 4096;

/// The thread that runs the machine has this name.
pub(crate) const MACHINE_THREAD: &str = "machine";

/// The workers that a thread for sockets is started for, and the most such threads.
const WORKERS_PER_THREAD: usize = 64;
const MOST_SOCKET_THREADS: usize = 16;

/// How [`coordinate`] ended.
#[derive(Clone, Debug)]
pub enum Outcome {
    /// The run is finished.
    Finished(Summary),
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
    let Run { folder, writer, brief, plan, history, warnings } = run;
    folder.write_address(listener.address())?;
    let (events, told) = std::sync::mpsc::sync_channel(EVENTS);
    let ((finished, recorded), (queue, items)) = (oneshot::channel(), recorder::queue());
    let mut event_log =
        folder.event_log(plan.finished.as_ref().map_or(history.head().step, |summary| summary.steps))?;
    warnings.iter().for_each(|warning| event_log.add(&Event::Warning(warning.clone())));
    let dir = folder.dir().to_owned();
    let recorder = Recorder { folder, writer, event_log, brief: brief.clone(), events, finished: Some(finished) };
    let earlier = plan.finished.clone();
    let driver = Driver {
        finished: earlier.is_some().then(Instant::now),
        expected: plan.workers,
        released: 0,
        machine: Machine::new(plan, history, options.clone(), brood_proto::random_u64()),
        sessions: HashMap::new(),
        began: Instant::now(),
        queue: Arc::new(queue),
        brief,
        dir,
    };
    let (step, summary) = std::thread::scope(|scope| {
        let recording = scope.spawn(|| recorder.run(items));
        let driving = std::thread::Builder::new().name(MACHINE_THREAD.into());
        let driving = driving.spawn_scoped(scope, || driver.serve(listener, pages, options, stop, recorded));
        let driving = driving.expect("the system has room for a thread");
        warnings.into_iter().map(Event::Warning).chain(told).for_each(on_event);
        let rethrow = |panic| std::panic::resume_unwind(panic);
        (
            driving.join().unwrap_or_else(rethrow),
            recording.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        )
    });
    let (summary, step) = (summary?, step?);
    Ok(summary.or(earlier).map_or(Outcome::Stopped { step }, Outcome::Finished))
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Whichever it is, the machine stays on the thread that calls `block_on`.
fn runtime_for(workers: usize) -> std::io::Result<Runtime> {
    match (workers / WORKERS_PER_THREAD).min(cores() - 1).min(MOST_SOCKET_THREADS) {
        0 => Builder::new_current_thread().enable_all().build(),
        threads => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    }
}

struct Driver {
    machine: Machine,
    sessions: HashMap<WorkerId, Session>,
    queue: Arc<Queue>,
    brief: Brief,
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
    ) -> Result<u64, Error> {
        let runtime = runtime_for(self.expected).map_err(cannot_serve)?;
        let result = runtime.block_on(async {
            let (sender, arrivals) = mpsc::channel(ARRIVALS);
            let texts = [self.brief.corpus.clone()].into_iter().chain(self.brief.valid.clone()).collect();
            let &FleetOptions { worker_timeout, drain_timeout, keep_serving, .. } = options;
            // The reference is weak, so that a run is saved without waiting for the drain.
            let queue = Arc::downgrade(&self.queue);
            let record = move |event: &WorkerEvent| {
                queue.upgrade().is_some_and(|queue| queue.offer(Item::OfDecoder(event.clone())))
            };
            let gateway = Gateway::new(worker_timeout, &[LIVE.into()], Box::new(record));
            let fleet = Fleet::new(gateway.clone(), Some((self.dir.clone(), sender.clone())));
            let training = Training::new(texts, sender, drain_timeout);
            let routes = service::routes(Some(training), fleet.clone(), pages(fleet));
            let server = RunningServer::start(listener, &gateway, routes, Vec::new())?;
            let result = self.drive(arrivals, recorded, keep_serving, stop).await.map(|()| self.machine.step());
            self.queue.push(Item::Stopped { step: self.machine.step() }).await;
            let finished = self.finished.is_some() && !keep_serving;
            // This ends the training sessions, and has the journal synced while the last answers are written.
            drop(self);
            let had_clients = gateway.drain(drain_timeout, finished).await;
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
        mut arrivals: mpsc::Receiver<Arrival>,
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
                    (self.finished, self.released) = (Some(Instant::now()), self.sessions.len());
                    self.handle(Input::Recorded);
                }
                _ = ticks.tick() => {
                    self.handle(Input::Tick);
                    // Counted from now, so that a huge fleet's ticks cannot crowd its answers out.
                    ticks.reset();
                }
                Some(arrival) = arrivals.recv() => self.receive(arrival).await,
                // Yielding looks at the sockets without sleeping.
                () = tokio::task::yield_now(), if polls => {}
            }
            self.obey().await?;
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

    async fn receive(&mut self, arrival: Arrival) {
        match arrival {
            Arrival::Input(input) => self.handle(input),
            Arrival::Session(id, hello, session) => {
                self.sessions.insert(id, session);
                self.expected = self.expected.max(self.sessions.len());
                self.released += usize::from(self.finished.is_some());
                self.handle(Input::Joined(id, hello));
            }
            Arrival::Warning(warning) => self.queue.push(Item::Event(Event::Warning(warning))).await,
            Arrival::Status(ask) => drop(ask.send(self.machine.status())),
        }
    }

    async fn obey(&mut self) -> Result<(), Error> {
        while let commands = self.machine.commands()
            && !commands.is_empty()
        {
            for command in commands {
                match command {
                    Command::Send(id, order) => self.send(id, Outgoing::Order(order)),
                    Command::Stream(id, bytes) => self.send(id, Outgoing::Chunks(bytes)),
                    Command::Disconnect(id) => drop(self.sessions.remove(&id)),
                    Command::Record(record) => self.queue.push(Item::Record(record)).await,
                    Command::Tell(event) => self.queue.push(Item::Event(event)).await,
                    Command::Fail(reason) => return Err(Error::Failure(reason)),
                    Command::Measured(speed) => {
                        let (plan, history) = self.brief.resolve(Some(speed))?;
                        self.machine.replan(plan, history);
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
