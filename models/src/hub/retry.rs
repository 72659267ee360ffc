//! When to ask the hub again.

use std::time::Duration;

use crate::error::{Error, Result};

/// The waits before each new try, where the hub names none.
const PAUSES: [Duration; 3] = [Duration::from_millis(200), Duration::from_millis(600), Duration::from_millis(1800)];
/// The hub counts requests over five minutes, so it has no cause to ask for much more.
const MAX_WAIT: Duration = Duration::from_secs(360);
/// How often in a row a wait that the hub names is obeyed.
const MAX_NAMED_WAITS: usize = 5;

/// A failed request. Only an [`Error::Download`] is worth another try.
pub(super) struct Failure {
    pub(super) error: Error,
    pub(super) retry_after: Option<Duration>,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, retry_after: None }
    }
}

/// The tries that have failed in a row.
#[derive(Default)]
pub(super) struct Backoff {
    pauses: usize,
    named_waits: usize,
}

impl Backoff {
    /// Waits for the next try, or gives the error if there is to be none.
    pub(super) fn wait(&mut self, Failure { error, retry_after }: Failure) -> Result<()> {
        let wait = match (&error, retry_after) {
            (Error::Download(_), Some(wait)) if wait > MAX_WAIT || self.named_waits == MAX_NAMED_WAITS => {
                return Err(error.reworded(|cause| format!("{cause}, in {} s at the earliest", wait.as_secs())));
            }
            (Error::Download(_), Some(wait)) => {
                tracing::warn!("the hub is busy, and asks for a wait of {} s", wait.as_secs());
                self.named_waits += 1;
                wait.max(PAUSES[0])
            }
            (Error::Download(_), None) if self.pauses < PAUSES.len() => {
                self.pauses += 1;
                PAUSES[self.pauses - 1]
            }
            _ => return Err(error),
        };
        std::thread::sleep(wait);
        Ok(())
    }
}

/// The wait in a `Retry-After` header, which is seconds or a date, or else in the hub's own `RateLimit` header.
pub(super) fn named_wait(retry_after: Option<&str>, rate_limit: Option<&str>) -> Option<Duration> {
    let seconds = |text: &str| Duration::try_from_secs_f64(text.trim().parse().ok()?).ok();
    let Some(retry_after) = retry_after else {
        return rate_limit?.split(';').find_map(|part| seconds(part.trim().strip_prefix("t=")?));
    };
    seconds(retry_after).or_else(|| {
        let date = chrono::DateTime::parse_from_rfc2822(retry_after).ok()?;
        Some((date.to_utc() - chrono::Utc::now()).to_std().unwrap_or_default())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_named_in_seconds_or_by_a_date() {
        let seconds = |retry_after, rate_limit| named_wait(retry_after, rate_limit).map(|wait| wait.as_secs());
        assert_eq!(seconds(Some("7"), Some("t=9")), Some(7));
        assert_eq!(seconds(None, Some(r#""resolvers";r=0;t=55"#)), Some(55));
        assert_eq!(seconds(Some("Wed, 21 Oct 2015 07:28:00 GMT"), None), Some(0));
        assert!(seconds(Some("Fri, 01 Jan 2100 00:00:00 GMT"), None) > Some(1 << 20));
        assert_eq!([seconds(Some("soon"), None), seconds(Some("-1"), None), seconds(None, None)], [None; 3]);
    }
}
