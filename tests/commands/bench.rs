//! The benchmarks report what they did. How fast that was is no test's business.

use crate::harness::Desk;

#[test]
fn bench_train_accounts_for_a_whole_step() {
    let desk = Desk::new();
    let report = desk.run("bench train --preset tiny --population 128 --steps 3 --json").json();
    let number = |key: &str| report[key].as_f64().unwrap();
    let close = |one: f64, other: f64| assert!((one / other - 1.0).abs() < 1e-6, "{report}");
    assert_eq!(report["steps"], 3);
    assert!(report["device"].as_str().unwrap().contains("CPU"));
    close(number("tokens_per_second") * number("step_seconds"), 128.0 * 32.0);
    close(number("int8_ops_per_second") / number("tokens_per_second"), 2.0 * (12.0 * 64.0 * 64.0 + 256.0 * 64.0));
    close(number("share_of_limit") * number("int8_limit"), number("int8_ops_per_second"));
    assert!(number("forward_seconds") > 0.0 && number("update_seconds") > 0.0, "{report}");
}

#[test]
fn bench_fleet_steps_its_stand_ins() {
    let report = Desk::new().run("bench fleet --workers 3 --population 4096 --steps 3 --json").json();
    assert!(report["tokens_per_second"].as_f64().unwrap() > 0.0 && report["device"].is_string(), "{report}");
}
