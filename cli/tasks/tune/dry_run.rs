//! `--dry-run`: all the checks of a tuning run that need no device, and its plan.

use brood_models::tune::{Inspection, default_population, inspect};
use brood_reward::{Answer, TrainerState};
use brood_worker::tune::{Prompts, Rewards};
use serde_json::json;

use super::banner::{describe_model, describe_recipe, describe_rewards};
use super::open::{Checked, check, describe_data};
use super::request::DEFAULT_STEPS;
use super::{StoredRun, saved};
use crate::failure::{Failure, Result};
use crate::options::{JsonFlag, TuneFlags};
use crate::screen::downloads::downloads;
use crate::screen::output;
use crate::screen::units::{counted, grouped, short};

/// No weights are loaded, so the rewards are tried on this answer to the first few prompts.
const TRIAL_ANSWER: &str = "This answer only tries the reward, 1 2 3.";
const TRIAL_PROMPTS: usize = 4;

/// `workers` is what was asked for, or else 1.
pub fn dry_run(flags: &TuneFlags, workers: u32, rewards: &Rewards, format: &JsonFlag) -> Result<()> {
    let Checked { inputs, data, valid, rewards } = check(flags, workers, rewards)?;
    let setup = &inputs.setup;
    let stored = StoredRun::in_folder(&flags.out)?;
    if let Some(stored) = &stored {
        inputs.check_against(stored, &flags.out, saved::has_finished(&flags.out))?;
    }

    // Another run's model has the shapes and the tokenizer of that run's base.
    let model = match StoredRun::in_folder(&setup.model)? {
        Some(earlier) => saved::exported(&setup.model).unwrap_or(earlier.settings.setup.model),
        None => setup.model.clone(),
    };
    let mut options = brood_models::Options::default();
    options.dtype = setup.dtype.clone();
    options.tokenizer = setup.tokenizer.clone();
    let Inspection { reader, weight_bytes } = inspect(&model, &options, &mut downloads())?;
    let prompts = Prompts::of_run(&data, valid.as_ref(), &reader, &setup.generation).map_err(Failure::Usage)?;
    let longest = prompts.all.iter().map(|prompt| prompt.ids.len()).max().unwrap_or(0);

    let token_ids = reader.prompt_ids(&brood_models::Prompt::Text(TRIAL_ANSWER.into())).unwrap_or_default();
    let answer = |example| Answer { example, completion: TRIAL_ANSWER.into(), token_ids: token_ids.clone() };
    let mut job = rewards.pool.job(TrainerState { max_steps: 1, ..TrainerState::default() });
    job.submit(data.examples().iter().take(TRIAL_PROMPTS).cloned().map(answer))?;
    let tried: Vec<Option<f64>> = job.collect(|| false)?.answers.iter().map(|score| score.total).collect();

    let request = &inputs.request;
    let population = stored.as_ref().map(|stored| stored.settings.population).or(request.population(workers)?);
    let steps = request.minutes.is_none().then(|| request.steps.unwrap_or(DEFAULT_STEPS));
    let mut recipe = population.zip(steps).map(|(population, steps)| request.recipe(population, steps)).transpose()?;
    recipe = stored.as_ref().map(|stored| stored.settings.recipe).or(recipe);

    let values: Vec<String> = tried.iter().map(|total| total.map_or("None".into(), |it| it.to_string())).collect();
    let [on_cpus, on_gpu] = [false, true].map(|is_gpu| grouped(default_population(is_gpu, None, usize::MAX).into()));
    let members =
        population.map_or(format!("up to {on_gpu} for each GPU, or {on_cpus} on CPUs"), |it| grouped(it.into()));
    let lengths =
        format!("{} tokens on average and {} at most", grouped(prompts.mean_tokens() as u64), grouped(longest as u64));
    let text = output::fields([
        ("run", format!("{} in {}", if stored.is_some() { "resumes" } else { "starts" }, flags.out.display())),
        (
            "model",
            format!("{}; {}B on each device, before its KV cache", describe_model(setup), short(weight_bytes as f64)),
        ),
        ("data", describe_data(inputs.sizes)),
        ("prompts", format!("{lengths}; all start with the same {}", grouped(prompts.prefix_tokens as u64))),
        ("reward", format!("{}, which gave a made-up answer {}", describe_rewards(setup), values.join(", "))),
        (
            "step",
            format!(
                "population {members}, with answers of up to {}",
                counted(setup.generation.max_tokens as u64, "token")
            ),
        ),
        ("budget", steps.map_or(format!("{} minutes", request.minutes.unwrap_or_default()), |it| counted(it, "step"))),
        ("recipe", recipe.as_ref().map_or("follows from the devices and the budget".into(), describe_recipe)),
    ]);
    let plan = json!({
        "resumes": stored.is_some(),
        "settings": setup,
        "population": population,
        "steps": steps,
        "minutes": request.minutes,
        "recipe": recipe,
        "weight_bytes": weight_bytes,
        "prompts": inputs.sizes.data,
        "valid_prompts": inputs.sizes.valid,
        "mean_prompt_tokens": prompts.mean_tokens(),
        "max_prompt_tokens": longest,
        "prefix_tokens": prompts.prefix_tokens,
        "trial_rewards": tried,
    });
    output::result(format, &plan, &text)
}
