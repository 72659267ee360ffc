//! The commands, and the flags that each has for itself.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use brood_coordinator::{FleetOptions, UpdateMode};
use brood_egg::Request;
use brood_proto::Server;
use clap::{Args, Parser, Subcommand};

use super::bench_decode::BenchDecode;
use super::bench_tune::BenchTune;
use super::decoding::{Generate, ModelFlags};
use super::fleet::{ApiKeyFlag, DialFlags, FleetFlags, ListenFlags};
use super::groups::{CacheFlag, ConfigFlag, DataFlags, DeviceFlags, JsonFlag, RunFlags, ShapeFlags};
use super::optional_run::OptionalRun;
use super::serving::{BenchServe, DrainFlag, Serve, ServedFlags};
use super::tuning::{Export, RewardFlags, ScoringFlags, TuneFlags};
use super::values;
use super::with_reward::{REWARD, WithReward};

/// The id of a flag that shares its name with one of another meaning, and so is not read from variables or files.
pub const TYPED_ONLY: &str = "typed-only";

/// Fine-tunes and trains language models with evolution strategies, to the same bits on any devices
#[derive(Parser, Debug)]
#[command(name = "brood", bin_name = "brood", version, propagate_version = true, args_override_self = true)]
#[command(max_term_width = 120, after_help = "Every flag is also a variable: --seq-len is BROOD_SEQ_LEN.")]
pub enum Command {
    /// Fine-tune a pretrained model on a reward, on this machine: a coordinator with local workers
    Tune(Tune),
    /// Train a model on this machine: a coordinator with local workers
    Train(Train),
    /// Lead a run for workers that dial in, and serve their models. With --reward it tunes, and takes every flag as
    /// `brood tune` does. Without --data and --out it only serves
    Coordinator(Box<Coordinator>),
    /// Lend a device to a coordinator: to train, with --reward to tune, or with only --model to decode
    Worker(Worker),
    /// Serve models on this machine, by OpenAI's API and gRPC: a coordinator with local decode workers
    Serve(Serve),
    /// Build a corpus once, for --data to map as it is
    Prepare(Prepare),
    /// Rebuild a tuning run's model from its base and its journal, in the Hugging Face layout
    Export(Export),
    /// Score a model on text, in bits per byte, or with --reward by the mean reward of its greedy answers
    Eval(Eval),
    /// Continue a prompt with a model
    Generate(Generate),
    /// Show a coordinator's run, workers and served models
    Status(Status),
    /// Show runs in a browser, with their curves overlaid
    Dashboard(Dashboard),
    /// Print the script that runs a fleet on Slurm: `brood slurm-script > brood.sbatch`
    SlurmScript,
    /// Measure speed
    #[command(subcommand)]
    Bench(Bench),
}

#[derive(Subcommand, Debug)]
pub enum Bench {
    /// Time whole training steps, beside the device's measured int8 limit
    Train(BenchTrain),
    /// Time prompts and decoding, beside the device's measured memory bandwidth
    Decode(BenchDecode),
    /// Time whole steps of tuning on random prompts, beside plain generation of the same batch
    Tune(BenchTune),
    /// Time streams of text from a server, through HTTP
    Serve(BenchServe),
    /// Time the coordinator and gRPC against stand-in workers that compute nothing
    Fleet(BenchFleet),
}

/// What `tune`, `train` and `coordinator` share.
#[derive(Args, Debug)]
pub struct CoordinatorFlags {
    #[command(flatten)]
    pub fleet: FleetFlags,
    #[command(flatten)]
    pub listen: ListenFlags,
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    pub output: JsonFlag,
}

#[derive(Args, Debug)]
pub struct Tune {
    #[command(flatten)]
    pub run: TuneFlags,
    #[command(flatten)]
    pub coordinator: CoordinatorFlags,
    #[command(flatten)]
    pub workers: LocalWorkers,
}

#[derive(Args, Debug)]
pub struct Train {
    #[command(flatten)]
    pub run: RunFlags,
    #[command(flatten)]
    pub coordinator: CoordinatorFlags,
    #[command(flatten)]
    pub workers: LocalWorkers,
}

#[derive(Args, Debug)]
pub struct LocalWorkers {
    /// Local workers, which take the devices in turn [default: one for each GPU, else one on the CPU]
    #[arg(long, value_name = "N", value_parser = values::workers, help_heading = "Fleet")]
    pub workers: Option<u32>,
    #[command(flatten)]
    pub device: DeviceFlags,
}

#[derive(Args, Debug)]
pub struct Coordinator {
    #[command(flatten)]
    pub run: OptionalRun,
    #[command(flatten)]
    pub tuning: WithReward<TuneFlags>,
    #[command(flatten)]
    pub coordinator: CoordinatorFlags,
    /// A new run starts once this many workers have joined, and goes on with any number. A resumed run needs one
    #[arg(long, value_name = "N", value_parser = values::workers, default_value_t = 1, help_heading = "Fleet")]
    pub workers: u32,
    #[command(flatten)]
    pub cache: CacheFlag,
}

