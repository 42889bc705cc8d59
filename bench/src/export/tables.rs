//! The report's tables as rows of text, for the terminal and the page alike.

use super::text::{number, parameters};
use crate::report::{
    Capacity, Comparison, Component, Difference, Hop, Limit, Measure, Measurement, Report, Stats,
    Step, Transport,
};

pub const NOT_DISTINGUISHABLE: &str = "not distinguishable";
const UNKNOWN: &str = "-";
const COMPARISONS_PER_TABLE: usize = 4;

pub struct Table {
    /// A heading may have two lines.
    pub headings: Vec<String>,
    pub rows: Vec<Vec<String>>,
    /// How many of the first columns hold words. The others hold numbers.
    pub text_columns: usize,
}

type Column<'a, T> = (String, Box<dyn Fn(&T) -> Option<String> + 'a>);

impl Table {
    /// Leaves out each column that has nothing to show.
    fn of<T>(items: &[&T], mut columns: Vec<Column<T>>, text_columns: usize) -> Self {
        columns.retain(|(_, show)| items.iter().any(|item| show(item).is_some()));
        let row = |item: &&T| {
            columns
                .iter()
                .map(|(_, show)| show(item).unwrap_or_else(|| UNKNOWN.into()))
                .collect()
        };
        Self {
            rows: items.iter().map(row).collect(),
            headings: columns.into_iter().map(|(heading, _)| heading).collect(),
            text_columns,
        }
    }
}

fn text<'a, T>(heading: &str, show: impl Fn(&T) -> String + 'a) -> Column<'a, T> {
    (heading.into(), Box::new(move |item| Some(show(item))))
}

fn figure<'a, T>(heading: &str, value: impl Fn(&T) -> Option<f64> + 'a) -> Column<'a, T> {
    (
        heading.into(),
        Box::new(move |item| value(item).map(number)),
    )
}

fn stat<'a>(heading: &str, get: impl Fn(&Stats) -> Option<f64> + 'a) -> Column<'a, Measurement> {
    figure(heading, move |result: &Measurement| get(&result.stats))
}

fn rates<'a>() -> Vec<Column<'a, Measurement>> {
    vec![
        text("", |result: &Measurement| result.label.clone()),
        stat("requests\na second", |s| Some(s.requests_per_second)),
        stat("\nerrors", |s| Some(s.errors as f64)),
    ]
}

fn cpu<'a>() -> impl Iterator<Item = Column<'a, Measurement>> {
    let components = Component::ALL.map(|component| {
        let heading = format!("{}\nCPU µs", component.name());
        stat(&heading, move |s| s.cpu_us.get(&component).copied())
    });
    let total = stat("total\nCPU µs", |s| s.total_cpu_us);
    components.into_iter().chain([total])
}

/// Everything about one workload.
pub fn workload(report: &Report, workload: &str) -> Vec<Table> {
    let results = report.measurements(workload);
    let mut tables = vec![speed(&results), cost(&results), hops(&results)];
    for some in report
        .comparisons_of(workload)
        .chunks(COMPARISONS_PER_TABLE)
    {
        tables.push(differences(some, &Measure::ALL));
    }
    tables.retain(|table| table.headings.len() > 1);
    tables
}

/// The workload's name, with the size of its answers.
pub fn title(report: &Report, workload: &str) -> String {
    let results = report.measurements(workload);
    match results.iter().find_map(|result| result.stats.answer_bytes) {
        Some(bytes) if bytes >= 1000.0 => {
            format!("{workload} ({} kB an answer)", number(bytes / 1e3))
        }
        Some(bytes) => format!("{workload} ({bytes:.0} bytes an answer)"),
        None => workload.into(),
    }
}

pub fn summary(results: &[&Measurement]) -> Table {
    let mut columns = rates();
    columns.push(stat("p50\nms", |s| s.p50_ms));
    columns.push(stat("p99\nms", |s| s.p99_ms));
    columns.extend(cpu());
    Table::of(results, columns, 1)
}

fn speed(results: &[&Measurement]) -> Table {
    let mut columns = rates();
    columns.extend([
        stat("first byte\np50 ms", |s| s.first_byte_p50_ms),
        stat("\np99", |s| s.first_byte_p99_ms),
        stat("\np99.9", |s| s.first_byte_p999_ms),
        stat("last byte\np50 ms", |s| s.p50_ms),
        stat("\np99", |s| s.p99_ms),
        stat("\np99.9", |s| s.p999_ms),
    ]);
    Table::of(results, columns, 1)
}

