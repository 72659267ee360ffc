//! Checkpoints, settings and feeds that cannot be used, and odd ones that can.

use std::fs;
use std::path::Path;

use brood_models::Error;
use brood_models::engine::{Dtype, Feed, LoadOptions, SamplingParams, Want, check_config, load};
use safetensors::tensor::TensorView;
use safetensors::{Dtype as Stored, SafeTensors};
use serde_json::{Value, json};

use crate::{cpu, fixture};

const WEIGHTS: &str = "model.safetensors";
const UP: &str = "model.layers.1.mlp.up_proj.weight";

#[track_caller]
fn assert_names<T>(result: Result<T, Error>, words: &[&str]) {
    match result.err() {
        Some(Error::Input(message)) if words.iter().all(|word| message.contains(word)) => {}
        other => panic!("expected a refusal with {words:?}, but got {other:?}"),
    }
}

fn logits(folder: &Path, options: &LoadOptions) -> Result<Vec<f32>, Error> {
    Ok(fixture::logits(&mut *load(folder, &cpu(), options)?, &[9, 8, 70, 11]))
}

fn after(name: &str, edit: impl FnOnce(&Path)) -> Result<Vec<f32>, Error> {
    let copy = fixture::changed(name, &json!({}));
    edit(copy.path());
    logits(copy.path(), &LoadOptions::default())
}

/// Saves a folder's weights again, after `edit` has seen each tensor's name, format and bytes.
fn resave(folder: &Path, edit: impl Fn(&mut String, &mut Stored, &mut Vec<u8>)) {
    let file = fs::read(folder.join(WEIGHTS)).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap().tensors().into_iter().map(|(mut name, view)| {
        let (mut dtype, mut bytes) = (view.dtype(), view.data().to_vec());
        edit(&mut name, &mut dtype, &mut bytes);
        (name, dtype, view.shape().to_vec(), bytes)
    });
    let tensors: Vec<_> = tensors.collect();
    let views = tensors
        .iter()
        .map(|(name, dtype, shape, bytes)| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    fs::write(folder.join(WEIGHTS), safetensors::serialize(views, None).unwrap()).unwrap();
}

#[test]
fn settings_that_cannot_be_honoured_are_named() {
    for (name, changes, words) in [
        ("llama", json!({"model_type": "gpt2"}), &["model_type", "gpt2"][..]),
        ("llama", json!({"rope_scaling": {"type": "longrope"}}), &["rope_scaling.type", "longrope"]),
        ("llama", json!({"rope_scaling": {"rope_type": "linear"}}), &["rope_scaling.factor"]),
        ("llama", json!({"rope_scaling": {"factor": 2}}), &["rope_scaling.factor"]),
        ("llama", json!({"rope_interleaved": true}), &["rope_interleaved"]),
        ("llama", json!({"attn_logit_softcapping": 50}), &["attn_logit_softcapping"]),
        ("llama", json!({"partial_rotary_factor": 0.1}), &["partial_rotary_factor"]),
        ("llama", json!({"quantization_config": {"bits": 4}}), &["quantised"]),
        ("llama", json!({"hidden_act": "relu2"}), &["hidden_act", "relu2"]),
        ("llama", json!({"num_key_value_heads": 3}), &["num_key_value_heads"]),
        ("llama", json!({"num_hidden_layers": 1_000_000_000}), &["num_hidden_layers"]),
        ("llama", json!({"is_causal": false}), &["is_causal"]),
        ("gemma3_odd", json!({"use_bidirectional_attention": true}), &["use_bidirectional_attention"]),
        ("mistral", json!({"num_local_experts": 8}), &["mixture-of-experts"]),
        ("qwen3_5", json!({"attn_output_gate": false}), &["text_config.attn_output_gate"]),
        ("qwen3_5", json!({"layer_types": ["full_attention"]}), &["layer_types"]),
        ("gemma4", json!({"enable_moe_block": true}), &["mixture-of-experts"]),
        ("gemma4", json!({"use_bidirectional_attention": "all"}), &["use_bidirectional_attention"]),
        ("gemma4", json!({"num_kv_shared_layers": 8}), &["num_kv_shared_layers"]),
        ("openelm", json!({"ffn_with_glu": false}), &["ffn_with_glu"]),
        ("openelm", json!({"normalization_layer_name": "layer_norm"}), &["layer_norm"]),
    ] {
        let copy = fixture::changed(name, &changes);
        assert_names(logits(copy.path(), &LoadOptions::default()), words);
        assert_names(check_config(&copy.path().join("config.json")), words);
    }
}

#[test]
fn settings_that_change_no_arithmetic_never_stop_a_load() {
    let harmless = r#"{"_flash_attn_2_enabled": true, "attention_sink_note": "x", "max_grad_norm": Infinity,
        "best_loss": NaN, "loss_scale": -Infinity, "_experts_implementation": "eager", "num_experts": 1,
        "quantization_config": {}, "logit_scale": 1.0, "is_causal": true, "note": "\udc80", "#;
    for name in ["llama_odd", "qwen2_odd", "gemma3_odd", "gemma4_odd"] {
        let add = |folder: &Path| {
            let config = fs::read_to_string(folder.join("config.json")).unwrap();
            fs::write(folder.join("config.json"), config.replacen('{', harmless, 1)).unwrap();
        };
        assert_eq!(after(name, add).unwrap(), after(name, |_| {}).unwrap());
    }
}

#[test]
fn a_model_under_another_prefix_gives_the_same_logits() {
    for name in ["qwen2_odd", "qwen3_odd", "gemma3_odd"] {
        let clean = after(name, |_| {}).unwrap();
        for (body, head) in [
            ("", "lm_head."),
            ("language_model.model.", "language_model.lm_head."),
            ("model.language_model.", "lm_head."),
            ("_orig_mod.model.", "_orig_mod.lm_head."),
        ] {
            let rename = |name: &str| name.replacen("model.", body, 1).replacen("lm_head.", head, 1);
            assert_eq!(after(name, |folder| resave(folder, |name, _, _| *name = rename(name))).unwrap(), clean);
        }
    }
}

#[test]
fn gemma3_takes_its_defaults_inside_the_multimodal_config() {
    let uncapped = json!({"final_logit_softcapping": null, "tie_word_embeddings": null});
    let copy = fixture::changed("gemma3_odd", &uncapped);
    let (clean, path) = (logits(copy.path(), &LoadOptions::default()).unwrap(), copy.path().join("config.json"));
    let mut text: Value = fixture::read(&path);
    text["final_logit_softcapping"] = json!(8.0);
    fs::write(&path, json!({"model_type": "gemma3", "text_config": text, "rope_theta": 5}).to_string()).unwrap();
    assert_eq!(logits(copy.path(), &LoadOptions::default()).unwrap(), clean);
}

#[test]
fn no_value_of_any_setting_causes_a_panic() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for name in ["llama", "qwen2_odd", "qwen3_5", "gemma3_odd", "gemma4", "openelm"] {
        let config: Value = fixture::read(&fixture::path(name).join("config.json"));
        let (mut accepted, mut refused) = (0, 0);
        for key in config.get("text_config").unwrap_or(&config).as_object().unwrap().keys() {
            for value in json!([null, 0, 1, 3, -1, 0.5, 1 << 20, 1e30, "x", [], {}, true]).as_array().unwrap() {
                let mut config = config.clone();
                fixture::change(&mut config, &json!({key: value}));
                fs::write(&file, config.to_string()).unwrap();
                *if check_config(file.path()).is_ok() { &mut accepted } else { &mut refused } += 1;
            }
        }
        assert!(accepted > 0 && refused > 0);
    }
}