#[derive(Args, Debug)]
#[command(mut_arg("models", |flag| flag.help(Self::MODELS)))]
pub struct Worker {
    /// HOST:PORT, its URL, or the path of the run folder's address file, which is read again at each reconnect
    #[arg(long, value_name = "SERVER")]
    pub coordinator: Server,
    /// The worker's name in logs and in `brood status` [default: from the host and the process]
    #[arg(long, value_name = "NAME")]
    pub name: Option<String>,
    /// Give up when the coordinator has been out of reach for this long [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    pub connect_timeout: Option<Duration>,
    /// Train or tune on the first N GPUs, with a worker for each. If one fails, all exit
    #[arg(long, value_name = "N", value_parser = values::workers)]
    pub gpus: Option<u32>,
    #[command(flatten)]
    pub tuning: WithReward<RewardFlags>,
    #[command(flatten)]
    pub served: ServedFlags,
    #[command(flatten)]
    pub drain: DrainFlag,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub dial: DialFlags,
    #[command(flatten)]
    config: ConfigFlag,
}

impl Worker {
    const MODELS: &str = "A model to serve: an EGG file, a run folder, a folder in the Hugging Face layout, or a hub id. \
        With --reward, this machine's copy of the run's base";
}

#[derive(Args, Debug)]
pub struct Prepare {
    /// The prepared corpus to write
    #[arg(long, value_name = "FILE")]
    pub out: PathBuf,
    #[command(flatten)]
    pub text: DataFlags,
    #[command(flatten)]
    pub cache: CacheFlag,
    #[command(flatten)]
    pub output: JsonFlag,
}

#[derive(Args, Debug)]
#[command(mut_arg("text_field", |flag| flag.conflicts_with(REWARD)), mut_arg("raw", |flag| flag.conflicts_with(REWARD)))]
pub struct Eval {
    #[command(flatten)]
    pub model: ModelFlags,
    /// Score a pretrained model in windows of this many tokens [default: 2048, or its limit if that is less]
    #[arg(long, value_name = "N", value_parser = values::size, help_heading = "Model")]
    pub context: Option<usize>,
    #[command(flatten)]
    pub text: DataFlags,
    /// MODEL is a run folder and --data is its training data: score only the part that the run held out
    #[arg(long)]
    pub held_out: bool,
    #[command(flatten)]
    pub scoring: WithReward<ScoringFlags>,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    pub output: JsonFlag,
}

#[derive(Args, Debug)]
pub struct Status {
    /// HOST:PORT, its URL, or the path of the run folder's address file
    #[arg(long, value_name = "SERVER")]
    pub server: Server,
    #[command(flatten)]
    pub dial: DialFlags,
    #[command(flatten)]
    pub api_key: ApiKeyFlag,
    #[command(flatten)]
    pub output: JsonFlag,
}

#[derive(Args, Debug)]
#[command(mut_arg("listen", |flag| flag.help(Self::LISTEN)))]
#[command(mut_arg("advertise", |flag| flag.help("The address that browsers reach it by")))]
pub struct Dashboard {
    /// Run folders, or folders of them. They are only read, so a run may still be going
    #[arg(value_name = "DIR", num_args = 1.., required = true)]
    pub dirs: Vec<PathBuf>,
    #[command(flatten)]
    pub listen: ListenFlags,
}

impl Dashboard {
    const LISTEN: &str = "Where to listen. Beyond loopback it needs BROOD_API_KEY [default: 127.0.0.1:7448, if free]";
}

#[derive(Args, Debug)]
pub struct BenchTrain {
    /// Time steps for about this long
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, default_value = "5", group = "length")]
    pub seconds: Duration,
    /// Time this many steps, after one to warm up. A run's steps in a variable or a file do not count here
    #[arg(id = TYPED_ONLY, long = "steps", value_name = "N", value_parser = values::positive, group = "length")]
    pub steps: Option<NonZeroU64>,
    /// Local workers, which take the devices in turn [default: one for each GPU, else one on the CPU]
    #[arg(long, value_name = "N", value_parser = values::workers)]
    pub workers: Option<u32>,
    /// How votes are summed: broadcast or allreduce
    #[arg(long, value_name = "MODE", default_value_t = FleetOptions::default().update)]
    pub update: UpdateMode,
    #[command(flatten)]
    shape: ShapeFlags,
    #[command(flatten)]
    pub device: DeviceFlags,
    #[command(flatten)]
    config: ConfigFlag,
    #[command(flatten)]
    pub output: JsonFlag,
}

impl BenchTrain {
    /// A run that is too long to end by itself.
    pub fn request(&self) -> Request {
        Request { steps: Some(brood_egg::Settings::MAX_STEPS), ..self.shape.request() }
    }
}

#[derive(Args, Debug)]
pub struct BenchFleet {
    /// Stand-in workers
    #[arg(long, value_name = "N", value_parser = values::workers, default_value_t = 256)]
    pub workers: u32,
    /// Members in a step, two to a pair
    #[arg(long, value_name = "N", value_parser = values::count, default_value_t = 1 << 20)]
    pub population: u64,
    /// Steps to time
    #[arg(long, value_name = "N", value_parser = values::positive, default_value = "50")]
    pub steps: NonZeroU64,
    /// How fitness is sent: broadcast (all of it to each worker) or allreduce (to each its own)
    #[arg(long, value_name = "MODE", default_value = "allreduce")]
    pub update: UpdateMode,
    #[command(flatten)]
    pub output: JsonFlag,
}
