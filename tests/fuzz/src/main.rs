//! Every fuzz target, in one libFuzzer program. `FUZZ_TARGET` chooses one, by the name of its
//! folder in `seeds/`.

#![no_main]
#![allow(
    clippy::unwrap_used,
    reason = "a panic is how a target reports a fault"
)]

mod capture;
mod hello;
mod proxy_protocol;
mod query;
mod record_layer;
mod resp;
mod tables;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").unwrap().as_str() {
        "capture" => capture::check,
        "hello" => hello::check,
        "proxy-protocol" => proxy_protocol::check,
        "query" => query::check,
        "record-layer" => record_layer::check,
        "resp" => resp::check,
        "text" => tables::text,
        "ods" => tables::ods,
        "workbook" => tables::workbook,
        other => panic!("there is no fuzz target {other:?}"),
    });

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
