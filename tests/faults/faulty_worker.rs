//! A real worker on a thread of the test, whose device goes wrong when the test says so.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use brood_egg::{Evaluation, Shard, State, Update};
use brood_es::{Applied, StepSeed};
use brood_kernels::{Device, DeviceChoice, DeviceOptions, Group, Result, Text, Trainer, Votes};
use brood_proto::{Credentials, Error, Server, Stop};
use brood_worker::egg::EggTask;
use brood_worker::{Backend, Exit, Options, Task, TaskResult, TaskSpec};

use crate::fleet::Fleet;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DeviceFault {
    None,
    /// Says that it runs this many pairs at once, as a GPU does.
    Granule(u32),
    /// Making the task lasts while this does.
    Compiles,
    /// A shard lasts while this does. Heartbeats go on.
    Hangs,
    /// Summing votes lasts while this does.
    HangsInUpdate,
    TakesPerPair(Duration),
    TakesPerUpdate(Duration),
    FlipsOneBit,
    FlipsBits,
    WrongAdvantages,
    /// When it sums a part of the votes.
    WrongVotes,
}

#[derive(Clone)]
struct Switch(Arc<Mutex<DeviceFault>>);

impl Switch {
    fn get(&self) -> DeviceFault {
        *self.0.lock().unwrap()
    }

    fn set(&self, fault: DeviceFault) {
        *self.0.lock().unwrap() = fault;
    }

    fn wait_out(&self, fault: DeviceFault) {
        while self.get() == fault {
            thread::sleep(Duration::from_millis(5));
        }
    }
}

pub struct FaultyWorker {
    switch: Switch,
    stop: Stop,
    thread: Option<JoinHandle<std::result::Result<Exit, Error>>>,
}

impl FaultyWorker {
    pub fn start(fleet: &Fleet, name: &str, fault: DeviceFault) -> Self {
        let options = Options {
            server: Server::Address(fleet.proxy.address.clone()),
            credentials: Credentials::default(),
            cache_dir: fleet.sandbox.path("cache"),
            name: Some(name.into()),
            give_up_after: Duration::from_secs(60),
        };
        let one_thread = DeviceOptions { threads: NonZeroUsize::new(1), ..DeviceOptions::default() };
        let (switch, stop) = (Switch(Arc::new(Mutex::new(fault))), Stop::new());
        let (backend, stopped) =
            (Wrapped(Device::open(DeviceChoice::Cpu, &one_thread).unwrap(), switch.clone()), stop.clone());
        Self { switch, stop, thread: Some(thread::spawn(move || brood_worker::run(backend, &options, &stopped))) }
    }

    pub fn set(&self, fault: DeviceFault) {
        self.switch.set(fault);
    }

    #[track_caller]
    pub fn finishes(mut self) {
        assert_eq!(self.thread.take().unwrap().join().unwrap(), Ok(Exit::Finished));
    }

    /// The error that it ends on.
    #[track_caller]
    pub fn error(mut self) -> String {
        self.thread.take().unwrap().join().unwrap().unwrap_err().to_string()
    }
}

impl Drop for FaultyWorker {
    fn drop(&mut self) {
        self.set(DeviceFault::None);
        self.stop.cancel();
    }
}

struct Wrapped<T>(T, Switch);

impl Backend for Wrapped<Device> {
    fn name(&self) -> String {
        self.0.name()
    }

    fn is_gpu(&self) -> bool {
        matches!(self.1.get(), DeviceFault::Granule(_))
    }

    fn task(&self, spec: &TaskSpec<'_>) -> TaskResult<Box<dyn Task>> {
        let granule = if let DeviceFault::Granule(pairs) = self.1.get() { pairs } else { 1 };
        self.1.wait_out(DeviceFault::Compiles);
        let trainer = |state: &State| Ok(Box::new(Wrapped(self.0.trainer(state)?, self.1.clone())) as Box<dyn Trainer>);
        Ok(Box::new(EggTask::new(spec, granule, trainer)?))
    }

    fn group_id(&self) -> Result<Vec<u8>> {
        self.0.group_id()
    }

    fn join_group(&self, id: &[u8], rank: u32, ranks: u32, give_up: &dyn Fn() -> bool) -> Result<Box<dyn Group>> {
        self.0.join_group(id, rank, ranks, give_up)
    }
}

impl Trainer for Wrapped<Box<dyn Trainer>> {
    fn restore(&mut self, state: &State) -> Result<()> {
        self.0.restore(state)
    }

    fn state(&mut self) -> Result<State> {
        self.0.state()
    }

    fn evaluate(&mut self, shard: &Shard, text: &Text) -> Result<Evaluation> {
        self.1.wait_out(DeviceFault::Hangs);
        let mut evaluation = self.0.evaluate(shard, text)?;
        match self.1.get() {
            DeviceFault::TakesPerPair(time) => thread::sleep(time * shard.pairs.len() as u32),
            DeviceFault::WrongAdvantages => evaluation.advantages[0] += 50_000,
            _ => {}
        }
        Ok(evaluation)
    }

    fn sum_votes(&mut self, seed: StepSeed, first: u32, fitness: &[i8]) -> Result<()> {
        self.1.wait_out(DeviceFault::HangsInUpdate);
        match self.1.get() {
            DeviceFault::TakesPerUpdate(time) => thread::sleep(time),
            DeviceFault::WrongVotes if fitness.len() < 64 => return self.0.sum_votes(seed, first + 1, fitness),
            _ => {}
        }
        self.0.sum_votes(seed, first, fitness)
    }

    fn votes(&mut self) -> Votes<'_> {
        self.0.votes()
    }

    fn votes_checksum(&mut self) -> Result<u64> {
        self.0.votes_checksum()
    }

    fn apply(&mut self, update: Update) -> Result<Applied> {
        if let fault @ (DeviceFault::FlipsOneBit | DeviceFault::FlipsBits) = self.1.get() {
            let state = self.0.state()?;
            let mut master = state.master().to_vec();
            master[77] = (master[77] ^ (1 << 18)).clamp(-127 << 16, 127 << 16);
            self.0.restore(&State::new(state.shape(), master).unwrap())?;
            self.1.set(if fault == DeviceFault::FlipsBits { fault } else { DeviceFault::None });
        }
        self.0.apply(update)
    }

    fn score(&mut self, text: &[u8]) -> Result<u64> {
        self.0.score(text)
    }
}
