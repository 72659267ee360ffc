use std::collections::BTreeMap;

use brood_es::noise::split_mix;

use super::*;
use crate::engine::Want;

/// Its next token is a letter that depends on all that the slot has read, and on the draw.
struct Hasher {
    limits: Limits,
    slots: Vec<Vec<u32>>,
    broken: bool,
}

fn hasher(slots: usize, context: usize, sinks: Option<usize>) -> (Hasher, Scheduler) {
    let limits = Limits { vocabulary: 256, slots, context, sinks, pool_tokens: usize::MAX, shares_prefixes: false };
    let decoder = Hasher { limits, slots: vec![Vec::new(); slots], broken: false };
    let scheduler = Scheduler::new(&decoder, Vocabulary::bytes().into());
    (decoder, scheduler)
}

impl Decoder for Hasher {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn position(&self, slot: usize) -> usize {
        self.slots[slot].len()
    }

    fn clear(&mut self, slot: usize) {
        self.slots[slot].clear();
    }

    fn step(&mut self, feeds: &[Feed<'_>]) -> Result<Vec<Output>> {
        if self.broken {
            return Err(Error::Device("lost".into()));
        }
        assert!(feeds.iter().map(|feed| feed.ids.len() - 1).sum::<usize>() < PREFILL_BUDGET);
        let answer = |feed: &Feed<'_>| {
            let read = &mut self.slots[feed.slot];
            read.extend(feed.ids);
            assert!(self.limits.sinks.is_some() || read.len() <= self.limits.context);
            let Want::Token(draw) = feed.want else { return Output::Nothing };
            let hash = read.iter().fold(draw.random, |hash, &id| split_mix(hash, id.into()));
            Output::Token { id: u32::from(b'a') + (hash % 26) as u32, logprob: -1.0 }
        };
        Ok(feeds.iter().map(answer).collect())
    }
}

fn sampling(max_tokens: usize) -> Sampling {
    Sampling { max_tokens, seed: Some(7), ..Sampling::default() }
}

fn alone(prompt: &[u32], sampling: &Sampling, context: usize, sinks: Option<usize>) -> Vec<Event> {
    let (mut decoder, mut scheduler) = hasher(1, context, sinks);
    scheduler.add(Request::new(prompt, sampling)).unwrap();
    let mut events = Vec::new();
    while scheduler.free_slots() == 0 {
        events.extend(scheduler.step(&mut decoder).unwrap().into_iter().map(|(_, event)| event));
    }
    events
}

/// The text, the number of tokens, and the reason.
fn summary(events: &[Event]) -> (String, usize, FinishReason) {
    let Some((Event::End(reason), tokens)) = events.split_last() else { panic!("no end in {events:?}") };
    let text = tokens.iter().map(|event| if let Event::Token(token) = event { &*token.text } else { "?" });
    (text.collect(), tokens.len(), *reason)
}

#[test]
fn sequences_that_join_and_leave_at_random_get_what_they_get_alone() {
    let (mut decoder, mut scheduler) = hasher(4, 6000, None);
    let (mut expected, mut ended) = (BTreeMap::new(), 0);
    for step in 0..400 {
        let random = |salt: u64, below: u64| (split_mix(step, salt) % below) as usize;
        while scheduler.free_slots() > random(1, 3) {
            let salt = 10 * scheduler.free_slots() as u64;
            let prompt = vec![random(salt, 256) as u32; [1, 2, 30, 2049, 5000][random(salt + 1, 5)]];
            let sampling = Sampling { stop: vec!["e".into(), "ab".into()], ..sampling(random(salt + 2, 12)) };
            let events = alone(&prompt, &sampling, 6000, None);
            expected.insert(scheduler.add(Request::new(&prompt, &sampling)).unwrap(), events.into_iter());
        }
        if let Some(&sequence_id) = expected.keys().nth(random(2, 30)) {
            scheduler.cancel(sequence_id, &mut decoder);
            expected.remove(&sequence_id);
        }
        for (sequence_id, event) in scheduler.step(&mut decoder).unwrap() {
            assert_eq!(expected.get_mut(&sequence_id).unwrap().next().as_ref(), Some(&event), "step {step}");
            if let Event::End(_) = event {
                expected.remove(&sequence_id);
                ended += 1;
            }
        }
        assert_eq!(scheduler.free_slots() + expected.len(), 4);
    }
    assert!(ended > 100, "{ended}");
}

