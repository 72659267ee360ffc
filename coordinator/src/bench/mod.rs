//! Times the real coordinator, with its gRPC and its run folder, against workers that compute nothing.

mod mock_worker;

use std::cell::Cell;
use std::num::NonZeroU64;
use std::time::{Duration, Instant};
use std::{fmt, fs};

use brood_es::{JsonObject, Profile};
use brood_gateway::{ListenOptions, Listener, Routes};
use brood_proto::{Credentials, Error, Server, Stop};
use futures_util::future::try_join_all;
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

use crate::driver::MACHINE_THREAD;
use crate::{FleetOptions, Manifest, NewRun, Run, RunFolder, RunOptions, RunSpec, UpdateMode, coordinate};

/// Steps that are not timed: they take the first snapshot, form the group and grow the buffers.
const WARM_UP: u64 = 5;

/// Gives the profile of a run with this population and these steps. The task must have snapshots.
type ProfileOf = fn(u64, u64) -> Result<Profile, Error>;

/// What [`bench_fleet`] runs.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct FleetBench {
    /// Mock workers, each with a connection of its own.
    pub workers: u32,
    /// Members in a step.
    pub population: u64,
    /// The steps to time.
    pub steps: u64,
    /// How fitness is sent.
    pub update: UpdateMode,
}

/// What [`bench_fleet`] measured.
#[derive(Clone, Debug, Serialize)]
pub struct FleetReport {
    /// What was run.
    #[serde(flatten)]
    pub bench: FleetBench,
    /// Says that no device took part.
    pub device: &'static str,
    /// The wall time of a step, with the mock workers' own share of the wire.
    pub step_seconds: f64,
    /// The most that this coordinator could serve, at the task's tokens for a pair.
    pub tokens_per_second: f64,
    /// The coordinator's processor time in a step, over all its threads.
    pub coordinator_seconds: f64,
    /// The part of that which remains with two pairs a worker, for each worker.
    pub seconds_per_worker: f64,
    /// The rest, for each pair.
    pub seconds_per_pair: f64,
    /// The part of the coordinator's time that is on the state machine's thread, where the system says. In a fleet
    /// of 64 or more the rest is on other threads.
    pub machine_seconds: Option<f64>,
    /// The most memory that the process has had, with the mock workers', where the system says.
    pub peak_memory_bytes: Option<u64>,
}

/// The clocks at one moment, read on the mock workers' thread.
#[derive(Clone, Copy)]
struct Clocks {
    wall: Instant,
    /// The processor time of every other thread.
    coordinator: f64,
    machine: Option<f64>,
}

impl Clocks {
    fn now() -> Self {
        let [process, own] = [ClockId::ProcessCPUTime, ClockId::ThreadCPUTime].map(clock_gettime);
        let coordinator = (process.tv_sec - own.tv_sec) as f64 + (process.tv_nsec - own.tv_nsec) as f64 / 1e9;
        Self { wall: Instant::now(), coordinator, machine: machine_seconds() }
    }
}

/// The processor time of the state machine's thread, as Linux gives it.
fn machine_seconds() -> Option<f64> {
    let read = |thread: &fs::DirEntry, name| fs::read_to_string(thread.path().join(name)).unwrap_or_default();
    let thread =
        fs::read_dir("/proc/self/task").ok()?.flatten().find(|it| read(it, "comm").trim() == MACHINE_THREAD)?;
    read(&thread, "schedstat").split(' ').next()?.parse::<f64>().ok().map(|nanos| nanos / 1e9)
}

/// The mean of the timed steps.
struct Timing {
    tokens: u64,
    wall: f64,
    coordinator: f64,
    machine: Option<f64>,
}

/// Runs `bench`, and then the same fleet with almost no pairs, to tell the cost of a pair from that of a worker.
pub fn bench_fleet(bench: &FleetBench, profile_of: ProfileOf) -> Result<FleetReport, Error> {
    let few = 4 * u64::from(bench.workers);
    if bench.population <= few || bench.steps == 0 {
        return Err(Error::Usage(format!("{} workers need a population over {few}, and a step", bench.workers)));
    }
    let whole = time(bench, profile_of)?;
    let peak_memory_bytes = peak_memory();
    let bare = time(&FleetBench { population: few, ..*bench }, profile_of)?;
    Ok(FleetReport {
        bench: *bench,
        device: "stand-in workers",
        step_seconds: whole.wall,
        tokens_per_second: whole.tokens as f64 / whole.wall,
        coordinator_seconds: whole.coordinator,
        seconds_per_worker: bare.coordinator / f64::from(bench.workers),
        seconds_per_pair: (whole.coordinator - bare.coordinator).max(0.0) * 2.0 / (bench.population - few) as f64,
        machine_seconds: whole.machine,
        peak_memory_bytes,
    })
}

