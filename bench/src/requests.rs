//! The user's own requests, from flags or from a file. No error here quotes a header's value.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::uri::PathAndQuery;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::files::{read_bytes, read_text};
use crate::load::Template;
use crate::options::{ServiceOptions, method};

const MAX_FILE_MIB: u64 = 64;
const MAX_ALL_BODIES_MIB: usize = 1024;
const MAX_REQUESTS: usize = 100_000;
const MAX_HEADERS: usize = 200;
/// The load generator frames each request and manages its connection, so these are its own.
const RESERVED_HEADERS: [&str; 6] = [
    "connection",
    "content-length",
    "keep-alive",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
];

pub fn templates(options: &ServiceOptions) -> Result<Vec<Template>> {
    let mut common = Template {
        headers: headers(&options.header)?,
        expect: options.expect.clone(),
        ..Template::default()
    };
    if let Some(file) = &options.requests {
        let text = read_text(file, MAX_FILE_MIB)?;
        let folder = file.parent().unwrap_or(Path::new(""));
        return parse(&text, folder, &common).with_context(|| file.display().to_string());
    }
    if let Some(file) = &options.body {
        common.body = read_bytes(file, MAX_FILE_MIB).context("--body")?.into();
        common.method = http::Method::POST;
    }
    common.method = options.method.clone().unwrap_or(common.method);
    Ok(vec![common])
}

/// For the report, which has neither the headers' values nor the bodies.
pub fn describe(templates: &[Template]) -> String {
    let mut text = match templates {
        [one] if one.position.is_none() && one.body.is_empty() => one.method.to_string(),
        [one] if one.position.is_none() => format!("{} of {} bytes", one.method, one.body.len()),
        all => format!("{} from a file", all.len()),
    };
    let names = templates
        .iter()
        .flat_map(|template| template.headers.keys());
    let names = Vec::from_iter(BTreeSet::from_iter(names.map(HeaderName::as_str)));
    if !names.is_empty() {
        text += &format!(", with the headers {}", names.join(", "));
    }
    text
}

/// Each is `Name: value`, or `@FILE` for a file of such lines.
fn headers(given: &[String]) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (number, text) in (1..).zip(given) {
        let lines = match text.strip_prefix('@') {
            Some(file) => {
                let text = read_text(file.as_ref(), 1)?;
                let lines = text.lines().filter(|line| !line.trim().is_empty());
                lines.map(String::from).collect()
            }
            None if text
                .split_once(':')
                .is_some_and(|(_, value)| value.trim().is_empty()) =>
            {
                bail!(
                    "--header number {number} has no value; put all of 'Name: value' in quotes, and check any variable in it"
                )
            }
            None => vec![text.clone()],
        };
        for line in lines {
            let parts = line.split_once(':').context("write it as 'Name: value'");
            parts
                .and_then(|(name, value)| add_header(&mut headers, name, value))
                .with_context(|| format!("--header number {number}"))?;
        }
    }
    Ok(headers)
}

fn add_header(headers: &mut HeaderMap, name: &str, value: &str) -> Result<()> {
    let name = HeaderName::try_from(name.trim()).map_err(|_| {
        anyhow!("a header's name has a space or another character that is not allowed")
    })?;
    ensure!(
        !RESERVED_HEADERS.contains(&name.as_str()),
        "bench sets the {name} header itself; leave it out"
    );
    let value = HeaderValue::try_from(value.trim()).map_err(|_| {
        anyhow!("the value of {name} has a line break or another control character")
    })?;
    ensure!(
        headers.len() < MAX_HEADERS,
        "there are over {MAX_HEADERS} headers"
    );
    headers.append(name, value);
    Ok(())
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = r#"an object such as {"path": "/a", "weight": 3}"#
)]
struct Entry {
    method: Option<String>,
    path: Option<String>,
    weight: Option<f64>,
    /// Not a map, so that serde's error for another type cannot quote it.
    headers: Option<Value>,
    body: Option<Box<RawValue>>,
    body_file: Option<PathBuf>,
    status: Option<u16>,
    expect: Option<String>,
}

