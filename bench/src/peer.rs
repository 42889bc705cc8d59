//! Another project's proxy: its command line, and the configurations that ship in the binary.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use crate::files::read_text;
use crate::options::{Labelled, labelled};
use crate::workload::{Mode, name};

const CONFIGURATIONS: [(&str, &str); 4] = [
    (
        "haproxy-passthrough.cfg",
        include_str!("../peers/haproxy-passthrough.cfg"),
    ),
    (
        "haproxy-reencrypt.cfg",
        include_str!("../peers/haproxy-reencrypt.cfg"),
    ),
    (
        "nginx-passthrough.conf",
        include_str!("../peers/nginx-passthrough.conf"),
    ),
    (
        "nginx-reencrypt.conf",
        include_str!("../peers/nginx-reencrypt.conf"),
    ),
];
const ARGUMENTS: [(&str, &str); 2] = [
    ("haproxy", "-f {config:haproxy-{mode}.cfg}"),
    ("nginx", "-c {config:nginx-{mode}.conf}"),
];

#[derive(Clone)]
pub struct Peer {
    pub label: String,
    pub line: String,
    /// The same for one proxy in its two modes.
    pub family: String,
    words: Vec<Word>,
}

#[derive(Clone)]
struct Word {
    text: String,
    /// The name and contents of a `{config:FILE}` that follows `text`, and the rest of the word.
    config: Option<(PathBuf, String, String)>,
}

/// A value for `{name}`, or why there is none.
pub type Value = (&'static str, Result<String, &'static str>);

impl Peer {
    /// One peer, or one for each of `modes` that it can run in.
    pub fn parse(text: &str, modes: &[Mode]) -> Result<Vec<Self>> {
        let Labelled { label, value } = if text.contains('=') {
            labelled(text).map_err(anyhow::Error::msg)?
        } else {
            built_in(text.trim())?
        };
        if !value.contains("{mode}") {
            return Ok(vec![Self::new(label, value)?]);
        }
        let both = [Mode::Passthrough, Mode::Reencrypt];
        let has_neither = !both.iter().any(|mode| modes.contains(mode));
        let wanted = both
            .iter()
            .filter(|mode| has_neither || modes.contains(mode));
        let in_mode =
            |mode: String| Self::new(format!("{label} {mode}"), value.replace("{mode}", &mode));
        wanted.map(name).map(in_mode).collect()
    }

    /// Files are read now, so that every trial has the same configuration.
    fn new(label: String, line: String) -> Result<Self> {
        let words = shlex::split(&line)
            .filter(|words| !words.is_empty())
            .context("the command is empty, or has an unclosed quote")?;
        let unnamed = label.replace("passthrough", "").replace("reencrypt", "");
        Ok(Self {
            family: if unnamed == label {
                words[0].clone()
            } else {
                unnamed
            },
            words: words
                .iter()
                .map(|word| Word::parse(word))
                .collect::<Result<_>>()?,
            label,
            line,
        })
    }

    pub fn uses(&self, name: &str) -> bool {
        let placeholder = format!("{{{name}}}");
        let mut configs = self.words.iter().filter_map(|word| word.config.as_ref());
        self.line.contains(&placeholder) || configs.any(|(_, text, _)| text.contains(&placeholder))
    }

    /// Replaces each `{name}` that `values` has. A `{config:FILE}` becomes the path of a copy in
    /// `folder`, filled in the same way. Words were split first, so a value stays one word.
    pub fn command(&self, values: &[Value], folder: &Path) -> Result<Vec<String>> {
        let mut known = Vec::new();
        for (name, value) in values {
            match value {
                Ok(value) => known.push((format!("{{{name}}}"), value)),
                Err(cause) if self.uses(name) => bail!("{{{name}}} {cause}"),
                Err(_) => {}
            }
        }
        let fill = |text: &str| {
            known.iter().fold(text.to_owned(), |text, (name, value)| {
                text.replace(name, value)
            })
        };
        let each = self.words.iter().enumerate().map(|(number, word)| {
            let Some((file, template, after)) = &word.config else {
                return Ok(fill(&word.text));
            };
            let copy = folder.join(format!("{number}-{}", file.display()));
            fs::write(&copy, fill(template))?;
            Ok(format!(
                "{}{}{}",
                fill(&word.text),
                copy.display(),
                fill(after)
            ))
        });
        each.collect()
    }
}

/// `program` is `nginx` or `haproxy`, or a path to one of them.
fn built_in(program: &str) -> Result<Labelled> {
    let file = Path::new(program)
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    let (_, arguments) = ARGUMENTS
        .iter()
        .find(|(name, _)| file.starts_with(name))
        .context("write nginx, haproxy, the path of either, or LABEL=COMMAND")?;
    // Packages put both outside an ordinary user's PATH.
    let path = which::which(program)
        .or_else(|_| which::which(Path::new("/usr/sbin").join(program)))
        .map_err(|_| anyhow!("it is not installed; install it, or give its path"))?;
    Ok(Labelled {
        label: certs::printable(&file),
        value: format!("{} {arguments}", shlex::try_quote(&path.to_string_lossy())?),
    })
}

impl Word {
    fn parse(word: &str) -> Result<Self> {
        let parts = word.split_once("{config:");
        let Some((before, (file, after))) =
            parts.and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
        else {
            return Ok(Self {
                text: word.into(),
                config: None,
            });
        };
        let path = Path::new(file);
        let shipped = CONFIGURATIONS
            .iter()
            .find(|(name, _)| *name == file.trim_start_matches("bench/peers/"));
        let text = match shipped {
            Some((name, text)) if *name == file || !path.exists() => (*text).into(),
            _ => read_text(path, 16)?,
        };
        Ok(Self {
            text: before.into(),
            config: Some((
                path.file_name().unwrap_or_default().into(),
                text,
                after.into(),
            )),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_reach_words_and_files_and_other_braces_stay() {
        let folder = tempfile::tempdir().unwrap();
        let template = folder.path().join("a b.conf");
        fs::write(&template, "server { listen {port}; }").unwrap();
        let line = format!(
            "a=proxy --ca={{ca}} {{other}} '-c{{config:{}}}'",
            template.display()
        );
        let peer = &Peer::parse(&line, &[]).unwrap()[0];

        let mut values = [
            ("port", Ok("80".into())),
            ("ca", Ok("/my files/ca.pem".into())),
            ("unused", Err("is unknown")),
        ];
        let words = peer.command(&values, folder.path()).unwrap();
        assert_eq!(words[..3], ["proxy", "--ca=/my files/ca.pem", "{other}"]);
        assert_eq!(
            fs::read_to_string(&words[3][2..]).unwrap(),
            "server { listen 80; }"
        );

        values[0].1 = Err("is unknown");
        assert_eq!(
            peer.command(&values, folder.path())
                .unwrap_err()
                .to_string(),
            "{port} is unknown"
        );
    }
}
