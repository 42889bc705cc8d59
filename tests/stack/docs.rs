//! The reference pages keep up with the binary.

use harness::{Folder, Run, everyhop};

use crate::catalogue::Catalogue;
use crate::stack::Stack;

const CONFIGURATION: &str = include_str!("../../docs/configuration.md");
const SERVICES: &str = include_str!("../../docs/services.md");
const MIGRATING: &str = include_str!("../../docs/migrating.md");
const METRICS: &str = include_str!("../../docs/metrics.md");

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c))
}

#[track_caller]
fn assert_lists<'a>(page: &str, names: impl Iterator<Item = &'a str>) {
    let (listed, missing): (Vec<_>, Vec<_>) =
        names.partition(|&name| words(page).any(|w| w == name));
    assert!(
        !listed.is_empty() && missing.is_empty(),
        "undocumented: {missing:?}"
    );
}

#[test]
fn every_flag_is_in_the_reference() {
    let ingest = everyhop("ingest --help").run().success();
    for server in ["proxy", "backend"] {
        let help = everyhop(&format!("{server} --help")).run().success();
        // The page leaves the flags that read a file to ingest's.
        let is_own = |word: &&str| word.starts_with("--") && words(&ingest).all(|w| w != *word);
        assert_lists(CONFIGURATION, words(&help).filter(is_own));
    }
}

#[test]
fn every_metric_is_in_the_reference() {
    let stack = Stack::loaded(Catalogue::generate(10, 30));
    let backend = stack.backend("reencrypt", &stack.redis.flags());
    let proxy = stack.proxy("reencrypt", backend.addr(), "");
    stack.read_everything(proxy.addr(), "");
    for server in [proxy, backend] {
        assert_lists(METRICS, server.metrics().names());
    }
}

#[test]
fn the_example_files_are_valid_beside_a_new_certificate_folder() {
    let folder = Folder::new();
    everyhop(&format!("certs init {}", folder.path("pki")))
        .run()
        .success();
    let blocks = [CONFIGURATION, SERVICES, MIGRATING].map(|page| page.split("```toml").skip(1));
    let examples = (blocks.into_iter().flatten()).map(|rest| rest.split_once("```").unwrap().0);
    for example in examples.filter(|it| it.contains("listen =")) {
        let file = folder.write("proxy.toml", example);
        let output = everyhop(&format!("proxy --check --config {file}")).run();
        assert_eq!(output.exits_with(0).stderr, "");
    }
}
