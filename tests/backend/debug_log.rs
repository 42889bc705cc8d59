//! `--log-level debug` tells each request's story.

use harness::wait_until;
use serde_json::Value;

use crate::fixture::{Backend, stocked};

/// The log lines of the request with this number, once it has finished.
fn story(backend: &Backend, request: u64) -> Vec<Value> {
    backend.wait_for_log_where("the request's end", |line| {
        line["request"] == request && line["message"] == "finished"
    });
    let mut lines = backend.logs();
    lines.retain(|line| line["request"] == request);
    lines
}

fn messages(story: &[Value]) -> Vec<&str> {
    story
        .iter()
        .map(|line| line["message"].as_str().unwrap())
        .collect()
}

#[test]
fn a_miss_a_fill_and_a_hit_are_each_told_from_start_to_end() {
    let redis = stocked();
    let backend = Backend::start(&format!("{} --log-level debug", redis.flags()));
    let mut client = backend.connect();
    let mut requests = 0;
    let mut stories = Vec::new();
    wait_until("a cache hit", || {
        client.get("/v1/inventory?skus=A").ok();
        requests += 1;
        backend.count("cache_hits_total") > 0
    });
    stories.extend((1..=requests).map(|request| story(&backend, request)));

    let start = [
        "received",
        "admitted",
        "parsed the query",
        "starting a round",
    ];
    for steps in [
        &["cache miss", "sending HVALS", "got the reply"][..],
        &["cache miss; sending HGETALL to fill it", "got the reply"],
        &[
            "cache entry found; waiting for a fence",
            "fence returned; cache hit",
        ],
    ] {
        let expected = [&start, steps, &["responding", "finished"]].concat();
        let story = stories.iter().find(|story| messages(story) == expected);
        let story = story.unwrap_or_else(|| panic!("no {expected:?} in {stories:#?}"));
        assert_eq!(story[0]["path"], "/v1/inventory");
        assert_eq!(story[2]["skus"], 1);
        assert_eq!(story[4]["sku"], "A");
        assert_eq!(story[4]["node"], redis.addr().to_string());
        assert_eq!(story.last().unwrap()["status"], 200);
    }
}

#[test]
fn a_refused_request_is_told_with_its_cause() {
    let redis = stocked();
    let backend = Backend::start(&format!("{} --log-level debug", redis.flags()));
    let detail = backend.get("/v1/inventory?skus=A&view=brief").problem(400);
    let story = story(&backend, 1);
    assert_eq!(
        messages(&story),
        ["received", "admitted", "failed", "responding", "finished"]
    );
    assert_eq!(story[2]["detail"], detail);
}

#[test]
fn the_default_level_tells_nothing() {
    let redis = stocked();
    let backend = Backend::start(&format!("{} --access-log", redis.flags()));
    backend.get("/v1/inventory/A").ok();
    backend.wait_for_log_where("the access log", |line| line["message"] == "request");
    assert!(backend.logs().iter().all(|line| line["level"] != "DEBUG"));
}
