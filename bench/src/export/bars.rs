//! Bar charts.

use maud::{Markup, html};

use super::svg::{Frame, colour, shorten};
use crate::report::{Capacity, Measurement};
use crate::wording::{component, components, number};

const LABEL_WIDTH: f64 = 148.0;
const LABEL_CHARACTERS: usize = 20;
const BAR_WIDTH: f64 = 230.0;
const ROW: f64 = 26.0;

struct Bar {
    label: String,
    /// Laid end to end, in the order of the legend.
    segments: Vec<f64>,
    note: String,
}

/// CPU per request, or the rate where CPU cannot be seen.
pub fn cost(results: &[&Measurement], caption: &str) -> Markup {
    let components = components(results);
    let bar = |result: &&Measurement| {
        let mut segments: Vec<f64> = components
            .iter()
            .map(|name| result.stats.cpu_us.get(*name).copied().unwrap_or(0.0))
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
    let frame = Frame {
        title: if components.is_empty() {
            "Successful requests a second"
        } else {
            "CPU per request, µs"
        },
        legend: components.iter().map(|name| component(name)).collect(),
        caption,
    };
    draw(&frame, &Vec::from_iter(results.iter().map(bar)))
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
    let frame = Frame {
        title: "p95 at each rate, ms",
        legend: vec!["sustained", "failed"],
        caption: &capacity.label,
    };
    draw(&frame, &Vec::from_iter(bars))
}

fn draw(frame: &Frame, bars: &[Bar]) -> Markup {
    let lengths = bars.iter().map(|bar| bar.segments.iter().sum());
    let max_value = lengths.fold(f64::MIN_POSITIVE, f64::max);
    let plot = html! { @for (row, bar) in bars.iter().enumerate() { (bar.draw(ROW * row as f64, max_value)) } };
    frame.around(plot, ROW * bars.len() as f64)
}

impl Bar {
    fn draw(&self, y: f64, max_value: f64) -> Markup {
        let edge = |segments: usize| {
            (LABEL_WIDTH + self.segments[..segments].iter().sum::<f64>() / max_value * BAR_WIDTH)
                .round()
        };
        html! {
            text x=(LABEL_WIDTH - 8.0) y=(y + 14.0) text-anchor="end" { (shorten(&self.label, LABEL_CHARACTERS)) }
            @for index in 0..self.segments.len() {
                rect x=(edge(index)) y=(y) width=(edge(index + 1) - edge(index)) height="19" fill=(colour(index)) {}
            }
            text x=(edge(self.segments.len()) + 6.0) y=(y + 14.0) { (self.note) }
        }
    }
}
