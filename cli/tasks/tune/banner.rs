//! What a tuning run says of itself as it starts and ends.

use brood_coordinator::{Start, Summary};
use brood_models::tune::Recipe;
use brood_worker::tune::{Settings, Setup};

use crate::screen::progress::{banner, count_devices};
use crate::screen::units::{counted, grouped, rate, time};

pub fn describe_model(setup: &Setup) -> String {
    let dtype = setup.dtype.as_ref().map(|dtype| format!(", run in {dtype}"));
    format!("{}{}", setup.model.display(), dtype.unwrap_or_default())
}

pub fn describe_rewards(setup: &Setup) -> String {
    let weights = setup.policy.reward_weights.iter().copied().chain(std::iter::repeat(1.0));
    let describe = |(reward, weight)| if weight == 1.0 { format!("{reward}") } else { format!("{weight} × {reward}") };
    setup.rewards.iter().zip(weights).map(describe).collect::<Vec<_>>().join(" + ")
}

pub fn describe_recipe(recipe: &Recipe) -> String {
    let Recipe { version, noise, learning_rate, weight_decay } = recipe;
    format!("{version}, rate {learning_rate:.4}, noise {noise:.4}, weight-decay {weight_decay}")
}

pub fn announce(start: &Start) {
    let settings = serde_json::from_value(serde_json::json!(start.profile.settings));
    let settings: Settings = settings.expect("the profile was made from a tuning run's settings");
    let population = u64::from(settings.population);
    let answers = counted(settings.setup.generation.max_tokens as u64, "token");
    let resumed = if start.step > 0 { format!("; resuming after step {}", grouped(start.step)) } else { String::new() };
    let steps = counted(start.steps, "step");
    let budget = match start.profile.time_budget {
        Some(seconds) => format!("{}, which is about {steps}", time(seconds)),
        None => format!("{steps}, {}", counted(start.steps * population, "rollout")),
    };
    banner("model", &describe_model(&settings.setup));
    banner("reward", &describe_rewards(&settings.setup));
    banner("step", &format!("population {}, with answers of up to {answers}", grouped(population)));
    banner("budget", &format!("{budget}{resumed}"));
    banner("held-out", &counted(settings.held_out.into(), "prompt"));
    banner("recipe", &format!("{}, seed {}", describe_recipe(&settings.recipe), settings.seed));
    banner("devices", &count_devices(&start.devices));
    let step_seconds = start.profile.tokens_per_step() as f64 / start.tokens_per_second;
    if step_seconds.is_finite() && start.profile.time_budget.is_none() {
        let seconds = time((start.steps - start.step) as f64 * step_seconds);
        banner(
            "expected",
            &format!("about {seconds} of steps, at {} rollouts/s", rate(population as f64 / step_seconds)),
        );
    }
}

pub fn summarize(summary: &Summary) -> Vec<(&'static str, String)> {
    let fact = |key: &str| summary.facts.get(key).and_then(|value| value.as_f64());
    let rollouts = fact("rollouts").unwrap_or_default();
    let work = format!("{}, {}", counted(summary.steps, "step"), counted(rollouts as u64, "rollout"));
    let speed = rate(rollouts / summary.seconds.max(1e-9));
    let base = fact("base_valid_reward").map(|base| format!(", from the base's {base:.4}"));
    let mut fields = vec![
        ("tuned", format!("{work} in {}, at {speed} rollouts/s", time(summary.seconds))),
        ("held-out", format!("{:.4}{}", summary.valid, base.unwrap_or_default())),
    ];
    fields.extend(
        fact("kl_from_base").map(|kl| ("KL", format!("{kl:.4} nats a token from the base, on unrelated text"))),
    );
    let skipped = fact("skipped").filter(|&skipped| skipped > 0.0);
    fields.extend(skipped.map(|skipped| ("skipped", counted(skipped as u64, "answer"))));
    fields
}
