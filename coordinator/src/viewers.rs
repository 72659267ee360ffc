//! The pages that are watching a run, so that its server lasts until they have seen how the run ended.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::timeout;

/// The longest that a page may wait at a time.
const MAX_WAIT: Duration = Duration::from_secs(5);

/// A page is taken for closed if it is not back this long after its wait. The run's end is held up for no longer.
const GRACE: Duration = Duration::from_secs(3);

const MAX_PAGES: usize = 256;

/// Between two refreshes a page waits here, and not on a timer of its own, and so hears of the run's end at once.
#[derive(Clone, Default)]
pub struct Viewers {
    has_ended: watch::Sender<bool>,
    /// The pages that have yet to see the end, each with the time by which it should be back.
    pages: watch::Sender<HashMap<u64, Instant>>,
}

impl Viewers {
    /// Whether the coordinator has stopped, and the run's folder is up to date.
    pub fn has_ended(&self) -> bool {
        *self.has_ended.borrow()
    }

    /// Returns when the run has ended, or after `limit`.
    pub async fn wait_for_end(&self, limit: Duration) {
        let _ = timeout(limit.min(MAX_WAIT), self.has_ended.subscribe().wait_for(|&has_ended| has_ended)).await;
    }

    /// Notes that `page` is open, and is about to wait for up to `limit`.
    pub fn expect(&self, page: u64, limit: Duration) {
        let now = Instant::now();
        self.pages.send_modify(|pages| {
            pages.retain(|_, due| *due > now);
            if pages.len() < MAX_PAGES {
                pages.insert(page, now + limit.min(MAX_WAIT) + GRACE);
            }
        });
    }

    /// Notes that `page` has fetched all that it shows of the end.
    pub fn release(&self, page: u64) {
        self.pages.send_modify(|pages| _ = pages.remove(&page));
    }

    /// Tells the open pages of the end once the folder is `saved`, and waits for them. With none it returns at once.
    pub(crate) async fn show_end(&self, saved: impl Future) {
        let are_gone = |pages: &HashMap<u64, Instant>| pages.values().all(|&due| due <= Instant::now());
        if !are_gone(&self.pages.borrow()) {
            let _ = timeout(GRACE, saved).await;
        }
        self.has_ended.send_replace(true);
        let _ = timeout(GRACE, self.pages.subscribe().wait_for(are_gone)).await;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn the_end_waits_only_for_open_pages_that_have_not_seen_it() {
        assert!(Viewers::default().show_end(std::future::pending::<()>()).now_or_never().is_some());

        let viewers = Viewers::default();
        [1, 2].into_iter().for_each(|page| viewers.expect(page, Duration::ZERO));
        let mut ending = std::pin::pin!(viewers.show_end(async {}));
        for page in [1, 2] {
            assert!(ending.as_mut().now_or_never().is_none() && viewers.has_ended());
            viewers.release(page);
        }
        assert!(ending.now_or_never().is_some());
    }
}
