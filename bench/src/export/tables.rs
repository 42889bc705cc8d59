//! The report's tables as rows of text, for the terminal and the page alike.

use super::text::{number, parameters};
use crate::report::{
    Cell, Comparison, Difference, Hop, Knee, Limit, Measure, Part, Report, Transport,
};

pub const NOT_DISTINGUISHABLE: &str = "not distinguishable";
const UNKNOWN: &str = "-";
const COMPARISONS_ABREAST: usize = 4;

pub struct Sheet {
    /// A heading may have two lines.
    pub headings: Vec<String>,
    pub rows: Vec<Vec<String>>,
    /// How many of the first columns hold words. The others hold numbers.
    pub text_columns: usize,
}

type Column<'a, T> = (String, Box<dyn Fn(&T) -> Option<String> + 'a>);

impl Sheet {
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

fn rates<'a>() -> Vec<Column<'a, Cell>> {
    vec![
        text("", |cell: &Cell| cell.label.clone()),
        figure("requests\na second", |cell: &Cell| {
            Some(cell.figures.requests_per_second)
        }),
        figure("\nerrors", |cell: &Cell| Some(cell.figures.errors as f64)),
    ]
}

fn cpu<'a>() -> impl Iterator<Item = Column<'a, Cell>> {
    let parts = Part::ALL.map(|part| {
        figure(&format!("{}\nCPU µs", part.name()), move |cell: &Cell| {
            cell.figures.cpu_us.get(&part).copied()
        })
    });
    parts
        .into_iter()
        .chain([figure("total\nCPU µs", |cell: &Cell| {
            cell.figures.total_cpu_us
        })])
}

/// Everything about one workload.
pub fn workload(report: &Report, workload: &str) -> Vec<Sheet> {
    let cells: Vec<&Cell> = report.cells(workload).collect();
    let comparisons: Vec<&Comparison> = report
        .comparisons
        .iter()
        .filter(|c| c.workload == workload)
        .collect();
    let compared = comparisons
        .chunks(COMPARISONS_ABREAST)
        .map(|some| differences(some, &Measure::ALL));
    let sheets = [speed(&cells), cost(&cells), hops(&cells)]
        .into_iter()
        .chain(compared);
    sheets.filter(|sheet| sheet.headings.len() > 1).collect()
}

/// The workload's name, with the size of its answers.
pub fn title(report: &Report, workload: &str) -> String {
    match report
        .cells(workload)
        .find_map(|cell| cell.figures.answer_bytes)
    {
        Some(bytes) if bytes >= 1000.0 => {
            format!("{workload} ({} kB an answer)", number(bytes / 1e3))
        }
        Some(bytes) => format!("{workload} ({bytes:.0} bytes an answer)"),
        None => workload.into(),
    }
}

pub fn summary(cells: &[&Cell]) -> Sheet {
    let mut columns = rates();
    columns.push(figure("p50\nms", |cell: &Cell| cell.figures.p50_ms));
    columns.push(figure("p99\nms", |cell: &Cell| cell.figures.p99_ms));
    columns.extend(cpu());
    Sheet::of(cells, columns, 1)
}

fn speed(cells: &[&Cell]) -> Sheet {
    let mut columns = rates();
    columns.extend([
        figure("first byte\np50 ms", |cell: &Cell| {
            cell.figures.first_byte_p50_ms
        }),
        figure("\np99", |cell: &Cell| cell.figures.first_byte_p99_ms),
        figure("\np99.9", |cell: &Cell| cell.figures.first_byte_p999_ms),
        figure("last byte\np50 ms", |cell: &Cell| cell.figures.p50_ms),
        figure("\np99", |cell: &Cell| cell.figures.p99_ms),
        figure("\np99.9", |cell: &Cell| cell.figures.p999_ms),
    ]);
    Sheet::of(cells, columns, 1)
}

fn cost(cells: &[&Cell]) -> Sheet {
    let mut columns = vec![text("", |cell: &Cell| cell.label.clone())];
    columns.extend(cpu());
    columns.extend(Part::ALL.map(|part| {
        figure(&format!("{}\nMiB", part.name()), move |cell: &Cell| {
            Some(*cell.memory_bytes.get(&part)? as f64 / f64::from(1 << 20))
        })
    }));
    columns.push(figure("computed\nmean ms", |cell: &Cell| {
        cell.figures.backend_computed_ms
    }));
    columns.push(figure("delivered\nmean ms", |cell: &Cell| {
        cell.figures.backend_delivered_ms
    }));
    Sheet::of(cells, columns, 1)
}

/// A row for each hop and outcome, with the contenders that had it.
fn hops(cells: &[&Cell]) -> Sheet {
    let mut rows: Vec<Vec<String>> = Vec::new();
    for (cell, hop) in (1..=3).flat_map(|number| {
        cells
            .iter()
            .filter_map(move |cell| Some((cell, cell.hops.iter().find(|hop| hop.hop == number)?)))
    }) {
        let resumed = hop
            .resumed_share
            .map_or(UNKNOWN.into(), |share| format!("{:.0}%", share * 100.0));
        let outcome = [hop.hop.to_string(), negotiated(hop), resumed];
        match rows.iter_mut().find(|row| row[..3] == outcome) {
            Some(row) => row[3] += &format!(", {}", cell.label),
            None => rows.push([&outcome[..], std::slice::from_ref(&cell.label)].concat()),
        }
    }
    let everyone = cells
        .iter()
        .map(|cell| cell.label.as_str())
        .collect::<Vec<_>>()
        .join(", ");
    rows.iter_mut()
        .filter(|row| row[3] == everyone)
        .for_each(|row| row[3] = "all".into());
    Sheet {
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
pub fn differences(comparisons: &[&Comparison], measures: &[Measure]) -> Sheet {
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
    Sheet::of(&seen.collect::<Vec<_>>(), columns, 1)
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

pub fn knee_title(knee: &Knee) -> String {
    let end = match knee.limit {
        Limit::Latency => "p95 bent",
        Limit::Errors => "errors began",
        Limit::LoadGenerator => "the load generator was saturated",
        Limit::Connections => "every connection was in use",
    };
    format!("{}: {}, until {end}", knee.label, knee.workload)
}

pub fn knee(knee: &Knee) -> Sheet {
    use crate::report::Step;
    let mut steps: Vec<&Step> = knee.steps.iter().collect();
    steps.sort_by(|a, b| a.rate.total_cmp(&b.rate));
    let columns = vec![
        figure("offered\na second", |step: &Step| Some(step.rate)),
        figure("answered\na second", |step: &Step| {
            Some(step.figures.requests_per_second)
        }),
        figure("\nerrors", |step: &Step| Some(step.figures.errors as f64)),
        figure("p50\nms", |step: &Step| step.figures.p50_ms),
        figure("p95\nms", |step: &Step| step.figures.p95_ms),
        figure("total\nCPU µs", |step: &Step| step.figures.total_cpu_us),
        text("\nheld", |step: &Step| {
            if step.held { "yes" } else { "no" }.into()
        }),
    ];
    Sheet::of(&steps, columns, 0)
}
