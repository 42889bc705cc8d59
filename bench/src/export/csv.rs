//! Every figure as a row of CSV, for a spreadsheet or a plotting tool.

use serde::Serialize;

use crate::regression::Regressions;
use crate::report::{Difference, Measure, Report};

const HEADER: &str = "kind,workload,rate,connections,rtt1_ms,rtt2_ms,rtt3_ms,label,against,measure,value,low,high,verdict";

pub fn report(report: &Report) -> String {
    let mut lines = vec![HEADER.to_owned()];
    let mut add =
        |kind: &str, workload: &str, labels: [&str; 2], measure: &str, figures: String| {
            let load = report.workload(workload).map_or(",,,,".into(), |load| {
                let [hop1, hop2, hop3] = load.rtt_ms;
                format!(
                    "{},{},{hop1},{hop2},{hop3}",
                    optional(load.rate),
                    load.connections
                )
            });
            let [workload, label, against, measure] =
                [workload, labels[0], labels[1], measure].map(text);
            lines.push(format!(
                "{kind},{workload},{load},{label},{against},{measure},{figures}"
            ));
        };
    for (kind, results) in [("result", &report.results), ("control", &report.controls)] {
        for result in results {
            let mut add = |measure: &str, value: f64, margins: Option<&[f64; 2]>| {
                let interval =
                    margins.map(|[below, above]| [(value - below).max(0.0), value + above]);
                add(
                    kind,
                    &result.workload,
                    [&result.label, ""],
                    measure,
                    figures(value, interval) + ",",
                );
            };
            for measure in Measure::ALL {
                if let Some(value) = measure.of(&result.stats) {
                    add(&key(measure), value, result.margins.get(&measure));
                }
            }
            for (component, cpu_us) in &result.stats.cpu_us {
                add(&format!("cpu_us:{component}"), *cpu_us, None);
            }
            for (component, bytes) in &result.memory_bytes {
                add(&format!("memory_bytes:{component}"), *bytes as f64, None);
            }
            for quantile in &result.distribution {
                add(
                    &format!("percentile_ms:{}", quantile.percentile),
                    quantile.ms,
                    None,
                );
            }
        }
    }
    for comparison in &report.comparisons {
        for (measure, found) in &comparison.differences {
            let labels = [comparison.label.as_str(), &comparison.against];
            add(
                "difference",
                &comparison.workload,
                labels,
                &key(measure),
                difference(found),
            );
        }
    }
    if let Some(decision) = &report.decision {
        let mut add = |kind, labels: [&str; 2], all: &[(&str, Option<Difference>)]| {
            for (measure, found) in all
                .iter()
                .filter_map(|(measure, found)| Some((measure, (*found)?)))
            {
                add(
                    kind,
                    &decision.workload,
                    labels,
                    measure,
                    difference(&found),
                );
            }
        };
        for cost in &decision.costs {
            add(
                "cost",
                [&cost.label, &cost.against],
                &[("cores", cost.cores), ("money_a_month", cost.money_a_month)],
            );
        }
        for effect in &decision.levers {
            let labels = [
                &key(effect.lever),
                decision.levers_against.as_deref().unwrap_or_default(),
            ];
            add(
                "lever",
                labels,
                &[
                    ("mean_ms", effect.mean_ms),
                    ("cores", effect.cores),
                    ("money_a_month", effect.money_a_month),
                ],
            );
        }
    }
    for capacity in &report.capacities {
        let rates = [
            ("requests_per_second", capacity.requests_per_second),
            (
                "safe_requests_per_second",
                capacity.safe_requests_per_second,
            ),
        ];
        for (measure, rate) in rates {
            add(
                "knee",
                &capacity.workload,
                [&capacity.label, ""],
                measure,
                optional(rate) + ",,,",
            );
        }
    }
    lines.join("\n") + "\n"
}

pub fn regressions(regressions: &Regressions) -> String {
    let mut csv = String::from("workload,label,measure,old,change,low,high,outcome\n");
    for change in &regressions.changes {
        let found = &change.difference;
        let cells = [
            text(&change.workload),
            text(&change.label),
            key(change.measure),
            found.base.to_string(),
            figures(found.change, found.interval),
            key(change.outcome),
        ];
        csv += &(cells.join(",") + "\n");
    }
    csv
}

fn difference(found: &Difference) -> String {
    format!(
        "{},{}",
        figures(found.change, found.interval),
        key(found.verdict)
    )
}

fn figures(value: f64, interval: Option<[f64; 2]>) -> String {
    interval.map_or(format!("{value},,"), |[low, high]| {
        format!("{value},{low},{high}")
    })
}

fn optional(value: Option<f64>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// A variant's name, as the JSON has it.
fn key(variant: impl Serialize) -> String {
    let json = serde_json::to_value(variant).unwrap_or_default();
    json.as_str().unwrap_or_default().into()
}

/// A spreadsheet runs a cell that starts like a formula, even in quotes, unless `'` comes first.
fn text(text: &str) -> String {
    let text = certs::printable(text);
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) {
        "'"
    } else {
        ""
    };
    if text.contains([',', '"', ';']) {
        format!("\"{guard}{}\"", text.replace('"', "\"\""))
    } else {
        format!("{guard}{text}")
    }
}
