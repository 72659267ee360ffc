//! Tokenizers, chat templates, and the tokens that begin and end a text.

use std::fs;
use std::path::Path;

use brood_models::{Completion, FinishReason, Message, Model, Options, Prompt, Sampling};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::tiny::{self, BOS, EOS, SPACE_A, THINK, TURN};

fn folder(tokenizer: &Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    tiny::write(folder.path(), tokenizer);
    folder
}

/// On the CPU, since a GPU would compile its kernels anew for each model.
fn open(folder: impl AsRef<Path>) -> brood_models::Result<Model> {
    let mut options = Options::default();
    options.device = "cpu".into();
    Model::open_with(folder, &options)
}

fn text(text: &str) -> Prompt {
    Prompt::Text(text.into())
}

fn chat() -> Prompt {
    Prompt::Chat(vec![Message::new("system", "x"), Message::new("user", " y ")])
}

#[test]
fn bos_comes_once_where_the_tokenizer_wants_it() {
    let model = open(folder(&tiny::sentence_piece())).unwrap();
    assert_eq!(model.encode(&text("a")).unwrap(), [BOS, SPACE_A]);
    assert_eq!(model.encode(&text("<s> a")).unwrap(), [BOS, SPACE_A]);
    assert_eq!(model.encode(&text("")).unwrap(), [BOS]);
    assert_eq!(model.encode(&chat()).unwrap(), [BOS, 83, 120, TURN, 85, 121, TURN, 65]);
    assert_eq!(model.encode(&Prompt::Ids(vec![BOS, BOS])).unwrap(), [BOS, BOS]);

    let model = open(folder(&tiny::byte_level())).unwrap();
    assert_eq!(model.encode(&text("é a")).unwrap(), [0xc3, 0xa9, SPACE_A]);
    assert_eq!(model.encode(&text("")).unwrap(), [BOS]);
}

#[test]
fn an_old_llama_tokenizer_adds_spaces_as_its_settings_say() {
    let mut old = tiny::sentence_piece();
    old["pre_tokenizer"] = Value::Null;
    old["normalizer"] = json!({ "type": "Sequence", "normalizers": [
        { "type": "Prepend", "prepend": "▁" },
        { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
    ] });
    let folder = folder(&old);
    let encoded = |settings: Value, prompt| {
        fs::write(folder.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
        open(&folder).unwrap().encode(&text(prompt)).unwrap()
    };
    let class = |key: &str, value: bool| json!({ "tokenizer_class": "LlamaTokenizer", key: value });
    assert_eq!(encoded(json!({}), " a</s>a"), [BOS, 32, SPACE_A, EOS, SPACE_A]);
    assert_eq!(encoded(class("legacy", false), " a</s>a"), [BOS, SPACE_A, EOS, 97]);
    assert_eq!(encoded(class("legacy", true), " a</s>a"), [BOS, SPACE_A, EOS, SPACE_A]);
    assert_eq!(encoded(class("add_prefix_space", false), "a</s>a"), [BOS, 97, EOS, 97]);
}

#[test]
fn tokens_spell_the_text_that_they_were_cut_from() {
    let all: String = " a 🐣 雏<thé>".chars().chain('\0'..='\u{ff}').collect();
    for tokenizer in [tiny::byte_level(), tiny::sentence_piece()] {
        let model = open(folder(&tokenizer)).unwrap();
        let ids = model.encode(&text(&all)).unwrap();
        assert!(ids.contains(&THINK));
        assert_eq!(model.decode(&ids).unwrap(), all);
        assert_eq!(model.decode(&[EOS, SPACE_A, tiny::VOCABULARY as u32 - 1, 0xe9]).unwrap(), " a\u{fffd}");
    }
}

#[test]
fn a_template_file_beats_the_settings_which_may_hold_several() {
    let folder = folder(&tiny::byte_level());
    let encoded = || open(&folder).unwrap().encode(&chat());
    let settings = |value: Value| fs::write(folder.path().join("tokenizer_config.json"), value.to_string()).unwrap();
    settings(json!({}));
    assert!(encoded().unwrap_err().to_string().contains("no chat template"));
    settings(
        json!({ "chat_template": [{ "name": "tool_use", "template": "T" }, { "name": "default", "template": "D" }] }),
    );
    assert_eq!(encoded().unwrap(), [68]);
    fs::write(folder.path().join("chat_template.jinja"), "\u{feff}{{ eos_token }}\r\n").unwrap();
    fs::write(folder.path().join("special_tokens_map.json"), r#"{"eos_token": "<|turn|>"}"#).unwrap();
    assert_eq!(encoded().unwrap(), [TURN]);
}

fn sampled(folder: &TempDir, change: impl FnOnce(&mut Sampling)) -> Completion {
    let mut sampling = Sampling::default();
    (sampling.seed, sampling.max_tokens) = (Some(1), 60);
    change(&mut sampling);
    open(folder).unwrap().generate(&text("a"), &sampling).unwrap().complete().unwrap()
}

#[test]
fn an_eos_id_in_any_of_the_files_ends_the_text() {
    let whole = sampled(&folder(&tiny::byte_level()), |sampling| sampling.ignore_eos = true).token_ids;
    let last = whole.iter().position(|id| (65..=90).contains(id)).unwrap();
    let (id, mut config) = (whole[last], tiny::config());
    config["eos_token_id"] = id.into();
    let files = [
        ("config.json", config),
        ("generation_config.json", json!({ "eos_token_id": [EOS, id] })),
        ("tokenizer_config.json", json!({ "eos_token": char::from(id as u8) })),
    ];
    for (name, settings) in files {
        let folder = folder(&tiny::byte_level());
        fs::write(folder.path().join(name), settings.to_string()).unwrap();
        let ended = sampled(&folder, |_| ());
        assert_eq!((&ended.token_ids[..], ended.finish_reason), (&whole[..=last], FinishReason::Stop), "{name}");
        assert!(!ended.text.contains(char::from(id as u8)));
        assert_eq!(sampled(&folder, |sampling| sampling.ignore_eos = true).token_ids, whole);
    }
}

#[test]
fn a_stop_string_may_name_a_special_token() {
    let folder = folder(&tiny::byte_level());
    let ended = |seed| {
        sampled(&folder, |sampling| {
            (sampling.seed, sampling.temperature, sampling.max_tokens) = (Some(seed), 100.0, 250);
            (sampling.stop, sampling.ignore_eos) = (vec!["<|turn|>".into()], true);
        })
    };
    let stopped = (0..20).map(ended).find(|ended| ended.token_ids.contains(&TURN)).unwrap();
    assert_eq!((stopped.token_ids.last(), stopped.finish_reason), (Some(&TURN), FinishReason::Stop));
}

#[test]
fn a_damaged_tokenizer_is_named() {
    let folder = folder(&tiny::byte_level());
    for (content, cause) in
        [("{\"model\":", "is not a tokenizer"), ("version https://git-lfs.github.com/spec/v1", "LFS")]
    {
        fs::write(folder.path().join("tokenizer.json"), content).unwrap();
        let error = open(&folder).unwrap_err().to_string();
        assert!(error.contains("tokenizer.json") && error.contains(cause), "{error}");
    }
}
