//! The worked examples of docs/ingest.md do what they show.

use harness::{Folder, Redis, Run, everyhop};

#[test]
fn every_example_prints_what_the_page_shows() {
    let redis = Redis::plain();
    let folder = Folder::new();
    let examples = include_str!("../../docs/ingest.md").split("```console\n$ cat ");
    let examples: Vec<&str> = examples.skip(1).collect();
    assert!(!examples.is_empty());
    for example in examples {
        let (name, rest) = example.split_once('\n').unwrap();
        let (file, rest) = rest.split_once("$ everyhop ").unwrap();
        let (line, rest) = rest.split_once('\n').unwrap();
        let (shown, _) = rest.split_once("```").unwrap();
        folder.write(name, file);
        let line = line.replace(
            "--redis rediss://cache:6379 --redis-ca ca.pem --redis-crl ca.crl",
            &redis.flags(),
        );
        let printed = everyhop(&line).current_dir(folder.root()).run().success();
        assert!(printed.contains(shown), "{line}\n{printed}");
    }
}
