//! Reads `config.json`, and remembers which settings were asked for, so that no other can pass unseen.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use brood_kernels::llm::{Dtype, Function, MAX_HEAD, MAX_WIDTH};
use serde_json::{Map, Value};

use super::unused_settings::{Verdict, judge};
use crate::error::{Error, OptionName, Result};
use crate::files::{MAX_SETTINGS_BYTES, read_json};
use crate::python_json::is_infinity;

const MAX_LAYERS: usize = 1024;
const MAX_TOKENS: usize = 1 << 30;

/// A JSON object of settings. A null counts as absent.
pub(super) struct Config {
    path: PathBuf,
    /// The keys that lead to it, each with a dot.
    prefix: String,
    settings: Map<String, Value>,
    asked: RefCell<BTreeSet<String>>,
    /// For a `text_config`, the multimodal model's settings around it.
    outer: Option<Box<Config>>,
    /// Those of the whole file.
    warnings: Rc<RefCell<BTreeSet<String>>>,
}

impl Config {
    pub(super) fn open(path: &Path) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            prefix: String::new(),
            settings: read_json(path, MAX_SETTINGS_BYTES)?,
            asked: RefCell::default(),
            outer: None,
            warnings: Rc::default(),
        })
    }

    /// The file, the setting and its value, followed by `remark`.
    fn describe(&self, key: &str, remark: impl Display) -> String {
        let value = self.settings.get(key).map_or("not set".into(), Value::to_string);
        let shown: String = value.chars().take(80).collect();
        let ellipsis = if shown.len() < value.len() { "…" } else { "" };
        let name = format!("{}{key}", self.prefix);
        format!("{}: {} is {shown}{ellipsis}, {remark}", self.path.display(), brood_escape::line(&name))
    }

    /// An error that shows the setting and its value, followed by `problem`.
    pub(super) fn refuse(&self, key: &str, problem: impl Display) -> Error {
        Error::Input(self.describe(key, problem))
    }

    fn warn(&self, key: &str, remark: impl Display) {
        self.warnings.borrow_mut().insert(self.describe(key, remark));
    }

    /// For a setting that brood applies to a family in which `transformers` does not.
    pub(super) fn warn_of_difference(&self, key: &str) {
        self.warn(key, "which brood applies, though transformers ignores it in this model; remove it to match");
    }

    /// Declares that the family has no use for settings that others have. One that is set gets a warning.
    pub(super) fn tolerate(&self, keys: &[&str]) {
        for key in self.unasked().into_iter().filter(|key| keys.contains(key)) {
            self.warn(key, "which is not used, as in transformers");
        }
        self.ignore(keys);
    }

    /// A config is read more than once, so its warnings wait for this call.
    pub(super) fn log_warnings(&self) {
        for warning in self.warnings.take() {
            tracing::warn!("{warning}");
        }
    }

    /// Whether the key is there, even as a null.
    pub(super) fn has(&self, key: &str) -> bool {
        self.settings.contains_key(key)
    }

    /// Whether the key's value is more than null, false or empty.
    pub(super) fn is_set(&self, key: &str) -> bool {
        match self.settings.get(key) {
            None | Some(Value::Null | Value::Bool(false)) => false,
            Some(Value::Array(items)) => !items.is_empty(),
            Some(Value::Object(entries)) => !entries.is_empty(),
            Some(_) => true,
        }
    }

    /// The keys that are [set](Self::is_set).
    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        self.settings.keys().map(String::as_str).filter(|key| self.is_set(key))
    }

    /// Declares that settings do not change this model's logits.
    pub(super) fn ignore(&self, keys: &[&str]) {
        self.asked.borrow_mut().extend(keys.iter().map(|&key| key.to_owned()));
    }

    /// Makes this the `text_config` of `outer`, whose `inherited` settings win over its own.
    pub(super) fn within(mut self, outer: Self, inherited: &[&str]) -> Self {
        for &key in inherited {
            if let Some(value) = outer.settings.get(key).filter(|value| !value.is_null()) {
                self.settings.insert(key.into(), value.clone());
            }
        }
        Self { outer: Some(outer.into()), ..self }
    }

    pub(super) fn is_text_config(&self) -> bool {
        self.outer.is_some()
    }

    /// These settings, and those of `base` that they lack.
    pub(super) fn over(mut self, base: Option<Self>) -> Self {
        for (key, value) in base.into_iter().flat_map(|base| base.settings) {
            self.settings.entry(key).or_insert(value);
        }
        self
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
            outer: None,
            warnings: self.warnings.clone(),
        }))
    }

    pub(super) fn flag(&self, key: &str, default: bool) -> Result<bool> {
        Ok(self.get(key, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    pub(super) fn text(&self, key: &str) -> Result<Option<&str>> {
        self.get(key, "a string", Value::as_str)
    }

    pub(super) fn texts(&self, key: &str) -> Result<Option<Vec<String>>> {
        self.get(key, "a list of strings", |value| serde_json::from_value(value.clone()).ok())
    }

    /// A number of either sign that an `f32` holds.
    pub(super) fn real(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a number", |value| value.as_f64().filter(|&number| (number as f32).is_finite()))
    }

    /// A number above 0 that an `f32` holds.
    pub(super) fn number(&self, key: &str) -> Result<Option<f64>> {
        self.get(key, "a positive number", positive)
    }

    /// The same for a cap or a weight that 0 and infinity switch off.
    pub(super) fn limit(&self, key: &str) -> Result<Option<f64>> {
        self.ignore(&[key]);
        let is_off = self.settings.get(key).is_some_and(|value| value.as_f64() == Some(0.0) || is_infinity(value));
        if is_off { Ok(None) } else { self.number(key) }
    }

    pub(super) fn whole(&self, key: &str, least: usize, most: usize) -> Result<Option<usize>> {
        self.get(key, &format!("a whole number from {least} to {most}"), |value| whole(value, least, most))
    }

    /// A width, or a count of heads.
    pub(super) fn size(&self, key: &str, default: usize) -> Result<usize> {
        Ok(self.whole(key, 1, MAX_WIDTH)?.unwrap_or(default))
    }

    /// A length in tokens. One that no sequence can reach, such as infinity, is as good as the longest.
    pub(super) fn tokens(&self, key: &str) -> Result<Option<usize>> {
        self.get(key, "a whole number above 0", |value| {
            let is_endless = is_infinity(value) || value.as_f64().is_some_and(|tokens| tokens > MAX_TOKENS as f64);
            if is_endless { Some(MAX_TOKENS) } else { whole(value, 1, MAX_TOKENS) }
        })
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
            Some("gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_new" | "gelu_fast" | "gelu_accurate") => {
                Ok(Function::GeluTanh)
            }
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
            // `attention` and `mamba` are older names.
            match value.as_str()? {
                "full_attention" | "attention" => Some(true),
                "mamba" if other == "linear_attention" => Some(false),
                layer_type => (layer_type == other).then_some(false),
            }
        })
    }

    /// The same for a config that may say instead, under `interval_key`, that every so many layers one is full.
    pub(super) fn full_layers_or_every(
        &self,
        layers: usize,
        other: &str,
        interval_key: &str,
        default_interval: usize,
    ) -> Result<Vec<bool>> {
        self.ignore(&[interval_key]);
        if let Some(listed) = self.full_layers(layers, other)? {
            return Ok(listed);
        }
        let interval = self.size(interval_key, default_interval)?;
        Ok((1..=layers).map(|count| count % interval == 0).collect())
    }

    fn unasked(&self) -> Vec<&str> {
        self.keys().filter(|&key| !self.asked.borrow().contains(key)).collect()
    }

    fn unsupported(&self, key: &str) -> Error {
        self.refuse(key, "which changes the model in a way that brood does not support")
    }

    /// Refuses any setting that was not asked for.
    pub(super) fn refuse_unused(&self) -> Result<()> {
        self.unasked().first().map_or(Ok(()), |key| Err(self.unsupported(key)))
    }

    /// Warns of the settings that were not asked for, and refuses those that belong to another architecture.
    pub(super) fn check_unused(&self) -> Result<()> {
        for key in self.unasked() {
            match judge(key, &self.settings[key]) {
                Verdict::Ignore => {}
                Verdict::Warn => self.warn(key, "which is not used, as in transformers"),
                Verdict::Refuse => return Err(self.unsupported(key)),
            }
        }
        if let Some(outer) = &self.outer {
            for key in outer.unasked() {
                let value = &outer.settings[key];
                let is_misplaced = self.asked.borrow().contains(key) && self.settings.get(key) != Some(value);
                if is_misplaced && judge(key, value) != Verdict::Ignore {
                    outer.warn(key, "but has no effect there, as in transformers; move it into text_config");
                }
            }
        }
        Ok(())
    }
}

fn positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_normal())
}

fn whole(value: &Value, least: usize, most: usize) -> Option<usize> {
    let number = value.as_f64().filter(|number| number.fract() == 0.0 && (least as f64..=most as f64).contains(number));
    number.map(|number| number as usize)
}
