//! The lines that a terminal redraws while a run goes on.

use brood_proto::escape;
use console::{Style, truncate_str};

use super::curve::Curve;
use super::units::left;

/// The model's continuation of a prompt, beside the true one.
pub struct Sample {
    /// Whether they are instead the answers of a tuned model and of its base.
    pub is_tuning: bool,
    pub prompt: String,
    pub text: String,
    pub truth: String,
}

/// How far some work has come.
pub struct Bar {
    /// From 0 to 1.
    pub done: f64,
    pub seconds_left: f64,
    /// Each of its lines gets a line of the panel.
    pub status: String,
}

impl Bar {
    /// As a line of a log.
    pub fn line(&self) -> String {
        format!("{}  {}", self.status.replace('\n', "  "), left(self.seconds_left))
    }
}

/// The curve, the sample and the bar, cut to a terminal of this many rows and columns.
pub fn draw(curve: Option<&Curve>, sample: Option<&Sample>, bar: &Bar, (rows, columns): (usize, usize)) -> String {
    const LABEL: usize = 8;
    const WIDEST: usize = 100;
    let columns = columns.saturating_sub(1).clamp(1, WIDEST);
    let width = columns.saturating_sub(LABEL);
    let dim = Style::new().for_stderr().dim();
    let bright = Style::new().for_stderr().cyan();
    let mut lines = curve.map(|curve| curve.draw(width)).unwrap_or_default();
    if let Some(Sample { is_tuning, prompt, text, truth }) = sample {
        if *is_tuning {
            lines.push(format!("prompt  {}", dim.apply_to(end_of(prompt, width))));
            lines.push(format!(" tuned  {}", flat(text)));
            lines.push(format!("  base  {}", flat(truth)));
        } else {
            let prompt = dim.apply_to(end_of(prompt, width / 4));
            lines.push(format!(" model  {prompt}{}", flat(text)));
            lines.push(format!(" truth  {prompt}{}", flat(truth)));
        }
    }
    let left = format!("{:>17}", left(bar.seconds_left));
    let length = width.saturating_sub(left.len());
    let filled = (bar.done.clamp(0.0, 1.0) * length as f64) as usize;
    let full = bright.apply_to("━".repeat(filled));
    let empty = dim.apply_to("─".repeat(length - filled));
    lines.push(format!("{:5.0}%  {full}{empty}{left}", (100.0 * bar.done).floor()));
    lines.extend(bar.status.lines().map(|line| format!("{:LABEL$}{}", "", escape::line(line))));
    let shown = &lines[lines.len().saturating_sub(rows.saturating_sub(1))..];
    shown.iter().map(|line| truncate_str(line, columns, "…")).collect::<Vec<_>>().join("\n")
}

/// The last so many characters of a text, on one line.
fn end_of(text: &str, count: usize) -> String {
    let characters: Vec<char> = flat(text).chars().collect();
    characters[characters.len().saturating_sub(count)..].iter().collect()
}

fn flat(text: &str) -> String {
    escape::line(&text.replace('\n', "↵"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tuned_answer_stands_above_the_bases_under_their_prompt() {
        let sample = Sample { is_tuning: true, prompt: "2 + 2?".into(), text: "4".into(), truth: "It\nis 5".into() };
        let bar = Bar { done: 0.5, seconds_left: 9.0, status: String::new() };
        let panel = draw(None, Some(&sample), &bar, (24, 80));
        assert!(console::strip_ansi_codes(&panel).starts_with("prompt  2 + 2?\n tuned  4\n  base  It↵is 5\n"));
    }

    #[test]
    fn a_sample_stays_text_within_any_width() {
        let sample =
            Sample { is_tuning: false, prompt: "It\nwas ".into(), text: "\u{1b}[2J\r".into(), truth: "道".repeat(90) };
        let bar = Bar { done: 0.5, seconds_left: 9.0, status: "status".into() };
        let panel = |columns| draw(None, Some(&sample), &bar, (24, columns));
        assert!(console::strip_ansi_codes(&panel(60)).contains(r" model  It↵was \u{1b}[2J\r"));
        for columns in [0, 9, 20, 60] {
            assert!(panel(columns).lines().all(|line| console::measure_text_width(line) <= columns.max(1)));
        }
    }
}