fn cost(results: &[&Measurement]) -> Table {
    let mut columns = vec![text("", |result: &Measurement| result.label.clone())];
    columns.extend(cpu());
    columns.extend(Component::ALL.map(|component| {
        figure(
            &format!("{}\nMiB", component.name()),
            move |result: &Measurement| {
                Some(*result.memory_bytes.get(&component)? as f64 / f64::from(1 << 20))
            },
        )
    }));
    columns.push(stat("computed\nmean ms", |s| s.backend_computed_ms));
    columns.push(stat("delivered\nmean ms", |s| s.backend_delivered_ms));
    Table::of(results, columns, 1)
}

/// A row for each hop and outcome, with the candidates that had it.
fn hops(results: &[&Measurement]) -> Table {
    let mut rows: Vec<Vec<String>> = Vec::new();
    for (result, hop) in (1..=3).flat_map(|number| {
        results.iter().filter_map(move |result| {
            Some((result, result.hops.iter().find(|hop| hop.hop == number)?))
        })
    }) {
        let resumed = hop
            .resumed_share
            .map_or(UNKNOWN.into(), |share| format!("{:.0}%", share * 100.0));
        let outcome = [hop.hop.to_string(), negotiated(hop), resumed];
        match rows.iter_mut().find(|row| row[..3] == outcome) {
            Some(row) => row[3] += &format!(", {}", result.label),
            None => rows.push([&outcome[..], std::slice::from_ref(&result.label)].concat()),
        }
    }
    let all_labels = Vec::from_iter(results.iter().map(|result| &*result.label)).join(", ");
    rows.iter_mut()
        .filter(|row| row[3] == all_labels)
        .for_each(|row| row[3] = "all".into());
    Table {
        headings: ["hop", "negotiated", "resumed", "by"]
            .map(String::from)
            .into(),
        rows,
        text_columns: 4,
    }
}

fn negotiated(hop: &Hop) -> String {
    match hop.transport {
        Transport::Passthrough => "hop 1's session, relayed".into(),
        Transport::Plaintext => "plaintext".into(),
        Transport::Tls if hop.sessions.is_empty() => "no TLS handshake was seen".into(),
        Transport::Tls => Vec::from_iter(parameters(hop)).join(" and "),
    }
}

/// A row for each measure, and a column for each comparison.
pub fn differences(comparisons: &[&Comparison], measures: &[Measure]) -> Table {
    let mut columns = vec![text(
        "difference, with\nits 95% interval",
        |measure: &Measure| measure_name(*measure).into(),
    )];
    for comparison in comparisons {
        let heading = format!("{}\nminus {}", comparison.label, comparison.against);
        columns.push((
            heading,
            Box::new(|measure| comparison.differences.get(measure).map(difference)),
        ));
    }
    let seen = measures.iter().filter(|measure| {
        comparisons
            .iter()
            .any(|c| c.differences.contains_key(measure))
    });
    Table::of(&seen.collect::<Vec<_>>(), columns, 1)
}

fn measure_name(measure: Measure) -> &'static str {
    match measure {
        Measure::TotalCpuUs => "total CPU µs",
        Measure::ProxyCpuUs => "proxy CPU µs",
        Measure::FirstByteP50Ms => "first byte p50 ms",
        Measure::P50Ms => "last byte p50 ms",
        Measure::P99Ms => "last byte p99 ms",
        Measure::RequestsPerSecond => "requests a second",
    }
}

fn difference(difference: &Difference) -> String {
    let Difference {
        base,
        change,
        interval: Some([_, high]),
        distinguishable: true,
    } = *difference
    else {
        return NOT_DISTINGUISHABLE.into();
    };
    let sign = if change > 0.0 { "+" } else { "" };
    format!(
        "{sign}{} ±{} ({:+.0}%)",
        number(change),
        number(high - change),
        change / base * 100.0
    )
}

pub fn capacity_title(capacity: &Capacity) -> String {
    let end = match capacity.limit {
        Limit::Latency => "p95 rose sharply",
        Limit::Errors => "errors began",
        Limit::LoadGenerator => "the load generator was saturated",
        Limit::Connections => "every connection was in use",
    };
    format!("{}: {}, until {end}", capacity.label, capacity.workload)
}

pub fn capacity(capacity: &Capacity) -> Table {
    let mut steps: Vec<&Step> = capacity.steps.iter().collect();
    steps.sort_by(|a, b| a.rate.total_cmp(&b.rate));
    let columns = vec![
        figure("offered\na second", |step: &Step| Some(step.rate)),
        figure("answered\na second", |step: &Step| {
            Some(step.stats.requests_per_second)
        }),
        figure("\nerrors", |step: &Step| Some(step.stats.errors as f64)),
        figure("p50\nms", |step: &Step| step.stats.p50_ms),
        figure("p95\nms", |step: &Step| step.stats.p95_ms),
        figure("total\nCPU µs", |step: &Step| step.stats.total_cpu_us),
        text("\nsustained", |step: &Step| {
            if step.sustained { "yes" } else { "no" }.into()
        }),
    ];
    Table::of(&steps, columns, 0)
}
