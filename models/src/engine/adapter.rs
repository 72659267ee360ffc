//! Merges a LoRA adapter, as PEFT saves it, into the tensors of its base.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use brood_kernels::llm::{Dtype, Values};
use regex::Regex;

use super::checkpoint::{Checkpoint, Tensor, read_shard};
use super::config::Config;
use super::names::{HEAD, split_prefix};
use crate::error::{Error, Result};
use crate::files::is_present;

pub(crate) const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const ADAPTER_WEIGHTS_FILE: &str = "adapter_model.safetensors";
const EMBEDDINGS: &str = "embed_tokens.weight";
const MERGE_IT: &str =
    "merge it with PEFT's `merge_and_unload`, and give the folder that `save_pretrained` then writes";

/// Settings with which an adapter is more than `W + scale · B·A`, each with what it asks for.
const VARIANTS: [(&str, &str); 11] = [
    ("use_dora", "DoRA"),
    ("use_qalora", "QA-LoRA"),
    ("use_bdlora", "block-diagonal LoRA"),
    ("alora_invocation_tokens", "activated LoRA"),
    ("arrow_config", "Arrow"),
    ("kasa_config", "KaSA"),
    ("monteclora_config", "MonteCLoRA"),
    ("lora_bias", "a bias within the adapter"),
    ("layer_replication", "repeated layers"),
    ("trainable_token_indices", "trainable tokens"),
    ("target_parameters", "adapters on bare parameters"),
];

/// An adapter's settings.
pub(crate) struct Adapter {
    folder: PathBuf,
    /// A path or a hub id.
    base: Option<String>,
    revision: Option<String>,
    alpha: f64,
    /// The alphas of some modules, by their names. The first match counts.
    alpha_patterns: Vec<(Regex, f64)>,
    is_rank_stabilized: bool,
    /// The ends of the names of modules of which the adapter has copies of its own.
    modules_to_save: Vec<String>,
}

/// What an adapter holds for one of the base's tensors.
#[derive(Default)]
struct Change {
    /// The module's name in the model that the adapter was made for.
    module: String,
    replacement: Option<Tensor>,
    a: Option<Tensor>,
    b: Option<Tensor>,
    /// An embedding's factors are stored transposed.
    is_embedding: bool,
}

