//! Numbers for people to read.

/// `1,048,576`.
pub fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// `1 step` or `1,000 steps`.
pub fn counted(number: u64, thing: &str) -> String {
    format!("{} {thing}{}", grouped(number), if number == 1 { "" } else { "s" })
}

/// Three digits and a prefix: `1.05M`.
pub fn short(mut number: f64) -> String {
    let mut prefixes = ["k", "M", "G", "T", "P", "E"].into_iter();
    let mut prefix = "";
    while number >= 999.5 {
        let Some(next) = prefixes.next() else { break };
        number /= 1000.0;
        prefix = next;
    }
    let decimals = if prefix.is_empty() { 0 } else { usize::from(number < 99.95) + usize::from(number < 9.995) };
    format!("{number:.decimals$}{prefix}")
}

/// A speed that may be small: `4.9`, or as [`short`] has it.
pub fn rate(per_second: f64) -> String {
    match per_second {
        ..0.995 => format!("{per_second:.2}"),
        ..99.95 => format!("{per_second:.1}"),
        _ => short(per_second),
    }
}

/// A value of an objective: `2.5000 bits per byte`, or the bare number if it has no unit.
pub fn score(value: f64, unit: &str) -> String {
    format!("{value:.4} {unit}").trim_end().to_owned()
}

/// The two largest units: `12.3 ms`, `4.2 s` or `2 h 5 min`.
pub fn time(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        _ if seconds < 0.01 => format!("{:.2} ms", seconds * 1e3),
        _ if seconds < 1.0 => format!("{:.1} ms", seconds * 1e3),
        0..10 => format!("{seconds:.1} s"),
        10..60 => format!("{whole} s"),
        60..3600 => format!("{} min {} s", whole / 60, whole % 60),
        3600..86_400 => format!("{} h {} min", whole / 3600, whole / 60 % 60),
        _ => format!("{} d {} h", whole / 86_400, whole / 3600 % 24),
    }
}

/// `7 s left`, in whole seconds.
pub fn left(seconds: f64) -> String {
    let seconds = seconds.ceil();
    if seconds < 10.0 { format!("{seconds} s left") } else { format!("{} left", time(seconds)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_round_into_the_next_unit() {
        assert_eq!([0, 999, 1_048_006].map(grouped), ["0", "999", "1,048,006"]);
        assert_eq!([12.0, 999.6, 9996.0, 2.304e8].map(short), ["12", "1.00k", "10.0k", "230M"]);
        assert_eq!(
            [0.0123, 4.24, 59.7, 7500.0, 9e4].map(time),
            ["12.3 ms", "4.2 s", "1 min 0 s", "2 h 5 min", "1 d 1 h"]
        );
    }
}
