//! Errors by layer, as an SVG plot with a logarithmic scale.

use std::fmt::{self, Display, Formatter};

use super::outline::figure;
use crate::cli::page::Text;
use crate::verify::{Comparison, Drift, Forward, LayerError};

/// The plot's size and its margins, in pixels.
const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 340.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = 24.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = 76.0;
const MOST_LABELS: usize = 48;

pub struct Plot<'a> {
    /// There is at least one, and all have the same places.
    series: Vec<Series<'a>>,
    /// The tolerance, and its label.
    limit: Option<(f64, &'static str)>,
    measure: &'static str,
}

struct Series<'a> {
    title: &'a str,
    points: Vec<Point<'a>>,
}

struct Point<'a> {
    place: &'a str,
    layer: Option<usize>,
    error: f64,
    failed: bool,
}

/// From places and errors to pixels.
struct Axes {
    places: usize,
    /// The powers of ten that are shown. Zero has a step of its own below them.
    lowest: i32,
    highest: i32,
}

impl Axes {
    fn x(&self, place: usize) -> f64 {
        LEFT + (WIDTH - LEFT - RIGHT) * (place as f64 + 0.5) / self.places as f64
    }

    fn y(&self, error: f64) -> f64 {
        let (lowest, highest) = (f64::from(self.lowest), f64::from(self.highest));
        // `min` comes first, which puts NaN at the top.
        let power = if error == 0.0 { lowest - 1.0 } else { error.log10().min(highest).max(lowest) };
        TOP + (HEIGHT - TOP - BOTTOM) * (highest - power) / (highest - lowest + 1.0)
    }

    fn rule(&self, f: &mut Formatter<'_>, class: &str, error: f64) -> fmt::Result {
        writeln!(f, r#"<path class="{class}" d="M{LEFT} {:.1}H{}"/>"#, self.y(error), WIDTH - RIGHT)
    }

    fn grid(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for error in (self.lowest..=self.highest).map(|power| 10f64.powi(power)).chain([0.0]) {
            let label = if error == 0.0 || error == 1.0 { error.to_string() } else { format!("{error:.0e}") };
            self.rule(f, "grid", error)?;
            writeln!(f, r#"<text x="{}" y="{:.1}">{label}</text>"#, LEFT - 8.0, self.y(error) + 4.0)?;
        }
        Ok(())
    }

    fn limit(&self, f: &mut Formatter<'_>, &(error, label): &(f64, &str)) -> fmt::Result {
        self.rule(f, "limit", error)?;
        writeln!(f, r#"<text x="{}" y="{:.1}">{label}</text>"#, WIDTH - RIGHT, self.y(error) - 6.0)
    }

    fn labels(&self, f: &mut Formatter<'_>, points: &[Point]) -> fmt::Result {
        let every = self.places.div_ceil(MOST_LABELS);
        for (index, point) in points.iter().enumerate() {
            if point.layer.is_none_or(|layer| layer % every == 0) {
                let (x, y, place) = (self.x(index) + 4.0, HEIGHT - BOTTOM + 14.0, Text(point.place));
                writeln!(f, r#"<text transform="translate({x:.1} {y}) rotate(-50)">{place}</text>"#)?;
            }
        }
        Ok(())
    }

    fn curve(&self, f: &mut Formatter<'_>, number: usize, points: &[Point]) -> fmt::Result {
        let placed =
            || points.iter().enumerate().map(|(index, point)| (self.x(index), self.y(point.error), point));
        let line: String = placed().map(|(x, y, _)| format!("{x:.1},{y:.1} ")).collect();
        writeln!(f, r#"<g class="series{number}"><polyline points="{line}"/>"#)?;
        for (x, y, point) in placed() {
            let class = if point.failed { r#" class="bad""# } else { "" };
            let title = format!("<title>{}: {}</title>", Text(point.place), figure(point.error));
            writeln!(f, r#"<circle{class} cx="{x:.1}" cy="{y:.1}" r="3.5">{title}</circle>"#)?;
        }
        writeln!(f, "</g>")
    }
}

impl<'a> Plot<'a> {
    pub fn of_passes(forward: &'a Forward) -> Self {
        let point = |Drift { name, layer, error, tokens_over }: &'a Drift| Point {
            place: name,
            layer: *layer,
            error: *error,
            failed: *tokens_over > 0,
        };
        let series = (forward.parities())
            .map(|parity| Series { title: &parity.title, points: parity.stages.iter().map(point).collect() });
        let label = match forward.main.tolerance {
            Some(_) => "tolerance",
            None => "tolerance of the controls; A against B has none",
        };
        Self {
            series: series.collect(),
            limit: forward.parities().find_map(|parity| parity.tolerance).map(|error| (error, label)),
            measure: "Layers: the largest relative L2 error of a token. Logits: the largest error over the largest logit.",
        }
    }

    pub fn of_weights(weights: &'a Comparison) -> Self {
        let point = |LayerError { name, layer, error, differing }: &'a LayerError| Point {
            place: name,
            layer: *layer,
            error: *error,
            failed: *differing > 0,
        };
        let points = weights.layers.iter().map(point).collect();
        Self {
            series: vec![Series { title: "A's weights against B's", points }],
            limit: None,
            measure: "The largest relative L2 error of a tensor. One that is missing or misshapen stands at the top.",
        }
    }

    fn points(&self) -> impl Iterator<Item = &Point<'a>> {
        self.series.iter().flat_map(|series| &series.points)
    }

    /// From 1e-5 to 1, and as far beyond as the errors go, within 1e-12 and 1e6.
    fn axes(&self) -> Axes {
        let errors = self.points().map(|point| point.error).chain(self.limit.map(|(error, _)| error));
        let powers = errors.map(f64::log10).filter(|power| power.is_finite());
        let (lowest, highest) =
            powers.fold((-5f64, 0f64), |(low, high), power| (low.min(power), high.max(power)));
        Axes {
            places: self.series[0].points.len(),
            lowest: (lowest.floor() as i32).max(-12),
            highest: (highest.ceil() as i32).min(6),
        }
    }
}

impl Display for Plot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let axes = self.axes();
        writeln!(
            f,
            r#"<figure><svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="Error by layer">"#
        )?;
        axes.grid(f)?;
        self.limit.iter().try_for_each(|limit| axes.limit(f, limit))?;
        axes.labels(f, &self.series[0].points)?;
        for (number, series) in self.series.iter().enumerate() {
            axes.curve(f, number, &series.points)?;
        }
        write!(f, "</svg></figure>\n<p class=\"legend\">")?;
        for (number, series) in self.series.iter().enumerate() {
            write!(f, r#"<span class="series{number}">{}</span> "#, Text(series.title))?;
        }
        let red = if self.points().any(|point| point.failed) { " Red points fail." } else { "" };
        writeln!(f, "{}{red}</p>", self.measure)
    }
}
