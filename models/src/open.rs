//! From a model's name to its decoder and vocabulary.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::egg::{self, EggDecoder};
use crate::engine::{self, Decoder};
use crate::error::Result;
use crate::hub::{Download, HubId, Repository};
use crate::model::Model;
use crate::options::{Options, check_for_egg};
use crate::text::{CONFIG_FILE, TOKENIZER_FILE, Vocabulary};

/// Whether `name` is a folder in the hub's layout or a hub id, and so not an EGG model.
pub fn is_pretrained(name: &Path) -> bool {
    name.join(CONFIG_FILE).symlink_metadata().is_ok() || HubId::parse(name).is_some()
}

/// Opens a model of any family, and tells `progress` of what it downloads.
pub fn load(name: &Path, options: &Options, progress: &mut dyn FnMut(Download<'_>)) -> Result<Model> {
    if !is_pretrained(name) {
        return from_egg(egg::open(name)?, options);
    }
    // What can fail quickly comes before the download of the weights.
    let (load_options, device) = (options.for_checkpoint()?, options.open_device()?);
    let tokenizer = options.tokenizer.as_deref().map(|name| tokenizer_file(name, progress)).transpose()?;
    let mut repository = HubId::parse(name).map(|id| Repository::new(id, progress)).transpose()?;
    let folder = repository.as_mut().map_or(Ok(name.into()), |hub| hub.fetch_settings(tokenizer.is_none()))?;
    engine::check_config(&folder.join(CONFIG_FILE))?;
    let vocabulary = Vocabulary::open(&folder, tokenizer.as_deref())?.into();
    repository.as_mut().map_or(Ok(()), Repository::fetch_weights)?;
    Ok(Model { decoder: engine::load(&folder, &device, &load_options)?, vocabulary, device: device.name() })
}

/// An EGG model that is in memory already.
pub fn from_egg(model: brood_es::Model, options: &Options) -> Result<Model> {
    check_for_egg(options)?;
    let decoder: Box<dyn Decoder> = Box::new(EggDecoder::new(model, options.slots));
    Ok(Model { decoder, vocabulary: Arc::new(Vocabulary::bytes()), device: "CPU".into() })
}

fn tokenizer_file(name: &Path, progress: &mut dyn FnMut(Download<'_>)) -> Result<PathBuf> {
    match HubId::parse(name) {
        Some(id) => Repository::new(id, progress)?.fetch_tokenizer(),
        None if name.is_dir() => Ok(name.join(TOKENIZER_FILE)),
        None => Ok(name.into()),
    }
}
