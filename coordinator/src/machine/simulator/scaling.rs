//! Tuning the shape of Qwen3-1.7B on fleets of H200s, from the costs that one has shown. `docs/scaling.md` has the
//! method and the results.

use super::Simulation;
use super::rollouts::RolloutCosts;
use super::scenario::Scenario;
use crate::machine::Seconds;

const PAIRS_PER_GPU: u32 = 1024;
/// The first steps are left out, since the coordinator is still learning the workers' speeds.
const WARM_UP_STEPS: usize = 2;
const STEPS: u64 = 6;

/// From `brood bench tune`, with prompts of 128 tokens. The answers' lengths and the reward's time are assumed.
const COSTS: RolloutCosts = RolloutCosts {
    slots: 420,
    prefill: 0.75e-3,
    pass: 2.9e-3,
    token: 13e-6,
    median_tokens: 256.0,
    spread: 0.6,
    max_tokens: 1024,
    reward: 10e-3,
    reward_processes: 8,
    poll: 0.5,
};
/// Every GPU sums the votes of all the fleet's pairs. Here each pair votes, which is the worst case.
const UPDATE_PER_PAIR: Seconds = 10.1e-6;
const UPDATE_FIXED: Seconds = 16e-3;
/// From `brood bench fleet`.
const ORDER: Seconds = 51e-6;

/// The mean time of a step whose population grows with the fleet.
fn step_time(gpus: u32) -> Seconds {
    let pairs = gpus * PAIRS_PER_GPU;
    // One GPU has no neighbours to even out its luck, so it takes more steps.
    let steps = STEPS.max(u64::from(64 / gpus));
    let mut scenario = Scenario::healthy(vec![1.0; gpus as usize], pairs, steps).for_reward();
    scenario.rollout_costs = COSTS;
    scenario.update_share = UPDATE_FIXED + f64::from(pairs) * UPDATE_PER_PAIR;
    scenario.order_time = ORDER;
    scenario.answers_differ = true;
    scenario.options.worker_timeout = crate::FleetOptions::default().worker_timeout;
    let mut simulation = Simulation::healthy(scenario);
    simulation.stall_limit = 600.0;
    simulation.run_to_step(steps as usize);
    let timed = &simulation.disk.entries[WARM_UP_STEPS..];
    timed.iter().map(|entry| entry.cost.step).sum::<f64>() / timed.len() as f64
}

#[test]
fn sixty_four_simulated_gpus_keep_nine_tenths_of_their_speed() {
    let efficiency = step_time(1) / step_time(64);
    assert!((0.9..1.0).contains(&efficiency), "{efficiency}");
}

#[test]
#[ignore = "prints the table for docs/scaling.md"]
fn table() {
    let alone = step_time(1);
    for gpus in [1, 2, 8, 32, 64, 128, 256, 512, 1024] {
        let step = step_time(gpus);
        let rollouts_per_second = f64::from(2 * gpus * PAIRS_PER_GPU) / step;
        println!("| {gpus} | {step:.1} s | {rollouts_per_second:.0} | {:.0}% |", 100.0 * alone / step);
        assert!(step > 0.99 * alone, "no fleet beats as many separate GPUs");
    }
}
