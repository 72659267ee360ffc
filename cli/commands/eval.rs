//! `brood eval`.

use std::time::{Duration, Instant};

use brood_corpus::Cache;
use brood_kernels::Device;
use brood_models::internal::{Score, score, weights_hash};

use super::saved;
use crate::failure::{Failure, Result};
use crate::options::Eval;
use crate::screen::units::{counted, time};
use crate::screen::{log, output};

pub fn run(flags: &Eval) -> Result<()> {
    let device = Device::open(flags.device.device, &flags.device.options())?;
    let model = saved::model(&flags.model)?;
    let cache = flags.device.cache.dir();
    let corpus = Cache::new(&cache).build(&flags.text.sources(&flags.text.data, [cache, flags.model.clone()]))?;
    let len = corpus.as_ref().len();
    if len < 2 {
        return Err(Failure::file(&flags.text.data[0], "one byte is too short to score; pass more text"));
    }
    let score = score(&model, &device, corpus.as_ref(), progress(len))?;
    let json = serde_json::json!({
        "bits_per_byte": score.bits_per_byte(),
        "bytes": score.bytes,
        "device": device.name(),
        "weights_hash": weights_hash(&model),
        "corpus_hash": corpus.hash(),
    });
    let text = format!("{:.4} bits per byte, over {}", score.bits_per_byte(), counted(score.bytes, "byte"));
    output::result(&flags.output, &json, &text)
}

fn progress(len: usize) -> impl FnMut(Score) {
    let (started, terminal) = (Instant::now(), log::is_terminal());
    let every = Duration::from_millis(if terminal { 200 } else { 10_000 });
    let mut shown = started;
    move |score| {
        if shown.elapsed() >= every {
            shown = Instant::now();
            let done = score.bytes as f64 / len as f64;
            let left = time((started.elapsed().as_secs_f64() * (1.0 - done) / done).ceil());
            let line = format!("scored {:.0}%  {:.4} bits per byte  {left} left", 100.0 * done, score.bits_per_byte());
            if terminal { log::show_panel(line) } else { log::line(&line) }
        }
    }
}
