//! Reads `config.json`, and remembers which settings were asked for, so that no other can pass unseen.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use brood_kernels::llm::{Dtype, Function, MAX_HEAD, MAX_WIDTH};
use serde_json::{Map, Value};

use crate::error::{Error, OptionName, Result};
use crate::files::{MAX_SETTINGS_BYTES, read_json};

const MAX_LAYERS: usize = 1024;

/// Parts of the names of settings that do not reach a decoder's logits.
const HARMLESS: &[&str] = &[
    "architectures",
    "attn_implementation",
    "auto_map",
    "chunk_size_feed_forward",
    "cache",
    "dropout",
    "dtype",
    "gradient_checkpointing",
    "id2label",
    "initializer_range",
    "is_llama_config",
    "label2id",
    "max_window_layers",
    "model_type",
    "mtp_",
    "name_or_path",
    "output_attentions",
    "output_hidden_states",
    "pretraining_tp",
    "problem_type",
    "return_dict",
    "token_id",
    "transformers",
    "unsloth",
];

/// Parts of the names of settings that do. One that no family asks for is refused; other unknown ones get a warning.
const MATHEMATICAL: &[&str] = &[
    "_act",
    "activation",
    "alibi",
    "attention",
    "attn",
    "bias",
    "clip",
    "logit",
    "multiplier",
    "norm",
    "qk",
    "residual",
    "rope",
    "rotary",
    "scal",
    "softcap",
    "window",
];

/// A JSON object of settings. A null counts as absent.
pub(super) struct Config {
    path: PathBuf,
    /// The keys that lead to it, each with a dot.
    prefix: String,
    settings: Map<String, Value>,
    asked: RefCell<BTreeSet<String>>,
}

