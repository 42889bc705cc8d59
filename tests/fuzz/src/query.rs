//! The query parser keeps its limits, and reads the names that `form_urlencoded` reads.

use std::collections::HashSet;

use backend::Query;
use inventory::format::{MAX_LOCATIONS, MAX_NAME_BYTES, MAX_SKUS};

/// The input is a form, or `/SKU?` and then a form.
pub fn check(input: &[u8]) {
    let text = str::from_utf8(input).unwrap_or_default();
    let (path_sku, form) = match text.strip_prefix('/').and_then(|url| url.split_once('?')) {
        Some((sku, form)) => (Some(sku), form.as_bytes()),
        None => (None, input),
    };
    let parsed = Query::parse(path_sku, &[form]);

    // Parameters mean the same in the URL and in the body.
    let middle = form.iter().position(|&byte| byte == b'&').unwrap_or(0);
    let (url, body) = form.split_at(middle);
    let split = Query::parse(path_sku, &[url, body]);
    assert_eq!(parsed.as_ref().map(names), split.as_ref().map(names));

    let Ok(query) = parsed else { return };
    let (skus, locations) = names(&query);
    assert!((1..=MAX_SKUS).contains(&skus.len()));
    assert!(locations.len() <= MAX_LOCATIONS);
    for name in skus.iter().chain(&locations) {
        assert!((1..=MAX_NAME_BYTES).contains(&name.len()));
    }
    assert_eq!(locations, expected(form, "location"));
    match path_sku {
        Some(_) => assert_eq!(skus.len(), 1),
        None => assert_eq!(skus, expected(form, "sku")),
    }
}

fn names(query: &Query) -> (Vec<String>, Vec<String>) {
    let text = |name: &[u8]| String::from_utf8(name.into()).unwrap();
    let skus = (0..query.sku_count()).map(|index| text(query.sku(index)));
    (skus.collect(), query.locations().map(text).collect())
}

/// The distinct values of the parameter `singular`, and the items of its plural.
fn expected(form: &[u8], singular: &str) -> Vec<String> {
    let mut names = Vec::new();
    for (key, value) in form_urlencoded::parse(form) {
        if key == singular {
            names.push(value.into_owned());
        } else if key.strip_suffix('s') == Some(singular) {
            let items = value.split(',');
            names.extend(items.map(|item| item.trim_matches(['\r', '\n']).to_owned()));
        }
    }
    let mut seen = HashSet::new();
    names.retain(|name| !name.is_empty() && seen.insert(name.clone()));
    names
}
