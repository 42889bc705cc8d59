//! Line charts: a sweep with its error bars, and the distribution of latency.

use maud::{Markup, html};

use super::svg::{FAINT, Frame, MARGIN, WIDTH, colour};
use crate::report::{Measure, Measurement, Report, WorkloadSettings};
use crate::wording::{self, number};

const LEFT: f64 = 62.0;
const RIGHT: f64 = WIDTH - MARGIN - 18.0;
const TOP: f64 = 8.0;
const BOTTOM: f64 = 178.0;
/// Labels of the x axis that are closer than this would overlap.
const TICK_GAP: f64 = 40.0;

struct Curve {
    name: String,
    points: Vec<Point>,
}

struct Point {
    x: f64,
    y: f64,
    interval: Option<[f64; 2]>,
}

/// A value and its interval.
type Figure = (f64, Option<[f64; 2]>);

/// Maps values to pixels.
struct Axis {
    low: f64,
    high: f64,
    is_logarithmic: bool,
}

/// For each measure, one chart of the candidates and one of their differences.
pub fn sweep(report: &Report, points: &[&WorkloadSettings]) -> Vec<Markup> {
    let Some((first, setting)) = points.first().zip(report.settings.sweep.as_ref()) else {
        return Vec::new();
    };
    let speed: &[_] = match first.rate {
        Some(_) => &[Measure::P50Ms, Measure::P99Ms],
        None => &[Measure::RequestsPerSecond],
    };
    let ticks: Vec<_> = points
        .iter()
        .filter_map(|point| point.sweep_value)
        .map(|x| (x, number(x)))
        .collect();
    let curve = |name: String, figure: &dyn Fn(&str) -> Option<Figure>| {
        let point = |workload: &&WorkloadSettings| {
            let (y, interval) = figure(&workload.name)?;
            Some(Point {
                x: workload.sweep_value?,
                y,
                interval,
            })
        };
        Curve {
            name,
            points: points.iter().filter_map(point).collect(),
        }
    };
    let caption = format!("{}; with 95% intervals", first.traffic);
    let mut charts = Vec::new();
    for &measure in speed.iter().chain(&[Measure::TotalCpuUs]) {
        let candidates = report.results_of(&first.name).into_iter().map(|candidate| {
            curve(candidate.label.clone(), &|workload| {
                let result = report
                    .results_of(workload)
                    .into_iter()
                    .find(|r| r.label == candidate.label)?;
                let value = measure.of(&result.stats)?;
                let margins = result.margins.get(&measure);
                Some((
                    value,
                    margins.map(|[below, above]| [value - below, value + above]),
                ))
            })
        });
        let pairs = report
            .comparisons_of(&first.name)
            .into_iter()
            .filter(|pair| !pair.control);
        let differences = pairs.map(|pair| {
            curve(
                format!("{} minus {}", pair.label, pair.against),
                &|workload| {
                    let found = report
                        .comparison(workload, &pair.label, &pair.against)?
                        .differences
                        .get(&measure)?;
                    Some((found.change, found.interval))
                },
            )
        });
        let name = wording::measure(measure);
        charts.extend(draw(name, &caption, setting, &ticks, candidates.collect()));
        charts.extend(draw(
            &format!("difference in {name}"),
            &caption,
            setting,
            &ticks,
            differences.collect(),
        ));
    }
    charts
}

/// Each step to the right is a tenth as many requests, so the tail has room.
pub fn distribution(results: &[&Measurement], caption: &str) -> Option<Markup> {
    let x = |percentile: f64| -(1.0 - percentile / 100.0).max(1e-5).log10();
    let curve = |result: &&Measurement| {
        let points = result.distribution.iter().map(|quantile| Point {
            x: x(quantile.percentile),
            y: quantile.ms,
            interval: None,
        });
        Curve {
            name: result.label.clone(),
            points: points.collect(),
        }
    };
    let ticks = [0.0, 90.0, 99.0, 99.9, 99.99, 100.0]
        .map(|percentile| (x(percentile), wording::percentile(percentile)));
    draw(
        "Time to the last byte, ms",
        caption,
        "percentile",
        &ticks,
        results.iter().map(curve).collect(),
    )
}

