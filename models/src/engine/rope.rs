//! The rotary frequencies that a config asks for.

use std::f64::consts::TAU;

use brood_kernels::llm::Rope;

use super::config::Config;
use crate::error::{Error, OptionName, Result};

/// How long a text a model was made for.
#[derive(Clone, Copy)]
pub(super) struct Reach {
    pub(super) tokens: usize,
    /// Past `tokens` its frequencies would change with the length, which a cache of turned keys cannot follow.
    pub(super) is_dynamic: bool,
}

impl Reach {
    pub(super) fn context(self, context: usize) -> Result<usize> {
        let tokens = self.tokens;
        if context > tokens && self.is_dynamic {
            let cause = format!("the context is {context} tokens, but dynamic RoPE is supported only up to {tokens}");
            return Err(Error::Input(format!("{cause}; lower {}", OptionName("context"))));
        }
        if context > tokens {
            tracing::warn!("the context is {context} tokens, but the model was made for {tokens}");
        }
        Ok(context)
    }
}

/// The settings of a model that has one kind of RoPE, under their old name or their new one.
pub(super) fn section(config: &Config) -> Result<Option<Config>> {
    let (old, new) = (config.section("rope_scaling")?, config.section("rope_parameters")?);
    Ok(old.filter(|old| old.keys().next().is_some()).or(new))
}

/// What a family assumes where its config is silent.
#[derive(Clone, Copy)]
pub(super) struct Defaults {
    pub(super) kind: &'static str,
    pub(super) theta: f64,
    pub(super) share: f64,
}

impl Defaults {
    pub(super) const PLAIN: Self = Self { kind: "default", theta: 10_000.0, share: 1.0 };

    /// Reads the RoPE of heads of `head_dim`. Settings in `section` win over those in `config`.
    pub(super) fn read(
        self,
        config: &Config,
        section: Option<Config>,
        head_dim: usize,
        reach: &mut Reach,
    ) -> Result<Rope> {
        let own = section.as_ref().unwrap_or(config);
        let either = |key: &str| Ok::<_, Error>(own.number(key)?.or(config.number(key)?));
        let theta = either("rope_theta")?.unwrap_or(self.theta);
        let share = either("partial_rotary_factor")?.unwrap_or(self.share);
        let turning = (head_dim as f64 * share) as usize;
        let kind_key = if own.has("rope_type") { "rope_type" } else { "type" };
        let kind = section.as_ref().map_or(Ok(Some(self.kind)), |section| section.text(kind_key))?.unwrap_or("default");
        if share > 1.0 || turning % 2 == 1 && kind != "proportional" {
            let holder = if own.has("partial_rotary_factor") { own } else { config };
            return Err(
                holder.refuse("partial_rotary_factor", format!("but must turn whole pairs of a head of {head_dim}"))
            );
        }
        const ORIGINAL: &str = "original_max_position_embeddings";
        let original = config.tokens(ORIGINAL)?.or(own.tokens(ORIGINAL)?).unwrap_or(reach.tokens) as f64;
        let plain = |span: usize| (0..turning / 2).map(move |pair| theta.powf(-2.0 * pair as f64 / span as f64));
        let rope = match kind {
            "default" => Rope::new(plain(turning), 1.0),
            "dynamic" => {
                reach.is_dynamic = true;
                needed(own, "factor").map(|_| Rope::new(plain(turning), 1.0))?
            }
            "linear" => needed(own, "factor").map(|factor| Rope::new(plain(turning).map(|f| f / factor), 1.0))?,
            "proportional" => {
                let factor = own.number("factor")?.unwrap_or(1.0);
                Rope::new(plain(head_dim).map(|f| f / factor).chain(std::iter::repeat(0.0)).take(head_dim / 2), 1.0)
            }
            "llama3" => llama3(own, plain(turning), original)?,
            "yarn" => yarn(own, plain(turning).collect(), theta, original, reach.tokens as f64)?,
            _ => {
                let known = "default, linear, dynamic, llama3, yarn and proportional";
                return Err(own.refuse(kind_key, format!("but the supported RoPE types are {known}")));
            }
        };
        // The sections of M-RoPE tell a picture's axes apart. In text they all hold the same position.
        own.ignore(&["type", "mrope_section", "mrope_interleaved", "finetuned"]);
        section.as_ref().map_or(Ok(()), Config::exhaust).map(|()| rope)
    }
}

fn needed(section: &Config, key: &str) -> Result<f64> {
    section.number(key)?.ok_or_else(|| section.refuse(key, "but this type of RoPE needs it"))
}

/// Divides a share of a frequency by `factor`, and keeps the rest.
fn slowed(frequency: f64, factor: f64, share: f64) -> f64 {
    let share = share.clamp(0.0, 1.0);
    frequency * (1.0 - share + share / factor)
}

/// Slows the pairs that turn seldom in the original context.
fn llama3(section: &Config, plain: impl Iterator<Item = f64>, original: f64) -> Result<Rope> {
    let factor = needed(section, "factor")?;
    let (low, high) = (needed(section, "low_freq_factor")?, needed(section, "high_freq_factor")?);
    if high < low {
        return Err(section.refuse("high_freq_factor", "but must not be below low_freq_factor"));
    }
    let share = |frequency: f64| (high - original * frequency / TAU) / (high - low).max(f64::MIN_POSITIVE);
    Ok(Rope::new(plain.map(|frequency| slowed(frequency, factor, share(frequency))), 1.0))
}

/// As [`llama3`], but along a ramp over the pairs, and with sharper attention.
fn yarn(section: &Config, plain: Vec<f64>, theta: f64, original: f64, tokens: f64) -> Result<Rope> {
    let (factor, pairs) = (section.number("factor")?.unwrap_or(tokens / original), plain.len() as f64);
    let sharpness = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let gain = match (section.number("attention_factor")?, section.number("mscale")?, section.number("mscale_all_dim")?)
    {
        (Some(gain), ..) => gain,
        (None, Some(above), Some(below)) => sharpness(above) / sharpness(below),
        _ => sharpness(1.0),
    };
    let pair_that_turns = |times: f64| pairs * (original / (times * TAU)).ln() / theta.ln();
    let mut first = pair_that_turns(section.number("beta_fast")?.unwrap_or(32.0));
    let mut last = pair_that_turns(section.number("beta_slow")?.unwrap_or(1.0));
    if section.flag("truncate", true)? {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
    let span = if first == last { 0.001 } else { last - first };
    let ramp = |(pair, frequency): (usize, f64)| slowed(frequency, factor, (pair as f64 - first) / span);
    Ok(Rope::new(plain.into_iter().enumerate().map(ramp), gain as f32))
}