fn failure(error: impl fmt::Display) -> Error {
    Error::Failure(format!("cannot run the benchmark: {error}"))
}

fn time(bench: &FleetBench, profile_of: ProfileOf) -> Result<Timing, Error> {
    let scratch = tempfile::tempdir().map_err(failure)?;
    let profile = profile_of(bench.population, bench.steps.saturating_add(WARM_UP + 1))?;
    let tokens = profile.tokens_per_step();
    let spec = RunSpec {
        manifest: Manifest::new(0, profile.task, None, &profile.settings),
        profile,
        datasets: Vec::new(),
        held_out_items: 1,
        first_state: None,
        summary_facts: JsonObject::new(),
        facts: String::new(),
    };
    let run_options = RunOptions { workers: bench.workers, eval_every: Some(NonZeroU64::MAX), keep_every: None };
    let run = Run::create(RunFolder::lock(scratch.path())?, NewRun { spec, calibration: None }, run_options)?;
    let listener = Listener::bind(ListenOptions { listen: Some("127.0.0.1:0".into()), ..ListenOptions::default() })?;
    // Mock workers send no heartbeats.
    let options =
        FleetOptions { update: bench.update, worker_timeout: Duration::from_secs(600), ..FleetOptions::default() };
    let local = listener.local();
    let stop = Stop::new();
    let [first, last] = std::thread::scope(|scope| {
        let fleet = scope.spawn(|| run_mock_workers(bench, &local).inspect_err(|_| stop.cancel()));
        let outcome = coordinate(run, listener, |_| Routes::default(), &options, &stop, drop);
        outcome.and(fleet.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    let steps = bench.steps as f64;
    let wall = (last.wall - first.wall).as_secs_f64();
    let coordinator = last.coordinator - first.coordinator;
    let machine = last.machine.zip(first.machine).map(|(last, first)| (last - first) / steps);
    Ok(Timing { tokens, wall: wall / steps, coordinator: coordinator / steps, machine })
}

/// Runs the whole fleet on this thread. Returns the clocks when the timed steps began and ended.
fn run_mock_workers(bench: &FleetBench, local: &(Server, Credentials)) -> Result<[Clocks; 2], Error> {
    let canned = mock_worker::CannedAnswers::new(bench.population / 2, bench.workers);
    let readings = [WARM_UP, WARM_UP + bench.steps].map(|step| (step, Cell::new(None)));
    let on_step = |step| {
        let due = readings.iter().filter(|(at, reading)| *at == step && reading.get().is_none());
        due.for_each(|(_, reading)| reading.set(Some(Clocks::now())));
    };
    let fleet = (0..bench.workers).map(|number| mock_worker::mock_worker(local, number, &canned, on_step));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failure)?;
    runtime.block_on(try_join_all(fleet))?;
    match readings.map(|(_, reading)| reading.get()) {
        [Some(first), Some(last)] => Ok([first, last]),
        _ => Err(failure("the run ended early")),
    }
}

fn peak_memory() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix(" kB")?;
    kib.parse::<u64>().ok().map(|kib| kib << 10)
}

impl fmt::Display for FleetReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let FleetBench { workers, population, steps, update } = self.bench;
        writeln!(f, "{workers} stand-in workers, population {population}, {update} update, {steps} steps")?;
        writeln!(f, "step         {:.2} ms", self.step_seconds * 1e3)?;
        writeln!(f, "coordinator  {:.2} ms of processor time a step", self.coordinator_seconds * 1e3)?;
        write!(
            f,
            "             {:.1} ns a pair, {:.1} µs a worker",
            self.seconds_per_pair * 1e9,
            self.seconds_per_worker * 1e6
        )?;
        if let Some(seconds) = self.machine_seconds {
            write!(f, "\n             {:.2} ms of it on the state machine's thread", seconds * 1e3)?;
        }
        if let Some(bytes) = self.peak_memory_bytes {
            write!(f, "\nmemory       {} MB at most, with the stand-ins", bytes / 1_000_000)?;
        }
        Ok(())
    }
}
