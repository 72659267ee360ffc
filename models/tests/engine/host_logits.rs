//! Sequences whose logits come to the host: penalties, JSON, scored prompts, and suppressed tokens.

use std::collections::BTreeMap;

use brood_kernels::Device;
use brood_models::engine::Dtype;
use brood_models::internal::{Event, Reader, Request, Scheduler, into_parts};
use brood_models::{Model, Options, Prompt, Sampling};
use serde_json::{Value, json};

use crate::fixture::{self, distance};
use crate::is_emulated;

fn greedy(max_tokens: usize) -> Sampling {
    let mut sampling = Sampling::default();
    (sampling.max_tokens, sampling.temperature, sampling.ignore_eos) = (max_tokens, 0.0, true);
    sampling
}

fn options(device: &Device) -> Options {
    let mut options = Options::default();
    options.device = if device.is_gpu() { "cuda" } else { "cpu" }.into();
    options.dtype = Some("f32".into());
    options.cache_dir = Some(crate::kernel_cache());
    options
}

/// The greedy tokens under a frequency penalty, worked out from each step's logits.
fn penalized(name: &str, prompt: &[u32], tokens: usize, penalty: f32) -> Vec<u32> {
    let mut decoder = fixture::open(name, &crate::cpu(), Some(Dtype::F32), 1);
    let mut made: Vec<u32> = Vec::new();
    while made.len() < tokens {
        let mut logits = fixture::logits(&mut *decoder, made.last().map_or(prompt, std::slice::from_ref));
        made.iter().for_each(|&id| logits[id as usize] -= penalty);
        made.push((0..).zip(logits).max_by(|(_, a), (_, b)| a.total_cmp(b)).unwrap().0);
    }
    made
}

/// Plain, penalised and scored sequences share a batch, in a pool so small that some are preempted.
pub fn host_work_changes_no_neighbour_on_any_thread(device: &Device) {
    const NAME: &str = "qwen3_odd";
    let (count, tokens) = if is_emulated(device) { (4, 3) } else { (12, 40) };
    let prompts: Vec<Vec<u32>> =
        (0..count).map(|at| (0..1 + 5 * at).map(|index| 9 + index * 7 % 100).collect()).collect();
    for threads in if is_emulated(device) { &[2][..] } else { &[0, 2] } {
        let mut options = options(device);
        options.kv_cache_bytes = Some(200_000);
        let (mut decoder, vocabulary) = into_parts(Model::open_with(fixture::path(NAME), &options).unwrap());
        let mut scheduler = Scheduler::new(&*decoder, vocabulary).with_prefill_budget(16).with_host_threads(*threads);
        let settings = |at: usize| {
            let mut sampling = greedy(if at % 4 == 3 { 0 } else { tokens });
            sampling.extra.frequency_penalty = if at % 4 == 1 { 2.0 } else { 0.0 };
            sampling.extra.scores_prompt = at % 4 >= 2;
            sampling
        };
        for (at, prompt) in prompts.iter().enumerate() {
            let sampling = settings(at);
            let mut request = Request::new(prompt, &sampling);
            request.top_logprobs = at % 3;
            scheduler.add(request).unwrap();
        }
        let mut results = BTreeMap::<usize, (Vec<u32>, Vec<f32>)>::new();
        while scheduler.free_slots() < decoder.limits().slots {
            for (id, event) in scheduler.step(&mut *decoder).unwrap() {
                let (made, scores) = results.entry(id.0 as usize).or_default();
                match event {
                    Event::Token(token) => made.push(token.id),
                    Event::PromptToken(token) => {
                        assert!(made.is_empty() && token.top.len() == id.0 as usize % 3);
                        scores.push(token.logprob);
                    }
                    Event::Failed(error) => panic!("{error}"),
                    _ => {}
                }
            }
        }
        assert_eq!(results.len(), prompts.len());
        for (at, (made, scores)) in results {
            let (prompt, sampling) = (&prompts[at], settings(at));
            assert_eq!(made, penalized(NAME, prompt, sampling.max_tokens, sampling.extra.frequency_penalty as f32));
            if sampling.extra.scores_prompt {
                let mut reference = fixture::open(NAME, &crate::cpu(), Some(Dtype::F32), 1);
                let expected = fixture::logprobs(&mut *reference, &prompt[..prompt.len() - 1], &prompt[1..]);
                assert!(distance(&scores, &expected) < 1e-3);
            }
        }
    }
}

