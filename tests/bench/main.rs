//! `everyhop bench` and `everyhop demo`.
//!
//! A figure is checked against a delay that the test itself injects, never against the machine's speed.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod accuracy;
mod cleanup;
mod demo;
mod mock;
mod saved;
mod stack;
mod target;
mod urls;

use harness::{Output, Run, everyhop};
use serde_json::Value;

fn bench(line: &str) -> Output {
    everyhop(&format!("bench {line}")).run()
}

/// The result with this label, in the workload whose name contains `workload`.
#[track_caller]
fn result<'a>(report: &'a Value, label: &str, workload: &str) -> &'a Value {
    let mut results = report["results"].as_array().unwrap().iter();
    let found = results.find(|found| {
        found["label"] == label && found["workload"].as_str().unwrap().contains(workload)
    });
    found.unwrap_or_else(|| panic!("no {label} under {workload:?} in {report:#}"))
}

/// The first comparison of the two.
#[track_caller]
fn comparison<'a>(report: &'a Value, label: &str, against: &str) -> &'a Value {
    let mut all = report["comparisons"].as_array().unwrap().iter();
    let found = all.find(|found| found["label"] == label && found["against"] == against);
    found.unwrap_or_else(|| panic!("no {label} against {against} in {report:#}"))
}

/// The JSON of a run that failed.
#[track_caller]
fn failed(output: Output) -> Value {
    serde_json::from_str(&output.exits_with(1).stdout).unwrap()
}

#[track_caller]
fn number(value: &Value) -> f64 {
    value
        .as_f64()
        .unwrap_or_else(|| panic!("{value} is not a number"))
}

#[track_caller]
fn assert_contains(text: impl ToString, part: &str) {
    // The terminal's lines are wrapped.
    let text = text.to_string().replace('\n', " ");
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}
