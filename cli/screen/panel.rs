//! The lines that a terminal redraws while a run goes on.

use console::{Style, truncate_str};

use super::curve::Curve;
use super::escape;

/// The model's continuation of a prompt, beside the true one.
pub struct Sample {
    pub prompt: String,
    pub text: String,
    pub truth: String,
}

/// The curve, the sample, and a bar that is `done` full above `status`. No line is wider than `columns`.
pub fn draw(curve: &Curve, sample: Option<&Sample>, done: f64, status: &str, columns: usize) -> String {
    const LABEL: usize = 8;
    const WIDEST: usize = 100;
    let width = columns.saturating_sub(1).min(WIDEST).saturating_sub(LABEL);
    let (dim, bright) = (Style::new().for_stderr().dim(), Style::new().for_stderr().cyan());
    let mut lines = vec![String::new()];
    lines.extend(curve.draw(width));
    if let Some(Sample { prompt, text, truth }) = sample {
        let prompt: Vec<char> = flat(prompt).chars().collect();
        let prompt: String = prompt[prompt.len().saturating_sub(width / 4)..].iter().collect();
        for (label, text) in [("model", text), ("truth", truth)] {
            lines.push(format!("{label:>6}  {}{}", dim.apply_to(&prompt), flat(text)));
        }
    }
    let filled = (done.clamp(0.0, 1.0) * width as f64) as usize;
    let (full, empty) = (bright.apply_to("━".repeat(filled)), dim.apply_to("─".repeat(width - filled)));
    lines.push(format!("{:5.0}%  {full}{empty}", (100.0 * done).floor()));
    lines.push(status.to_owned());
    let cut = |line: &String| truncate_str(line, LABEL + width, "…").into_owned();
    lines.iter().map(cut).collect::<Vec<_>>().join("\n")
}

fn flat(text: &str) -> String {
    escape::line(&text.replace('\n', "↵"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_stays_text_within_any_width() {
        let sample = Sample { prompt: "It\nwas ".into(), text: "\u{1b}[2J\r".into(), truth: "道".repeat(90) };
        let panel = |columns| draw(&Curve::new(), Some(&sample), 0.5, "status", columns);
        assert!(console::strip_ansi_codes(&panel(60)).contains(r" model  It↵was \u{1b}[2J\r"));
        for columns in [0, 9, 20, 60] {
            assert!(panel(columns).lines().all(|line| console::measure_text_width(line) <= columns.max(8)));
        }
    }
}
