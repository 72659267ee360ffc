//! The fused kernels against each operation's formula, and against the CPU on whole layers.

use std::sync::Arc;

use brood_es::noise::split_mix;

use super::*;
use crate::llm::conformance::{self, Open};
use crate::llm::{
    Capacity, DeltaRule, Dtype, Engine, Feed, Function, Matrix, MatrixId, Output, Program, RandomValues, Rope,
    SamplingParams, Value, Want, logprob,
};
use crate::runtime::cuda::testing::{self, SMALL_SHARED_BYTES, gpu, say_skipped};
use crate::{Device, DeviceChoice, DeviceOptions};

/// The kernels are compiled once for the whole check.
fn with_gpu(check: impl FnOnce(Gpu)) {
    let (Some(gpu), cache) = (gpu(), tempfile::tempdir().unwrap()) else { return };
    check(Gpu { kernel_cache: Some(cache.path().into()), ..gpu });
}

fn on_gpu(check: fn(Open<'_>)) {
    with_gpu(|gpu| check(&|program, capacity| gpu.engine(program, capacity).unwrap()));
}

conformance::tests!(on_gpu);
conformance::tests!(on_gpu, operations: int8_matrices);

const IDS: usize = 37;

/// Builds a program with random weights that keep activations near 1.
struct Net {
    program: Program,
    dtype: Dtype,
    seed: u64,
}

impl Net {
    fn matrix(&mut self, rows: usize, columns: usize, deviation: f32) -> MatrixId {
        self.seed += 1;
        let values = Arc::new(RandomValues { dtype: Dtype::F32, seed: self.seed, deviation });
        self.program.matrix(Matrix { name: "test".into(), rows, columns, dtype: self.dtype, values, first: 0 })
    }

    fn vector(&mut self, len: usize, centre: f32) -> Vec<f32> {
        self.seed += 1;
        conformance::noise(self.seed, len).iter().map(|noise| centre + 0.2 * noise).collect()
    }

    fn input(&mut self, width: usize) -> Value {
        let table = self.matrix(IDS, width, 1.0);
        self.program.embed(table, 1.0)
    }

    fn linear(&mut self, x: Value, outputs: usize, has_bias: bool) -> Value {
        let matrix = self.matrix(outputs, x.width(), (x.width() as f32).sqrt().recip());
        let bias = has_bias.then(|| self.vector(outputs, 0.0));
        self.program.matmul(x, matrix, bias)
    }

    fn norm(&mut self, x: Value, len: usize) -> Value {
        let gain = self.vector(len, 1.0);
        self.program.norm(x, gain, 1e-3)
    }
}

/// A program, and the passes to run it on.
struct Trial<'a> {
    dtype: Dtype,
    capacity: Capacity,
    /// For each step, the tokens that each slot is fed.
    steps: &'a [&'a [usize]],
}

impl Trial<'_> {
    fn of<'a>(dtype: Dtype, steps: &'a [&'a [usize]]) -> Trial<'a> {
        let cache = if dtype == Dtype::Int8 { Dtype::Bf16 } else { dtype };
        Trial { dtype, capacity: Capacity { slots: 40, context: 1000, kv_dtype: cache, ..conformance::SHORT }, steps }
    }

    /// Every operation of the program must be fused, and its outputs must be the CPU's.
    fn check(&self, gpu: &Gpu, wire: impl Fn(&mut Net) -> Value) {
        let program = || {
            let mut net = Net { program: Program::default(), dtype: self.dtype, seed: 0 };
            let x = wire(&mut net);
            let in_head = net.program.gather_logits_rows(x);
            net.linear(in_head, IDS, false);
            net.program
        };
        let plan = plan(program(), self.capacity).unwrap();
        assert_eq!(unfused_operations(&plan, &gpu.limits), 0);
        let cpu = Device::open(DeviceChoice::Cpu, &DeviceOptions::default()).unwrap();
        let mut engines =
            [gpu.engine(program(), self.capacity).unwrap(), cpu.engine(program(), self.capacity).unwrap()];
        // Outputs are of size 1 or 2. The GPU rounds to the format once before each GEMM, and in attention twice.
        let tolerance = match self.capacity.kv_dtype {
            Dtype::F32 => 5e-5,
            Dtype::F16 => 1e-2,
            _ => 6e-2,
        };
        for lens in self.steps {
            let [found, expected] = engines.each_mut().map(|engine| logits(engine, lens));
            let error = found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap();
            let size = expected.iter().copied().fold(0.0, f32::max);
            assert!(error <= tolerance && size > 0.3, "{} at {lens:?}: off by {error} of {size}", self.dtype);
        }
    }
}

