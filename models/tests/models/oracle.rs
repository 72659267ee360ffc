//! brood against what `tests/oracle/generate.py` got from `reference.py`.

use brood_egg::member::Member;
use brood_egg::{Model, Shape};
use brood_kernels::{Device, DeviceChoice, DeviceOptions};
use brood_models::internal::{generate, score, weights_hash};
use brood_models::{Error, Prompt, Sampling};
use serde_json::Value;

use crate::trained;

fn expected() -> Value {
    serde_json::from_str(include_str!("../oracle/expected.json")).unwrap()
}

fn cpu() -> Device {
    Device::open(DeviceChoice::Cpu, &DeviceOptions::default()).unwrap()
}

fn random_model(size: &Value) -> Model {
    let [hidden, layers, limit] = ["hidden", "layers", "limit"].map(|key| size[key].as_u64().unwrap());
    let shape = Shape::new(hidden, layers).unwrap();
    let weights = shape.tensors().flat_map(|(name, tensor)| {
        let mut stream = vec![0; tensor.range().len()];
        blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut stream);
        stream.into_iter().map(|byte| (u64::from(byte) % (2 * limit + 1)).wrapping_sub(limit) as i8)
    });
    Model::new(shape, weights.collect()).unwrap()
}

fn assert_agrees(model: &Model, results: &Value) {
    let expected = expected();
    let text = expected["text"].as_str().unwrap();
    assert_eq!(weights_hash(model), results["weights_hash"]);

    let mut member = Member::new(model, None);
    let logits: Vec<u8> = text.bytes().flat_map(|byte| member.forward(byte)).map(i8::cast_unsigned).collect();
    assert_eq!(blake3::hash(&logits).to_hex().as_str(), results["logits_hash"]);

    let text = text.repeat(expected["repeats"].as_u64().unwrap() as usize);
    let score = score(model, &cpu(), text.as_bytes(), drop).unwrap();
    assert_eq!(score.bytes, text.len() as u64 - 1);
    // The reference takes a float logarithm where brood has a table.
    assert!((score.bits_per_byte() - results["bits_per_byte"].as_f64().unwrap()).abs() < 1e-4);
}

#[test]
fn the_trained_model_gives_the_same_logits_hash_and_score() {
    assert_agrees(&trained(), &expected()["trained"]);
}

#[test]
fn random_models_give_the_same_logits_hash_and_score() {
    for case in [0, 1].map(|index| expected()["random"][index].take()) {
        assert_agrees(&random_model(&case), &case);
    }
}

#[test]
fn greedy_text_and_logprobs_are_the_same() {
    let greedy = &expected()["greedy"];
    let logprobs: Vec<f64> = serde_json::from_value(greedy["logprobs"].clone()).unwrap();
    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.max_tokens) = (0.0, logprobs.len());
    let prompt = Prompt::Text(greedy["prompt"].as_str().unwrap().into());
    let completion = generate(&trained(), &prompt, &sampling).unwrap().complete().unwrap();
    assert_eq!(completion.text, greedy["text"]);
    assert_eq!(completion.logprobs.len(), logprobs.len());
    assert!(completion.logprobs.iter().zip(logprobs).all(|(found, expected)| (found - expected).abs() < 1e-5));
}

#[test]
fn a_text_with_nothing_to_predict_is_refused() {
    for text in [&b""[..], b"a"] {
        assert!(matches!(score(&trained(), &cpu(), text, drop), Err(Error::Input(_))));
    }
}
