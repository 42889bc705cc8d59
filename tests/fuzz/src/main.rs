//! Every fuzz target, in one libFuzzer program. `FUZZ_TARGET` chooses one, by the name of its
//! folder in `seeds/`.

#![no_main]
#![allow(
    clippy::unwrap_used,
    reason = "a panic is how a target reports a fault"
)]

mod query;
mod resp;
mod tables;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").unwrap().as_str() {
        "query" => query::check,
        "resp" => resp::check,
        "text" => tables::text,
        "workbook" => tables::workbook,
        other => panic!("there is no fuzz target {other:?}"),
    });

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
