//! The random seed of every seeded test. It is fixed, so that runs repeat, unless `HARNESS_SEED`
//! is a number or `fresh`.

use std::sync::LazyLock;

use proptest::test_runner::{Config as ProptestConfig, RngSeed};

const DEFAULT_SEED: u64 = 1;

static SEED: LazyLock<u64> =
    LazyLock::new(
        || match std::env::var("HARNESS_SEED").unwrap_or_default().as_str() {
            "" => DEFAULT_SEED,
            "fresh" => fastrand::u64(..),
            number => number
                .parse()
                .expect("HARNESS_SEED must be a whole number or `fresh`"),
        },
    );

/// Returns this process's seed, and prints it, so that a failed test's output says how to repeat it.
pub fn get() -> u64 {
    eprintln!("repeat with HARNESS_SEED={}", *SEED);
    *SEED
}

/// The configuration of a property test that tries `cases` inputs drawn from the seed.
pub fn proptest(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(get()),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}
