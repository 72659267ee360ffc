//! Generation through the library API.

use brood_models::{Completion, FinishReason, Model, Prompt, Sampling};

use crate::TRAINED;

fn seeded(seed: Option<u64>) -> Sampling {
    let mut sampling = Sampling::default();
    (sampling.seed, sampling.max_tokens) = (seed, 80);
    sampling
}

fn complete(prompt: Prompt, sampling: &Sampling) -> Completion {
    Model::open(TRAINED).unwrap().generate(&prompt, sampling).unwrap().complete().unwrap()
}

fn the() -> Prompt {
    Prompt::Text("The".into())
}

#[test]
fn only_a_seed_repeats_a_text() {
    let [first, again, other, free, free_again] =
        [Some(1), Some(1), Some(2), None, None].map(|seed| complete(the(), &seeded(seed)));
    assert_eq!(first, again);
    assert_ne!(first.text, other.text);
    assert_ne!(free.text, free_again.text);
}

#[test]
fn streamed_pieces_join_into_the_text() {
    let mut model = Model::open(TRAINED).unwrap();
    let mut sampling = seeded(Some(3));
    sampling.temperature = 50.0;
    let streamed: String = model.generate(&the(), &sampling).unwrap().map(|token| token.unwrap().text).collect();
    let completion = model.generate(&the(), &sampling).unwrap().complete().unwrap();
    let bytes: Vec<u8> = completion.token_ids.iter().map(|&id| id as u8).collect();
    assert!(!bytes.is_ascii());
    assert_eq!(streamed, String::from_utf8_lossy(&bytes));
    assert_eq!((streamed, bytes.len(), FinishReason::Length), (completion.text, 80, completion.finish_reason));
}

#[test]
fn a_stop_string_cuts_the_same_text() {
    let mut sampling = seeded(Some(1));
    let whole = complete(the(), &sampling).text;
    sampling.stop = vec![whole[30..40].into()];
    let cut = complete(the(), &sampling);
    assert_eq!((&*cut.text, cut.token_ids.len(), cut.finish_reason), (&whole[..30], 40, FinishReason::Stop));
    assert_eq!(serde_json::to_value(&cut).unwrap()["finish_reason"], "stop");
}

#[test]
fn prompts_are_bytes_and_an_empty_one_is_a_newline() {
    let sampling = seeded(Some(1));
    assert_eq!(complete(Prompt::Text("é".into()), &sampling), complete(Prompt::Ids(vec![0xc3, 0xa9]), &sampling));
    assert_eq!(complete(Prompt::Text(String::new()), &sampling), complete(Prompt::Ids(vec![10]), &sampling));
    let refused = Model::open(TRAINED).unwrap().generate(&Prompt::Ids(vec![1, 256]), &sampling).err().unwrap();
    assert!(refused.to_string().contains("prompt id 256"));
}
