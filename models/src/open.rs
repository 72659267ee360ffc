//! From a model's name to its decoder and vocabulary.

use std::borrow::Borrow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use brood_kernels::Device;

use crate::egg::{self, EggDecoder};
use crate::engine::adapter::{ADAPTER_CONFIG_FILE, Adapter};
use crate::engine::checkpoint::Checkpoint;
use crate::engine::{self, Decoder, LoadOptions, PoolSize};
use crate::error::{Error, OptionName, Result};
use crate::files::is_present;
use crate::hub::{Download, HubId, Repository};
use crate::model::Model;
use crate::options::{Options, check_for_egg};
use crate::text::{CONFIG_FILE, TOKENIZER_FILE, Vocabulary, own_tokenizer};

/// Whether `name` is a folder in the hub's layout, an adapter's folder, a config or a hub id, and so not an EGG model.
pub fn is_pretrained(name: &Path) -> bool {
    is_present(&name.join(CONFIG_FILE)) || has_adapter(name) || is_config(name) || HubId::parse(name).is_some()
}

fn has_adapter(folder: &Path) -> bool {
    is_present(&folder.join(ADAPTER_CONFIG_FILE))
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
    let Located { path, adapter, vocabulary, device, .. } = locate(name, options, progress)?;
    let decoder = engine::load(&path, &device, &adjust(LoadOptions { adapter, ..options.for_checkpoint()? }))?;
    Ok(Model { decoder, vocabulary, device: device.name(), is_on_gpu: device.is_gpu() })
}

/// A pretrained model whose files are all on this machine, and the device for it.
pub(crate) struct Located {
    /// Its folder, or under random weights perhaps its config.
    pub(crate) path: PathBuf,
    /// The folder of the adapter that is to be merged into it.
    pub(crate) adapter: Option<PathBuf>,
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
    let (model, adapter) = match find(name, tokenizer.clone(), options, progress)? {
        Found::Model(model) => (*model, None),
        Found::Adapter(folder) => (find_base(name, &folder, tokenizer, options, progress)?, Some(folder)),
    };
    let adapter = adapter.or_else(|| Some(model.path.clone()).filter(|folder| has_adapter(folder)));
    if let Some(adapter) = adapter.as_ref().filter(|_| !options.random_weights) {
        tracing::info!("merging the LoRA adapter in {} into the weights", adapter.display());
    }
    let ModelFiles { path, tokenizer, vocabulary } = model;
    Ok(Located { path, adapter, tokenizer, vocabulary: vocabulary.into(), device })
}

struct ModelFiles {
    path: PathBuf,
    tokenizer: Option<PathBuf>,
    vocabulary: Vocabulary,
}

enum Found {
    /// With weights of its own, beside which an adapter may lie.
    Model(Box<ModelFiles>),
    /// The folder of an adapter whose base lies elsewhere.
    Adapter(PathBuf),
}

/// Downloads what a name stands for, if it is a hub id.
fn find(
    name: &Path,
    tokenizer: Option<PathBuf>,
    options: &Options,
    progress: &mut dyn FnMut(Download<'_>),
) -> Result<Found> {
    let mut repository = HubId::parse(name).map(|id| Repository::new(id, progress)).transpose()?;
    let path = match &mut repository {
        Some(hub) => match hub.fetch_adapter(tokenizer.is_none())? {
            Some(adapter) => return Ok(Found::Adapter(adapter)),
            None => hub.fetch_settings(tokenizer.is_none())?,
        },
        None if has_adapter(name) && !Checkpoint::exists(name) => return Ok(Found::Adapter(name.into())),
        None => name.into(),
    };
    let vocabulary = if is_config(name) {
        Vocabulary::ids_only(name)
    } else {
        engine::check_config(&path.join(CONFIG_FILE))?;
        Vocabulary::open(&path, tokenizer.as_deref())?
    };
    if let Some(hub) = repository.as_mut().filter(|_| !options.random_weights) {
        hub.fetch_weights()?;
    }
    Ok(Found::Model(ModelFiles { path, tokenizer, vocabulary }.into()))
}

/// The base of the adapter in `folder`, with the adapter's tokenizer if it has one.
fn find_base(
    name: &Path,
    folder: &Path,
    tokenizer: Option<PathBuf>,
    options: &Options,
    progress: &mut dyn FnMut(Download<'_>),
) -> Result<ModelFiles> {
    let fix = format!("set base_model_name_or_path in its {ADAPTER_CONFIG_FILE} to a model's folder or hub id");
    let refuse = |problem: String| Error::file(name, format!("this is a LoRA adapter, and {problem}; {fix}"));
    let base = Adapter::open(folder)?.base().ok_or_else(|| refuse("it names no base".into()))?;
    if !is_pretrained(&base) || is_config(&base) {
        return Err(refuse(format!("its base {base:?} is no model's folder on this machine")));
    }
    let found = find(&base, tokenizer.or_else(|| own_tokenizer(folder)), options, progress);
    match found
        .map_err(|error| error.reworded(|cause| format!("the base of the adapter {}: {cause}", name.display())))?
    {
        Found::Model(model) if !has_adapter(&model.path) => Ok(*model),
        _ => Err(refuse(format!("its base {base:?} has an adapter too"))),
    }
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
