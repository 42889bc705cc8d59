//! Which certificate to present next, and what the peers' reactions prove. No I/O happens here.

use std::net::SocketAddr;
use std::time::Duration;

use rustls::AlertDescription;

use crate::fact::Fact;
use crate::fact::Outcome::{Fail, Note, Pass};
use crate::report::Decision;
use crate::rule::Rule;

/// How unlikely it must be that a peer which verifies nothing just happened to send no data.
const SIGNIFICANCE: f64 = 1e-5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Case {
    Untrusted,
    /// That of `--cert`.
    Given,
    WrongName,
    Expired,
    Revoked,
    /// The control: unless the peer accepts it, refusing the issuer's others proves nothing.
    Valid,
}

/// How one connection ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    SentData,
    SentPlaintext,
    Rejected(AlertDescription),
    /// It completed TLS and closed, as a health check does, and as nginx does when it verifies.
    ClosedAfterHandshake,
    ClosedEarly,
}

pub struct Series {
    tallies: Vec<Tally>,
    connections: u64,
    plaintext_peer: Option<SocketAddr>,
}

struct Tally {
    case: Case,
    last_peer: Option<SocketAddr>,
    data_peer: Option<SocketAddr>,
    alert: Option<(SocketAddr, AlertDescription)>,
    with_data: u32,
    /// Connections that ended with neither data nor an alert.
    silent: u32,
    /// Those of them that had completed TLS.
    completed: u32,
}

impl Series {
    pub fn new(cases: Vec<Case>) -> Self {
        let tally = |case| Tally {
            case,
            last_peer: None,
            data_peer: None,
            alert: None,
            with_data: 0,
            silent: 0,
            completed: 0,
        };
        Self {
            tallies: cases.into_iter().map(tally).collect(),
            connections: 0,
            plaintext_peer: None,
        }
    }

    pub fn count_connection(&mut self) {
        self.connections += 1;
    }

    /// In order, while peers answer with alerts. Once one has left in silence, only a comparison
    /// with the control can tell, and a random order keeps a health check's rhythm out of that.
    pub fn next_case(&self, random: usize) -> Case {
        let is_open = |tally: &&Tally| tally.case == Case::Valid || !self.has_verdict(tally);
        let open: Vec<_> = self
            .tallies
            .iter()
            .filter(is_open)
            .map(|tally| tally.case)
            .collect();
        let has_silence = self.faulty().any(|tally| tally.silent > 0);
        let at = if has_silence {
            random % open.len().max(1)
        } else {
            0
        };
        open.get(at).copied().unwrap_or(self.tallies[0].case)
    }

    /// `case` is absent if no certificate was presented.
    pub fn record(&mut self, peer: SocketAddr, case: Option<Case>, end: End) {
        if end == End::SentPlaintext {
            self.plaintext_peer = Some(peer);
        }
        let Some(tally) = self
            .tallies
            .iter_mut()
            .find(|tally| Some(tally.case) == case)
        else {
            return;
        };
        tally.last_peer = Some(peer);
        match end {
            End::SentData | End::SentPlaintext => {
                tally.data_peer = Some(peer);
                tally.with_data += 1;
            }
            End::Rejected(alert) => tally.alert = Some((peer, alert)),
            End::ClosedAfterHandshake | End::ClosedEarly => {
                tally.silent += 1;
                tally.completed += u32::from(end == End::ClosedAfterHandshake);
            }
        }
    }

    /// Whether the peer failed the first test, which makes the others moot.
    pub fn has_failed_outright(&self) -> bool {
        self.plaintext_peer.is_some() || self.tallies[0].with_data > 0
    }

    pub fn is_settled(&self) -> bool {
        let is_control_settled = self.control().is_none() || self.accepts_control();
        self.faulty().all(|tally| self.has_verdict(tally)) && is_control_settled
            || self.rejects_control()
    }

    pub fn conclude(&self, waited: Duration) -> (Decision, Vec<Fact>) {
        let mut results: Vec<_> = match self.plaintext_peer {
            Some(peer) => {
                let text = format!("{peer} sent the impostor application data in plaintext");
                vec![(Some(peer), Rule::Plaintext.probed(Fail, text))]
            }
            None if self.has_failed_outright() => vec![self.result(&self.tallies[0], waited)],
            None => self
                .faulty()
                .map(|tally| self.result(tally, waited))
                .collect(),
        };
        results.dedup_by(|a, b| a.1.text == b.1.text);
        let worst = results.iter().min_by_key(|(_, fact)| fact.outcome);
        let decision = Decision {
            peer: worst.and_then(|(peer, _)| *peer),
            reason: worst.map(|(_, fact)| fact.text.clone()).unwrap_or_default(),
        };
        let mut facts: Vec<_> = results.into_iter().map(|(_, fact)| fact).collect();
        if self.control().is_some() && self.faulty().all(|tally| tally.case != Case::Revoked) {
            facts.push(Rule::Revocation.probed(
                Note,
                "no revoked certificate was tried; that needs the issuer's CRL",
            ));
        }
        (decision, facts)
    }

