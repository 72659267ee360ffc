//! Pins the recipe's bits, and checks how requests become settings.

use brood_egg::{
    Context, Origin, Preset, Prior, Recipe, Request, Rule, Settings, Shape, State, Update, add_votes, member,
};
use brood_es::{Fitness, PairRange, Q16};

fn request(json: &str) -> Request {
    serde_json::from_str(json).unwrap()
}

fn resolved(json: &str) -> Settings {
    request(json).resolve(&Context::default()).unwrap()
}

fn train(settings: &Settings, text: &[u8]) -> State {
    let mut state = settings.first_state();
    for step in 0..settings.steps {
        let shard = settings.shard(step, PairRange::new(0, settings.pairs()));
        let fitness = Fitness::shape(settings.shaping(), &member::evaluate(&state.model(), &shard, text).advantages);
        let mut votes = vec![0; settings.shape.parameters()];
        add_votes(settings.shape, shard.seed, 0, &fitness.values(), &mut votes);
        state.apply(settings.update(step, fitness.energy()), &votes);
    }
    state
}

/// A stored run must resume to its old hash. If this fails, add a recipe; never change these digests.
#[test]
fn recipe_1_keeps_its_bits_and_learns() {
    let text = "one for sorrow, two for mirth, three for a funeral and four for a birth. ".repeat(3);
    for (rule, digest) in
        [(r#""rate": 1.97401"#, 3_255_263_373_825_378_749), (r#""rule": "threshold""#, 9_632_888_898_912_583_680)]
    {
        let shape = r#""hidden": 32, "layers": 2, "population": 128, "seq_len": 8, "steps": 40"#;
        let settings = resolved(&format!(r#"{{"recipe": 1, {shape}, {rule}}}"#));
        let (first, last) = (State::initial(settings.shape, settings.seed), train(&settings, text.as_bytes()));
        let [before, after] = [&first, &last].map(|state| member::score(&state.model(), text.as_bytes()));
        assert!(after < before * 19 / 20, "{rule}: from {before} to {after}");
        assert_eq!(last.digest(), digest, "{rule}");
    }
}

#[test]
fn recipe_2_keeps_its_bits_and_learns() {
    let text = "one for sorrow, two for mirth, three for a funeral and four for a birth. ".repeat(3);
    let shape = r#""hidden": 32, "layers": 2, "population": 128, "seq_len": 8, "steps": 40"#;
    let mut settings = resolved(&format!(r#"{{"recipe": 2, {shape}, "rate": 2.79164}}"#));
    let blind = settings.first_state();
    settings.prior = Some(Prior::of(text.as_bytes()));
    let states = [blind, settings.first_state(), train(&settings, text.as_bytes())];
    let [blind, before, after] = states.each_ref().map(|state| member::score(&state.model(), text.as_bytes()));
    assert!(before < blind * 4 / 5 && after < before * 19 / 20, "from {blind} and {before} to {after}");
    assert_eq!(states[2].digest(), 16_815_919_043_908_770_223);
    assert_eq!(serde_json::from_str::<Settings>(&serde_json::to_string(&settings).unwrap()).unwrap(), settings);
}

#[test]
fn recipe_3_keeps_its_bits_and_only_auto_takes_it_by_default() {
    let text = "one for sorrow, two for mirth, three for a funeral and four for a birth. ".repeat(3);
    let shape = r#""hidden": 32, "layers": 2, "population": 128, "seq_len": 8, "steps": 40"#;
    let mut settings = resolved(&format!(r#"{{"preset": "auto", {shape}, "rate": 2.5, "weight_decay": 0.0004}}"#));
    assert_eq!((settings.recipe, resolved("{}").recipe), (Recipe::Three, Recipe::Two));
    assert!(settings.wants_prior());
    settings.prior = Some(Prior::of(text.as_bytes()));
    assert_eq!(train(&settings, text.as_bytes()).digest(), 11_560_070_745_249_637_870);
}

#[test]
fn recipe_3_refuses_a_single_pair() {
    let resolve =
        |population| request(&format!(r#"{{"recipe": 3, "population": {population}}}"#)).resolve(&Context::default());
    assert!(resolve(2).unwrap_err().to_string().contains("at least 4") && resolve(4).is_ok());
}

#[test]
fn recipe_2_suits_its_rate_to_the_width() {
    let rate = |recipe, hidden| f64::from(resolved(&format!(r#"{{"recipe": {recipe}, "hidden": {hidden}}}"#)).rate);
    for (hidden, square) in [(32, 2.0), (64, 1.0), (96, 8.0 / 3.0), (128, 2.0), (256, 1.0), (2048, 2.0)] {
        assert!((rate(2, hidden) / rate(1, hidden) - f64::sqrt(square)).abs() < 1e-3, "at a width of {hidden}");
    }
}

#[test]
fn the_default_recipe_is_the_newest_that_has_the_rule() {
    let recipes = ["{}", r#"{"rule": "accumulate"}"#, r#"{"rule": "threshold"}"#].map(|json| resolved(json).recipe);
    assert_eq!(recipes, [Recipe::Two, Recipe::Two, Recipe::One]);
}

#[test]
fn a_resume_keeps_its_recipe_unless_another_is_asked_for() {
    let changes = |first: &str, now: &str| {
        let changes = request(now).changes(&request(first), &resolved(first)).unwrap();
        changes.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    };
    assert_eq!(changes(r#"{"recipe": 1}"#, "{}"), "");
    assert_eq!(changes(r#"{"recipe": 1}"#, r#"{"rule": "accumulate"}"#), "");
    assert_eq!(changes("{}", r#"{"recipe": 1}"#), "recipe was 2 and is now 1");
    assert!(changes("{}", r#"{"rule": "threshold"}"#).ends_with("rule was accumulate and is now threshold"));
    assert_eq!(changes(r#"{"rule": "threshold"}"#, "{}"), "rule was threshold and is now accumulate");
}

#[test]
fn presets_fill_what_was_not_asked_for() {
    let small = resolved("{}");
    assert_eq!((small.shape, small.population, small.seq_len), (Shape::new(128, 4).unwrap(), 16_384, 64));
    assert_eq!((small.steps, small.rule, small.noise_scale), (10_000, Rule::Accumulate, Q16::ONE));
    let tiny = resolved(r#"{"preset": "tiny", "layers": 2, "tokens": 10000000}"#);
    assert_eq!((tiny.shape, tiny.population, tiny.steps), (Shape::new(64, 2).unwrap(), 1024, 305));
    assert_eq!("large".parse(), Ok(Preset::Large));
}

#[test]
fn the_default_rate_follows_its_formula() {
    let runs =
        [(1000, 16_384_u32), (1000, 1024), (10_000, 65_536), (256, 1 << 20), (50_000_000, 2), (1, 1 << 26), (1, 2)];
    for (steps, population) in runs {
        for (recipe, stable, factor, power) in [(1, 2.25, 1.8, 0.18), (2, 12.0, 1.8, 0.18), (3, 12.0, 1.4, 0.08)] {
            let population = if recipe == 3 { population.max(4) } else { population };
            let run = format!(r#"{{"recipe": {recipe}, "hidden": 64, "steps": {steps}, "population": {population}}}"#);
            let (rate, share) = (f64::from(resolved(&run).rate), f64::from(population) / 16_384.0);
            let expected =
                (factor * (f64::from(steps) / 1000.0).powf(-0.3) * share.powf(power)).min(stable / share.sqrt());
            assert!((rate - expected.min(2.5)).abs() < 3e-4, "{rate} for {expected}");
        }
    }
}

#[test]
fn short_windows_leave_a_large_population_its_rate() {
    let run = r#""recipe": 1, "steps": 40, "population": 262144"#;
    let rate = |seq_len| resolved(&format!(r#"{{{run}, "seq_len": {seq_len}}}"#)).rate;
    assert_eq!([4, 64, 256].map(rate).map(f64::from), [2.25, 0.5625, 0.5625]);
}

#[test]
fn bad_settings_are_named() {
    for (json, cause) in [
        (r#"{"population": 0}"#, "population is 0"),
        (r#"{"population": 7}"#, "must be even"),
        (r#"{"population": 4294967298}"#, "population is 4294967298"),
        (r#"{"population": 2, "population_per_worker": 2}"#, "not both"),
        (r#"{"seq_len": 4097}"#, "seq-len is 4097"),
        (r#"{"steps": 0}"#, "steps is 0"),
        (r#"{"tokens": 5}"#, "one step takes 1048576"),
        (r#"{"steps": 1, "minutes": 1}"#, "only one of"),
        (r#"{"rate": 0}"#, "rate is 0"),
        (r#"{"rule": "threshold", "rate": 1}"#, "takes no rate"),
        (r#"{"rule": "threshold", "recipe": 2}"#, "belongs to recipe 1"),
        (r#"{"noise_scale": 9}"#, "noise-scale is 9, but must be from 0.3 to 8"),
        (r#"{"weight_decay": 1}"#, "weight-decay is 1, but must be from 0 to 0.05"),
    ] {
        let message = request(json).resolve(&Context::default()).unwrap_err().to_string();
        assert!(message.contains(cause), "{json}: {message}");
    }
}

#[test]
fn stored_settings_read_back_and_are_checked() {
    let settings = resolved(r#"{"rate": 0.123, "seed": 18446744073709551615}"#);
    let stored = serde_json::to_string(&settings).unwrap();
    assert_eq!(serde_json::from_str::<Settings>(&stored).unwrap(), settings);
    // A missing recipe must not become the default, which differs between releases.
    let recipe = r#""recipe":2,"#;
    for (from, to) in [(recipe, r#""recipe":9,"#), (recipe, ""), ("16384", "16383"), (":128", ":100")] {
        assert!(serde_json::from_str::<Settings>(&stored.replace(from, to)).is_err(), "{to}");
    }
}

#[test]
fn a_resume_reuses_what_was_resolved_and_names_what_changed() {
    let first = request(r#"{"population_per_worker": 512, "minutes": 2}"#);
    let run = first.resolve(&Context { workers: 3, origin: None, tokens_per_second: Some(98_304.0) }).unwrap();
    assert_eq!((run.population, run.steps), (1536, 120));
    let changes = |json| request(json).changes(&first, &run).unwrap().iter().map(|c| c.to_string()).collect::<Vec<_>>();
    assert!(changes(r#"{"population_per_worker": 512, "minutes": 2}"#).is_empty());
    assert!(changes(r#"{"preset": "small", "population": 1536, "steps": 120, "seed": 0}"#).is_empty());
    assert_eq!(changes(r#"{"population": 1536, "minutes": 3}"#), ["minutes was 2 and is now 3"]);
    assert_eq!(changes(r#"{"population": 1536, "steps": 240}"#), ["steps was 120 and is now 240"]);
}

#[test]
fn a_run_from_a_model_takes_its_shape_and_draws_fresh_noise() {
    let origin = Origin { shape: Shape::new(96, 3).unwrap(), digest: 77 };
    let context = Context { origin: Some(origin), ..Context::default() };
    let (fresh, continued) = (resolved("{}"), request("{}").resolve(&context).unwrap());
    assert_eq!(continued.shape, origin.shape);
    assert_ne!(continued.step_seed(0), fresh.step_seed(0));
    assert!(request(r#"{"hidden": 64}"#).resolve(&context).unwrap_err().to_string().contains("3 × 96"));
}

#[test]
fn the_threshold_rises_from_nothing_to_one_chance_in_sixteen() {
    let settings = resolved(r#"{"rule": "threshold", "steps": 3000}"#);
    // Two-sided normal quantiles of 1, 1/2, 1/6 and 1/16.
    for (step, deviations) in [(0, 0.0), (200, 0.6745), (1000, 1.383), (2999, 1.863)] {
        assert!((f64::from(settings.schedule().at(step, 3000)) - deviations).abs() < 1e-3, "step {step}");
    }
    assert_eq!(settings.update(200, 100), Update::Threshold { matrix: 2300, vector: 124 });
}
