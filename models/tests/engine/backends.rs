//! Checks that run on every device.

use brood_kernels::Device;
use brood_models::Error;
use brood_models::engine::{Dtype, Feed, LoadOptions, Output, SamplingParams, Want, load};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::fixture::{self, distance};
use crate::is_emulated;

/// In `f32`, only the order of sums differs from the reference's.
const F32_TOLERANCE: f32 = 0.001;

#[derive(Deserialize)]
struct Expected {
    /// How far the reference's own logprobs move when it runs in bf16.
    bf16_error: f32,
    prompts: Vec<Continuation>,
}

#[derive(Deserialize)]
struct Continuation {
    prompt_ids: Vec<u32>,
    token_ids: Vec<u32>,
    logprobs: Vec<f32>,
}

fn expected(name: &str) -> Expected {
    fixture::read(&fixture::path(name).join("expected.json"))
}

fn check_greedy(device: &Device, dtype: Option<Dtype>) {
    for name in fixture::ALL {
        let (mut decoder, Expected { bf16_error, prompts }) = (fixture::open(name, device, dtype, 1), expected(name));
        let tolerance = if dtype == Some(Dtype::F32) { F32_TOLERANCE } else { bf16_error.max(0.01) };
        for want in &prompts[..if is_emulated(device) { 1 } else { prompts.len() }] {
            let (ids, logprobs) = fixture::greedy(&mut *decoder, &want.prompt_ids, want.token_ids.len());
            let error = distance(&logprobs, &want.logprobs);
            println!("{name}, prompt of {}: off by {error:.1e}, tolerance {tolerance:.1e}", want.prompt_ids.len());
            assert!(ids == want.token_ids && error <= tolerance, "{name}: {ids:?}");
        }
    }
}

pub fn fixtures_agree_as_stored(device: &Device) {
    check_greedy(device, None);
}

pub fn fixtures_agree_in_f32(device: &Device) {
    check_greedy(device, Some(Dtype::F32));
}

pub fn converted_fixtures_stay_close(device: &Device) {
    for (name, dtype) in
        [("openelm", Dtype::Bf16), ("openelm", Dtype::F16), ("llama", Dtype::F16), ("mistral", Dtype::Bf16)]
    {
        let Expected { bf16_error, prompts } = expected(name);
        let ids = [&prompts[0].prompt_ids[..], &prompts[0].token_ids].concat();
        let score =
            |dtype| fixture::logprobs(&mut *fixture::open(name, device, dtype, 1), &ids[..ids.len() - 1], &ids[1..]);
        let converted = score(Some(dtype));
        assert!(distance(&converted[prompts[0].prompt_ids.len() - 1..], &prompts[0].logprobs) <= bf16_error, "{name}");
        assert_ne!(converted, score(None), "{name} in {dtype}");
    }
}

/// Five sequences pass through three slots. They join and leave at different steps, and prompts arrive in pieces.
/// On a GPU the order of sums depends on the batch, so only the CPU must give the same bits.
pub fn a_batch_changes_no_token(device: &Device) {
    for name in ["llama_odd", "qwen3_5_odd", "gemma4_odd", "openelm"] {
        let mut decoder = fixture::open(name, device, device.is_gpu().then_some(Dtype::F32), 3);
        let lengths = [(1, 9), (45, 3), (7, 5), (140, 4), (2, 6)];
        let prompts = lengths.map(|(len, _)| (0..len).map(|index| (index * 37 + len) % 128).collect::<Vec<u32>>());
        let alone: Vec<_> = (0..5).map(|at| fixture::greedy(&mut *decoder, &prompts[at], lengths[at].1)).collect();
        let (mut unread, mut together) = (prompts, vec![(Vec::new(), Vec::new()); 5]);
        let (mut waiting, mut seats) = (0..5, [None; 3]);
        while !waiting.is_empty() || seats != [None; 3] {
            if let Some(slot) = seats.iter().rposition(Option::is_none) {
                decoder.clear(slot);
                seats[slot] = waiting.next();
            }
            let seated: Vec<(usize, usize)> = (0..3).filter_map(|slot| Some((slot, seats[slot]?))).collect();
            let piece = |&(slot, at): &(usize, usize)| match unread[at].split_at_checked(100) {
                Some((ids, _)) => Feed { slot, ids, want: Want::Nothing },
                None => Feed { slot, ids: &unread[at], want: Want::Token(SamplingParams::GREEDY) },
            };
            let outputs = decoder.step(&seated.iter().map(piece).collect::<Vec<_>>()).unwrap();
            for ((slot, at), output) in seated.into_iter().zip(outputs) {
                let Output::Token { id, logprob } = output else {
                    unread[at].drain(..100);
                    continue;
                };
                unread[at] = vec![id];
                together[at].extend([(id, logprob)]);
                seats[slot] = Some(at).filter(|_| together[at].0.len() < lengths[at].1);
            }
        }
        let tolerance = if device.is_gpu() { F32_TOLERANCE } else { 0.0 };
        for ((ids, logprobs), (own_ids, own_logprobs)) in together.iter().zip(&alone) {
            assert!(ids == own_ids && distance(logprobs, own_logprobs) <= tolerance, "{name}");
        }
    }
}

#[derive(Deserialize)]
struct Streams {
    context: usize,
    ids: Vec<u32>,
    cases: Vec<Stream>,
}

#[derive(Deserialize)]
struct Stream {
    fixture: String,
    sinks: usize,
    changes: Value,
    logprobs: Vec<f32>,
}

pub fn sinks_agree_with_recomputed_positions_in_flat_memory(device: &Device) {
    let Streams { context, ids, cases } = fixture::read(&fixture::path("streams.json"));
    assert!(ids.len() > 20 * context);
    for Stream { fixture: name, sinks, changes, mut logprobs } in cases {
        if is_emulated(device) {
            logprobs.truncate(3 * context);
        }
        let options =
            LoadOptions { dtype: Some(Dtype::F32), context: Some(context), sinks: Some(sinks), ..Default::default() };
        let mut decoder = load(fixture::changed(&name, &changes).path(), device, &options).unwrap();
        let (mut found, mut sizes) = (Vec::new(), Vec::new());
        for len in [1, 1, 37, 1, 150, 5].into_iter().cycle() {
            let (start, end) = (found.len(), logprobs.len().min(found.len() + len));
            if start == end {
                break;
            }
            found.extend(fixture::logprobs(&mut *decoder, &ids[start..end], &ids[start + 1..=end]));
            sizes.push(decoder.pool_usage().used);
        }
        let error = distance(&found, &logprobs);
        let full = decoder.sequence_bytes(usize::MAX);
        println!("{name} with {sinks} sinks: off by {error:.1e} in {full} bytes");
        assert!(error <= F32_TOLERANCE, "{name} with {sinks} sinks");
        assert!(sizes[0] > 0 && sizes[4..].iter().all(|&size| size == full), "{name}: {sizes:?}");
        decoder.clear(0);
        assert_eq!(decoder.pool_usage().used, 0);
    }
}

pub fn a_model_too_large_is_refused(device: &Device) {
    let vast = fixture::changed(
        "llama",
        &json!({"hidden_size": 1 << 16, "intermediate_size": 1 << 20, "num_hidden_layers": 99}),
    );
    let refusal = load(vast.path(), device, &LoadOptions { random_weights: Some(0), ..LoadOptions::default() }).err();
    assert!(
        matches!(&refusal, Some(Error::Input(why)) if why.contains("too large") && why.contains("GB")),
        "{refusal:?}"
    );
}
