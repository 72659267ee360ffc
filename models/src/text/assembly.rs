//! Puts a tokenizer together from its files, as `AutoTokenizer.from_pretrained` does.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tokenizers::processors::template::TemplateProcessing;
use tokenizers::{AddedToken, ModelWrapper};

use super::class::Class;
use super::settings::{TokenizerSettings, added_token};
use crate::error::{Error, Result};
use crate::files::{MAX_TOKENIZER_BYTES, is_present, read_json, read_text};

pub(crate) const TOKENIZER_FILE: &str = "tokenizer.json";
/// What a byte-level tokenizer that was saved without a [`TOKENIZER_FILE`] has in its place.
pub(crate) const BPE_FILES: [&str; 2] = ["vocab.json", "merges.txt"];

/// A JSON object whose values are left unparsed, since the vocabulary may take tens of megabytes.
type Parts = BTreeMap<String, Box<RawValue>>;

pub(super) struct Assembled {
    pub(super) tokenizer: tokenizers::Tokenizer,
    /// Such as `eos_token`, with the token's text.
    pub(super) named_tokens: BTreeMap<String, String>,
    /// Ids from here on were given to special tokens that no file has an id for. The model may not know them.
    pub(super) first_new_id: u32,
}

/// Whether `file`, a [`TOKENIZER_FILE`], or what can take its place is there.
pub(super) fn exists(file: &Path) -> bool {
    is_present(file)
        || file.ends_with(TOKENIZER_FILE) && BPE_FILES.iter().all(|name| is_present(&file.with_file_name(name)))
}

/// The path of a folder's [`TOKENIZER_FILE`], if that [`exists`].
pub(crate) fn own_tokenizer(folder: &Path) -> Option<PathBuf> {
    Some(folder.join(TOKENIZER_FILE)).filter(|file| exists(file))
}

/// `model` is the `config.json` of the model that it is for.
pub(super) fn assemble(file: &Path, settings: &TokenizerSettings, model: &Value) -> Result<Assembled> {
    let has_file = is_present(file);
    let mut parts = if has_file { read_parts(file)? } else { read_bpe_files(file)? };
    let mut model_parts: Parts = part(file, &parts, "model")?;
    let mut class = fitting_class(file, settings, model, &parts, &model_parts);
    if !has_file {
        class = class.or(Some(Class::Gpt2));
    }
    let named = settings.named_tokens(class.map_or(&[], Class::default_tokens));
    let named_tokens: BTreeMap<_, _> =
        named.iter().map(|(name, token)| (name.clone(), token.content.clone())).collect();

    let own_tokens: Option<Vec<Value>> = part(file, &parts, "added_tokens")?;
    let own_tokens = own_tokens
        .iter()
        .flatten()
        .filter_map(|token| Some((u32::try_from(token["id"].as_u64()?).ok()?, added_token(token, false)?)));
    let mut added_tokens = settings.added_tokens.clone();
    if !settings.lists_all_added_tokens {
        added_tokens.extend(own_tokens);
    }
    if let Some(class) = class {
        let steps = class.steps(settings, named_tokens.get("unk_token").map(String::as_str));
        model_parts.extend(steps.model.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), raw(value))));
        parts.insert("model".into(), raw(&model_parts));
        parts.insert("normalizer".into(), raw(&steps.normalizer));
        parts.insert("pre_tokenizer".into(), raw(&steps.pre_tokenizer));
        parts.insert("decoder".into(), raw(&steps.decoder));
        parts.remove("added_tokens");
    }
    // A file saved after fine-tuning may still truncate and pad every text to that run's length.
    parts.remove("truncation");
    parts.remove("padding");
    let mut tokenizer: tokenizers::Tokenizer = raw(&parts).get().parse().map_err(|cause| invalid(file, cause))?;

    add_listed_tokens(file, &mut tokenizer, added_tokens, &named_tokens)?;
    let first_new_id = tokenizer.get_vocab_size(true) as u32;
    let special = named.into_iter().map(|(_, token)| token).chain(settings.extra_special_tokens());
    add_special_tokens(&mut tokenizer, special, class).map_err(|cause| invalid(file, cause))?;
    // `transformers` goes by these settings only where there is no file to give the post-processor.
    if !has_file {
        add_bos_and_eos(&mut tokenizer, settings, &named_tokens).map_err(|cause| invalid(file, cause))?;
    }
    tokenizer.set_encode_special_tokens(settings.flag("split_special_tokens"));
    warn_of_unused_settings(file, settings, &tokenizer);
    Ok(Assembled { tokenizer, named_tokens, first_new_id })
}

fn invalid(file: &Path, cause: impl Display) -> Error {
    Error::file(file, format!("is not a tokenizer: {cause}"))
}

fn raw(value: &impl serde::Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("it was JSON before")
}

fn part<T: serde::de::DeserializeOwned>(file: &Path, parts: &Parts, name: &str) -> Result<T> {
    let text = parts.get(name).map_or("null", |part| part.get());
    serde_json::from_str(text).map_err(|cause| invalid(file, format!("its {name}: {cause}")))
}

