//! Errors by layer, as an SVG plot with a logarithmic scale.

use std::fmt::{self, Display, Formatter};

use super::html::Text;
use crate::ops::verify::{Comparison, Drift, Forward, LayerError};

/// The plot's size and its margins, in pixels.
const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 340.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = 24.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = 76.0;
const MOST_LABELS: usize = 48;

pub struct Plot<'a> {
    /// Titles and points. All series have the same places.
    series: Vec<(&'a str, Vec<Point<'a>>)>,
    tolerance: Option<f64>,
    measure: &'static str,
}

struct Point<'a> {
    place: &'a str,
    layer: Option<usize>,
    error: f64,
    failed: bool,
}

impl<'a> Plot<'a> {
    pub fn of_passes(forward: &'a Forward) -> Self {
        let point = |Drift { name, layer, error, tokens_over }: &'a Drift| Point {
            place: name,
            layer: *layer,
            error: *error,
            failed: *tokens_over > 0,
        };
        Self {
            series: forward
                .parities()
                .map(|one| (one.title.as_str(), one.stages.iter().map(point).collect()))
                .collect(),
            tolerance: forward.parities().find_map(|parity| parity.tolerance),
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
        Self {
            series: vec![("A's weights against B's", weights.layers.iter().map(point).collect())],
            tolerance: None,
            measure: "The largest relative L2 error of a tensor. One that is missing or misshapen stands at the top.",
        }
    }

    /// The lowest and the highest power of ten to show.
    fn powers(&self) -> (f64, f64) {
        let errors = || {
            self.series.iter().flat_map(|(_, points)| points).map(|point| point.error).chain(self.tolerance)
        };
        let powers = || errors().map(f64::log10).filter(|power| power.is_finite());
        (powers().fold(-5.0, f64::min).floor().max(-12.0), powers().fold(0.0, f64::max).ceil().min(6.0))
    }
}

impl Display for Plot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let ((lowest, highest), places) = (self.powers(), &self.series[0].1);
        let x = |index: usize| LEFT + (WIDTH - LEFT - RIGHT) * (index as f64 + 0.5) / places.len() as f64;
        let y = |error: f64| {
            // Zero has a step of its own at the bottom.
            let power = if error == 0.0 { lowest - 1.0 } else { error.log10().clamp(lowest, highest) };
            TOP + (HEIGHT - TOP - BOTTOM) * (highest - power) / (highest - lowest + 1.0)
        };
        let rule = |f: &mut Formatter<'_>, class: &str, y: f64| {
            writeln!(f, "<path class=\"{class}\" d=\"M{LEFT} {y:.1}H{}\"/>", WIDTH - RIGHT)
        };
        writeln!(
            f,
            "<svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"Relative error by layer\">"
        )?;
        for error in (lowest as i32..=highest as i32).map(|power| 10f64.powi(power)).chain([0.0]) {
            let label = if error == 0.0 { "0".into() } else { format!("{error:.0e}") };
            rule(f, "grid", y(error))?;
            writeln!(f, "<text x=\"{}\" y=\"{:.1}\">{label}</text>", LEFT - 8.0, y(error) + 4.0)?;
        }
        if let Some(tolerance) = self.tolerance {
            rule(f, "limit", y(tolerance))?;
            writeln!(f, "<text x=\"{}\" y=\"{:.1}\">tolerance</text>", WIDTH - RIGHT, y(tolerance) - 6.0)?;
        }
        let every = places.len().div_ceil(MOST_LABELS);
        for (index, point) in
            places.iter().enumerate().filter(|(_, point)| point.layer.unwrap_or(0) % every == 0)
        {
            let turned = format!("translate({:.1} {}) rotate(-50)", x(index) + 4.0, HEIGHT - BOTTOM + 14.0);
            writeln!(f, "<text transform=\"{turned}\">{}</text>", Text(point.place))?;
        }
        for (series, (_, points)) in self.series.iter().enumerate() {
            let placed = || points.iter().enumerate().map(|(index, point)| (x(index), y(point.error), point));
            let line: String = placed().map(|(x, y, _)| format!("{x:.1},{y:.1} ")).collect();
            writeln!(f, "<g class=\"series{series}\"><polyline points=\"{line}\"/>")?;
            for (x, y, point) in placed() {
                let class = if point.failed { " class=\"bad\"" } else { "" };
                let title = format!("<title>{}: {:.2e}</title>", Text(point.place), point.error);
                writeln!(f, "<circle{class} cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3.5\">{title}</circle>")?;
            }
            writeln!(f, "</g>")?;
        }
        write!(f, "</svg>\n<p class=\"legend\">")?;
        for (series, (title, _)) in self.series.iter().enumerate() {
            write!(f, "<span class=\"series{series}\">{}</span> ", Text(title))?;
        }
        writeln!(f, "{}</p>", self.measure)
    }
}