/// JSON Lines, or one array. `folder` is where a relative `body_file` lies.
fn parse(text: &str, folder: &Path, common: &Template) -> Result<Vec<Template>> {
    let entries: Result<Vec<Entry>, _> = if text.trim_start().starts_with('[') {
        serde_json::from_str(text)
    } else {
        serde_json::Deserializer::from_str(text)
            .into_iter()
            .take(MAX_REQUESTS + 1)
            .collect()
    };
    let entries = entries.map_err(|error| {
        // serde quotes a string that is out of place, and it may be a URL with a key.
        let mut error = error.to_string();
        if error.starts_with("invalid type: string")
            && let Some(end) = error.rfind(", expected ")
        {
            error.replace_range(..end, "invalid type: string");
        }
        anyhow!(r#"{error}; each line must be a JSON object, such as {{"method": "GET", "path": "/a", "weight": 3}}"#)
    })?;
    ensure!(
        entries.len() <= MAX_REQUESTS,
        "it has over {MAX_REQUESTS} requests"
    );

    let mut bodies = BodyFiles {
        folder,
        read: BTreeMap::new(),
        total_bytes: 0,
    };
    let mut templates = Vec::new();
    for (position, entry) in (1..).zip(entries) {
        let mut template = entry
            .into_template(common, &mut bodies)
            .with_context(|| format!("request {position}"))?;
        template.position = Some(position);
        templates.extend((template.weight > 0.0).then_some(template));
    }
    ensure!(
        !templates.is_empty(),
        "it has no request with a weight above 0"
    );
    Ok(templates)
}

impl Entry {
    fn into_template(self, common: &Template, bodies: &mut BodyFiles) -> Result<Template> {
        let mut template = common.clone();
        match self.headers {
            None => {}
            Some(Value::Object(pairs)) => {
                let mut own = HeaderMap::new();
                for (name, value) in pairs {
                    let value = value
                        .as_str()
                        .context("each header's value must be in quotes")?;
                    add_header(&mut own, &name, value)?;
                }
                template.headers.extend(own);
            }
            Some(_) => bail!(r#"write "headers" as {{"Name": "value"}}"#),
        }
        let body = match (self.body, self.body_file) {
            (None, None) => None,
            (Some(_), Some(_)) => bail!(r#"it has both "body" and "body_file"; keep one"#),
            (None, Some(file)) => Some(bodies.read(file)?),
            (Some(json), None) if json.get().starts_with('"') => {
                Some(serde_json::from_str::<String>(json.get())?.into())
            }
            (Some(json), None) => {
                let content_type = template.headers.entry(header::CONTENT_TYPE);
                content_type.or_insert(HeaderValue::from_static("application/json"));
                Some(json.get().to_owned().into())
            }
        };
        if let Some(body) = body {
            template.body = body;
            template.method = http::Method::POST;
        }
        if let Some(name) = self.method {
            template.method = method(&name).map_err(anyhow::Error::msg)?;
        }
        template.path = self.path.as_deref().map(path).transpose()?;
        template.weight = self.weight.unwrap_or(1.0);
        ensure!(
            (0.0..=1e12).contains(&template.weight),
            "its weight must be from 0 to 10^12"
        );
        ensure!(
            self.status
                .is_none_or(|status| (200..600).contains(&status)),
            "its status must be from 200 to 599"
        );
        template.status = self.status;
        template.expect = self.expect.or(template.expect);
        Ok(template)
    }
}

/// A file cannot name a host, so it cannot send load anywhere else.
fn path(text: &str) -> Result<PathAndQuery> {
    ensure!(
        text.starts_with('/'),
        "its path must start with /; the host is that of --target or --url"
    );
    text.trim_end().parse().map_err(|_| {
        anyhow!("its path has a space or another character that must be percent-encoded")
    })
}

/// Each file is read once, however many requests name it.
struct BodyFiles<'a> {
    folder: &'a Path,
    read: BTreeMap<PathBuf, Bytes>,
    total_bytes: usize,
}

impl BodyFiles<'_> {
    fn read(&mut self, file: PathBuf) -> Result<Bytes> {
        if let Some(body) = self.read.get(&file) {
            return Ok(body.clone());
        }
        let body = Bytes::from(read_bytes(&self.folder.join(&file), MAX_FILE_MIB)?);
        self.total_bytes += body.len();
        ensure!(
            self.total_bytes <= MAX_ALL_BODIES_MIB << 20,
            "the bodies come to over {MAX_ALL_BODIES_MIB} MiB"
        );
        self.read.insert(file, body.clone());
        Ok(body)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(text: &str) -> Result<Vec<Template>> {
        let common = Template {
            headers: headers(&["X-Key: common".into(), "Accept: */*".into()])?,
            ..Template::default()
        };
        parse(text, Path::new(""), &common)
    }

    #[test]
    fn lines_and_an_array_give_the_same_requests() {
        let lines = [
            r#"{"path": "/a?b=c", "weight": 2.5, "method": "head"}"#,
            r#"{"path": "/off", "weight": 0}"#,
            r#"{"body": {"n": 1.50}, "headers": {"x-key": "own"}, "status": 409}"#,
        ];
        for text in [lines.join("\r\n\r\n"), format!(" [{}]", lines.join(",\n"))] {
            let [first, last] = &read(&text).unwrap()[..] else {
                panic!("two requests were expected");
            };
            assert_eq!((first.method.as_str(), first.weight), ("HEAD", 2.5));
            assert_eq!(first.path.as_ref().unwrap(), "/a?b=c");
            assert_eq!(
                (last.method.as_str(), last.position, last.status),
                ("POST", Some(3), Some(409))
            );
            assert_eq!(last.body, r#"{"n": 1.50}"#);
            let values = ["x-key", "accept", "content-type"]
                .map(|name| last.headers[name].to_str().unwrap());
            assert_eq!(
                (values, last.headers.len()),
                (["own", "*/*", "application/json"], 3)
            );
        }
    }

    #[test]
    fn a_bad_file_is_refused_with_its_cause_and_without_its_secrets() {
        let cases = [
            ("", "no request"),
            ("{}\nGET /secret", "line 2"),
            (r#"["/a?key=secret"]"#, "string, expected an object"),
            (r#"{"wieght": 2}"#, "unknown field `wieght`"),
            (r#"{} {"weight": -1}"#, "request 2: its weight"),
            (
                r#"{"path": "https://other.test/secret"}"#,
                "must start with /",
            ),
            (r#"{"path": "/a secret\r\nb: c"}"#, "percent-encoded"),
            (
                r#"{"headers": "Authorization: secret"}"#,
                "write \"headers\" as",
            ),
            (r#"{"headers": {"a": "secret\r\nb: c"}}"#, "line break"),
            (r#"{"headers": {"Content-Length": "1"}}"#, "itself"),
            (r#"{"method": "CONNECT"}"#, "tunnel"),
            (r#"{"body_file": "missing.bin"}"#, "cannot read missing.bin"),
        ];
        for (text, cause) in cases {
            let error = format!("{:#}", read(text).err().unwrap());
            assert!(
                error.contains(cause) && !error.contains("secret"),
                "{error}"
            );
        }
    }

    proptest! {
        #![proptest_config(seed::proptest(256))]

        #[test]
        fn no_path_can_end_the_request_line(text in "/[ -~\r\n\t]{0,12}") {
            if let Ok(path) = path(&text) {
                prop_assert!(!path.as_str().contains([' ', '\r', '\n']));
            }
        }
    }
}