impl Adapter {
    /// Refuses whatever cannot be merged exactly.
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let config = Config::open(&folder.join(ADAPTER_CONFIG_FILE))?;
        if config.text("peft_type")? != Some("LORA") {
            return Err(config.refuse("peft_type", format!("but brood merges only LoRA adapters; {MERGE_IT}")));
        }
        if let Some((key, variant)) = VARIANTS.iter().find(|(key, _)| config.is_set(key)) {
            return Err(config.refuse(key, format!("but brood does not merge adapters with {variant}; {MERGE_IT}")));
        }
        let initialization = config.text("init_lora_weights").ok().flatten().map(str::to_lowercase);
        if initialization.is_some_and(|name| !["gaussian", "eva", "orthogonal", "nora"].contains(&name.as_str())) {
            return Err(config.refuse("init_lora_weights", format!("which may change the base's weights; {MERGE_IT}")));
        }
        let mut alpha_patterns = Vec::new();
        if let Some(section) = config.section("alpha_pattern")? {
            for pattern in section.keys() {
                let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
                let regex = regex.map_err(|_| section.refuse(pattern, "but its key is no regular expression"))?;
                alpha_patterns.push((regex, section.real(pattern)?.unwrap_or_default()));
            }
        }
        Ok(Self {
            folder: folder.into(),
            base: config.text("base_model_name_or_path")?.filter(|name| !name.is_empty()).map(String::from),
            revision: config.text("revision")?.map(String::from),
            alpha: config.real("lora_alpha")?.unwrap_or(8.0),
            alpha_patterns,
            is_rank_stabilized: config.flag("use_rslora", false)?,
            modules_to_save: config.texts("modules_to_save")?.unwrap_or_default(),
        })
    }

    /// The folder or the hub id of the model that it was made for.
    pub(crate) fn base(&self) -> Option<PathBuf> {
        let base = self.base.as_ref()?;
        match self.revision.as_ref().filter(|_| !is_present(base.as_ref())) {
            Some(revision) => Some(format!("{base}@{revision}").into()),
            None => Some(base.into()),
        }
    }

    /// Afterwards every tensor has the values that the adapted model computes with. An adapter that changes only one of
    /// a tied pair of embeddings and head unties them, so the checkpoint then gains a head.
    pub(super) fn merge_into(&self, Checkpoint(tensors): &mut Checkpoint) -> Result<()> {
        let mut changes = self.read_changes()?;
        let mut stored_names: BTreeMap<_, _> =
            tensors.keys().map(|name| (split_prefix(name).1.to_owned(), name.clone())).collect();
        if let Some(embeddings) = stored_names.get(EMBEDDINGS).filter(|_| !stored_names.contains_key(HEAD)) {
            // What is not a copy of the adapter's own was saved from the tied pair, and so stands for both.
            for name in [EMBEDDINGS, HEAD] {
                let Some(change) = changes.get_mut(name).filter(|change| !self.has_copy_of(&change.module)) else {
                    continue;
                };
                if let Some(replacement) = change.replacement.take() {
                    tensors.insert(embeddings.clone(), replaced(embeddings, &tensors[embeddings], replacement)?);
                }
            }
            changes.retain(|_, change| change.replacement.is_some() || change.a.is_some() || change.b.is_some());
            if changes.contains_key(EMBEDDINGS) || changes.contains_key(HEAD) {
                tensors.insert(HEAD.into(), tensors[embeddings].clone());
                stored_names.insert(HEAD.into(), HEAD.into());
            }
        }
        for (inner_name, change) in changes {
            match stored_names.get(&inner_name) {
                Some(name) => drop(tensors.insert(name.clone(), self.changed(name, &tensors[name], change)?)),
                None if inner_name.starts_with("layers.") => {
                    let problem = format!("it changes {inner_name:?}, which the base lacks; is it for another model?");
                    return Err(Error::file(&self.folder.join(ADAPTER_WEIGHTS_FILE), problem));
                }
                None => {
                    tracing::warn!("{}: the adapter's {inner_name:?} is no part of the model", self.folder.display())
                }
            }
        }
        Ok(())
    }

    fn has_copy_of(&self, module: &str) -> bool {
        self.modules_to_save.iter().any(|ending| module.ends_with(ending))
    }

    /// By the name of the base's tensor within the text model.
    fn read_changes(&self) -> Result<BTreeMap<String, Change>> {
        let path = self.folder.join(ADAPTER_WEIGHTS_FILE);
        if !is_present(&path) && is_present(&path.with_extension("bin")) {
            let problem = "this adapter is a PyTorch pickle; load it in PEFT, and `save_pretrained` writes safetensors";
            return Err(Error::file(&path.with_extension("bin"), problem));
        }
        let mut changes = BTreeMap::<String, Change>::new();
        for (stored_name, tensor) in read_shard(&path)? {
            let name = stored_name.trim_start_matches("base_model.model.").replace(".base_layer.", ".");
            let Some((module, factor)) = name.split_once(".lora_") else {
                let change = changes.entry(split_prefix(&name).1.into()).or_default();
                change.module = name.rsplit_once('.').map_or(&*name, |(module, _)| module).into();
                change.replacement = Some(tensor);
                continue;
            };
            let change = changes.entry(format!("{}.weight", split_prefix(module).1)).or_default();
            change.module = module.into();
            change.is_embedding = factor.starts_with("embedding_");
            match &*factor.replace(".default", "") {
                "A.weight" | "embedding_A" => change.a = Some(tensor),
                "B.weight" | "embedding_B" => change.b = Some(tensor),
                _ => return Err(tensor.refuse(&stored_name, format!("is no part of a plain LoRA adapter; {MERGE_IT}"))),
            }
        }
        if changes.is_empty() {
            return Err(Error::file(&path, "the adapter has no tensors; save it again"));
        }
        Ok(changes)
    }

    fn changed(&self, name: &str, base: &Tensor, change: Change) -> Result<Tensor> {
        let tensor = change.replacement.map_or(Ok(base.clone()), |replacement| replaced(name, base, replacement))?;
        let (a, b) = match (change.a, change.b) {
            (None, None) => return Ok(tensor),
            (Some(a), Some(b)) => (a, b),
            (Some(one), None) | (None, Some(one)) => return Err(one.refuse(name, "has only one of lora_A and lora_B")),
        };
        let (rank, inputs, outputs) = match (&a.shape[..], &b.shape[..]) {
            (&[rank, inputs], &[outputs, other_rank]) if rank == other_rank && rank > 0 => (rank, inputs, outputs),
            _ => return Err(a.refuse(name, format!("has factors of the shapes {:?} and {:?}", a.shape, b.shape))),
        };
        let shape = if change.is_embedding { [inputs, outputs] } else { [outputs, inputs] };
        if tensor.shape != shape {
            return Err(misfit(name, &a, &shape, base));
        }
        let (mut left, mut right) = (read_factor(name, &b)?, read_factor(name, &a)?);
        if change.is_embedding {
            (left, right) = (transposed(&right, inputs), transposed(&left, rank));
        }
        let pattern = self.alpha_patterns.iter().find(|(pattern, _)| pattern.is_match(&change.module));
        let alpha = pattern.map_or(self.alpha, |&(_, alpha)| alpha);
        let scale = alpha / if self.is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 };
        Ok(tensor.with_update(LowRankUpdate { left, right, rank, columns: shape[1], scale: scale as f32 }))
    }
}

