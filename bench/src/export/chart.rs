//! Bar charts in SVG.

use maud::{Markup, html};

use super::{tables, text::number};
use crate::report::{Capacity, Component, Measurement, Report};

/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [&str; 3] = ["#0072b2", "#56b4e9", "#e69f00"];
const TEXT_COLOUR: &str = "#1f2933";
const WIDTH: usize = 510;
const LABEL_WIDTH: f64 = 150.0;
const LABEL_CHARACTERS: usize = 20;
const BAR_WIDTH: f64 = 240.0;
const TOP: usize = 56;
const ROW: usize = 26;

struct Chart {
    title: &'static str,
    /// What each colour stands for.
    legend: Vec<&'static str>,
    bars: Vec<Bar>,
}

struct Bar {
    label: String,
    /// Laid end to end, in the order of the legend.
    segments: Vec<f64>,
    note: String,
}

/// CPU per request, or the rate where CPU cannot be seen.
pub fn cost(results: &[&Measurement]) -> Markup {
    cost_chart(results).draw()
}

fn cost_chart(results: &[&Measurement]) -> Chart {
    let mut components = Component::ALL.to_vec();
    components.retain(|c| results.iter().any(|r| r.stats.cpu_us.contains_key(c)));
    let bar = |result: &&Measurement| {
        let mut segments: Vec<f64> = components
            .iter()
            .map(|component| result.stats.cpu_us.get(component).copied().unwrap_or(0.0))
            .collect();
        if components.is_empty() {
            segments.push(result.stats.requests_per_second);
        }
        Bar {
            label: result.label.clone(),
            note: number(segments.iter().sum()),
            segments,
        }
    };
    Chart {
        title: if components.is_empty() {
            "Successful requests a second"
        } else {
            "CPU per request, µs"
        },
        legend: components.iter().map(|c| c.name()).collect(),
        bars: results.iter().map(bar).collect(),
    }
}

pub fn latency(results: &[&Measurement]) -> Markup {
    let bar = |result: &&Measurement| {
        let (p50, p99) = result.stats.p50_ms.zip(result.stats.p99_ms)?;
        Some(Bar {
            label: result.label.clone(),
            segments: vec![p50, p99 - p50],
            note: format!("{} / {}", number(p50), number(p99)),
        })
    };
    Chart {
        title: "Time to the last byte, ms",
        legend: vec!["p50", "p99"],
        bars: results.iter().filter_map(bar).collect(),
    }
    .draw()
}

pub fn capacity(capacity: &Capacity) -> Markup {
    let mut steps: Vec<_> = capacity
        .steps
        .iter()
        .filter_map(|step| Some((step, step.stats.p95_ms?)))
        .collect();
    steps.sort_by(|(a, _), (b, _)| a.rate.total_cmp(&b.rate));
    // An overloaded step is so slow that, at full length, it would flatten all the others.
    let sustained = steps.iter().filter(|(step, _)| step.sustained);
    let slowest = sustained.map(|(_, p95)| *p95).reduce(f64::max);
    let max_value = 4.0 * slowest.unwrap_or(f64::INFINITY);
    let bars = steps.iter().map(|(step, p95)| Bar {
        label: format!("{} a second", number(step.rate)),
        segments: if step.sustained {
            vec![*p95]
        } else {
            vec![0.0, p95.min(max_value)]
        },
        note: format!(
            "{}{}",
            if *p95 > max_value { "… " } else { "" },
            number(*p95)
        ),
    });
    Chart {
        title: "p95 at each rate, ms",
        legend: vec!["sustained", "failed"],
        bars: bars.collect(),
    }
    .draw()
}

/// The first workload's cost, as a file of its own.
pub fn headline(report: &Report) -> String {
    let chart = match (report.workloads().first(), report.capacities.first()) {
        (Some(workload), _) => {
            let results = report.results_of(workload);
            cost_chart(&results).captioned(&tables::title(report, workload))
        }
        (None, first) => first.map(capacity).unwrap_or_default(),
    };
    chart.into_string() + "\n"
}

impl Chart {
    fn draw(&self) -> Markup {
        self.captioned("")
    }

    fn captioned(&self, caption: &str) -> Markup {
        let max_value = self
            .bars
            .iter()
            .map(|bar| bar.segments.iter().sum())
            .fold(f64::MIN_POSITIVE, f64::max);
        let bottom = TOP + ROW * self.bars.len();
        let height = bottom + if caption.is_empty() { 4 } else { ROW + 4 };
        html! {
            svg xmlns="http://www.w3.org/2000/svg" width=(WIDTH) height=(height) viewBox={"0 0 " (WIDTH) " " (height)}
                role="img" aria-label=(self.title) font-family="system-ui, sans-serif" font-size="13" fill=(TEXT_COLOUR) {
                rect width="100%" height="100%" rx="6" fill="#fff" {}
                text x=(LABEL_WIDTH) y="22" font-weight="600" font-size="14" { (self.title) }
                @for (index, (name, colour)) in self.legend.iter().zip(COLOURS).enumerate() {
                    @let x = LABEL_WIDTH + 84.0 * index as f64;
                    rect x=(x) y="34" width="11" height="11" fill=(colour) {}
                    text x=(x + 16.0) y="44" font-size="12" { (name) }
                }
                @for (row, bar) in self.bars.iter().enumerate() { (bar.draw(TOP + ROW * row, max_value)) }
                @if !caption.is_empty() {
                    text x="50%" y=(bottom + 16) text-anchor="middle" font-size="12" fill="#52606d" { (caption) }
                }
            }
        }
    }
}

impl Bar {
    fn draw(&self, y: usize, max_value: f64) -> Markup {
        let edge = |segments: usize| {
            (LABEL_WIDTH + self.segments[..segments].iter().sum::<f64>() / max_value * BAR_WIDTH)
                .round()
        };
        let mut label: String = self.label.chars().take(LABEL_CHARACTERS).collect();
        if label.len() < self.label.len() {
            label.push('…');
        }
        html! {
            text x=(LABEL_WIDTH - 8.0) y=(y + 14) text-anchor="end" { (label) }
            @for (index, colour) in COLOURS.iter().enumerate().take(self.segments.len()) {
                rect x=(edge(index)) y=(y) width=(edge(index + 1) - edge(index)) height="19" fill=(colour) {}
            }
            text x=(edge(self.segments.len()) + 6.0) y=(y + 14) { (self.note) }
        }
    }
}
