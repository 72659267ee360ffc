//! The rotary frequencies that a config asks for.

use std::f64::consts::TAU;

use brood_kernels::llm::Rope;

use super::config::Config;
use crate::error::{Error, OptionName, Result};

/// How long a text a model was made for.
#[derive(Clone, Copy)]
pub(super) struct MaxPositions {
    pub(super) tokens: usize,
    /// Past `tokens` its frequencies would change with the length, which a cache of rotated keys cannot follow.
    is_dynamic: bool,
}

impl MaxPositions {
    pub(super) fn read(config: &Config, key: &str, default: usize) -> Result<Self> {
        Ok(Self { tokens: config.tokens(key)?.unwrap_or(default), is_dynamic: false })
    }

    /// Gives `context` back, if the model can have it.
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
    let old = config.section("rope_scaling")?;
    let new = config.section("rope_parameters")?;
    Ok(old.filter(|old| old.keys().next().is_some()).or(new))
}

/// The settings of the full or of the sliding layers, in a model that has a RoPE for each.
pub(super) fn section_for_layers(config: &Config, is_full: bool) -> Result<Option<Config>> {
    let Some(by_layer_type) = config.section("rope_parameters")? else { return Ok(None) };
    let full = by_layer_type.section("full_attention")?;
    let sliding = by_layer_type.section("sliding_attention")?;
    by_layer_type.check_unused()?;
    Ok(if is_full { full } else { sliding })
}

/// What a family assumes where its config is silent.
#[derive(Clone, Copy)]
pub(super) struct Defaults {
    pub(super) rope_type: &'static str,
    pub(super) theta: f64,
    /// Where a config gives `theta` outside a section.
    pub(super) theta_key: &'static str,
    /// The share of a head that is rotated.
    pub(super) partial_rotary_factor: f64,
}

impl Defaults {
    pub(super) const PLAIN: Self =
        Self { rope_type: "default", theta: 10_000.0, theta_key: "rope_theta", partial_rotary_factor: 1.0 };

    /// Reads the RoPE of heads of `head_dim`. Settings in `section` win over those in `config`.
    pub(super) fn read(
        self,
        config: &Config,
        section: Option<Config>,
        head_dim: usize,
        max_positions: &mut MaxPositions,
    ) -> Result<Rope> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        config.ignore(&[self.theta_key, ORIGINAL]);
        let own = section.as_ref().unwrap_or(config);
        let inner_theta = section.as_ref().map(|section| section.number("rope_theta")).transpose()?.flatten();
        let theta = match inner_theta {
            Some(theta) => theta,
            None => config.number(self.theta_key)?.unwrap_or(self.theta),
        };
        let type_key = if own.has("rope_type") { "rope_type" } else { "type" };
        let rope_type = match &section {
            Some(section) => read_type(section, type_key)?,
            None => self.rope_type,
        };
        let rotary_dim = self.rotary_dim(config, own, rope_type, head_dim)?;
        let max_tokens = max_positions.tokens;
        let original = || Ok::<_, Error>(config.tokens(ORIGINAL)?.or(own.tokens(ORIGINAL)?).unwrap_or(max_tokens));
        let plain = |span: usize| (0..rotary_dim / 2).map(move |pair| theta.powf(-2.0 * pair as f64 / span as f64));
        let rope = match rope_type {
            "default" => Rope::new(plain(rotary_dim), 1.0),
            "dynamic" => {
                required(own, "factor")?;
                max_positions.is_dynamic = true;
                Rope::new(plain(rotary_dim), 1.0)
            }
            "linear" => {
                let factor = required(own, "factor")?;
                Rope::new(plain(rotary_dim).map(|frequency| frequency / factor), 1.0)
            }
            "proportional" => {
                let factor = own.number("factor")?.unwrap_or(1.0);
                let rotated = plain(head_dim).map(|frequency| frequency / factor);
                Rope::new(rotated.chain(std::iter::repeat(0.0)).take(head_dim / 2), 1.0)
            }
            "llama3" => llama3(own, plain(rotary_dim), original()? as f64)?,
            "yarn" => yarn(own, plain(rotary_dim).collect(), theta, original()? as f64, max_tokens as f64)?,
            _ => {
                let known = "default, linear, dynamic, llama3, yarn and proportional";
                return Err(own.refuse(type_key, format!("but the supported RoPE types are {known}")));
            }
        };
        if let Some(section) = &section {
            // The sections of M-RoPE tell a picture's axes apart. In text they all hold the same position.
            section.ignore(&["type", "mrope_section", "mrope_interleaved", "finetuned", ORIGINAL]);
            section.check_unused()?;
        }
        Ok(rope)
    }

    /// How many numbers of a head are rotated.
    fn rotary_dim(self, config: &Config, section: &Config, rope_type: &str, head_dim: usize) -> Result<usize> {
        const KEY: &str = "partial_rotary_factor";
        config.ignore(&[KEY]);
        let holder = if section.is_set(KEY) { section } else { config };
        let factor = holder.number(KEY)?.unwrap_or(self.partial_rotary_factor);
        let rotary_dim = (head_dim as f64 * factor) as usize;
        let is_proportional = rope_type == "proportional";
        if factor > 1.0 || rotary_dim % 2 == 1 && !is_proportional {
            return Err(holder.refuse(KEY, format!("but must rotate whole pairs of a head of {head_dim}")));
        }
        if factor < 1.0 && self.partial_rotary_factor == 1.0 && !is_proportional {
            holder.warn_of_difference(KEY);
        }
        Ok(rotary_dim)
    }
}

