//! The scheduler on real KV pools: shared prefixes, admission by memory, and preemption.

use std::collections::BTreeMap;

use brood_es::noise::split_mix;
use brood_kernels::Device;
use brood_models::engine::Decoder;
use brood_models::internal::{Event, Request, Scheduler, into_parts};
use brood_models::{Model, Options, Sampling};

use crate::{fixture, is_emulated};

struct Server {
    decoder: Box<dyn Decoder>,
    scheduler: Scheduler,
    /// The most bytes of the pool that were in use after a step.
    peak: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Reply {
    cached: usize,
    ids: Vec<u32>,
}

impl Server {
    fn new(device: &Device, name: &str, kv_cache_bytes: Option<usize>) -> Self {
        let mut options = Options::default();
        options.device = if device.is_gpu() { "cuda" } else { "cpu" }.into();
        (options.dtype, options.kv_cache_bytes) = (Some("f32".into()), kv_cache_bytes);
        options.cache_dir = Some(crate::kernel_cache());
        let (decoder, vocabulary) = into_parts(Model::open_with(fixture::path(name), &options).unwrap());
        Self { scheduler: Scheduler::new(&*decoder, vocabulary), decoder, peak: 0 }
    }

    fn ask(&mut self, prompts: &[&[u32]], max_tokens: usize) -> Vec<Reply> {
        let mut sampling = Sampling::default();
        (sampling.max_tokens, sampling.temperature, sampling.ignore_eos) = (max_tokens, 0.0, true);
        let add = |prompt: &&[u32]| (self.scheduler.add(Request::new(prompt, &sampling)).unwrap(), Reply::default());
        let mut replies: BTreeMap<_, _> = prompts.iter().map(add).collect();
        while self.scheduler.free_slots() < self.decoder.limits().slots {
            for (id, event) in self.scheduler.step(&mut *self.decoder).unwrap() {
                let reply = replies.get_mut(&id).unwrap();
                match event {
                    Event::CachedTokens(tokens) => reply.cached = tokens,
                    Event::Token(token) => reply.ids.push(token.id),
                    _ => {}
                }
            }
            self.peak = self.peak.max(self.decoder.pool_usage().used);
        }
        replies.into_values().collect()
    }
}

fn ids(seed: u64, len: usize) -> Vec<u32> {
    (0..len as u64).map(|at| if at == 0 { seed as u32 } else { (split_mix(seed, at) % 100) as u32 }).collect()
}

fn alone(name: &str, prompt: &[u32], tokens: usize) -> Vec<u32> {
    let dtype = Some(brood_models::engine::Dtype::F32);
    fixture::greedy(&mut *fixture::open(name, &crate::cpu(), dtype, 1), prompt, tokens).0
}

/// Mistral's window and Qwen's states cannot be cut back, so those share a start only once two prompts have had it.
pub fn a_common_start_is_read_once(device: &Device) {
    let names = if is_emulated(device) { &["qwen3_5"][..] } else { &["llama", "mistral", "qwen3_5", "gemma4"] };
    for &name in names {
        let mut server = Server::new(device, name, None);
        let mut cached = |prompts: &[&[u32]]| -> Vec<usize> {
            let replies = server.ask(prompts, 3);
            prompts
                .iter()
                .zip(&replies)
                .for_each(|(prompt, reply)| assert_eq!(reply.ids, alone(name, prompt, 3), "{name}"));
            replies.iter().map(|reply| reply.cached).collect()
        };
        let choice = ids(1, 70);
        assert_eq!(cached(&[&choice, &choice, &choice]), [0, 69, 69], "{name}");
        let next_turn = [choice.clone(), alone(name, &choice, 3), ids(2, 4)].concat();
        assert_eq!(cached(&[&next_turn, &choice]), [72, 69], "{name}");

        let with_system = |system, user| [ids(system, 67), ids(user, 5)].concat();
        assert_eq!(cached(&[&with_system(3, 4), &with_system(3, 5), &ids(6, 2)]), [0, 67, 0], "{name}");
        let one_by_one = [8, 9, 10].map(|user| cached(&[&with_system(7, user)])[0]);
        assert_eq!(one_by_one, [0, if name == "llama" { 67 } else { 0 }, 67], "{name}");
        server.scheduler.cancel_all(&mut *server.decoder);
        assert_eq!(server.decoder.pool_usage().used, 0);
    }
}

#[test]
fn sequences_wait_or_are_preempted_when_the_pool_is_short() {
    for name in ["llama", "qwen3_5", "gemma4"] {
        let bytes = Server::new(&crate::cpu(), name, None).decoder.sequence_bytes(40) * 7 / 2;
        let mut server = Server::new(&crate::cpu(), name, Some(bytes));
        let prompts: Vec<_> = (0..12).map(|seed| ids(seed % 9, 20 + 2 * seed as usize)).collect();
        let replies = server.ask(&prompts.iter().map(|prompt| &prompt[..]).collect::<Vec<_>>(), 70);
        for (prompt, reply) in prompts.iter().zip(replies) {
            assert_eq!(reply.ids, alone(name, prompt, 70), "{name}");
        }
        assert!(server.peak <= bytes && 2 * server.peak > bytes, "{name}: {} of {bytes}", server.peak);
    }
}

#[test]
fn a_sequence_ends_where_the_pool_does_and_a_longer_prompt_is_refused() {
    let bytes = Server::new(&crate::cpu(), "llama", None).decoder.sequence_bytes(128);
    let mut server = Server::new(&crate::cpu(), "llama", Some(bytes));
    assert_eq!(server.ask(&[&ids(1, 120)], 50)[0].ids.len(), 8);
    let refusal = server.scheduler.add(Request::new(&ids(1, 129), &Sampling::default())).unwrap_err().to_string();
    assert!(refusal.contains("the KV pool holds 128") && refusal.contains("the option `kv_cache_bytes`"), "{refusal}");
}

#[test]
fn nothing_that_older_weights_made_is_shared() {
    use brood_models::tune::{Tuner, TunerSettings, Update};
    let settings = TunerSettings { live_slots: 2, ..TunerSettings::default() };
    let mut options = Options::default();
    options.device = "cpu".into();
    let mut tuner = Tuner::open(&fixture::path("llama"), &options, settings, &mut |_| ()).unwrap();
    let mut scheduler = tuner.live_scheduler();
    let mut sampling = Sampling::default();
    (sampling.max_tokens, sampling.ignore_eos) = (3, true);
    // Each request takes three steps, and the weights change after one of them.
    let mut cached = |update_after: usize| {
        scheduler.add(Request::new(&ids(1, 30), &sampling)).unwrap();
        let mut events = Vec::new();
        for step in 0..3 {
            events.extend(scheduler.step(tuner.engine()).unwrap());
            if step == update_after {
                let seed = brood_es::StepSeed(1);
                tuner.apply(&Update { seed, voters: vec![(0, 1)], learning_rate: 0.1, decay: 0.0 }).unwrap();
            }
        }
        events.iter().any(|(_, event)| matches!(event, Event::CachedTokens(_)))
    };
    assert_eq!([9, 2, 0, 9, 9].map(&mut cached), [false, true, false, false, true]);
}
