//! `brood bench`.

use std::num::NonZeroU64;
use std::path::Path;

use brood_coordinator::{Event, FleetBench, FleetOptions, Metrics, RunFolder, RunOptions};
use brood_corpus::Cache;
use brood_egg::{Context, Request, Settings};
use brood_es::Profile;
use brood_gateway::{ListenOptions, Listener};
use brood_kernels::Device;
use brood_proto::Error;
use serde::Serialize;

use super::local::Workers;
use crate::failure::{Failure, Result};
use crate::options::{BenchFleet, BenchTrain};
use crate::screen::progress::count_devices;
use crate::screen::units::{counted, short, time};
use crate::screen::{log, output};
use crate::signals::Signals;
use crate::tasks::egg::Inputs;
use crate::tasks::egg::banner::describe;

pub fn fleet(flags: &BenchFleet) -> Result<()> {
    let &BenchFleet { workers, population, steps, update, .. } = flags;
    let report = brood_coordinator::bench_fleet(
        &FleetBench { workers, population, steps: steps.get(), update },
        default_profile,
    )?;
    output::result(&flags.output, &report, &report.to_string())
}

/// A run of the default preset, with this population and these steps.
fn default_profile(population: u64, steps: u64) -> std::result::Result<Profile, Error> {
    let request = Request { population: Some(population), steps: Some(steps), ..Request::default() };
    let settings = request.resolve(&Context::default()).map_err(|error| Error::Usage(error.to_string()))?;
    Ok(settings.profile())
}

/// Sums over some steps.
#[derive(Clone, Copy, Default)]
struct Times {
    steps: u64,
    whole: f64,
    forward: f64,
    update: f64,
}

impl Times {
    fn add(&mut self, metrics: &Metrics, settings: &Settings) {
        self.steps += 1;
        self.whole += settings.tokens_per_step() as f64 / metrics.tokens_per_second;
        self.forward += metrics.forward_seconds;
        self.update += metrics.update_seconds;
    }
}

#[derive(Serialize)]
struct Report {
    tokens_per_second: f64,
    device: String,
    workers: u32,
    steps: u64,
    step_seconds: f64,
    forward_seconds: f64,
    update_seconds: f64,
    wait_seconds: f64,
    /// Two for each multiply-add in the forward pass's shared GEMMs.
    int8_ops_per_second: f64,
    int8_limit: f64,
    share_of_limit: f64,
    settings: Settings,
}

/// Times a real run, in a folder that is thrown away.
pub fn train(flags: &BenchTrain, signals: &Signals) -> Result<()> {
    if flags.request().is_auto() {
        return Err(Failure::Usage("--preset auto needs a budget and data; give the flags that its run prints".into()));
    }
    let workers = Workers::open(&flags.device, flags.workers)?;
    let settings = flags.request().resolve(&Context { workers: workers.count, ..Context::default() })?;
    let int8_limit = workers.devices.iter().map(Device::int8_limit).sum::<brood_kernels::Result<f64>>()?;
    let folder = tempfile::tempdir().map_err(|cause| Failure::Other(format!("cannot make a run folder: {cause}")))?;
    let times = time_steps(flags, &workers, &settings, folder.path(), signals)?;

    let each = |seconds: f64| seconds / times.steps as f64;
    let tokens_per_second = settings.tokens_per_step() as f64 / each(times.whole);
    let int8_ops_per_second = 2.0 * settings.shape.macs_per_token() as f64 * tokens_per_second;
    let report = Report {
        tokens_per_second,
        device: workers.devices[0].name(),
        workers: workers.count,
        steps: times.steps,
        step_seconds: each(times.whole),
        forward_seconds: each(times.forward),
        update_seconds: each(times.update),
        wait_seconds: each(times.whole - times.forward - times.update).max(0.0),
        int8_ops_per_second,
        int8_limit,
        share_of_limit: int8_ops_per_second / int8_limit,
        settings,
    };
    let devices: Vec<_> = workers.devices.iter().cycle().take(workers.count as usize).map(Device::name).collect();
    output::result(&flags.output, &report, &report.text(&devices))
}

/// The first step warms up, and counts only if it outlasts `--seconds` alone.
fn time_steps(
    flags: &BenchTrain,
    workers: &Workers,
    settings: &Settings,
    dir: &Path,
    signals: &Signals,
) -> Result<Times> {
    let run_options = RunOptions { workers: workers.count, eval_every: Some(NonZeroU64::MAX), keep_every: None };
    let inputs = Inputs::new(flags.request(), run_options, Cache::new(dir).store(&letters())?, None);
    let run = inputs.create(RunFolder::lock(&dir.join("run"))?)?;
    let listener = Listener::bind(ListenOptions { listen: Some("127.0.0.1:0".into()), ..ListenOptions::default() })?;
    let options = FleetOptions { update: flags.update, ..FleetOptions::default() };
    let enough = |times: &Times| match flags.steps {
        Some(steps) => times.steps >= steps.get(),
        None => times.whole >= flags.seconds.as_secs_f64(),
    };
    let stop = signals.stop().child_token();
    let mut times = Times::default();
    workers.coordinate(run, listener, &options, &stop, |event| match event {
        Event::Step(metrics) if !stop.is_cancelled() => {
            times.add(&metrics, settings);
            if metrics.step == 1 && (flags.steps.is_some() || !enough(&times)) {
                times = Times::default();
            } else if enough(&times) {
                stop.cancel();
            }
        }
        Event::Warning(text) => log::warning(&text),
        _ => {}
    })?;
    signals.stopped().map(|()| times)
}

/// Speed does not depend on the text, but on how many pairs have a fitness, so it is something that can be learned.
fn letters() -> Vec<u8> {
    const LETTERS: &[u8; 32] = b"      eeeettaaooiinnsshhrrdlucm\n";
    (0..1 << 20).map(|at: u64| LETTERS[(at.pow(3).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 59) as usize]).collect()
}

impl Report {
    fn text(&self, devices: &[String]) -> String {
        let part = |seconds: f64| format!("{}, {:.0}%", time(seconds), 100.0 * seconds / self.step_seconds);
        let ops = short(self.int8_ops_per_second);
        let limit = short(self.int8_limit);
        let measured = [
            ("devices", count_devices(devices)),
            (
                "speed",
                format!("{} tokens/s, over {}", short(self.tokens_per_second), counted(self.steps, "whole step")),
            ),
            (
                "int8",
                format!("{ops} operations/s, {:.1}% of the measured limit of {limit}", 100.0 * self.share_of_limit),
            ),
            ("time", format!("{} a step", time(self.step_seconds))),
            ("  forward", format!("{} (noise, windows, the model and its loss)", part(self.forward_seconds))),
            ("  update", format!("{} (summing and applying the votes)", part(self.update_seconds))),
            ("  wait", format!("{} (gRPC, shaping, the journal and other workers)", part(self.wait_seconds))),
        ];
        output::fields(describe(&self.settings).into_iter().chain(measured))
    }
}
