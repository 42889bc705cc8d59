//! How much one request may ask of Redis in one round. A read that is not allowed is *deferred* to
//! a later round.
//!
//! Nothing says how large a SKU is until it has been read. So a batch starts with a *sample* of
//! the SKUs whose size is unknown, and the others follow, as many as fit by the sample's mean.

use std::cell::Cell;

/// The sample has one SKU in this many, so only a shorter run of wide SKUs can escape it.
const SAMPLE_STRIDE: usize = 16;
/// A round of up to this many SKUs is sent whole.
const SMALL_ROUND: usize = 8;
/// A longer round sends this many at the start, so a few misses among hits need no second round.
const LEADING_SAMPLES: usize = 2;

#[derive(Default)]
pub struct Allowance {
    bytes: Cell<usize>,
    /// `None` while the size of the round's SKUs is unknown.
    bytes_per_sku: Cell<Option<usize>>,
    leading_samples: Cell<usize>,
    /// How many SKUs of unknown size are passed over before the next sample.
    gap: Cell<usize>,
}

impl Allowance {
    pub fn begin_round(&self, skus: usize, bytes_per_sku: Option<usize>) {
        self.bytes.set(usize::MAX);
        self.bytes_per_sku.set(bytes_per_sku);
        self.leading_samples.set(match skus {
            ..=SMALL_ROUND => skus,
            _ => LEADING_SAMPLES,
        });
        if skus > SMALL_ROUND {
            self.gap.set(fastrand::usize(..SAMPLE_STRIDE));
        }
    }

    /// Call it when the round leaves a queue, since memory may have become short while it waited.
    pub fn limit_to(&self, bytes: usize) {
        self.bytes.update(|left| left.min(bytes));
    }

    pub fn bytes_per_sku(&self) -> Option<usize> {
        self.bytes_per_sku.get()
    }

    pub fn is_spent(&self) -> bool {
        self.bytes.get() == 0
    }

    pub fn spend(&self, bytes: usize) {
        self.bytes.update(|left| left.saturating_sub(bytes));
    }

    /// Whether the next SKU may be fetched though its size is unknown.
    pub fn take_sample(&self) -> bool {
        let leading = self.leading_samples.get();
        self.leading_samples.set(leading.saturating_sub(1));
        let gap = self.gap.get();
        self.gap
            .set(gap.checked_sub(1).unwrap_or(SAMPLE_STRIDE - 1));
        leading > 0 || gap == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(skus: usize) -> Vec<usize> {
        let allowance = Allowance::default();
        allowance.begin_round(skus, None);
        (0..skus).filter(|_| allowance.take_sample()).collect()
    }

    #[test]
    fn a_small_round_is_sent_whole() {
        assert_eq!(sample(8), [0, 1, 2, 3, 4, 5, 6, 7]);
    }

    #[test]
    fn a_sample_is_small_and_has_no_long_gap() {
        let sample = sample(128);
        assert!(sample.len() <= 10 && sample[sample.len() - 1] >= 112);
        assert!(sample.windows(2).all(|pair| pair[1] - pair[0] <= 16));
    }
}
