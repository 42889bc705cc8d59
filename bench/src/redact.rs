//! Keeps the credentials that a URL may hold out of reports and messages.

/// `text`, with no user, password, query value or fragment in any of its URLs. Any value of a query
/// may be a key or a signature, so all of them go.
pub fn urls(text: &str) -> String {
    let words = text.split(' ').map(|word| match word.split_once("://") {
        Some((scheme, rest)) => format!("{scheme}://{}", after_scheme(rest)),
        None => word.to_owned(),
    });
    words.collect::<Vec<_>>().join(" ")
}

fn after_scheme(url: &str) -> String {
    let url = url.split('#').next().unwrap_or_default();
    let (authority, rest) = url.split_at(url.find(['/', '?']).unwrap_or(url.len()));
    let host = authority.rsplit('@').next().unwrap_or_default();
    let Some((path, query)) = rest.split_once('?') else {
        return format!("{host}{rest}");
    };
    let pairs = query.split('&').map(|pair| match pair.split_once('=') {
        // A bare token may end with the padding of base64.
        Some((name, value)) if !value.trim_matches('=').is_empty() => format!("{name}=…"),
        _ => "…".into(),
    });
    format!("{host}{path}?{}", pairs.collect::<Vec<_>>().join("&"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_host_the_path_and_the_names_in_a_query_remain() {
        let shown =
            urls("run --to=https://me:secret@a.test:8/b@c?key=secret&secret&secret==#secret x");
        assert_eq!(shown, "run --to=https://a.test:8/b@c?key=…&…&… x");
        assert_eq!(urls(&shown), shown);
    }
}
