//! Batches and steps through the library API. One body runs on an EGG model and on a pretrained one.

use brood_models::{Feed, Model, Options, Prompt, Sampling};

use crate::{TRAINED, tiny};

fn models(slots: usize) -> [Model; 2] {
    let (folder, mut options) = (tempfile::tempdir().unwrap(), Options::default());
    tiny::write(folder.path(), &tiny::byte_level());
    (options.slots, options.device) = (slots, "cpu".into());
    [TRAINED.as_ref(), folder.path()].map(|name| Model::open_with(name, &options).unwrap())
}

fn greedy() -> Sampling {
    let mut sampling = Sampling::default();
    (sampling.temperature, sampling.max_tokens) = (0.0, 12);
    sampling
}

#[test]
fn a_model_on_the_cpu_says_so() {
    assert_eq!(models(1).each_ref().map(brood_models::internal::is_on_gpu), [false; 2]);
}

#[test]
fn a_batch_gives_each_prompt_what_it_gets_alone_in_order() {
    let prompts: Vec<_> = (0..9).map(|n| Prompt::Text("The little bird sang at dawn"[n..1 + 3 * n].into())).collect();
    let mut sampling = Sampling::default();
    (sampling.seed, sampling.max_tokens, sampling.stop_ids) = (Some(3), 20, (97..=110).collect());
    for mut model in models(3) {
        let batch: Vec<_> = model.generate_batch(&prompts, &sampling).unwrap().map(Result::unwrap).collect();
        assert_eq!(batch.len(), prompts.len());
        assert!(batch.iter().any(|completion| completion.token_ids.len() != batch[0].token_ids.len()));
        for (prompt, together) in prompts.iter().zip(batch) {
            let alone = model.generate(prompt, &sampling).unwrap().complete().unwrap();
            assert_eq!((alone.prompt_ids, alone.token_ids), (together.prompt_ids, together.token_ids));
        }
        let refusal = model.generate_batch(&[Prompt::Ids(vec![1]), Prompt::Ids(vec![999])], &sampling).err().unwrap();
        assert!(refusal.to_string().starts_with("prompt 2: prompt id 999"), "{refusal}");
    }
}

#[test]
fn stepping_by_hand_finds_the_greedy_tokens_whatever_the_other_slots_do() {
    for mut model in models(2) {
        let prompt = Prompt::Ids(vec![84, 104, 101]);
        let expected = model.generate(&prompt, &greedy()).unwrap().complete().unwrap();
        assert_eq!(model.step(&[Feed::without_logits(0, &[84, 104])]).unwrap(), [[0.0f32; 0]]);
        let mut last = 101;
        for (&id, logprob) in expected.token_ids.iter().zip(&expected.logprobs) {
            assert_eq!(model.generate(&prompt, &greedy()).unwrap().next().unwrap().unwrap().id, expected.token_ids[0]);
            let logits = model.step(&[Feed::with_logits(0, &[last])]).unwrap().remove(0);
            assert_eq!(logits.len(), model.vocabulary_size());
            assert!(logits.iter().all(|&logit| logit <= logits[id as usize]));
            let total: f64 = logits.iter().map(|&logit| f64::from(logit - logits[id as usize]).exp()).sum();
            assert!((total.ln() + logprob).abs() < 1e-4);
            last = id;
        }
    }
}

#[test]
fn generation_never_takes_a_slot_that_was_fed() {
    for mut model in models(1) {
        let prompts = [Prompt::Ids(vec![1])];
        model.step(&[Feed::without_logits(0, &[1])]).unwrap();
        assert!(model.generate(&prompts[0], &greedy()).is_err() && model.generate_batch(&prompts, &greedy()).is_err());
        model.clear(0).unwrap();
        assert_eq!(model.generate_batch(&prompts, &greedy()).unwrap().count(), 1);
    }
}

#[test]
fn wrong_feeds_are_refused() {
    for mut model in models(2) {
        let feed = Feed::with_logits;
        for feeds in [[feed(0, &[1]), feed(0, &[1])], [feed(0, &[1]), feed(2, &[1])], [feed(0, &[1]), feed(1, &[])]] {
            assert!(model.step(&feeds).is_err(), "{feeds:?}");
        }
        assert!(model.step(&[feed(0, &[999])]).is_err() && model.clear(2).is_err() && model.decode(&[999]).is_err());
        assert_eq!(model.step(&[]).unwrap().len(), 0);
    }
}