/// The replacement's values, in the base's format.
fn replaced(name: &str, base: &Tensor, replacement: Tensor) -> Result<Tensor> {
    if replacement.shape != base.shape {
        return Err(misfit(name, &replacement, &replacement.shape, base));
    }
    Ok(replacement.in_format_of(base))
}

fn misfit(name: &str, own: &Tensor, shape: &[usize], base: &Tensor) -> Error {
    let advice = match split_prefix(name).1 {
        EMBEDDINGS | HEAD => format!("if tokens were added, resize the base's embeddings, {MERGE_IT}"),
        _ => "is the adapter for another model?".into(),
    };
    own.refuse(name, format!("has the shape {shape:?} in the adapter, but {:?} in the base; {advice}", base.shape))
}

fn read_factor(name: &str, factor: &Tensor) -> Result<Vec<f32>> {
    let numbers = read_f32(&*factor.values(name)?, 0, factor.shape.iter().product()).map_err(Error::from_device)?;
    if numbers.iter().all(|number| number.is_finite()) {
        return Ok(numbers);
    }
    Err(factor.refuse(name, "has a LoRA factor with a number that is not finite; its training may have diverged"))
}

fn read_f32(values: &dyn Values, first: usize, count: usize) -> brood_kernels::Result<Vec<f32>> {
    let dtype = values.dtype();
    let mut bytes = vec![0; count * dtype.bytes()];
    values.read(first, &mut bytes)?;
    Ok((0..count).map(|index| dtype.read(&bytes, index)).collect())
}

fn transposed(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix.iter().skip(column).step_by(columns).copied()).collect()
}

/// `scale · left · right`, of `[rows][rank]` and `[rank][columns]`.
pub(super) struct LowRankUpdate {
    left: Vec<f32>,
    right: Vec<f32>,
    rank: usize,
    columns: usize,
    scale: f32,
}

impl LowRankUpdate {
    /// Adds its entries from the flat index `first` on. Each is summed in one order, so every machine gets the same bits.
    fn add_to(&self, mut first: usize, mut weights: &mut [f32]) {
        let mut sums = Vec::new();
        while !weights.is_empty() {
            let (row, column) = (first / self.columns, first % self.columns);
            let (in_row, rest) = weights.split_at_mut(weights.len().min(self.columns - column));
            sums.clear();
            sums.resize(in_row.len(), 0.0);
            for (left, right) in self.left[row * self.rank..].iter().zip(self.right.chunks(self.columns)) {
                for (sum, right) in sums.iter_mut().zip(&right[column..]) {
                    *sum += left * right;
                }
            }
            for (weight, sum) in in_row.iter_mut().zip(&sums) {
                *weight += self.scale * sum;
            }
            first += in_row.len();
            weights = rest;
        }
    }
}

/// Stored values plus an update, worked out as they are read and rounded once to `dtype`.
pub(super) struct Merged {
    pub(super) stored: Arc<dyn Values>,
    pub(super) update: Option<Arc<LowRankUpdate>>,
    pub(super) dtype: Dtype,
}

impl Values for Merged {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn read(&self, first: usize, bytes: &mut [u8]) -> brood_kernels::Result<()> {
        const PIECE: usize = 1 << 16;
        for (piece, first) in bytes.chunks_mut(PIECE * self.dtype.bytes()).zip((first..).step_by(PIECE)) {
            let mut weights = read_f32(&*self.stored, first, piece.len() / self.dtype.bytes())?;
            if let Some(update) = &self.update {
                update.add_to(first, &mut weights);
            }
            for (index, weight) in weights.into_iter().enumerate() {
                self.dtype.write(piece, index, weight);
            }
        }
        Ok(())
    }

    fn mapped(&self) -> Option<&[u8]> {
        None
    }
}
