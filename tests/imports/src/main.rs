//! Imports run one way, between crates and between the modules of each crate.

#![cfg(test)]

mod modules;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// Each edge, with the places that cause it.
type Graph = BTreeMap<(String, String), BTreeSet<PathBuf>>;

#[test]
fn no_crate_has_a_cycle_between_its_modules() {
    let mut found = Vec::new();
    for package in packages() {
        for target in package["targets"].as_array().unwrap() {
            if target["kind"][0] == "lib" || target["kind"][0] == "bin" {
                let root = Path::new(target["src_path"].as_str().unwrap());
                let name = package["name"].as_str().unwrap();
                found.extend(cycles(root).iter().map(|edge| format!("{name}: {edge}")));
            }
        }
    }
    assert!(
        found.is_empty(),
        "these imports form cycles; move what the modules share into one that imports neither:\n{}",
        found.join("\n")
    );
}

#[test]
fn proxy_and_backend_never_depend_on_each_other() {
    let mut graph = Graph::new();
    for package in packages() {
        for dependency in package["dependencies"].as_array().unwrap() {
            let name = |value: &Value| value["name"].as_str().unwrap().to_owned();
            graph.entry((name(&package), name(dependency))).or_default();
        }
    }
    assert!(reaches(&graph, "everyhop", "everyhop-proxy"));
    assert!(reaches(&graph, "everyhop", "everyhop-backend"));
    assert!(!reaches(&graph, "everyhop-proxy", "everyhop-backend"));
    assert!(!reaches(&graph, "everyhop-backend", "everyhop-proxy"));
}

#[test]
fn cycles_are_found_through_parents_macros_and_nested_modules() {
    let count = |source: &str| {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().join("lib.rs");
        std::fs::write(&root, source).unwrap();
        cycles(&root).len()
    };
    assert_eq!(count("mod a { use crate::b::B; } mod b {} use a::A;"), 0);
    assert_eq!(count("use a::A; #[cfg(test)] mod a { use super::*; }"), 0);
    assert_eq!(count("use a::A; mod a { use super::*; }"), 2);
    assert_eq!(
        count("mod a { use crate::{b, X}; } mod b { m!(super::a::A); }"),
        2
    );
    assert_eq!(
        count("mod a { mod x { use crate::b::B; } mod y {} } mod b { use crate::a::y::Y; }"),
        2
    );
}

/// The imports that are part of a cycle. A module and its descendants count as one to its
/// siblings and to its parent.
fn cycles(root: &Path) -> Vec<String> {
    let mut graph = Graph::new();
    for import in modules::imports(root) {
        let pairs = import.from.iter().zip(&import.to);
        let shared = pairs.take_while(|(from, to)| from == to).count();
        let name = |path: &[String]| {
            let segments = path.iter().take(shared + 1);
            segments.fold("crate".to_owned(), |name, segment| name + "::" + segment)
        };
        let file = import.file.strip_prefix(root.parent().unwrap()).unwrap();
        let edge = (name(&import.from), name(&import.to));
        graph.entry(edge).or_default().insert(file.into());
    }
    graph
        .iter()
        .filter(|((from, to), _)| reaches(&graph, to, from))
        .map(|((from, to), files)| format!("{from} imports {to} in {files:?}"))
        .collect()
}

fn reaches(graph: &Graph, start: &str, goal: &str) -> bool {
    let mut seen = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(node) = pending.pop() {
        if seen.insert(node) {
            let edges = graph.keys().filter(|(from, _)| from == node);
            pending.extend(edges.map(|(_, to)| to.as_str()));
        }
    }
    seen.contains(goal)
}

fn packages() -> Vec<Value> {
    let output = Command::new(env!("CARGO"))
        .args(["metadata", "--no-deps", "--format-version=1"])
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    metadata["packages"].as_array().unwrap().clone()
}
