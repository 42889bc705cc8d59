//! The configurations or URLs that a benchmark puts under load, and which are compared with which.

use anyhow::{Context, Result, ensure};

use crate::options::Options;
use crate::peer::Peer;
use crate::workload::{Mode, name};

#[derive(Clone)]
pub struct Candidate {
    pub label: String,
    pub kind: Kind,
    /// None for a URL, and for a peer until it has been seen to run.
    pub mode: Option<Mode>,
    pub has_http2: bool,
    /// For the control, the index of the candidate that it is a copy of.
    pub copy_of: Option<usize>,
}

#[derive(Clone)]
pub enum Kind {
    /// The index of its `--url`.
    Url(usize),
    Everyhop,
    Peer(Peer),
}

/// Two indices of candidates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pair {
    pub subject: usize,
    pub against: usize,
    /// One proxy, with double TLS and with single.
    pub double_tls: bool,
}

/// Those that the flags name.
pub fn all(options: &Options) -> Result<Vec<Candidate>> {
    let candidate = |label, kind, mode| Candidate {
        label,
        kind,
        mode,
        has_http2: true,
        copy_of: None,
    };
    let urls = options.service.url.iter().enumerate();
    let mut all: Vec<_> = urls
        .map(|(index, url)| candidate(url.label.clone(), Kind::Url(index), None))
        .collect();
    let modes = options.modes();
    if options.starts_proxies() {
        all.extend(
            modes
                .iter()
                .map(|mode| candidate(name(mode), Kind::Everyhop, Some(*mode))),
        );
    }
    let mut has_buffer = false;
    for text in &options.stack.peer {
        let label = text.split('=').next().unwrap_or_default();
        for peer in Peer::parse(text, &modes).with_context(|| format!("--peer {label:?}"))? {
            has_buffer |= peer.uses("buffer");
            all.push(candidate(peer.label.clone(), Kind::Peer(peer), None));
        }
    }
    ensure!(
        has_buffer || options.stack.peer_buffer.is_none(),
        "--peer-buffer fills in {{buffer}}, which no peer has"
    );
    for (index, Candidate { label, .. }) in all.iter().enumerate() {
        ensure!(
            all[..index].iter().all(|earlier| earlier.label != *label),
            "two candidates have the label {label:?}; give each its own"
        );
    }
    Ok(all)
}

/// The index of everyhop's own candidate in `mode`.
pub fn own(all: &[Candidate], mode: Mode) -> Option<usize> {
    all.iter()
        .position(|c| matches!(c.kind, Kind::Everyhop) && c.mode == Some(mode))
}

/// The candidate that the others are compared with.
fn reference(all: &[Candidate]) -> usize {
    let last_mode = all.iter().rposition(|c| matches!(c.kind, Kind::Everyhop));
    own(all, Mode::Reencrypt).or(last_mode).unwrap_or(0)
}

pub fn add_control(all: &mut Vec<Candidate>) {
    let original = reference(all);
    all.push(Candidate {
        label: format!("{} (control)", all[original].label),
        copy_of: Some(original),
        ..all[original].clone()
    });
}

/// Our modes first, then each peer, and last the control.
pub fn pairs(all: &[Candidate]) -> Vec<Pair> {
    let pair = |subject, against, double_tls| Pair {
        subject,
        against,
        double_tls,
    };
    let reference = reference(all);
    let mut pairs = Vec::new();
    for mode in [Mode::Passthrough, Mode::Offload, Mode::Direct] {
        let double_tls = mode != Mode::Direct && all[reference].mode == Some(Mode::Reencrypt);
        let other = own(all, mode).filter(|other| *other != reference);
        pairs.extend(other.map(|other| pair(reference, other, double_tls)));
    }
    for (index, candidate) in all.iter().enumerate() {
        match (&candidate.kind, candidate.copy_of) {
            (_, Some(original)) => pairs.push(pair(index, original, false)),
            (Kind::Url(1..), _) => pairs.push(pair(index, reference, false)),
            (Kind::Peer(peer), _) => {
                let is_single = |other: &Candidate| {
                    other.mode == Some(Mode::Passthrough)
                        && matches!(&other.kind, Kind::Peer(other) if other.family == peer.family)
                };
                if candidate.mode == Some(Mode::Reencrypt) {
                    pairs.extend(
                        all.iter()
                            .position(is_single)
                            .map(|single| pair(index, single, true)),
                    );
                }
                let ours = candidate.mode.and_then(|mode| own(all, mode));
                pairs.push(pair(ours.unwrap_or(reference), index, false));
            }
            (Kind::Url(0) | Kind::Everyhop, _) => {}
        }
    }
    pairs
}
