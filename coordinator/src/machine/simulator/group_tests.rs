//! Eight ranks whose NCCL is slow to connect, or never does.

use super::Simulation;
use super::scenario::Scenario;
use crate::event::Event;
use crate::machine::Seconds;
use crate::options::UpdateMode;

fn eight_ranks(connect_time: Seconds, step_time: Seconds, steps: u64) -> Scenario {
    let mut scenario = Scenario::healthy(vec![8.0 * step_time; 8], 800, steps);
    scenario.options.update = UpdateMode::AllReduce;
    scenario.connect_time = connect_time;
    scenario
}

/// When the run said that it was waiting for its ranks.
fn waits(simulation: &Simulation) -> Vec<Seconds> {
    let is_wait = |event: &Event| matches!(event, Event::Notice(text) if text.contains("for 8 ranks to connect"));
    simulation.events.iter().filter(|(_, event)| is_wait(event)).map(|&(time, _)| time).collect()
}

#[test]
fn a_calibration_leaves_out_the_time_that_its_group_takes_to_form() {
    let speed = |connect_time| {
        let mut scenario = eight_ranks(connect_time, 0.04, 10_000);
        scenario.plan.calibration = Some(2.0);
        let mut simulation = Simulation::healthy(scenario);
        simulation.run_until(|simulation| simulation.calibrated_speed.is_some());
        simulation.calibrated_speed.unwrap()
    };
    let ratio = speed(3.7) / speed(0.01);
    assert!((0.95..1.05).contains(&ratio), "{ratio}");
}

#[test]
fn a_slow_start_is_told_of_and_keeps_the_group() {
    for (connect_time, notices) in [(1.0, 0), (7.0, 1), (55.0, 1)] {
        let mut simulation = Simulation::healthy(eight_ranks(connect_time, 0.04, 20));
        simulation.run_to_step(19);
        assert_eq!(simulation.machine().status().update, "allreduce");
        assert!(!simulation.has_said("no all-reduce"));
        assert_eq!(waits(&simulation).len(), notices);
        simulation.finish();
    }
}

#[test]
fn ranks_that_never_connect_take_a_tenth_of_the_run_at_most() {
    let mut simulation = Simulation::healthy(eight_ranks(f64::INFINITY, 10.0, 70));
    simulation.finish();
    assert!(simulation.has_said("8 ranks did not connect in 61 s"));
    let [first, second] = waits(&simulation)[..] else { panic!("{:?}", waits(&simulation)) };
    assert!(second - first > 11.0 * 60.0, "{first} and {second}");
}