    fn result(&self, tally: &Tally, waited: Duration) -> (Option<SocketAddr>, Fact) {
        let (rule, certificate) = match tally.case {
            Case::WrongName => (Rule::Verification, "a certificate for another name"),
            Case::Expired => (Rule::Verification, "an expired certificate"),
            Case::Revoked => (Rule::Revocation, "a revoked certificate"),
            _ => (Rule::Verification, "the impostor's certificate"),
        };
        let unknown = |text: String| {
            (
                None,
                rule.unknown(text)
                    .with_fix(Rule::Verification.fix_if_unknown()),
            )
        };
        let needs_control = !matches!(tally.case, Case::Untrusted | Case::Given);
        let (peer, outcome, what) = match (tally.data_peer, tally.alert, tally.last_peer) {
            (Some(peer), ..) => (
                peer,
                Fail,
                format!("accepted {certificate} and sent it application data"),
            ),
            _ if needs_control && self.rejects_control() => {
                let text = "the peer also rejects a valid certificate from the issuer, so its other rejections prove nothing";
                let fix = "Give the CA that the peer trusts as the issuer, and the name that it expects with --server-name.";
                return (None, rule.unknown(text).with_fix(fix));
            }
            (_, Some(_), _) if needs_control && !self.accepts_control() => {
                return unknown(
                    "no peer was seen to accept a valid certificate from the issuer".to_owned(),
                );
            }
            (_, Some((peer, alert)), _) => (
                peer,
                Pass,
                format!("rejected {certificate} with the alert {alert:?}"),
            ),
            (_, _, Some(peer)) if self.is_silence_significant(tally) => {
                let with_data = self.control().map_or(0, |control| control.with_data);
                let silent = tally.silent;
                (
                    peer,
                    Pass,
                    format!(
                        "sent nothing on {silent} connections with {certificate}, and sent data on {with_data} with a valid one"
                    ),
                )
            }
            _ if self.connections == 0 => {
                return unknown(format!(
                    "no peer connected within {waited:?}; point the balancer here"
                ));
            }
            _ if tally.completed == 0 => {
                let connections = self.connections;
                return unknown(format!(
                    "no peer answered {certificate} with data or an alert within {waited:?} (connections: {connections})"
                ));
            }
            _ => {
                let (peer, fact) = unknown(format!(
                    "peers completed TLS with {certificate} and left with no data and no alert (handshakes: {}); \
                     health checks do that, and so do clients that verify after the handshake",
                    tally.completed
                ));
                let fix = "Give an issuer, so that a valid certificate can be compared, and send about 50 requests through the peer.";
                return (peer, fact.with_fix(fix));
            }
        };
        let fix = if rule == Rule::Revocation {
            "Give the client its CA's current CRL."
        } else {
            rule.fix()
        };
        (
            Some(peer),
            rule.probed(outcome, format!("{peer} {what}")).with_fix(fix),
        )
    }

    fn faulty(&self) -> impl Iterator<Item = &Tally> {
        self.tallies
            .iter()
            .filter(|tally| tally.case != Case::Valid)
    }

    fn control(&self) -> Option<&Tally> {
        self.tallies.iter().find(|tally| tally.case == Case::Valid)
    }

    fn accepts_control(&self) -> bool {
        self.control()
            .is_some_and(|control| control.with_data + control.completed > 0)
    }

    fn rejects_control(&self) -> bool {
        self.control()
            .is_some_and(|control| control.alert.is_some())
    }

    fn has_verdict(&self, tally: &Tally) -> bool {
        tally.with_data > 0 || tally.alert.is_some() || self.is_silence_significant(tally)
    }

    /// Fisher's exact test: the chance that every connection with data drew the control.
    fn is_silence_significant(&self, tally: &Tally) -> bool {
        self.control().is_some_and(|control| {
            let controls = f64::from(control.with_data + control.silent);
            let all = controls + f64::from(tally.silent);
            let draws = (0..control.with_data).map(f64::from);
            draws
                .map(|drawn| (controls - drawn) / (all - drawn))
                .product::<f64>()
                < SIGNIFICANCE
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fact::Verdict;

    /// Every `period`th connection is a request, and the others are health checks.
    fn verdict(seed: u64, period: usize, accepts: impl Fn(Case) -> bool) -> Verdict {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut series = Series::new(vec![
            Case::Untrusted,
            Case::WrongName,
            Case::Expired,
            Case::Valid,
        ]);
        for number in 1..2000 {
            series.count_connection();
            let case = series.next_case(random.usize(..));
            let sends = number % period == 0 && accepts(case);
            let end = if sends {
                End::SentData
            } else {
                End::ClosedAfterHandshake
            };
            series.record(([127, 0, 0, 1], 1).into(), Some(case), end);
            if series.is_settled() || series.has_failed_outright() {
                break;
            }
        }
        Verdict::of(&series.conclude(Duration::ZERO).1)
    }

    proptest! {
        #![proptest_config(seed::proptest(128))]

        #[test]
        fn silence_passes_only_a_peer_that_verifies(seed: u64, period in 1..6usize) {
            prop_assert_eq!(verdict(seed, period, |case| case == Case::Valid), Verdict::Pass);
            prop_assert_eq!(verdict(seed, period, |_| true), Verdict::Fail);
            let ignores_names = |case| matches!(case, Case::Valid | Case::WrongName);
            prop_assert_eq!(verdict(seed, period, ignores_names), Verdict::Fail);
        }
    }

    #[test]
    fn health_checks_alone_prove_nothing() {
        assert_eq!(verdict(1, 1, |_| false), Verdict::Unknown);
    }
}
