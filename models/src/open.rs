//! From a model's name to its decoder and vocabulary.

use std::borrow::Borrow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use brood_kernels::Device;

use crate::egg::{self, EggDecoder};
use crate::engine::{self, Decoder, LoadOptions, PoolSize};
use crate::error::{Error, OptionName, Result};
use crate::hub::{Download, HubId, Repository};
use crate::model::Model;
use crate::options::{Options, check_for_egg};
use crate::text::{CONFIG_FILE, TOKENIZER_FILE, Vocabulary};

/// Whether `name` is a folder in the hub's layout, a config or a hub id, and so not an EGG model.
pub fn is_pretrained(name: &Path) -> bool {
    name.join(CONFIG_FILE).symlink_metadata().is_ok() || is_config(name) || HubId::parse(name).is_some()
}

fn is_config(name: &Path) -> bool {
    name.extension().is_some_and(|extension| extension == "json") && name.is_file()
}

/// Opens a model of any family, and tells `progress` of what it downloads.
pub fn load(name: &Path, options: &Options, progress: &mut dyn FnMut(Download<'_>)) -> Result<Model> {
    load_adjusted(name, options, |options| options, progress)
}

/// The same for a benchmark: the default context is at least `least_context` tokens, and the KV pool by default leaves
/// no room for others.
pub fn load_for_bench(
    name: &Path,
    options: &Options,
    least_context: usize,
    progress: &mut dyn FnMut(Download<'_>),
) -> Result<Model> {
    let kv_pool = options.kv_cache_bytes.map_or(PoolSize::Share(1.0), PoolSize::Bytes);
    load_adjusted(name, options, |usual| LoadOptions { least_context, kv_pool, ..usual }, progress)
}

fn load_adjusted(
    name: &Path,
    options: &Options,
    adjust: impl FnOnce(LoadOptions) -> LoadOptions,
    progress: &mut dyn FnMut(Download<'_>),
) -> Result<Model> {
    if !is_pretrained(name) {
        return from_egg(egg::open(name)?, options);
    }
    let Located { path, vocabulary, device, .. } = locate(name, options, progress)?;
    let decoder = engine::load(&path, &device, &adjust(options.for_checkpoint()?))?;
    Ok(Model { decoder, vocabulary, device: device.name(), is_on_gpu: device.is_gpu() })
}

/// A pretrained model whose files are all on this machine, and the device for it.
pub(crate) struct Located {
    /// Its folder, or under random weights perhaps its config.
    pub(crate) path: PathBuf,
    /// The `tokenizer.json` to use in place of its own.
    pub(crate) tokenizer: Option<PathBuf>,
    pub(crate) vocabulary: Arc<Vocabulary>,
    pub(crate) device: Device,
}

pub(crate) fn locate(name: &Path, options: &Options, progress: &mut dyn FnMut(Download<'_>)) -> Result<Located> {
    let is_config = is_config(name);
    if is_config && !options.random_weights {
        let advice = format!("name the model's folder, or pass {}", OptionName("random_weights"));
        return Err(Error::file(name, format!("a config has no weights; {advice}")));
    }
    if is_config && options.tokenizer.is_some() {
        let problem = format!("a config alone cannot take {}", OptionName("tokenizer"));
        return Err(Error::file(name, format!("{problem}; name a folder that has it as config.json")));
    }
    // What can fail quickly comes before the download of the weights.
    options.for_checkpoint()?;
    let device = options.open_device()?;
    let tokenizer = options.tokenizer.as_deref().map(|name| tokenizer_file(name, progress)).transpose()?;
    let mut repository = HubId::parse(name).map(|id| Repository::new(id, progress)).transpose()?;
    let path = repository.as_mut().map_or(Ok(name.into()), |hub| hub.fetch_settings(tokenizer.is_none()))?;
    let vocabulary = if is_config {
        Vocabulary::ids_only(name)
    } else {
        engine::check_config(&path.join(CONFIG_FILE))?;
        Vocabulary::open(&path, tokenizer.as_deref())?
    };
    repository.as_mut().filter(|_| !options.random_weights).map_or(Ok(()), Repository::fetch_weights)?;
    Ok(Located { path, tokenizer, vocabulary: vocabulary.into(), device })
}

/// An EGG model that is in memory already.
pub fn from_egg(model: impl Borrow<brood_egg::Model> + Send + 'static, options: &Options) -> Result<Model> {
    check_for_egg(options)?;
    let decoder: Box<dyn Decoder> = Box::new(EggDecoder::new(model, options.slots));
    Ok(Model { decoder, vocabulary: Arc::new(Vocabulary::bytes()), device: "CPU".into(), is_on_gpu: false })
}

fn tokenizer_file(name: &Path, progress: &mut dyn FnMut(Download<'_>)) -> Result<PathBuf> {
    match HubId::parse(name) {
        Some(id) => Repository::new(id, progress)?.fetch_tokenizer(),
        None if name.is_dir() => Ok(name.join(TOKENIZER_FILE)),
        None => Ok(name.into()),
    }
}
