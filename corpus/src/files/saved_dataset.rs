//! Folders that `save_to_disk` of the `datasets` library wrote: a `Dataset`, or a `DatasetDict` of several splits.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result};

/// What data is read for. It picks the split of a `DatasetDict`, so that no run trains on a test set by accident.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// To train on.
    Training,
    /// To score on, or to answer.
    Evaluation,
}

impl Purpose {
    /// The first of these that a data set has is taken.
    fn split_names(self) -> &'static [&'static str] {
        match self {
            Self::Training => &["train"],
            Self::Evaluation => &["validation", "valid", "val", "dev", "eval", "test"],
        }
    }
}

/// `dataset_dict.json`.
#[derive(Deserialize)]
struct DatasetDict {
    splits: Vec<String>,
}

/// `state.json`. The folder may hold other Arrow files, such as the caches of `map`, which are no part of the data.
#[derive(Deserialize)]
struct State {
    #[serde(rename = "_data_files")]
    data_files: Vec<StateFile>,
}

#[derive(Deserialize)]
struct StateFile {
    filename: PathBuf,
}

/// The files that hold the rows, in order, if `folder` is a saved data set.
pub fn saved_dataset_files(folder: &Path, purpose: Purpose) -> Result<Option<Vec<PathBuf>>> {
    let dict_path = folder.join("dataset_dict.json");
    let dataset = if dict_path.is_file() {
        choose_split(folder, &parse(&dict_path)?, purpose)?
    } else if folder.join("state.json").is_file() && folder.join("dataset_info.json").is_file() {
        folder.to_owned()
    } else {
        return Ok(None);
    };
    let state: State = parse(&dataset.join("state.json"))?;
    Ok(Some(state.data_files.iter().map(|file| dataset.join(&file.filename)).collect()))
}

fn choose_split(folder: &Path, DatasetDict { splits }: &DatasetDict, purpose: Purpose) -> Result<PathBuf> {
    if let [only] = &splits[..] {
        return Ok(folder.join(only));
    }
    let Some(name) = purpose.split_names().iter().find(|name| splits.iter().any(|split| split == *name)) else {
        let example = folder.join(splits.first().map_or("NAME", String::as_str));
        let cause = format!("it has the splits {splits:?}; pass the folder of one, such as {}", example.display());
        return Err(Error::input(folder, cause));
    };
    tracing::info!("{}: reading {name:?}, of the splits {splits:?}", folder.display());
    Ok(folder.join(name))
}

fn parse<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let damaged = |cause: String| Error::input(path, format!("{cause}; copy or save the data set again"));
    let bytes = std::fs::read(path).map_err(|cause| damaged(cause.to_string()))?;
    serde_json::from_slice(&bytes).map_err(|cause| damaged(cause.to_string()))
}
