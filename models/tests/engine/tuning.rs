//! Members, updates and exports, on every device.

use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use brood_es::StepSeed;
use brood_es::noise::split_mix;
use brood_kernels::Device;
use brood_models::engine::{Dtype, Feed, Output, Want};
use brood_models::tune::{Answer, Base, Directions, Member, Rollout, TunedMatrix, Tuner, TunerSettings, Update};
use brood_models::{Options, Sampling};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;

use crate::fixture::{self, distance};
use crate::is_emulated;

type Tensors = BTreeMap<String, (safetensors::Dtype, Vec<usize>, Vec<u8>)>;

fn options(device: &Device, dtype: Option<Dtype>) -> Options {
    let mut options = Options::default();
    options.device = if device.is_gpu() { "cuda" } else { "cpu" }.into();
    options.dtype = dtype.map(|dtype| dtype.to_string());
    options.cache_dir = Some(crate::kernel_cache());
    options
}

fn open(device: &Device, folder: &Path, dtype: Option<Dtype>) -> Tuner {
    Tuner::open(folder, &options(device, dtype), TunerSettings::default(), &mut |_| ()).unwrap()
}

/// With directions of every value that there may be.
fn open_directed(device: &Device, folder: &Path, dtype: Option<Dtype>) -> Tuner {
    let mut tuner = open(device, folder, dtype);
    let value = |input: usize, column: usize| ((split_mix(input as u64, column as u64) % 193) as i16 - 96) as i8;
    let inputs = tuner.engine().tuned_inputs().iter();
    let directions = inputs.map(|input| (0..input.width).map(|column| value(input.index, column)).collect()).collect();
    tuner.set_directions(Directions(directions)).unwrap();
    tuner
}

/// A pair's `a` and `b`.
fn perturbation(tuned: &TunedMatrix, directions: &Directions, seed: StepSeed, pair: u32) -> [Vec<i8>; 2] {
    let [a, noise] = tuned.noise(seed, pair);
    [a, noise.iter().zip(&directions.0[tuned.input.index]).map(|(noise, direction)| noise + direction).collect()]
}

fn tensors(folder: &Path) -> Tensors {
    let files = folder.read_dir().unwrap().map(|file| file.unwrap().path());
    let mut all = Tensors::new();
    for file in files.filter(|file| file.extension().unwrap() == "safetensors") {
        for (name, view) in SafeTensors::deserialize(&fs::read(file).unwrap()).unwrap().tensors() {
            all.insert(name, (view.dtype(), view.shape().to_vec(), view.data().to_vec()));
        }
    }
    all
}

fn ids(seed: u64, len: usize) -> Vec<u32> {
    (0..len as u64).map(|at| (split_mix(seed, at) % 100) as u32).collect()
}

fn member(pair: u32, noise: f32) -> Member {
    Member { seed: StepSeed(11), pair, noise }
}

/// The log-probabilities of a text under each member, all in one batch. It is read as a prompt, and then a token.
fn logprobs(tuner: &mut Tuner, members: &[Option<Member>], text: &[u32]) -> Vec<Vec<f32>> {
    let mut all = vec![Vec::new(); members.len()];
    for (slot, member) in members.iter().enumerate() {
        tuner.engine().clear(slot);
        member.inspect(|&member| tuner.engine().set_member(slot, member));
    }
    for part in [0..text.len() - 2, text.len() - 2..text.len() - 1] {
        let want = Want::Logprobs(&text[part.start + 1..=part.end]);
        let feeds: Vec<_> = (0..members.len()).map(|slot| Feed { slot, ids: &text[part.clone()], want }).collect();
        for (own, output) in all.iter_mut().zip(tuner.engine().step(&feeds).unwrap()) {
            let Output::Logprobs(more) = output else { panic!("logprobs were wanted") };
            own.extend(more);
        }
    }
    (0..members.len()).for_each(|slot| tuner.engine().clear(slot));
    all
}

