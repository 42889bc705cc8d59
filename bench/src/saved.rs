//! Opens the JSON of an earlier run, in any format that has been released.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::compare::mean;
use crate::files::read_text;
use crate::report::{FORMAT, Measure, Quantile, Report, Verdict, WorkloadSettings};
use crate::workload::{Mode, name};

const MAX_MIB: u64 = 512;

pub fn open(path: &Path) -> Result<Report> {
    let text = read_text(path, MAX_MIB).map_err(service::usage)?;
    let report = parse(&text).with_context(|| path.display().to_string());
    report.map_err(service::usage)
}

fn parse(text: &str) -> Result<Report> {
    #[derive(Deserialize)]
    struct Version {
        format: u32,
    }
    const CAUSE: &str = "it is not the whole output of `everyhop bench --json`";
    ensure!(
        !text.trim().is_empty(),
        "it is empty, as after a run that stopped with an error"
    );
    let Version { format } = serde_json::from_str(text).context(CAUSE)?;
    if !(1..=FORMAT).contains(&format) {
        bail!("it has format {format}, and this everyhop reads 1 to {FORMAT}; use a newer one");
    }
    let mut report = serde_json::from_str(text).context(CAUSE)?;
    if format == 1 {
        migrate(&mut report);
    }
    Ok(report)
}

/// Adds what format 1 lacks, from what it has. Every saved figure stays as it is.
fn migrate(report: &mut Report) {
    report.format = FORMAT;
    let settings = &report.settings;
    let mut names = Vec::from_iter(report.results.iter().map(|result| &result.workload));
    names.dedup();
    let workload = |name: &String| WorkloadSettings {
        name: name.clone(),
        traffic: name.clone(),
        rate: settings.rate,
        connections: settings.connections,
        rtt_ms: settings.rtt_ms,
        trial_ms: settings.trial_ms,
        sweep_value: None,
    };
    report.workloads = names.into_iter().map(workload).collect();

    for result in report.results.iter_mut().chain(&mut report.controls) {
        let margins = |measure: Measure| {
            let values: Vec<_> = result
                .rounds
                .iter()
                .map(|round| measure.of(round))
                .collect();
            Some((measure, mean(&values)?.margins?))
        };
        result.margins = Measure::ALL.into_iter().filter_map(margins).collect();
        let stats = &result.stats;
        let known = [
            (50.0, stats.p50_ms),
            (95.0, stats.p95_ms),
            (99.0, stats.p99_ms),
            (99.9, stats.p999_ms),
        ];
        let quantile = |(percentile, ms): (f64, Option<f64>)| {
            Some(Quantile {
                percentile,
                ms: ms?,
            })
        };
        result.distribution = known.into_iter().filter_map(quantile).collect();
    }
    for comparison in &mut report.comparisons {
        comparison.double_tls = settings.stack.is_some()
            && comparison.label == name(&Mode::Reencrypt)
            && [name(&Mode::Passthrough), name(&Mode::Offload)].contains(&comparison.against);
        for (measure, difference) in &mut comparison.differences {
            difference.verdict = Verdict::of(*measure, difference.base, difference.interval);
        }
    }
    if !report.results.is_empty() {
        report.warnings.push(
            "This run was saved in format 1. Its differences leave out the slowest and fastest rounds, their intervals do not cover a rerun, and its conclusion may quote a rate that it did not run.".into(),
        );
    }
}