#[test]
fn damaged_files_are_named() {
    const SHARD: &str = "model-00002-of-00002.safetensors";
    let write =
        |file: &'static str, bytes: &'static str| move |folder: &Path| fs::write(folder.join(file), bytes).unwrap();
    assert_names(after("mistral", |folder| fs::remove_file(folder.join(SHARD)).unwrap()), &[SHARD, "missing"]);
    assert_names(after("llama", |folder| fs::remove_file(folder.join(WEIGHTS)).unwrap()), &["no model.safetensors"]);
    assert_names(after("mistral", write(SHARD, "version https://git-lfs.github.com/spec/v1\n")), &[SHARD, "Git LFS"]);
    assert_names(after("llama", write(WEIGHTS, "<!DOCTYPE html>")), &[WEIGHTS, "not a safetensors file"]);
    assert_names(after("llama", write("config.json", "{")), &["config.json", "JSON"]);
    let outside = write("model.safetensors.index.json", r#"{"weight_map": {"x": "../x"}}"#);
    assert_names(after("mistral", outside), &["../x", "not a file in its folder"]);
    for len in [0, 5, 100, 900_000] {
        let cut =
            |folder: &Path| fs::File::options().write(true).open(folder.join(WEIGHTS)).unwrap().set_len(len).unwrap();
        assert_names(after("llama", cut), &[WEIGHTS, "truncated"]);
    }
}

#[test]
fn unusable_tensors_are_named() {
    let with = |changes: Value| logits(fixture::changed("llama", &changes).path(), &LoadOptions::default());
    assert_names(with(json!({"intermediate_size": 200})), &["gate_proj.weight", "[256, 128]", "[200, 128]"]);
    assert_names(with(json!({"tie_word_embeddings": false})), &["no tensor lm_head.weight", "without its head"]);
    let quantise = |name: &mut String, dtype: &mut Stored, bytes: &mut Vec<u8>| {
        if name == UP {
            *dtype = Stored::I8;
            bytes.truncate(bytes.len() / 2);
        }
    };
    assert_names(after("llama", |folder| resave(folder, quantise)), &[UP, "I8", "quantised"]);
    let copy = fixture::changed("llama", &json!({}));
    resave(copy.path(), |name, _, bytes| Dtype::Bf16.write(bytes, 5, if name == UP { 1e6 } else { 1.0 }));
    assert_names(logits(copy.path(), &LoadOptions { dtype: Some(Dtype::F16), ..Default::default() }), &[UP, "f16"]);
    resave(copy.path(), |_, _, bytes| Dtype::Bf16.write(bytes, 5, f32::NAN));
    let int8 = LoadOptions { dtype: Some(Dtype::Int8), ..Default::default() };
    assert_names(logits(copy.path(), &int8), &[".weight", "not finite"]);
    let mut decoder = load(copy.path(), &cpu(), &LoadOptions::default()).unwrap();
    let step = decoder.step(&[Feed { slot: 0, ids: &[1], want: Want::Token(SamplingParams::GREEDY) }]);
    assert!(matches!(step, Err(Error::Device(why)) if why.contains("not finite")));
}

#[test]
fn checkpoints_as_people_save_them_give_the_same_logits() {
    let clean = after("llama", |_| {});
    let widen_one = |name: &mut String, dtype: &mut Stored, bytes: &mut Vec<u8>| {
        if name == UP {
            (*dtype, *bytes) = (Stored::F32, bytes.chunks(2).flat_map(|half| [0, 0, half[0], half[1]]).collect());
        }
    };
    assert_eq!(after("llama", |folder| resave(folder, widen_one)), clean);
    let as_head = |folder: &Path| resave(folder, |name, _, _| *name = name.replace("model.embed_tokens", "lm_head"));
    assert_eq!(after("llama", as_head), clean);
    let misalign_and_mark = |folder: &Path| {
        let file = fs::read(folder.join(WEIGHTS)).unwrap();
        let len = u64::from_le_bytes(file[..8].try_into().unwrap());
        let (header, data) = file[8..].split_at(len as usize);
        fs::write(folder.join(WEIGHTS), [&(len + 1).to_le_bytes(), header, b" ", data].concat()).unwrap();
        let config = fs::read_to_string(folder.join("config.json")).unwrap();
        fs::write(folder.join("config.json"), format!("\u{feff}{}", config.replace('\n', "\r\n"))).unwrap();
    };
    assert_eq!(after("llama", misalign_and_mark), clean);
    let stray = |folder: &Path| fs::write(folder.join("consolidated.safetensors"), "x").unwrap();
    assert_eq!(after("mistral", stray), after("mistral", |_| {}));
    let full_layers = json!({"4": {"head_dim": 64}, "09": {"head_dim": 64}});
    for (name, changes) in [
        (
            "llama",
            json!({"rope_interleaved": false, "pretraining_tp": 2, "attention_dropout": 0.1, "trained_by": "me"}),
        ),
        ("gemma4", json!({"global_head_dim": null, "per_layer_config": full_layers})),
        ("gemma4_odd", json!({"model_type": "gemma4_unified_text", "num_experts": 128})),
        ("mistral", json!({"model_type": "ministral", "max_position_embeddings": 1e30})),
        ("qwen2_odd", json!({"max_window_layers": 70, "layer_types": ["full_attention", "sliding_attention"]})),
        ("qwen3_odd", json!({"sliding_window": 0})),
        (
            "gemma3_odd",
            json!({"rope_theta": null, "rope_local_base_freq": null, "rope_scaling": null, "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100},
                "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 10000, "beta_fast": 32},
            }}),
        ),
        ("openelm", json!({"num_query_heads": null, "num_kv_heads": null, "ffn_multipliers": [0.5, 4.0]})),
    ] {
        assert_eq!(logits(fixture::changed(name, &changes).path(), &LoadOptions::default()), after(name, |_| {}));
    }
}