/// A copy of a fixture in which each tuned matrix is `W + σ·a·bᵀ`, in `f32`.
fn written_out(name: &str, tuner: &mut Tuner, member: Member) -> tempfile::TempDir {
    let mut all = tensors(&fixture::path(name));
    let directions = tuner.base().directions.clone();
    for tuned in tuner.engine().tuned_matrices() {
        let (dtype, _, bytes) = all.get_mut(&tuned.matrix.name).unwrap();
        if *dtype != safetensors::Dtype::F32 {
            let stored = tuned.matrix.values.dtype();
            *bytes = (0..bytes.len() / 2).flat_map(|index| stored.read(bytes, index).to_le_bytes()).collect();
            *dtype = safetensors::Dtype::F32;
        }
        let [a, b] = perturbation(tuned, &directions, member.seed, member.pair);
        let products = a.iter().flat_map(|&a| b.iter().map(move |&b| f32::from(a) * f32::from(b)));
        for (index, product) in (tuned.matrix.first..).zip(products) {
            let weight = Dtype::F32.read(bytes, index) + member.noise * tuned.scale * product / 341.0;
            Dtype::F32.write(bytes, index, weight);
        }
    }
    let folder = tempfile::tempdir().unwrap();
    fs::copy(fixture::path(name).join("config.json"), folder.path().join("config.json")).unwrap();
    let views =
        all.iter().map(|(name, (dtype, shape, bytes))| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    folder
}

/// The reference always runs on the CPU, as an ordinary checkpoint.
fn check_members(device: &Device, name: &str, dtype: Dtype, tolerance: f32) {
    let (text, members) =
        (ids(1, 14), [Some(member(3, 0.03)), None, Some(member(3, -0.03)), Some(member(70_000, 0.03))]);
    let mut tuner = open_directed(device, &fixture::path(name), Some(dtype));
    let found = logprobs(&mut tuner, &members, &text);
    for (member, own) in members.into_iter().zip(&found) {
        let folder = written_out(name, &mut tuner, member.unwrap_or(self::member(0, 0.0)));
        let mut reference = fixture::open(folder.path().to_str().unwrap(), &crate::cpu(), Some(Dtype::F32), 1);
        let error = distance(own, &fixture::logprobs(&mut *reference, &text[..13], &text[1..]));
        let effect = distance(own, &found[1]);
        println!("{name} in {dtype}: off by {error:.1e}, where the noise makes {effect:.1e}");
        assert!(
            error <= tolerance.max(0.001) && (member.is_none() || effect > 2.0 * error.max(0.005)),
            "{name} in {dtype}"
        );
    }
}

pub fn a_member_is_its_checkpoint_written_out(device: &Device) {
    let names = if is_emulated(device) { &["llama_odd"][..] } else { &fixture::ALL };
    for name in names {
        check_members(device, name, Dtype::F32, 0.001);
    }
    let names = if is_emulated(device) { &["llama_odd"][..] } else { &["llama", "llama_odd", "openelm", "qwen3_odd"] };
    for (dtype, tolerance) in [(Dtype::F16, 0.03), (Dtype::Bf16, 0.2), (Dtype::Int8, 0.4)] {
        names.iter().for_each(|name| check_members(device, name, dtype, tolerance));
    }
}

fn updates() -> [Update; 3] {
    let update = |seed, pairs: u32, learning_rate, decay| {
        let voters = (0..pairs).map(|pair| (3 * pair, (split_mix(seed, pair.into()) % 9) as i8 - 4));
        Update {
            seed: StepSeed(seed),
            voters: voters.filter(|&(_, fitness)| fitness != 0).collect(),
            learning_rate,
            decay,
        }
    };
    // The second saturates some deltas, and has more voters than either device sums at a time.
    [update(1, 5, 0.02, 0.04), update(2, 590, 1.0, 0.001), update(3, 0, 0.0, 0.97)]
}

/// The update as the manual states it, one weight at a time.
pub fn updates_equal_the_scalar_ones(device: &Device) {
    for (name, dtype) in [("llama_odd", None), ("openelm", None), ("llama_odd", Some(Dtype::Int8))] {
        let mut tuner = open_directed(device, &fixture::path(name), dtype);
        let matrices: Vec<_> = tuner.engine().tuned_matrices().cloned().collect();
        let mut all: Vec<_> = matrices.iter().map(|own| vec![0i16; own.matrix.rows * own.matrix.columns]).collect();
        for update in updates() {
            let mut expected = brood_es::Applied::default();
            let energy: f64 = update.voters.iter().map(|&(_, fitness)| f64::from(fitness * fitness)).sum();
            for (tuned, deltas) in matrices.iter().zip(&mut all) {
                let mut votes = vec![0i32; deltas.len()];
                for &(pair, fitness) in &update.voters {
                    let [a, b] = perturbation(tuned, &tuner.base().directions, update.seed, pair);
                    for (row, &a) in votes.chunks_mut(b.len()).zip(&a) {
                        row.iter_mut().zip(&b).for_each(|(vote, &b)| *vote += i32::from(fitness * a) * i32::from(b));
                    }
                }
                let units = update.learning_rate * f64::from(tuned.scale) / f64::from(tuned.unit());
                let per_vote = (units / (341.0 * energy.max(1.0).sqrt()) * 2f64.powi(32)) as i64;
                let keep = ((1.0 - update.decay) * 2f64.powi(32)) as i64;
                for (index, (delta, votes)) in deltas.iter_mut().zip(votes).enumerate() {
                    let wide = i64::from(*delta) * keep + i64::from(votes) * per_vote;
                    let moved = ((wide + (1 << 31)) >> 32).clamp(-32767, 32767) as i16;
                    let (row, column) = (index / tuned.matrix.columns, index % tuned.matrix.columns);
                    let term =
                        i64::from(moved) * i64::from(brood_models::tune::TunedMatrix::column_digest_factor(column));
                    let digest = (term as u64).wrapping_mul(tuned.row_digest_factor(row));
                    expected +=
                        brood_es::Applied { up: (moved > *delta).into(), down: (moved < *delta).into(), digest };
                    *delta = moved;
                }
            }
            assert_eq!(tuner.apply(&update).unwrap(), expected, "{name}");
            for (tuned, deltas) in matrices.iter().zip(&all) {
                assert!(tuner.engine().deltas(tuned.id).unwrap() == *deltas, "{}", tuned.matrix.name);
            }
            assert!(update.learning_rate < 1.0 || all.concat().contains(&32767));
        }

        // The running weights are those of the export. In int8 they keep the base's scales, so they are only close.
        let (folder, text) = (tempfile::tempdir().unwrap(), ids(2, 9));
        let hash = tuner.export(folder.path()).unwrap();
        let mut exported = open(device, folder.path(), None);
        assert!(hash == tuner.weights_hash().unwrap() && hash == exported.base().hash && hash != tuner.base().hash);
        let [running, stored] = [&mut tuner, &mut exported].map(|tuner| logprobs(tuner, &[None], &text).remove(0));
        assert!(distance(&running, &stored) <= if dtype.is_some() { 0.4 } else { 0.0 }, "{name} in {dtype:?}");
        tuner.reset().unwrap();
        let mut base = open(device, &fixture::path(name), dtype);
        assert_eq!(logprobs(&mut tuner, &[None], &text), logprobs(&mut base, &[None], &text));
    }
}

fn answers(tuner: &mut Tuner, rollouts: &[Rollout], prefix_tokens: usize) -> Vec<Answer> {
    let mut sampling = Sampling::default();
    (sampling.max_tokens, sampling.temperature, sampling.stop_ids) = (6, 0.8, (0..12).collect());
    let mut all = Vec::new();
    let flow = tuner.generate(rollouts, &sampling, prefix_tokens, &mut |finished, _, _| {
        all.extend(finished);
        ControlFlow::Continue(())
    });
    assert!(flow.unwrap().is_continue());
    all.sort_by_key(|answer| answer.index);
    all
}

/// Sequences run alone and whole, and then together, in another order, cut at other places, beside a crowd.
pub fn no_bit_depends_on_the_batch(device: &Device) {
    let is_slow = is_emulated(device);
    let names = if is_slow { &["qwen3_5"][..] } else { &fixture::ALL };
    let dtypes = if is_slow { &[Dtype::Bf16][..] } else { &[Dtype::Bf16, Dtype::F16, Dtype::F32, Dtype::Int8] };
    for (name, &dtype) in names.iter().flat_map(|name| dtypes.iter().map(move |dtype| (name, dtype))) {
        let mut tuner = open_directed(device, &fixture::path(name), Some(dtype));
        let texts = [70, 3, 37].map(|len| ids(len as u64, len));
        let members = [Some(member(1, 0.05)), None, Some(member(1, -0.05))];
        let alone: Vec<_> = (0..3).map(|at| logprobs(&mut tuner, &members[at..=at], &texts[at]).remove(0)).collect();
        let crowd = if is_slow {
            0
        } else if device.is_gpu() {
            3000
        } else {
            20
        };
        let engine = tuner.engine();
        (0..3).for_each(|at| members[at].into_iter().for_each(|member| engine.set_member(2 - at, member)));
        (3..3 + crowd).for_each(|slot| engine.set_member(slot, member(slot as u32, 0.05)));
        let mut together = vec![Vec::<f32>::new(); 3];
        for (round, len) in [1, 33, 1, 2, 99].into_iter().enumerate() {
            let unread = (0..3).rev().filter(|&at| together[at].len() + 1 < texts[at].len());
            let parts: Vec<_> = unread
                .map(|at| (at, together[at].len()..(together[at].len() + len).min(texts[at].len() - 1)))
                .collect();
            let others = (3..3 + crowd / (1 + round)).map(|slot| Feed {
                slot,
                ids: &texts[0][..1 + slot % 2],
                want: Want::Nothing,
            });
            let own = parts.iter().map(|(at, part)| {
                let want = Want::Logprobs(&texts[*at][part.start + 1..=part.end]);
                Feed { slot: 2 - at, ids: &texts[*at][part.clone()], want }
            });
            let outputs = engine.step(&others.chain(own).collect::<Vec<_>>()).unwrap();
            for ((at, _), output) in parts.iter().zip(&outputs[outputs.len() - parts.len()..]) {
                let Output::Logprobs(more) = output else { panic!("logprobs were wanted") };
                together[*at].extend(more);
            }
        }
        assert_eq!(together, alone, "{name} in {dtype}");
    }
}

/// The prefix is read without noise, so a member's answer is that of a slot which gets its noise only after it.
pub fn rollouts_share_their_prefix_and_run_in_waves(device: &Device) {
    let names = if is_emulated(device) { &["qwen3_5"][..] } else { &["llama", "mistral", "qwen3_5", "gemma4"] };
    for name in names {
        let (start, folder) = (ids(5, 21), fixture::path(name));
        let rollout = |index: u32| Rollout {
            prompt: [&start[..], &ids((index / 2).into(), 1 + index as usize / 2)].concat().into(),
            member: Some(member(index / 2, [0.3, -0.3][index as usize % 2])),
            seed: (index / 2).into(),
        };
        let rollouts: Vec<_> = (0..6).map(rollout).collect();
        let mut tuner = open(device, &folder, None);
        let all = answers(&mut tuner, &rollouts, 21);
        assert!(all.len() == 6 && all.chunks(2).any(|pair| pair[0].token_ids != pair[1].token_ids), "{all:?}");
        assert_eq!(tuner.engine().pool_usage().used, 0);

        let mut small = options(device, None);
        small.kv_cache_bytes = Some(3 * tuner.engine().sequence_bytes(30));
        let mut cramped = Tuner::open(&folder, &small, TunerSettings::default(), &mut |_| ()).unwrap();
        assert_eq!(answers(&mut cramped, &rollouts, 21), all, "{name}");

        let mut greedy = Sampling::default();
        (greedy.max_tokens, greedy.temperature, greedy.ignore_eos) = (4, 0.0, true);
        let mut found = Vec::new();
        let _ = tuner.generate(&rollouts[5..], &greedy, 21, &mut |finished, _, _| {
            found.extend(finished.into_iter().flat_map(|answer| answer.token_ids));
            ControlFlow::Continue(())
        });
        let engine = tuner.engine();
        fixture::feed(engine, &start, Want::Nothing);
        engine.set_member(0, rollouts[5].member.unwrap());
        assert!(engine.prefix(0).is_none(), "blocks with noise are never shared");
        let mut unread = rollouts[5].prompt[21..].to_vec();
        for id in found {
            assert_eq!(
                brood_models::engine::SamplingParams::GREEDY.token(&fixture::logits(engine, &unread)),
                id,
                "{name}"
            );
            unread = vec![id];
        }
        assert_eq!(engine.position(0), 27);
    }
}

/// Each tuned input's rows, for a text that is read in two parts.
fn inputs(tuner: &mut Tuner, text: &[u32]) -> Vec<Vec<f32>> {
    let engine = tuner.engine();
    let mut all = vec![Vec::new(); engine.tuned_inputs().len()];
    for (start, part) in [(0, &text[..1]), (1, &text[1..])] {
        let read = engine.read_inputs(0, part, &mut |index, input, row| {
            assert_eq!(all[input.index].len(), (start + index) * input.width);
            all[input.index].extend(row);
        });
        read.unwrap();
    }
    engine.clear(0);
    all
}

#[test]
fn the_first_layer_reads_the_normed_embeddings() {
    let (folder, text) = (fixture::path("llama"), ids(3, 70));
    let (mut tuner, all) = (open(&crate::cpu(), &folder, Some(Dtype::F32)), tensors(&folder));
    let is_first = |tuned: &&TunedMatrix| tuned.matrix.name.contains("layers.0.self_attn.q_proj");
    let first = tuner.engine().tuned_matrices().find(is_first).unwrap().clone();
    let (width, dtype) = (first.input.width, first.matrix.values.dtype());
    let row = |name: &str, row: usize| Vec::from_iter((0..width).map(|at| dtype.read(&all[name].2, row * width + at)));
    let gains = row("model.layers.0.input_layernorm.weight", 0);
    let normed = |&id: &u32| {
        let embedding = row("model.embed_tokens.weight", id as usize);
        let size = (embedding.iter().map(|number| number * number).sum::<f32>() / width as f32).sqrt();
        Vec::from_iter(embedding.iter().zip(&gains).map(|(number, gain)| number * gain / size))
    };
    let expected = Vec::from_iter(text.iter().flat_map(normed));
    assert!(distance(&inputs(&mut tuner, &text)[first.input.index], &expected) < 0.01);
}

/// The reference runs in `f32`, on one thread of the CPU.
pub fn inputs_and_directions_agree(device: &Device) {
    let names = if is_emulated(device) { &["llama_odd"][..] } else { &fixture::ALL };
    for (name, (dtype, tolerance)) in
        names.iter().flat_map(|name| [(Dtype::F32, 0.001), (Dtype::F16, 0.05)].map(|format| (name, format)))
    {
        let (folder, mut one_thread) = (fixture::path(name), options(&crate::cpu(), Some(Dtype::F32)));
        one_thread.threads = Some(std::num::NonZero::<usize>::MIN);
        let reference = Tuner::open(&folder, &one_thread, TunerSettings::default(), &mut |_| ()).unwrap();
        let mut tuners = [open(device, &folder, Some(dtype)), reference];
        let [found, expected] = tuners.each_mut().map(|tuner| inputs(tuner, &ids(4, 19)));
        for (found, expected) in found.iter().zip(&expected) {
            let size = distance(expected, &vec![0.0; expected.len()]);
            assert!(found.len() == expected.len() && size > 0.0, "{name} in {dtype}");
            assert!(distance(found, expected) <= tolerance * size, "{name} in {dtype}");
        }

        let prompt = |seed| Rollout { prompt: [ids(5, 3), ids(seed, 9)].concat().into(), member: None, seed: 0 };
        let mut sampling = Sampling::default();
        sampling.max_tokens = 1;
        let [found, expected] = tuners.each_mut().map(|tuner| {
            tuner.fit_directions(&[prompt(6), prompt(7)], &sampling, 3).unwrap();
            assert_eq!(tuner.engine().pool_usage().used, 0);
            Vec::from_iter(tuner.base().directions.0.iter().flatten().map(|&value| f32::from(value)))
        });
        assert!(
            distance(&found, &expected) <= 1.0 + 200.0 * tolerance && found.iter().any(|&value| value > 20.0),
            "{name} in {dtype}"
        );
    }
}

#[test]
fn damaged_directions_are_refused() {
    let mut tuner = open_directed(&crate::cpu(), &fixture::path("llama"), None);
    let whole = tuner.base().directions.clone();
    let damages: [fn(&mut Vec<Vec<i8>>); 3] = [|all| _ = all.pop(), |all| all[1].push(0), |all| all[1][0] = -97];
    for damage in damages {
        let mut directions = whole.clone();
        damage(&mut directions.0);
        assert!(tuner.set_directions(directions).unwrap_err().to_string().contains("directions are damaged"));
    }
    assert_eq!(tuner.base().directions, whole);
}

#[test]
fn an_export_with_no_steps_is_the_base() {
    for name in fixture::ALL {
        let (folder, base) = (tempfile::tempdir().unwrap(), fixture::path(name));
        let mut tuner = open(&crate::cpu(), &base, Some(Dtype::Int8));
        assert_eq!(tuner.export(folder.path()).unwrap(), tuner.base().hash);
        assert!(tensors(folder.path()) == tensors(&base), "{name}");
        assert_eq!(fs::read(folder.path().join("config.json")).unwrap(), fs::read(base.join("config.json")).unwrap());
        assert!(tuner.export(&base).unwrap_err().to_string().contains("the base model itself"));
    }
}

/// The digest and the start of the weights' hash after the usual updates.
fn tuned_bits(mut tuner: Tuner) -> (u64, String) {
    let digests = updates().map(|update| tuner.apply(&update).unwrap().digest);
    (digests[2], tuner.weights_hash().unwrap()[..16].to_owned())
}

/// Runs store only their scales and their fitness, so these bits may never change. Each scale here is a whole root mean
/// square.
#[test]
fn recipe_1_keeps_its_weights() {
    let folder = fixture::path("llama");
    let (mut fresh, all) = (open(&crate::cpu(), &folder, None), tensors(&folder));
    let root_mean_square = |tuned: &TunedMatrix| {
        let (dtype, len) = (tuned.matrix.values.dtype(), tuned.matrix.rows * tuned.matrix.columns);
        let square = |index| f64::from(dtype.read(&all[&tuned.matrix.name].2, index)).powi(2);
        (tuned.matrix.name.clone(), ((0..len).map(square).sum::<f64>() / len as f64).sqrt() as f32)
    };
    let scales: BTreeMap<String, f32> = fresh.engine().tuned_matrices().map(root_mean_square).collect();
    let stored = Base { scales: scales.into_values().collect(), ..fresh.base().clone() };
    let settings = TunerSettings { stored: Some(&stored), ..TunerSettings::default() };
    let tuner = Tuner::open(&folder, &options(&crate::cpu(), None), settings, &mut |_| ()).unwrap();
    assert_eq!(tuned_bits(tuner), (5_434_971_005_610_636_545, "93f666dc1b5a4eee".into()));
}

#[test]
fn a_new_run_gets_the_same_scales_on_every_machine() {
    let tuner = open(&crate::cpu(), &fixture::path("llama"), None);
    assert_eq!(tuned_bits(tuner), (14_437_177_365_169_451_563, "f594e6e2974d0965".into()));
}

#[test]
fn another_base_is_refused_by_its_hash() {
    let stored: Base = open(&crate::cpu(), &fixture::path("llama"), None).base().clone();
    let reopen = |name| {
        let settings = TunerSettings { stored: Some(&stored), ..TunerSettings::default() };
        Tuner::open(&fixture::path(name), &options(&crate::cpu(), None), settings, &mut |_| ())
    };
    assert_eq!(*reopen("llama").unwrap().base(), stored);
    assert!(reopen("llama_odd").err().unwrap().to_string().contains(&stored.hash));
}