/// A fixture with these files added.
fn open_with_files(name: &str, files: &[(&str, Value)], device: &Device) -> Model {
    let folder = fixture::changed(name, &json!({}));
    for (name, content) in files {
        std::fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    Model::open_with(folder.path(), &options(device)).unwrap()
}

pub fn suppressed_tokens_are_never_made(device: &Device) {
    // DeltaNet's state cannot be cut back to before a rejected token.
    let (name, tokens) = if is_emulated(device) { ("qwen3_odd", 3) } else { ("qwen3_5_odd", 12) };
    let made = |settings: Value, sampling: &Sampling| {
        let mut model = open_with_files(name, &[("generation_config.json", settings)], device);
        model.generate(&Prompt::Ids(vec![9, 8, 70]), sampling).unwrap().complete().unwrap().token_ids
    };
    let plain = made(json!({}), &greedy(tokens));
    let unwanted = plain[tokens / 3];
    let mut biased = greedy(tokens);
    biased.extra.logit_bias = [(unwanted, -100.0)].into();
    let expected = made(json!({}), &biased);
    assert!(!expected.contains(&unwanted));
    assert_eq!(made(json!({"suppress_tokens": [unwanted, 1_000_000]}), &greedy(tokens)), expected);
    assert_eq!(made(json!({"bad_words_ids": [[unwanted]]}), &greedy(tokens)), expected);
    assert_ne!(made(json!({"begin_suppress_tokens": [plain[0]]}), &greedy(1))[0], plain[0]);
}

pub fn json_follows_its_schema_on_host_threads(device: &Device) {
    let letters = (0..128u8).map(|id| (char::from(id).to_string(), json!(id)));
    let model = json!({"type": "BPE", "vocab": serde_json::Map::from_iter(letters), "merges": []});
    let tokenizer = json!({"version": "1.0", "added_tokens": [], "model": model, "decoder": {"type": "Fuse"}});
    let model = open_with_files("qwen3_odd", &[("tokenizer.json", tokenizer)], device);
    let mut sampling = Sampling::default();
    let schema = json!({"type": "array", "items": {"enum": [1, 2]}, "minItems": 1, "maxItems": 1});
    sampling.extra.grammar = Some(Reader::of(&model).grammar(&schema.to_string()).unwrap());
    let (mut decoder, vocabulary) = into_parts(model);
    let mut scheduler = Scheduler::new(&*decoder, vocabulary).with_host_threads(2);
    let mut texts = vec![String::new(); if is_emulated(device) { 2 } else { 32 }];
    for seed in 0..texts.len() {
        sampling.seed = Some(seed as u64);
        scheduler.add(Request::new(&[9, 8], &sampling)).unwrap();
    }
    while scheduler.free_slots() < decoder.limits().slots {
        for (id, event) in scheduler.step(&mut *decoder).unwrap() {
            if let Event::Token(token) = event {
                texts[id.0 as usize] += &token.text;
            }
        }
    }
    assert!(texts.iter().all(|text| text == "[1]" || text == "[2]"), "{texts:?}");
}

/// A token that is sampled again after a rejection must not favour the neighbours of the suppressed ones.
#[test]
fn rejecting_suppressed_tokens_leaves_the_others_their_shares() {
    let suppressed: Vec<_> = (0..129).collect();
    let files = [("generation_config.json", json!({"suppress_tokens": suppressed}))];
    let mut model = open_with_files("qwen3_5_odd", &files, &crate::cpu());
    let mut sampling = greedy(1);
    sampling.temperature = 1e6;
    let mut counts = BTreeMap::<u32, usize>::new();
    for seed in 0..630 {
        sampling.seed = Some(seed);
        *counts
            .entry(model.generate(&Prompt::Ids(vec![9]), &sampling).unwrap().next().unwrap().unwrap().id)
            .or_default() += 1;
    }
    assert!(counts.keys().all(|id| !suppressed.contains(id)));
    assert!(counts.len() == 21 && counts.values().all(|count| (12..=52).contains(count)), "{counts:?}");
}