#[test]
fn a_refused_feed_leaves_every_slot_as_it_was() {
    let options = LoadOptions { slots: 2, context: Some(6), ..LoadOptions::default() };
    let mut decoder = load(&fixture::path("llama"), &cpu(), &options).unwrap();
    for (slot, ids, want, words) in [
        (1, &[384][..], Want::Nothing, &["id 384", "383"][..]),
        (1, &[1], Want::Logprobs(&[u32::MAX]), &["vocabulary"]),
        (1, &[1], Want::Logprobs(&[]), &["targets"]),
        (1, &[1; 7], Want::Nothing, &["7 tokens", "context of 6"]),
        (1, &[], Want::Logits, &["no ids"]),
        (1, &[1], Want::Token(SamplingParams { top_p: f32::NAN, ..SamplingParams::GREEDY }), &["top-p"]),
        (2, &[1], Want::Nothing, &["slot 2"]),
        (0, &[1], Want::Nothing, &["twice"]),
    ] {
        assert_names(
            decoder.step(&[Feed { slot: 0, ids: &[5], want: Want::Nothing }, Feed { slot, ids, want }]),
            words,
        );
    }
    assert_eq!(Ok(fixture::logits(&mut *decoder, &[9, 8, 70, 11])), after("llama", |_| {}));
    let crowded = LoadOptions { sinks: Some(6), ..options };
    assert_names(logits(&fixture::path("llama"), &crowded), &["6 sinks"]);
    let dynamic = fixture::changed("llama", &json!({"rope_scaling": {"type": "dynamic", "factor": 2}}));
    assert_names(
        logits(dynamic.path(), &LoadOptions { context: Some(2049), ..Default::default() }),
        &["dynamic", "2048"],
    );
}