#[test]
fn a_long_prompt_does_not_hold_up_the_others() {
    let (mut decoder, mut scheduler) = hasher(2, 9000, None);
    let short = scheduler.add(Request::new(&[1, 2], &sampling(9))).unwrap();
    scheduler.add(Request::new(&[1; 4 * PREFILL_BUDGET], &sampling(9))).unwrap();
    for _ in 0..4 {
        assert!(
            matches!(scheduler.step(&mut decoder).unwrap()[..], [(sequence_id, Event::Token(_))] if sequence_id == short)
        );
    }
    assert_eq!(scheduler.step(&mut decoder).unwrap().len(), 2);
}

#[test]
fn a_short_prompt_does_not_wait_for_an_earlier_long_one_which_does_not_starve() {
    let (mut decoder, mut scheduler) = hasher(3, 9000, None);
    let long = scheduler.add(Request::new(&[1; 2 * PREFILL_BUDGET], &sampling(1))).unwrap();
    for step in 0..4 {
        let short = scheduler.add(Request::new(&[2; PREFILL_BUDGET / 2], &sampling(1))).unwrap();
        let events = scheduler.step(&mut decoder).unwrap();
        let ended: Vec<_> =
            events.iter().filter(|(_, event)| matches!(event, Event::End(_))).map(|(id, _)| *id).collect();
        assert_eq!(ended, if step == 3 { vec![long, short] } else { vec![short] });
    }
}

#[test]
fn it_ends_at_the_length_a_stop_id_or_a_stop_string() {
    use FinishReason::{Length, Stop};
    let end = |sampling: Sampling| summary(&alone(&[1], &sampling, 99, None));
    let (text, ..) = end(sampling(8));
    let (stop, id) = (vec![text[4..6].to_owned()], text.as_bytes()[3]);
    assert_eq!(end(sampling(0)), (String::new(), 0, Length));
    assert_eq!(end(Sampling { stop: stop.clone(), ..sampling(8) }), (text[..4].into(), 6, Stop));
    assert_eq!(end(Sampling { stop, ..sampling(5) }), (text[..5].into(), 5, Length));
    let first = text.find(char::from(id)).unwrap();
    assert_eq!(end(Sampling { stop_ids: vec![id.into()], ..sampling(8) }), (text[..first].into(), first + 1, Stop));
}

#[test]
fn only_sinks_go_past_the_context() {
    let made = |prompt: usize, sinks| summary(&alone(&vec![1; prompt], &sampling(50), 8, sinks)).1;
    assert_eq!([made(3, None), made(8, None), made(3, Some(2)), made(20, Some(2))], [5, 0, 50, 50]);
    let refusal = hasher(1, 8, None).1.add(Request::new(&[1; 9], &sampling(1))).unwrap_err().to_string();
    assert!(refusal.contains("9 tokens, but the context holds 8"), "{refusal}");
}

#[test]
fn refusals_take_no_slot_and_a_failure_frees_them_all() {
    let (mut decoder, mut scheduler) = hasher(1, 8, None);
    assert!(
        scheduler.add(Request::new(&[256], &sampling(5))).is_err()
            && scheduler.add(Request::new(&[], &sampling(5))).is_err()
    );
    scheduler.add(Request::new(&[1], &sampling(5))).unwrap();
    assert!(scheduler.add(Request::new(&[1], &sampling(5))).is_err());
    scheduler.step(&mut decoder).unwrap();
    decoder.broken = true;
    assert_eq!(scheduler.step(&mut decoder), Err(Error::Device("lost".into())));
    assert_eq!((scheduler.free_slots(), decoder.position(0)), (1, 0));
}
