//! What is worth saying about a run's settings before it takes the user's time.

use brood_egg::{Budget, Context, Fleet, Preset, Request, Settings};

use crate::screen::units::{counted, grouped};

/// With fewer steps than this, the same tokens teach more when they are spent on a smaller population.
const FEW_STEPS: u64 = 200;
/// With more steps than this, a GPU learns more from the same tokens with a population of [`AMPLE_POPULATION`].
const MANY_STEPS: u64 = 20_000;
const AMPLE_POPULATION: u32 = 65_536;
const LONG_SECONDS: f64 = 3600.0;
/// A shorter run loses too little to be worth a warning about its model's size.
const SHORT_SECONDS: f64 = 10.0;
/// A model with so many times the weights of the one that `auto` would choose learns clearly less.
const OVERSIZED: usize = 2;

/// The fleet that a run starts on.
pub struct FleetSize {
    pub workers: u64,
    /// The pairs that fill its largest GPU once, or 0 if it has none.
    pub granule: u32,
    pub expected_seconds: f64,
}

pub fn warnings(settings: &Settings, fleet: &FleetSize) -> Vec<String> {
    let mut warnings = Vec::new();
    if settings.steps < FEW_STEPS {
        let steps = counted(settings.steps, "step");
        warnings.push(format!(
            "the budget leaves only {steps}, too few to learn much; raise it, or lower --population or --seq-len"
        ));
    }
    let each = u64::from(settings.population) / fleet.workers.max(1);
    let enough = 2 * u64::from(fleet.granule);
    if 3 * each < 2 * enough {
        warnings.push(format!(
            "each GPU gets {} members, too little work to keep it busy; use --population {} or more",
            grouped(each),
            enough * fleet.workers,
        ));
    }
    if fleet.granule > 0 && settings.steps > MANY_STEPS && settings.population < AMPLE_POPULATION {
        warnings.push(format!(
            "the budget makes {}; the same tokens teach more with --population {AMPLE_POPULATION} or more",
            counted(settings.steps, "step"),
        ));
    }
    if fleet.granule == 0 && fleet.expected_seconds > LONG_SECONDS && is_larger_than_tiny(settings) {
        warnings.push("this run takes over an hour on the CPU; --preset tiny learns something in minutes".to_owned());
    }
    warnings
}

/// Points to `--preset auto`, if the run `has_warnings` or its model is too large for its budget.
pub fn cure(settings: &Settings, fleet: &FleetSize, has_warnings: bool) -> Option<String> {
    const CURE: &str = "--preset auto chooses a model and a population that suit the budget and the devices";
    if has_warnings {
        return Some(CURE.into());
    }
    let seconds = fleet.expected_seconds;
    let gpus = if fleet.granule > 0 { fleet.workers as usize } else { 0 };
    let tokens_per_second = (settings.steps * settings.tokens_per_step()) as f64 / seconds;
    let measured = Fleet::measured(settings.shape, tokens_per_second, &vec![fleet.granule; gpus]);
    let suited = measured.shape(Budget::Seconds(seconds), u64::MAX);
    let is_oversized = settings.shape.parameters() > OVERSIZED * suited.parameters();
    (is_oversized && seconds > SHORT_SECONDS && settings.origin.is_none())
        .then(|| format!("in this time a model of {suited} learns more than one of {}; {CURE}", settings.shape))
}

fn is_larger_than_tiny(settings: &Settings) -> bool {
    let tiny = Request { preset: Some(Preset::Tiny), ..Request::default() }.resolve(&Context::default());
    let work = |settings: &Settings| u128::from(settings.tokens_per_step()) * settings.shape.parameters() as u128;
    tiny.is_ok_and(|tiny| work(settings) > work(&tiny))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advise(preset: Preset, steps: u64, workers: u64, granule: u32, expected_seconds: f64) -> String {
        let request = Request { preset: Some(preset), steps: Some(steps), ..Request::default() };
        warnings(&request.resolve(&Context::default()).unwrap(), &FleetSize { workers, granule, expected_seconds })
            .concat()
    }

    #[test]
    fn auto_is_named_where_a_model_is_too_large_for_its_budget() {
        let cure = |layers, steps, expected_seconds| {
            let request = Request { layers: Some(layers), steps: Some(steps), ..Request::default() };
            let fleet = FleetSize { workers: 1, granule: 8448, expected_seconds };
            cure(&request.resolve(&Context::default()).unwrap(), &fleet, false)
        };
        assert!(cure(4, 15_000, 40.0).unwrap().starts_with("in this time a model of 1 × 96 learns more"));
        assert_eq!((cure(1, 30_000, 30.0), cure(4, 1000, 3.0)), (None, None));
    }

    #[test]
    fn each_warning_comes_only_when_it_is_due() {
        assert_eq!(advise(Preset::Small, 200, 1, 8448, 9000.0), "");
        assert!(advise(Preset::Small, 199, 2, 4096, 9000.0).starts_with("the budget leaves only 199 steps"));
        assert!(advise(Preset::Small, 200, 4, 4096, 9000.0).ends_with("use --population 32768 or more"));
        assert!(advise(Preset::Small, 20_001, 1, 8448, 60.0).ends_with("with --population 65536 or more"));
        assert_eq!(advise(Preset::Small, 20_000, 1, 8448, 60.0) + &advise(Preset::Large, 90_000, 1, 8448, 60.0), "");
        assert!(advise(Preset::Small, 200, 1, 0, 3601.0).contains("--preset tiny"));
        assert_eq!(advise(Preset::Small, 200, 1, 0, 3599.0), "");
        assert_eq!(advise(Preset::Tiny, 900_000, 1, 0, 9000.0), "");
    }
}
