//! The flags that say what to train, on which text, and on which device.

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use brood_corpus::Sources;
use brood_egg::{Preset, Recipe, Request, Rule};
use brood_es::Q16;
use brood_kernels::{DeviceChoice, DeviceOptions};
use clap::Args;

use super::values;

#[derive(Args, Debug)]
#[command(next_help_heading = "Data")]
pub struct DataFlags {
    /// Text, or records in JSON, CSV, Parquet or Arrow, compressed or not: files, folders, a prepared corpus, or - for standard input
    #[arg(long, value_name = "PATH", num_args = 1.., required = true)]
    pub data: Vec<PathBuf>,
    /// The field or column that holds the text [default: text]
    #[arg(long, value_name = "NAME")]
    text_field: Option<String>,
    /// Take the bytes as they are: keep BOMs, encodings and line ends, and a folder's binary files
    #[arg(long)]
    raw: bool,
}

impl DataFlags {
    /// `paths`, read as these flags say. A log of this very command is never data.
    pub fn sources(&self, paths: &[PathBuf], leave_out: impl IntoIterator<Item = PathBuf>) -> Sources {
        let leave_out = leave_out.into_iter().chain(["/dev/stdout".into(), "/dev/stderr".into()]).collect();
        Sources { text_field: self.text_field.clone(), raw: self.raw, leave_out, ..Sources::new(paths) }
    }
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Model and population")]
pub struct ShapeFlags {
    /// Defaults for the size, population, window and steps: tiny, small, large, or auto, which suits the budget and the devices [default: small]
    #[arg(long, value_name = "NAME")]
    preset: Option<Preset>,
    /// The model's width, a multiple of 32 up to 2048
    #[arg(long, value_name = "N", value_parser = values::count)]
    hidden: Option<u64>,
    /// The model's depth
    #[arg(long, value_name = "N", value_parser = values::count)]
    layers: Option<u64>,
    /// Members in a step, two to a pair
    #[arg(long, value_name = "N", value_parser = values::count, group = "members")]
    population: Option<u64>,
    /// A new run's population is this times its workers
    #[arg(long, value_name = "N", value_parser = values::count, group = "members")]
    population_per_worker: Option<u64>,
    /// Bytes that each member predicts in a step, up to 4096
    #[arg(long, value_name = "N", value_parser = values::count)]
    seq_len: Option<u64>,
    /// How votes move the weights: accumulate or threshold [default: accumulate]
    #[arg(long, value_name = "NAME")]
    rule: Option<Rule>,
}

impl ShapeFlags {
    pub fn request(&self) -> Request {
        let &Self { preset, hidden, layers, population, population_per_worker, seq_len, rule } = self;
        Request { preset, hidden, layers, population, population_per_worker, seq_len, rule, ..Request::default() }
    }
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Run")]
pub struct RunFlags {
    /// The run folder. The same command again resumes the run in it
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Train for this many steps [default: the preset's]
    #[arg(long, value_name = "N", value_parser = values::count, group = "budget")]
    steps: Option<u64>,
    /// Train on this many tokens; a step is population × seq-len of them
    #[arg(long, value_name = "N", value_parser = values::count, group = "budget")]
    tokens: Option<u64>,
    /// Measure the speed, and train for as many steps as fit in this time
    #[arg(long, value_name = "X", group = "budget")]
    minutes: Option<Q16>,
    /// The recipe's version: 1, 2 or 3 [default: 2, but 3 under --preset auto and 1 under the threshold rule]
    #[arg(long, value_name = "N")]
    recipe: Option<Recipe>,
    /// The first step's learning rate, which falls to 0 [default: one that suits the steps and population]
    #[arg(long, value_name = "X")]
    rate: Option<Q16>,
    /// The size of perturbations, relative to the recipe's [default: 1]
    #[arg(long, value_name = "X")]
    noise_scale: Option<Q16>,
    /// The share of a weight that a step at a learning rate of 1 takes away [default: the recipe's]
    #[arg(long, value_name = "X")]
    weight_decay: Option<Q16>,
    /// Decides the first weights, the noise and the windows [default: 0]
    #[arg(long, value_name = "N", value_parser = values::count)]
    seed: Option<u64>,
    /// Start from this model file or run folder, and take its shape
    #[arg(long, value_name = "MODEL")]
    pub init_from: Option<PathBuf>,
    /// Score the held-out text every N steps [default: about 20 times in a run]
    #[arg(long, value_name = "N", value_parser = values::positive)]
    pub eval_every: Option<NonZeroU64>,
    /// Keep the model of every Nth step, in DIR/kept
    #[arg(long, value_name = "N", value_parser = values::positive)]
    pub keep_every: Option<NonZeroU64>,
    #[command(flatten)]
    shape: ShapeFlags,
    #[command(flatten)]
    pub text: DataFlags,
    /// Text to score on, read like --data [default: a twentieth of the data, up to 4 MiB, is held out]
    #[arg(long, value_name = "PATH", num_args = 1.., help_heading = "Data")]
    pub valid: Vec<PathBuf>,
}

impl RunFlags {
    pub fn request(&self) -> Request {
        let &Self { steps, tokens, minutes, recipe, rate, noise_scale, weight_decay, seed, .. } = self;
        Request { steps, tokens, minutes, recipe, rate, noise_scale, weight_decay, seed, ..self.shape.request() }
            .with_budget()
    }
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// auto, cpu, cuda or cuda:N. With auto, a GPU that is there but unusable is an error
    #[arg(long, value_name = "NAME", default_value = "auto")]
    pub device: DeviceChoice,
    /// CPU threads [default: one for each core]
    #[arg(long, value_name = "N", value_parser = values::threads)]
    threads: Option<NonZeroUsize>,
    /// The size of a pretrained model's KV pool, such as 8e9 [default: half of the memory that its weights leave, or
    /// four fifths of a GPU's when tuning]
    #[arg(long, value_name = "N", value_parser = values::bytes)]
    kv_cache_bytes: Option<usize>,
    #[command(flatten)]
    pub cache: CacheFlag,
}

impl DeviceFlags {
    pub fn options(&self) -> DeviceOptions {
        DeviceOptions { threads: self.threads, cache_dir: Some(self.cache.dir()) }
    }

    /// The defaults for a model on this device.
    pub fn model_options(&self) -> brood_models::Options {
        let mut options = brood_models::Options::default();
        options.device = self.device.to_string();
        options.threads = self.threads;
        options.kv_cache_bytes = self.kv_cache_bytes;
        options.cache_dir = Some(self.cache.dir());
        options
    }
}

#[derive(Args, Debug)]
pub struct CacheFlag {
    /// Where corpora and compiled kernels are kept [default: $XDG_CACHE_HOME/brood or ~/.cache/brood]
    #[arg(long, value_name = "DIR", help_heading = "Options")]
    cache_dir: Option<PathBuf>,
}

impl CacheFlag {
    /// Containers and compute nodes often have no home that can be written to.
    pub fn dir(&self) -> PathBuf {
        let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let usual = || {
            let dir = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")))?.join("brood");
            std::fs::create_dir_all(&dir).ok().map(|()| dir)
        };
        let temporary = || std::env::temp_dir().join(format!("brood-{}", std::env::var("USER").unwrap_or_default()));
        self.cache_dir.clone().or_else(usual).unwrap_or_else(temporary)
    }
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Options")]
pub struct ConfigFlag {
    /// A TOML file of settings, named as these flags are. Flags and BROOD_* variables beat it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Options")]
pub struct JsonFlag {
    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
}