fn draw(
    title: &str,
    caption: &str,
    x_title: &str,
    x_ticks: &[(f64, String)],
    curves: Vec<Curve>,
) -> Option<Markup> {
    let points = || curves.iter().flat_map(|curve| &curve.points);
    let x_axis = Axis::over(x_ticks.iter().map(|(x, _)| *x))?;
    let y_axis = Axis::over(points().map(|point| point.y))?
        .with_room_for(points().filter_map(|point| point.interval).flatten());
    let x = |value| x_axis.place(value, LEFT + 10.0, RIGHT);
    let y = |value| y_axis.place(value, BOTTOM, TOP);
    let mut x_ticks: Vec<_> = x_ticks
        .iter()
        .map(|(value, label)| (x(*value), label))
        .collect();
    x_ticks.dedup_by(|later, earlier| later.0 - earlier.0 < TICK_GAP);
    let plot = html! {
        @for tick in y_axis.ticks() {
            line x1=(LEFT) x2=(RIGHT + 10.0) y1=(y(tick)) y2=(y(tick)) stroke=(if tick == 0.0 { FAINT } else { "#e4e7eb" }) {}
            text x=(LEFT - 6.0) y=(y(tick) + 4.0) text-anchor="end" fill=(FAINT) { (number(tick)) }
        }
        @for (at, label) in x_ticks {
            text x=(at) y=(BOTTOM + 17.0) text-anchor="middle" fill=(FAINT) { (label) }
        }
        text x=((LEFT + RIGHT) / 2.0) y=(BOTTOM + 35.0) text-anchor="middle" { (x_title) }
        @for (index, curve) in curves.iter().enumerate() {
            // Curves are moved apart a little, so that their error bars do not hide each other.
            @let shift = if curve.points.iter().any(|point| point.interval.is_some()) { 3.0 * index as f64 - 1.5 * curves.len() as f64 } else { 0.0 };
            @let path = Vec::from_iter(curve.points.iter().map(|point| format!("{},{}", x(point.x) + shift, y(point.y))));
            g stroke=(colour(index)) fill=(colour(index)) {
                polyline points=(path.join(" ")) fill="none" stroke-width="1.8" {}
                @for point in &curve.points {
                    @let at = x(point.x) + shift;
                    circle cx=(at) cy=(y(point.y)) r="2" {}
                    @if let Some([low, high]) = point.interval {
                        path.error-bar d={"M" (at) " " (y(low)) "V" (y(high)) "m-3 0h6M" (at - 3.0) " " (y(low)) "h6"} fill="none" {}
                    }
                }
            }
        }
    };
    let frame = Frame {
        title,
        legend: curves.iter().map(|curve| curve.name.as_str()).collect(),
        caption,
    };
    Some(frame.around(plot, BOTTOM + 42.0))
}

impl Axis {
    /// Logarithmic if the values are positive and span a factor of ten.
    fn over(values: impl Iterator<Item = f64>) -> Option<Self> {
        let (low, high) = values
            .map(|value| (value, value))
            .reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))?;
        Some(Self {
            low,
            high,
            is_logarithmic: low > 0.0 && high >= 10.0 * low,
        })
    }

    /// Takes in `bounds` and, if it is linear, zero. Its ends then move out to a tick.
    fn with_room_for(mut self, bounds: impl Iterator<Item = f64>) -> Self {
        let is_logarithmic = self.is_logarithmic;
        for bound in bounds.chain([0.0]) {
            if bound > 0.0 || !is_logarithmic {
                self.low = self.low.min(bound);
                self.high = self.high.max(bound);
            }
        }
        if is_logarithmic {
            self.low = 10f64.powf(self.low.log10().floor());
            self.high = 10f64.powf(self.high.log10().ceil());
        }
        self
    }

    fn ticks(&self) -> Vec<f64> {
        if self.is_logarithmic {
            let powers = self.low.log10().round() as i32..=self.high.log10().round() as i32;
            return powers.take(12).map(|power| 10f64.powi(power)).collect();
        }
        let rough = (self.high - self.low).max(1e-9) / 6.0;
        let unit = 10f64.powf(rough.log10().floor());
        let step = [1.0, 2.0, 5.0]
            .into_iter()
            .map(|factor| factor * unit)
            .find(|step| *step >= rough);
        let step = step.unwrap_or(10.0 * unit);
        let multiples = (self.low / step).ceil() as i64..=(self.high / step).floor() as i64;
        multiples
            .take(12)
            .map(|multiple| multiple as f64 * step)
            .collect()
    }

    /// A value beyond the axis is drawn at its end.
    fn place(&self, value: f64, from: f64, to: f64) -> f64 {
        let scale = |value: f64| {
            if self.is_logarithmic {
                value.max(self.low).ln()
            } else {
                value
            }
        };
        let length = (scale(self.high) - scale(self.low)).max(f64::MIN_POSITIVE);
        (from + (to - from) * ((scale(value) - scale(self.low)) / length).clamp(0.0, 1.0)).round()
    }
}