fn read_type<'a>(section: &'a Config, type_key: &str) -> Result<&'a str> {
    match section.text(type_key)? {
        Some(rope_type) => Ok(rope_type),
        None if section.number("factor")?.is_some_and(|factor| factor != 1.0) => {
            Err(section.refuse("factor", "but no rope_type says how to apply it"))
        }
        None => Ok("default"),
    }
}

fn required(section: &Config, key: &str) -> Result<f64> {
    section.number(key)?.ok_or_else(|| section.refuse(key, "but this type of RoPE needs it"))
}

/// Divides a share of a frequency by `factor`, and keeps the rest.
fn interpolated(frequency: f64, factor: f64, share: f64) -> f64 {
    let share = share.clamp(0.0, 1.0);
    frequency * (1.0 - share + share / factor)
}

/// Interpolates the pairs that make few rotations in the original context.
fn llama3(section: &Config, plain: impl Iterator<Item = f64>, original: f64) -> Result<Rope> {
    let factor = required(section, "factor")?;
    let low = required(section, "low_freq_factor")?;
    let high = required(section, "high_freq_factor")?;
    if high < low {
        return Err(section.refuse("high_freq_factor", "but must not be below low_freq_factor"));
    }
    let share = |frequency: f64| (high - original * frequency / TAU) / (high - low).max(f64::MIN_POSITIVE);
    Ok(Rope::new(plain.map(|frequency| interpolated(frequency, factor, share(frequency))), 1.0))
}

/// As [`llama3`], but along a ramp over the pairs, and with sharper attention.
fn yarn(section: &Config, plain: Vec<f64>, theta: f64, original: f64, tokens: f64) -> Result<Rope> {
    let factor = section.number("factor")?.unwrap_or(tokens / original);
    let mscale = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let weights = section.limit("mscale")?.zip(section.limit("mscale_all_dim")?);
    let attention_factor = match (section.number("attention_factor")?, weights) {
        (Some(attention_factor), _) => attention_factor,
        (None, Some((above, below))) => mscale(above) / mscale(below),
        (None, None) => mscale(1.0),
    };
    let pairs = plain.len() as f64;
    let pair_with = |rotations: f64| pairs * (original / (rotations * TAU)).ln() / theta.ln();
    let mut first = pair_with(section.limit("beta_fast")?.unwrap_or(32.0));
    let mut last = pair_with(section.limit("beta_slow")?.unwrap_or(1.0));
    if section.flag("truncate", true)? {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
    let span = if first == last { 0.001 } else { last - first };
    let ramp = |(pair, frequency): (usize, f64)| interpolated(frequency, factor, (pair as f64 - first) / span);
    Ok(Rope::new(plain.into_iter().enumerate().map(ramp), attention_factor as f32))
}