fn logits(engine: &mut Engine, lens: &[usize]) -> Vec<f32> {
    let id = |slot: usize, at: usize| (split_mix(slot as u64, at as u64) % IDS as u64) as u32;
    let ids = |(slot, &len): (usize, &usize)| (0..len).map(|at| id(slot, engine.position(slot) + at)).collect();
    let texts: Vec<Vec<u32>> = lens.iter().enumerate().map(ids).collect();
    let fed = texts.iter().enumerate().filter(|(_, ids)| !ids.is_empty());
    let feeds: Vec<_> = fed.map(|(slot, ids)| Feed { slot, ids, want: Want::Logits }).collect();
    let logits = |output| if let Output::Logits(logits) = output { logits } else { panic!("logits were wanted") };
    engine.step(&feeds).unwrap().into_iter().flat_map(logits).collect()
}

fn with(gpu: &Gpu, multiprocessors: usize, shared_bytes: usize) -> Gpu {
    Gpu { limits: Limits { multiprocessors, shared_bytes, ..gpu.limits }, ..gpu.clone() }
}

/// Gemma's end of a layer, which has every kind of add-and-norm and of epilogue.
fn gated_layer(net: &mut Net) -> Value {
    let (x, extra) = (net.input(156), net.input(60));
    let y = net.norm(x, 156);
    let (gate, up) = (net.linear(y, 203, true), net.linear(y, 203, false));
    let y = net.program.gate(gate, Function::GeluTanh, up);
    let y = net.linear(y, 156, true);
    let y = net.norm(y, 156);
    let x = net.program.add(x, y, 0.7);
    let (own, gate) = (net.program.select(extra, 20, 30, 60), net.linear(x, 30, false));
    let y = net.program.gate(gate, Function::Sigmoid, own);
    let y = net.linear(y, 156, false);
    net.program.add(x, y, 1.0)
}

/// The multiprocessors decide the tiling, the parts, and how many tiles a block of one row has.
#[test]
fn gemms_agree_in_every_format_and_tiling() {
    with_gpu(|gpu| {
        for dtype in [Dtype::F32, Dtype::F16, Dtype::Bf16, Dtype::Int8] {
            for (multiprocessors, batch) in [(1, &[60, 70, 1][..]), (2, &[65]), (6, &[1; 35]), (132, &[1; 3])] {
                Trial::of(dtype, &[&[1], batch, &[0, 1]])
                    .check(&with(&gpu, multiprocessors, gpu.limits.shared_bytes), gated_layer);
            }
        }
    });
}

/// Its inputs are split into unequal parts, of which only the first has the bias.
#[test]
fn split_k_agrees() {
    with_gpu(|gpu| {
        for (dtype, has_wgmma) in [(Dtype::F32, true), (Dtype::Int8, true), (Dtype::F16, false)] {
            let limits = Limits { has_wgmma: has_wgmma && gpu.limits.has_wgmma, multiprocessors: 6, ..gpu.limits };
            Trial::of(dtype, &[&[2], &[1], &[20, 15]]).check(&Gpu { limits, ..gpu.clone() }, |net| {
                let (x, wide) = (net.input(60), net.input(1400));
                let y = net.linear(wide, 60, true);
                let x = net.program.add(x, y, 0.7);
                net.linear(x, 24, false)
            });
        }
    });
}

/// A stream that goes round its ring several times, a row that takes several loads of each thread, and a row that does
/// not fit in a small GPU's shared memory.
#[test]
fn long_rows_agree() {
    with_gpu(|gpu| {
        let ampere = Limits { has_wgmma: false, shared_bytes: SMALL_SHARED_BYTES, ..gpu.limits };
        for (width, limits) in [(2600, gpu.limits), (2600, ampere), (13_000, ampere)] {
            let gpu = Gpu { limits: Limits { multiprocessors: 1, ..limits }, ..gpu.clone() };
            Trial::of(Dtype::F32, &[&[1], &[1, 2]]).check(&gpu, |net| {
                let x = net.input(2600);
                let x = net.norm(x, 2600);
                let x = net.linear(x, 24, false);
                let x = net.linear(x, width, false);
                net.program.map(x, Function::SoftCap(2.0))
            });
        }
    });
}

