//! The progress of a model's download.

use brood_models::internal::Download;

use super::log;
use super::meter::Meter;
use super::units::short;

/// Names each file that is fetched, and shows how far it is.
pub fn downloads() -> impl FnMut(Download<'_>) {
    let quiet = std::env::var("HF_HUB_DISABLE_PROGRESS_BARS");
    let quiet = quiet.is_ok_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
    let mut current = String::new();
    let mut meter = Meter::new(0.0);
    move |Download { file, done, total }| {
        if quiet {
            return;
        }
        let share = total.map_or(0.0, |total| done as f64 / total.max(1) as f64);
        let size = || total.map_or_else(|| "unknown size".into(), |total| format!("{}B", short(total as f64)));
        if current != file {
            current = file.into();
            meter = Meter::new(share);
            log::line(&format!("downloading {file} ({})", size()));
        }
        meter.show(share, || format!("{}B of {}", short(done as f64), size()));
    }
}
