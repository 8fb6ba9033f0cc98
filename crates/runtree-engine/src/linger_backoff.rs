//! Exponential back-off for lingers: short speculative delays that help only while the workload
//! keeps its pattern.

/// The number of lingers to skip after one times out, since that has only added latency. It doubles
/// with each consecutive timeout, up to `MAX_SKIP_COUNT`.
const MIN_SKIP_COUNT: u64 = 8;
const MAX_SKIP_COUNT: u64 = 1_024;

pub(super) struct LingerBackoff {
    remaining_skip_count: u64,
    next_skip_count: u64,
}

impl LingerBackoff {
    /// See [`crate::config::RuntimeOptions::linger_warm_up_count`].
    pub fn new(warm_up_count: Option<u64>) -> Self {
        Self {
            remaining_skip_count: warm_up_count.unwrap_or(u64::MAX),
            next_skip_count: MIN_SKIP_COUNT,
        }
    }

    pub fn should_linger(&mut self) -> bool {
        if self.remaining_skip_count == 0 {
            return true;
        }
        self.remaining_skip_count -= 1;
        false
    }

    pub fn record_result(&mut self, timed_out: bool) {
        if timed_out {
            self.remaining_skip_count = self.next_skip_count;
            self.next_skip_count = MAX_SKIP_COUNT.min(self.next_skip_count * 2);
        } else {
            self.remaining_skip_count = 0;
            self.next_skip_count = MIN_SKIP_COUNT;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skip_count_doubles_after_each_timeout_and_resets_after_a_success() {
        let mut backoff = LingerBackoff::new(Some(MIN_SKIP_COUNT));
        assert!(!backoff.should_linger());
        let mut count_skips_after = |timed_out| {
            backoff.record_result(timed_out);
            std::iter::repeat_with(|| backoff.should_linger())
                .take_while(|should_linger| !should_linger)
                .count()
        };
        assert_eq!(
            [true; 9].map(&mut count_skips_after),
            [8, 16, 32, 64, 128, 256, 512, 1_024, 1_024]
        );
        assert_eq!([false, false, true].map(count_skips_after), [0, 0, 8]);
    }
}