fn read_parts(file: &Path) -> Result<Parts> {
    serde_json::from_str(&read_text(file, MAX_TOKENIZER_BYTES)?).map_err(|cause| invalid(file, cause))
}

fn read_bpe_files(file: &Path) -> Result<Parts> {
    let [vocabulary, merges] = BPE_FILES.map(|name| file.with_file_name(name));
    let vocabulary = read_json(&vocabulary, MAX_TOKENIZER_BYTES)?;
    let merges = read_text(&merges, MAX_TOKENIZER_BYTES)?;
    let merges: Vec<_> = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let model = json!({"vocab": vocabulary, "merges": merges});
    Ok([("model".into(), raw(&model)), ("decoder".into(), raw(&json!({"type": "ByteLevel"})))].into())
}

/// A class for another kind of vocabulary would drop much of every text, so there the file is trusted instead.
fn fitting_class(
    file: &Path,
    settings: &TokenizerSettings,
    model: &Value,
    parts: &Parts,
    model_parts: &Parts,
) -> Option<Class> {
    let has_byte_level = |name: &str| parts.get(name).is_some_and(|step| step.get().contains("\"ByteLevel\""));
    let is_byte_level = has_byte_level("pre_tokenizer") || has_byte_level("decoder");
    let problem = match Class::choose(settings, model) {
        Ok(None) => return None,
        Ok(Some(class)) if model_parts.contains_key("merges") && class.is_byte_level() == is_byte_level => {
            return Some(class);
        }
        Ok(Some(class)) => {
            format!("transformers' tokenizer_class for it, {class:?}, is for another kind of vocabulary")
        }
        Err(name) => format!("brood lacks the tokenizer_class {name:?}"),
    };
    tracing::warn!(
        "{}: {problem}, so the file is used as it is, and ids may differ from transformers'",
        file.display()
    );
    None
}

/// Adds tokens in the order of their ids, or changes their flags. A named one is special whatever its flags say.
fn add_listed_tokens(
    file: &Path,
    tokenizer: &mut tokenizers::Tokenizer,
    listed: BTreeMap<u32, AddedToken>,
    named_tokens: &BTreeMap<String, String>,
) -> Result<()> {
    let tokens = listed.values().map(|token| {
        let is_named = named_tokens.values().any(|content| *content == token.content);
        token.clone().special(token.special || is_named)
    });
    tokenizer.add_tokens(tokens).map_err(|cause| invalid(file, cause))?;
    let mut given = listed.iter().filter_map(|(&id, token)| Some((token, id, tokenizer.token_to_id(&token.content)?)));
    if let Some((token, listed_id, id)) = given.find(|(_, listed_id, id)| listed_id != id) {
        let (file, content) = (file.display(), &token.content);
        tracing::warn!("{file}: the added token {content:?} is listed as {listed_id}, but gets the id {id}");
    }
    Ok(())
}

/// Adds those that are not added tokens yet. `Qwen2Tokenizer` also resets the flags of the others.
fn add_special_tokens(
    tokenizer: &mut tokenizers::Tokenizer,
    special: impl Iterator<Item = AddedToken>,
    class: Option<Class>,
) -> tokenizers::Result<usize> {
    let known = tokenizer.get_added_vocabulary().get_vocab();
    let new: Vec<_> = match class {
        Some(Class::Qwen2) => special.map(|token| AddedToken::from(token.content, true)).collect(),
        _ => special.filter(|token| !known.contains_key(&token.content)).collect(),
    };
    tokenizer.add_tokens(new)
}

fn add_bos_and_eos(
    tokenizer: &mut tokenizers::Tokenizer,
    settings: &TokenizerSettings,
    named_tokens: &BTreeMap<String, String>,
) -> tokenizers::Result<()> {
    let mut pieces = vec!["$A"];
    let mut tokens = Vec::new();
    for name in ["bos_token", "eos_token"].into_iter().filter(|name| settings.flag(&format!("add_{name}"))) {
        if let Some(id) = named_tokens.get(name).and_then(|content| tokenizer.token_to_id(content)) {
            pieces.insert(if name == "bos_token" { 0 } else { pieces.len() }, name);
            tokens.push((name, id));
        }
    }
    let template = TemplateProcessing::builder().try_single(pieces)?.special_tokens(tokens).build()?;
    tokenizer.with_post_processor(Some(template));
    Ok(())
}

fn warn_of_unused_settings(file: &Path, settings: &TokenizerSettings, tokenizer: &tokenizers::Tokenizer) {
    let is_bpe = matches!(tokenizer.get_model(), ModelWrapper::BPE(_));
    for (key, applies) in [
        ("fix_mistral_regex", true),
        ("clean_up_tokenization_spaces", !is_bpe),
        ("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", is_bpe),
    ] {
        if applies && settings.flag(key) {
            tracing::warn!("{}: brood does not follow the tokenizer's setting {key}", file.display());
        }
    }
}