/// Qwen's gated attention, and then Gemma's on the same cache.
fn attention_layers(net: &mut Net, [heads, key_heads, dim]: [usize; 3], window: Option<usize>) -> Value {
    let x = net.input(32);
    let both = net.linear(x, 2 * heads * dim, true);
    let [queries, gates] = [0, dim].map(|start| net.program.select(both, start, dim, 2 * dim));
    let queries = net.norm(queries, dim);
    let stored = [true, false].map(|has_bias| {
        let heads = net.linear(x, key_heads * dim, has_bias);
        if has_bias || window.is_some() { net.norm(heads, dim) } else { heads }
    });
    let rope = Rope::new((0..dim / 4).map(|pair| 0.8f64.powi(pair as i32)), 1.2);
    let (cache, scale) = (net.program.store_kv(stored, dim, &rope, window), (dim as f32).sqrt().recip());
    let y = net.program.attend(queries, cache, scale);
    let y = net.program.gate(gates, Function::Sigmoid, y);
    let y = net.linear(y, 32, false);
    let x = net.program.add(x, y, 1.0);
    let queries = net.linear(x, key_heads * dim, false);
    let y = net.program.attend(queries, cache, scale);
    let y = net.linear(y, 32, false);
    net.program.add(x, y, 1.0)
}

/// Prompts cross tiles of queries and of keys, and the later steps are split.
#[test]
fn attention_agrees_at_every_size_of_head() {
    with_gpu(|gpu| {
        for (dtype, heads, prompt, shared_bytes) in [
            (Dtype::F32, [3, 1, 48], 270, gpu.limits.shared_bytes),
            (Dtype::F32, [10, 1, 144], 40, gpu.limits.shared_bytes),
            (Dtype::F16, [4, 2, 128], 70, gpu.limits.shared_bytes),
            (Dtype::Bf16, [2, 1, 256], 130, gpu.limits.shared_bytes),
            (Dtype::F16, [1, 1, 512], 70, SMALL_SHARED_BYTES),
        ] {
            let steps: &[&[usize]] = &[&[1], &[prompt, 2], &[1, 1], &[1], &[3, 1]];
            Trial::of(dtype, steps).check(&with(&gpu, 132, shared_bytes), |net| attention_layers(net, heads, None));
        }
    });
}

#[test]
fn attention_agrees_while_its_ring_fills_and_wraps() {
    with_gpu(|gpu| {
        for (context, sinks, window) in [(80, 20, None), (40, 3, Some(38)), (300, 2, Some(5))] {
            let trial = Trial::of(
                Dtype::F32,
                &[&[1], &[1], &[1], &[1], &[33], &[1], &[1], &[1], &[1], &[90], &[1], &[60], &[1, 1]],
            );
            let trial = Trial { capacity: Capacity { context, sinks: Some(sinks), ..trial.capacity }, ..trial };
            trial.check(&with(&gpu, 132, gpu.limits.shared_bytes), |net| attention_layers(net, [1, 1, 144], window));
        }
    });
}

fn delta_layer(net: &mut Net, [heads, key_heads, dim]: [usize; 3]) -> Value {
    let (x, width) = (net.input(32), (2 * key_heads + heads) * dim);
    let (mixed, taps) = (net.linear(x, width, false), net.vector(4 * width, 0.4));
    let mixed = net.program.convolve(mixed, taps);
    let mixed = net.program.map(mixed, Function::Silu);
    let [queries, keys] = [0, key_heads * dim].map(|start| {
        let (part, gain) = (net.program.select(mixed, start, key_heads * dim, width), net.vector(dim, 1.0));
        net.program.norm(part, gain.iter().map(|gain| gain / (dim as f32).sqrt()).collect(), 1e-3)
    });
    let values = net.program.select(mixed, 2 * key_heads * dim, heads * dim, width);
    let (dt, beta, a) = (net.linear(x, heads, true), net.linear(x, heads, false), net.vector(heads, 0.45));
    let y = net.program.delta_rule(DeltaRule { queries, keys, values, dt, beta, key_dim: dim }, a);
    let (y, gates) = (net.norm(y, dim), net.linear(x, heads * dim, false));
    let y = net.program.gate(gates, Function::Silu, y);
    net.linear(y, 32, false)
}

#[test]
fn delta_nets_agree() {
    with_gpu(|gpu| {
        for heads in [[6, 2, 32], [1, 1, 128]] {
            let steps: &[&[usize]] = &[&[1], &[2, 35], &[1, 1], &[17, 1], &[0, 1], &[1]];
            Trial::of(Dtype::F32, steps).check(&gpu, |net| delta_layer(net, heads));
        }
    });
}

