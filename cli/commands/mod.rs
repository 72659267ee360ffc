//! What each command does.

mod bench;
mod bench_decode;
mod bench_serve;
mod bench_tune;
mod coordinate;
mod dashboard;
mod decoders;
mod eval;
mod eval_reward;
mod export;
mod generate;
mod generate_remote;
mod load;
mod local;
mod prepare;
mod roofline;
mod serve;
mod status;
mod train;
mod tune;
mod worker;

use crate::failure::Result;
use crate::options::{Bench, Command};
use crate::screen::output;
use crate::signals::Signals;

pub fn run(command: Command) -> Result<()> {
    let signals = Signals::install()?;
    match command {
        Command::Tune(flags) => tune::run(&flags, &signals),
        Command::Export(flags) => export::run(&flags),
        Command::Train(flags) => train::train(&flags, &signals),
        Command::Coordinator(flags) => match (&flags.tuning.0, &flags.run.0) {
            (Some(run), _) => tune::coordinator(&flags, run, &signals),
            (None, Some(run)) => train::coordinator(&flags, run, &signals),
            (None, None) => serve::without_workers(&flags.coordinator, &signals),
        },
        Command::Worker(flags) => worker::run(&flags, &signals),
        Command::Serve(flags) => serve::with_workers(&flags, &signals),
        Command::Prepare(flags) => prepare::run(&flags),
        Command::Eval(flags) => eval::run(&flags),
        Command::Generate(flags) => generate::run(&flags),
        Command::Status(flags) => status::run(&flags),
        Command::Dashboard(flags) => dashboard::run(&flags, &signals),
        Command::SlurmScript => output::write(include_str!("../../deploy/slurm/brood.sbatch")),
        Command::Bench(Bench::Train(flags)) => bench::train(&flags, &signals),
        Command::Bench(Bench::Decode(flags)) => bench_decode::run(&flags),
        Command::Bench(Bench::Tune(flags)) => bench_tune::run(&flags),
        Command::Bench(Bench::Serve(flags)) => bench_serve::run(&flags),
        Command::Bench(Bench::Fleet(flags)) => bench::fleet(&flags),
    }
}
