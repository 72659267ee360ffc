//! Reward functions in the user's Python. `host.py` is the other side of the messages here.

mod attached;
mod channel;
mod process;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use brood_corpus::Hash;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::attached::Attached;
use self::channel::{Host, NoReply};
use self::process::Process;
use crate::call::{Arguments, Backend, CallError, CallResult, Caller, Returned, Wait, passed_columns};
use crate::error::{Error, Fault, Result};
use crate::pool::Settings;
use crate::reward::{Reward, Source};

/// A file of code is far smaller. This keeps a data file that was named by mistake out of memory.
const MAX_SOURCE_BYTES: u64 = 16 << 20;

/// The first request to a process.
#[derive(Serialize)]
struct Load<'a> {
    functions: &'a [Function],
    columns: Vec<&'a String>,
    timeout: f64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Function {
    /// The file is read once, so that every process of a run has the same reward, however the user edits it meanwhile.
    /// `source` has a character for each byte, and leaves the decoding to Python.
    InFile {
        name: String,
        path: String,
        source: String,
        #[serde(skip)]
        hash: Hash,
    },
    InModule {
        name: String,
        module: String,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Loaded {
    /// The file that defines each function, where it has one.
    Files(Vec<Option<PathBuf>>),
    Failed {
        index: usize,
        cause: String,
    },
    MissingColumn {
        index: usize,
        column: String,
        advice: String,
    },
}

/// Every later request.
#[derive(Serialize)]
struct Call<'a> {
    index: usize,
    arguments: &'a Arguments<'a>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Called {
    Returned(Returned),
    Fault(Fault),
}

pub(crate) struct Python {
    settings: Arc<Settings>,
    /// The names of the rewards that are `functions`.
    names: Vec<String>,
    functions: Vec<Function>,
    /// Whether the interpreter is running already.
    is_attached: bool,
    /// As the first process found them.
    hashes: OnceLock<Vec<Hash>>,
}

impl Python {
    /// `indices` are those of the rewards that are functions.
    pub(crate) fn new(settings: &Arc<Settings>, indices: &[usize]) -> Result<Self> {
        let rewards = || indices.iter().map(|&index| &settings.rewards[index]);
        let mut sources = HashMap::new();
        let functions = rewards().map(|reward| Function::of(reward, &mut sources)).collect::<Result<_>>()?;
        let names = rewards().map(|reward| reward.name.clone()).collect();
        let is_attached = Attached::listens_at(&settings.options.python);
        Ok(Self { settings: settings.clone(), names, functions, is_attached, hashes: OnceLock::new() })
    }

    /// Starts a process, and waits until it has loaded the same functions as every other.
    fn load(&self, wait: &mut dyn FnMut() -> Wait) -> std::result::Result<Box<dyn Host>, CallError> {
        let Settings { columns, options, .. } = &*self.settings;
        let mut process: Box<dyn Host> = if self.is_attached {
            Box::new(Attached::connect(&options.python)?)
        } else {
            Box::new(Process::spawn(&options.python)?)
        };
        let columns: Vec<_> = passed_columns(columns).collect();
        let load =
            Load { functions: &self.functions, columns: columns.clone(), timeout: options.timeout.as_secs_f64() };
        let reply = match process.request(&encode(&load)?, options.load_timeout, wait) {
            Ok(reply) => reply,
            Err(NoReply::GaveUp) => return Err(CallError::GaveUp),
            Err(NoReply::Lost(error)) => return Err(error.into()),
            Err(NoReply::Fault(fault)) => return Err(self.load_fault(&fault).into()),
        };
        match decode(&reply)? {
            Loaded::Files(files) => self.check_unchanged(&files)?,
            Loaded::Failed { index, cause } => return Err(self.load_error(index, cause).into()),
            Loaded::MissingColumn { index, column, advice } => {
                let found = columns.into_iter().cloned().collect();
                return Err(Error::MissingColumn { reward: self.names[index].clone(), column, found, advice }.into());
            }
        }
        Ok(process)
    }

    fn check_unchanged(&self, files: &[Option<PathBuf>]) -> Result<()> {
        let mut hashes = Vec::new();
        for (function, file) in self.functions.iter().zip(files) {
            hashes.push(match (function, file) {
                (Function::InFile { hash, .. }, _) => *hash,
                (Function::InModule { module, .. }, file) => {
                    // A module that is built in, or lies in a zip file, has only its name to go by.
                    let source = file.as_ref().and_then(|file| std::fs::read(file).ok());
                    blake3::hash(source.as_deref().unwrap_or(module.as_bytes())).into()
                }
            });
        }
        let first = self.hashes.get_or_init(|| hashes.clone());
        match first.iter().zip(&hashes).position(|(first, now)| first != now) {
            Some(index) => Err(self.load_error(index, "its module has changed since the start; start again".into())),
            None => Ok(()),
        }
    }

    fn load_error(&self, index: usize, cause: String) -> Error {
        Error::Load { reward: self.names[index].clone(), cause }
    }

    fn load_fault(&self, fault: &Fault) -> Error {
        let python = self.settings.options.python.display();
        let what = match fault {
            Fault::TimedOut { after, .. } => format!("the import did not end in {} s", after.as_secs_f64()),
            Fault::Died { status, .. } => format!("{python} ended ({status}); it must be Python 3.9 or later"),
            other => other.to_string(),
        };
        let cause = format!("{what}\n{}", fault.traceback()).trim_end().to_owned();
        Error::Load { reward: self.names.join(" or "), cause }
    }
}

impl Function {
    fn of(reward: &Reward, sources: &mut HashMap<PathBuf, Vec<u8>>) -> Result<Self> {
        match &reward.source {
            Source::Module { module, function } => {
                Ok(Self::InModule { name: function.clone(), module: module.clone() })
            }
            Source::File { path, function } => {
                if !sources.contains_key(path) {
                    let unreadable = |cause| Error::Load {
                        reward: reward.name.clone(),
                        cause: format!("{}: {cause}", path.display()),
                    };
                    sources.insert(path.clone(), read_source(path).map_err(unreadable)?);
                }
                let bytes = &sources[path];
                Ok(Self::InFile {
                    name: function.clone(),
                    path: std::path::absolute(path).map_err(Error::system)?.to_string_lossy().into_owned(),
                    source: bytes.iter().map(|&byte| char::from(byte)).collect(),
                    hash: blake3::hash(bytes).into(),
                })
            }
            Source::Url(_) => unreachable!("a URL has a backend of its own"),
        }
    }
}

fn read_source(path: &Path) -> std::io::Result<Vec<u8>> {
    let metadata = path.metadata()?;
    if !metadata.is_file() || metadata.len() > MAX_SOURCE_BYTES {
        return Err(std::io::Error::other(format!("not a Python file of at most {} MiB", MAX_SOURCE_BYTES >> 20)));
    }
    std::fs::read(path)
}

impl Backend for Python {
    fn max_callers(&self) -> usize {
        if self.is_attached { 1 } else { self.settings.options.max_processes.get() }
    }

    fn needs_cleanup(&self) -> bool {
        true
    }

    fn connect(
        &self,
        wait: &mut dyn FnMut() -> Wait,
    ) -> std::result::Result<(Box<dyn Caller + '_>, Vec<Hash>), CallError> {
        let process = Some(self.load(wait)?);
        Ok((Box::new(Interpreter { python: self, process }), self.hashes.get().cloned().unwrap_or_default()))
    }
}

/// A process, which is replaced when it has died or had to be killed.
struct Interpreter<'a> {
    python: &'a Python,
    process: Option<Box<dyn Host>>,
}

impl Caller for Interpreter<'_> {
    fn call(&mut self, index: usize, arguments: &Arguments<'_>, wait: &mut dyn FnMut() -> Wait) -> CallResult {
        // One that died between calls did not die of these answers.
        if self.process.take_if(|process| process.has_ended()).is_some() {
            tracing::warn!("a process of the rewards ended while it was idle, and is started again");
        }
        let mut process = match self.process.take() {
            Some(process) => process,
            None => self.python.load(wait)?,
        };
        let reply =
            match process.request(&encode(&Call { index, arguments })?, self.python.settings.options.timeout, wait) {
                Ok(reply) => reply,
                Err(NoReply::Fault(fault)) => return Err(CallError::Fault(fault)),
                Err(NoReply::Lost(error)) => return Err(error.into()),
                Err(NoReply::GaveUp) => return Err(CallError::GaveUp),
            };
        let called = decode(&reply)?;
        self.process = Some(process);
        match called {
            Called::Returned(returned) => Ok(returned),
            Called::Fault(fault) => Err(CallError::Fault(fault)),
        }
    }
}

fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message).map_err(Error::system)?;
    line.push(b'\n');
    Ok(line)
}

fn decode<T: DeserializeOwned>(line: &[u8]) -> Result<T> {
    serde_json::from_slice(line).map_err(|cause| Error::system(format!("Python's reply does not parse: {cause}")))
}