impl Config {
    pub(super) fn open(path: &Path) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            prefix: String::new(),
            settings: read_json(path, MAX_SETTINGS_BYTES)?,
            asked: RefCell::default(),
        })
    }

    /// An error that shows the setting and its value, followed by `problem`.
    pub(super) fn refuse(&self, key: &str, problem: impl Display) -> Error {
        let value = self.settings.get(key).map_or("not set".into(), Value::to_string);
        let shown: String = value.chars().take(80).collect();
        let (cut, name) = (if shown.len() < value.len() { "…" } else { "" }, format!("{}{key}", self.prefix));
        Error::Input(format!("{}: {} is {shown}{cut}, {problem}", self.path.display(), name.escape_debug()))
    }

    /// Whether the key is there, even as a null.
    pub(super) fn has(&self, key: &str) -> bool {
        self.settings.contains_key(key)
    }

    /// The keys whose values are more than null, false or empty.
    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        let is_off = |value: &Value| {
            matches!(value, Value::Null | Value::Bool(false)) || value.as_array().is_some_and(Vec::is_empty)
        };
        self.settings.iter().filter(move |(_, value)| !is_off(value)).map(|(key, _)| key.as_str())
    }

    /// Declares that settings do not change this model's logits.
    pub(super) fn ignore(&self, keys: &[&str]) {
        self.asked.borrow_mut().extend(keys.iter().map(|&key| key.to_owned()));
    }

    /// Takes over a setting of the object that holds this one.
    pub(super) fn inherit(&mut self, outer: &Self, key: &str) {
        self.settings.extend(outer.settings.get(key).filter(|value| !value.is_null()).map(|v| (key.into(), v.clone())));
    }

    /// Refuses a setting of the maths that lies in the outer object, where it has no effect, unless it is here too.
    pub(super) fn refuse_misplaced(&self, outer: &Self) -> Result<()> {
        let differs = |key: &&str| outer.settings.get(*key) != self.settings.get(*key);
        let misplaced =
            outer.keys().filter(differs).find(|key| is_among(MATHEMATICAL, key) && !is_among(HARMLESS, key));
        let advice = format!("but has no effect there; move it into {}", self.prefix.trim_end_matches('.'));
        misplaced.map_or(Ok(()), |key| Err(outer.refuse(key, advice)))
    }

    fn get<'a, T>(&'a self, key: &str, kind: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        self.ignore(&[key]);
        let value = self.settings.get(key).filter(|value| !value.is_null());
        value.map(|value| read(value).ok_or_else(|| self.refuse(key, format!("but must be {kind}")))).transpose()
    }

    pub(super) fn section(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.get(key, "an object", Value::as_object)?.map(|settings| Self {
            path: self.path.clone(),
            prefix: format!("{}{key}.", self.prefix),
            settings: settings.clone(),
            asked: RefCell::default(),
        }))
    }

    pub(super) fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.get(key, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    pub(super) fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(key, "a string", Value::as_str)
    }

    /// A number above 0 that an `f32` holds.
    pub(super) fn number(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a positive number", positive)
    }

    pub(super) fn whole(&self, key: &str, least: usize, most: usize) -> Result<Option<usize>> {
        self.get(key, &format!("a whole number from {least} to {most}"), |value| whole(value, least, most))
    }

    /// A width, or a count of heads.
    pub(super) fn size(&self, key: &str, default: usize) -> Result<usize> {
        Ok(self.whole(key, 1, MAX_WIDTH)?.unwrap_or(default))
    }

    /// A length in tokens.
    pub(super) fn tokens(&self, key: &str) -> Result<Option<usize>> {
        self.whole(key, 1, 1 << 30)
    }

    pub(super) fn layers(&self, key: &str, default: usize) -> Result<usize> {
        Ok(self.whole(key, 1, MAX_LAYERS)?.unwrap_or(default))
    }

    pub(super) fn head_dim(&self, key: &str, default: usize) -> Result<usize> {
        match self.size(key, default)? {
            size @ 2..=MAX_HEAD if size % 2 == 0 => Ok(size),
            size => Err(self.refuse(key, format!("but a head of {size} must be even, and from 2 to {MAX_HEAD}"))),
        }
    }

    /// A number of key heads, each shared by equally many of `heads`.
    pub(super) fn kv_heads(&self, key: &str, default: usize, heads: usize) -> Result<usize> {
        let count = self.size(key, default)?;
        let uneven = || self.refuse(key, format!("but {heads} heads cannot share {count} evenly"));
        heads.is_multiple_of(count).then_some(count).ok_or_else(uneven)
    }

    pub(super) fn epsilon(&self) -> Result<f32> {
        Ok(self.number("rms_norm_eps")?.unwrap_or(1e-6) as f32)
    }

    pub(super) fn activation(&self, key: &str, default: Function) -> Result<Function> {
        match self.text(key)? {
            None => Ok(default),
            Some("silu" | "swish") => Ok(Function::Silu),
            Some("gelu" | "gelu_python") => Ok(Function::Gelu),
            Some("gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_new" | "gelu_fast") => Ok(Function::GeluTanh),
            Some(_) => Err(self.refuse(key, "but the activations are silu, gelu and gelu_pytorch_tanh")),
        }
    }

    /// The format that the weights are said to have.
    pub(super) fn dtype(&self) -> Result<Dtype> {
        let key = if self.has("dtype") { "dtype" } else { "torch_dtype" };
        match self.text(key)? {
            None | Some("float32") => Ok(Dtype::F32),
            Some("float16") => Ok(Dtype::F16),
            Some("bfloat16") => Ok(Dtype::Bf16),
            Some(_) => {
                Err(self.refuse(key, format!("but must be float32, float16 or bfloat16; pass {}", OptionName("dtype"))))
            }
        }
    }

    fn list<T>(&self, key: &str, len: usize, kind: &str, read: impl Fn(&Value) -> Option<T>) -> Result<Option<Vec<T>>> {
        self.get(key, &format!("a list of {len}, one for each layer, of {kind}"), |value| {
            value.as_array().filter(|list| list.len() == len)?.iter().map(&read).collect()
        })
    }

    pub(super) fn sizes(&self, key: &str, layers: usize) -> Result<Option<Vec<usize>>> {
        self.list(key, layers, "positive whole numbers", |value| whole(value, 1, MAX_WIDTH))
    }

    pub(super) fn numbers(&self, key: &str, layers: usize) -> Result<Option<Vec<f64>>> {
        self.list(key, layers, "positive numbers", positive)
    }

    /// Whether each layer has full attention, rather than the `other` kind.
    pub(super) fn full_layers(&self, layers: usize, other: &str) -> Result<Option<Vec<bool>>> {
        self.list("layer_types", layers, &format!("full_attention or {other}"), |value| {
            value.as_str().filter(|&kind| kind == other || kind == "full_attention").map(|kind| kind != other)
        })
    }

    fn unasked(&self) -> Vec<&str> {
        self.keys().filter(|&key| !self.asked.borrow().contains(key)).collect()
    }

    fn unsupported(&self, key: &str) -> Error {
        self.refuse(key, "which changes the model in a way that brood does not support")
    }

    /// Refuses any setting that was not asked for.
    pub(super) fn exhaust(&self) -> Result<()> {
        self.unasked().first().map_or(Ok(()), |key| Err(self.unsupported(key)))
    }

    /// The settings that were not asked for and may or may not matter. One that surely does is an error.
    pub(super) fn unknown(&self) -> Result<Vec<&str>> {
        let unknown: Vec<_> = self.unasked().into_iter().filter(|key| !is_among(HARMLESS, key)).collect();
        match unknown.iter().find(|key| is_among(MATHEMATICAL, key)) {
            Some(key) => Err(self.unsupported(key)),
            None => Ok(unknown),
        }
    }
}

fn is_among(parts: &[&str], key: &str) -> bool {
    parts.iter().any(|part| key.contains(part))
}

fn positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_normal())
}

fn whole(value: &Value, least: usize, most: usize) -> Option<usize> {
    let number = value.as_f64().filter(|number| number.fract() == 0.0 && (least as f64..=most as f64).contains(number));
    number.map(|number| number as usize)
}
