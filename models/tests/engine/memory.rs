//! The memory that loading takes, measured in a process of its own.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;

use brood_models::engine::{Dtype, LoadOptions, load};
use safetensors::SafeTensors;
use serde_json::{Map, json};

use crate::fixture;

const CASE: &str = "BROOD_TEST_MEMORY_CASE";
const VOCABULARY: usize = 1 << 18;

/// Writes OpenELM's `f32` fixture with a far larger table, and zeros for weights. Says how many bytes they take.
fn enlarge(folder: &Path) -> usize {
    let small = fs::read(folder.join("model.safetensors")).unwrap();
    let (mut header, mut end) = (Map::new(), 0);
    for (name, view) in SafeTensors::deserialize(&small).unwrap().tensors() {
        let shape = if name.contains("token_embeddings") { vec![VOCABULARY, 64] } else { view.shape().to_vec() };
        let start = end;
        end += 4 * shape.iter().product::<usize>();
        header.insert(name, json!({"dtype": "F32", "shape": shape, "data_offsets": [start, end]}));
    }
    let (header, mut file) = (json!(header).to_string(), File::create(folder.join("model.safetensors")).unwrap());
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
    end
}

fn peak_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    1024 * peak.trim().trim_end_matches(" kB").parse::<usize>().unwrap()
}

#[test]
fn loading_takes_little_more_than_the_weights() {
    let Ok(dtype) = std::env::var(CASE) else {
        for dtype in ["f32", "bf16", "int8"] {
            let mut child = Command::new(std::env::current_exe().unwrap());
            let output = child.args(["loading_takes_little", "--nocapture"]).env(CASE, dtype).output().unwrap();
            assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
        }
        return;
    };
    let dtype: Dtype = dtype.parse().unwrap();
    let folder = fixture::changed("openelm", &json!({"vocab_size": VOCABULARY}));
    let scales = if dtype == Dtype::Int8 { 4 * VOCABULARY } else { 0 };
    let weights = enlarge(folder.path()) / 4 * dtype.bytes() + scales;
    let threads = brood_kernels::DeviceOptions { threads: 2.try_into().ok(), ..Default::default() };
    let cpu = brood_kernels::Device::open(brood_kernels::DeviceChoice::Cpu, &threads).unwrap();
    let options = LoadOptions { dtype: Some(dtype), ..LoadOptions::default() };
    // This brings the program's own code into memory first.
    fixture::logits(&mut *load(&fixture::path("openelm"), &cpu, &options).unwrap(), &[1]);
    let before = peak_bytes();
    let _decoder = load(folder.path(), &cpu, &options).unwrap();
    let share = (peak_bytes() - before) as f64 / weights as f64;
    println!("{dtype}: {share:.3} times the weights");
    assert!((0.7..1.2).contains(&share), "{share} times the weights in {dtype}");
}