/// No sanitizer sees a kernel that reads too early, and an emulator has no overlap, so this is the one check of it.
#[test]
fn overlap_changes_no_bit() {
    with_gpu(|gpu| {
        if !gpu.has_pdl || gpu.model.contains("emulated") {
            return say_skipped("this GPU's kernels never overlap");
        }
        // Later cards overlap too, but without Hopper's own instructions.
        let mut engines = [(true, true), (false, true), (true, false), (false, false)].map(|(has_pdl, is_hopper)| {
            let mut net = Net { program: Program::default(), dtype: Dtype::Bf16, seed: 0 };
            let parts = [attention_layers(&mut net, [8, 2, 256], None), delta_layer(&mut net, [16, 16, 128])];
            let x = net.program.add(parts[0], parts[1], 1.0);
            let (x, y) = (net.linear(x, 156, false), gated_layer(&mut net));
            let sum = net.program.add(x, y, 1.0);
            let in_head = net.program.gather_logits_rows(sum);
            net.linear(in_head, 50_000, false);
            let capacity = Trial::of(Dtype::Bf16, &[]).capacity;
            let limits = Limits { has_wgmma: is_hopper && gpu.limits.has_wgmma, ..gpu.limits };
            Gpu { has_pdl, limits, ..gpu.clone() }.engine(net.program, capacity).unwrap()
        });
        for lens in [&[1][..], &[1; 20], &[1], &[9, 1], &[1]].iter().cycle().take(300) {
            let [overlapped, serial, later_overlapped, later_serial] =
                engines.each_mut().map(|engine| logits(engine, lens));
            assert!(overlapped == serial && later_overlapped == later_serial, "at {lens:?}");
        }
    });
}

#[test]
fn a_model_is_refused_at_once_if_its_widened_weights_or_its_buffers_do_not_fit() {
    with_gpu(|gpu| {
        // The first needs 43 MB before its weights are widened. The second has 34 MB of rows and few weights.
        for (width, outputs, cache) in [(256, 32_000, Dtype::F32), (4096, IDS, Dtype::F16)] {
            let mut net = Net { program: Program::default(), dtype: Dtype::F16, seed: 0 };
            let x = net.input(width);
            let in_head = net.program.gather_logits_rows(x);
            net.linear(in_head, outputs, false);
            let capacity = Capacity { kv_dtype: cache, ..Trial::of(Dtype::F16, &[]).capacity };
            let memory_bytes = if cache == Dtype::F32 { 50_000_000 } else { 20_000_000 };
            let refusal = Gpu { limits: Limits { memory_bytes, ..gpu.limits }, ..gpu.clone() }
                .engine(net.program, capacity)
                .err();
            assert!(refusal.is_some_and(|refusal| refusal.to_string().contains("too large")), "{cache}");
        }
    });
}

/// There are more groups than a block has threads, and the logits are so uneven that most groups hold no candidate.
#[test]
fn draws_from_a_large_vocabulary_match_the_host() {
    with_gpu(|gpu| {
        let mut net = Net { program: Program::default(), dtype: Dtype::F16, seed: 0 };
        let x = net.input(8);
        let (x, head) = (net.program.gather_logits_rows(x), net.matrix(70_001, 8, 1.5));
        net.program.matmul(x, head, None);
        let mut engine = gpu.engine(net.program, Trial::of(Dtype::F16, &[]).capacity).unwrap();
        let settings = [(0.0, 0, 1.0), (2.0, 0, 1.0), (1.5, 50, 1.0), (0.6, 0, 0.9), (1.0, 300, 0.7), (1.0, 0, 0.0)];
        let draws: Vec<_> = (settings.iter().zip(0..))
            .map(|(&(temperature, top_k, top_p), at)| SamplingParams {
                temperature,
                top_k,
                top_p,
                random: split_mix(1, at),
            })
            .collect();
        let wants = [Want::Logits].into_iter().chain(draws.iter().copied().map(Want::Token));
        let feeds: Vec<_> = wants.enumerate().map(|(slot, want)| Feed { slot, ids: &[3], want }).collect();
        let outputs = engine.step(&feeds).unwrap();
        let Output::Logits(logits) = &outputs[0] else { panic!("logits were wanted") };
        for (draw, output) in draws.iter().zip(&outputs[1..]) {
            let Output::Token { id, logprob: found } = *output else { panic!("a token was wanted") };
            assert!(id == draw.token(logits) && (found - logprob(logits, id)).abs() < 1e-4, "{draw:?}");
        }
    });
}

#[test]
fn every_kernel_compiles_for_every_generation() {
    let Some(nvrtc) = testing::nvrtc() else { return };
    for (architecture, matrices, cache) in
        [("sm_80", Dtype::Int8, Dtype::F32), ("sm_90a", Dtype::F16, Dtype::F16), ("sm_120", Dtype::Bf16, Dtype::Bf16)]
    {
        let limits = Limits { has_wgmma: architecture == "sm_90a", ..H100 };
        let needs = Needs {
            kv_dtype: cache,
            weight_dtypes: [matrices].into(),
            norm_width: 4096,
            head_dims: [64].into(),
            delta_net_dims: [128].into(),
            has_unfused: true,
            is_batch_invariant: false,
            is_tuned: true,
        };
        Kernels::declare(&needs, &limits).1.assert_compiles(nvrtc, architecture);
    }
}
