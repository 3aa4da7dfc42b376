//! A report as one HTML page, with no script and nothing to fetch. All text goes through [`Text`].

use std::fmt::{self, Display, Formatter};

use super::outline::{Section, sections};
use crate::ops::verify::{Finding, Forward, Parity, Report, Verdict};

const STYLE: &str = include_str!("report.css");
/// Longer lists are cut: the JSON has them whole.
const MOST_ROWS: usize = 500;

/// The plot's size and its margins, in pixels.
const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 340.0;
const LEFT: f64 = 56.0;
const RIGHT: f64 = 24.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = 76.0;

/// Text that stays text, in an element or an attribute.
struct Text<'a>(&'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '&' => f.write_str("&amp;"),
            '<' => f.write_str("&lt;"),
            '>' => f.write_str("&gt;"),
            '"' => f.write_str("&quot;"),
            '\'' => f.write_str("&#39;"),
            _ if c.is_control() => c.escape_default().fmt(f),
            _ => c.fmt(f),
        })
    }
}

pub struct Page<'a>(pub &'a Report);

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        let word = report.verdict();
        let class = if word == Verdict::Pass { "good" } else { "bad" };
        writeln!(f, "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">")?;
        writeln!(f, "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">")?;
        writeln!(f, "<title>zoo verify: {word}</title>\n<style>\n{STYLE}</style>\n</head>\n<body>")?;
        writeln!(
            f,
            "<header class=\"{class}\"><h1>{word}</h1><p>{}</p></header>\n<dl>",
            Text(&report.summary())
        )?;
        for subject in &report.checkpoints {
            let description = Text(subject.description.as_deref().unwrap_or_default());
            writeln!(
                f,
                "<dt>{}</dt><dd><code>{}</code> {description}</dd>",
                subject.side,
                Text(&subject.source)
            )?;
        }
        writeln!(f, "</dl>")?;
        if let Some(forward) = &report.forward {
            writeln!(f, "<h2>Error by layer</h2>")?;
            plot(f, forward)?;
        }
        writeln!(f, "<h2>Checks</h2>")?;
        for Section { title, passed, headline, details } in sections(report) {
            let (class, word) = if passed { ("good", "ok") } else { ("bad", "failed") };
            writeln!(
                f,
                "<section class=\"{class}\"><h3>{title} <span>{word}</span></h3><p>{}</p>",
                Text(&headline)
            )?;
            list(f, &details)?;
            writeln!(f, "</section>")?;
        }
        if !report.notes.is_empty() {
            writeln!(f, "<h2>Notes</h2>")?;
            list(f, &report.notes)?;
        }
        if let Some(weights) = report.weights.as_ref().filter(|weights| !weights.tolerated.is_empty()) {
            tolerated(f, &weights.tolerated)?;
        }
        report.forward.iter().try_for_each(|forward| stages(f, forward))?;
        writeln!(f, "<footer>zoo {}</footer>\n</body>\n</html>", env!("CARGO_PKG_VERSION"))
    }
}

fn list(f: &mut Formatter<'_>, lines: &[String]) -> fmt::Result {
    if lines.is_empty() {
        return Ok(());
    }
    writeln!(f, "<ul>")?;
    lines.iter().take(MOST_ROWS).try_for_each(|line| writeln!(f, "<li>{}</li>", Text(line)))?;
    if lines.len() > MOST_ROWS {
        writeln!(f, "<li>and {} more, which --json lists</li>", lines.len() - MOST_ROWS)?;
    }
    writeln!(f, "</ul>")
}

fn tolerated(f: &mut Formatter<'_>, findings: &[Finding]) -> fmt::Result {
    let shown = findings.len().min(MOST_ROWS);
    writeln!(
        f,
        "<details><summary>Tensors within tolerance: the worst {shown} of {}</summary>",
        findings.len()
    )?;
    writeln!(f, "<table><tr><th>Tensor</th><th>Relative error</th><th>Largest error</th></tr>")?;
    for (name, errors) in findings[..shown].iter().filter_map(|one| Some((&one.name, one.errors.as_ref()?))) {
        let (relative, largest) = (errors.relative_error, errors.max_abs_error);
        writeln!(
            f,
            "<tr><td><code>{}</code></td><td>{relative:.2e}</td><td>{largest:.2e}</td></tr>",
            Text(name)
        )?;
    }
    writeln!(f, "</table></details>")
}

fn stages(f: &mut Formatter<'_>, forward: &Forward) -> fmt::Result {
    write!(f, "<details><summary>The plot's numbers</summary>\n<table><tr><th>Stage</th>")?;
    forward.parities().try_for_each(|parity| write!(f, "<th>{}</th>", Text(&parity.title)))?;
    for (index, stage) in forward.main.stages.iter().enumerate() {
        write!(f, "</tr>\n<tr><td>{}</td>", Text(&stage.name))?;
        forward.parities().try_for_each(|parity| write!(f, "<td>{:.2e}</td>", parity.stages[index].error))?;
    }
    writeln!(f, "</tr></table></details>")
}

/// A logarithmic scale, with one more step at the bottom for zero.
struct Scale {
    lowest: i32,
    highest: i32,
}

impl Scale {
    fn of(forward: &Forward) -> Self {
        let errors = |parity: &'_ Parity| {
            parity.stages.iter().map(|stage| stage.error).chain(parity.tolerance).collect::<Vec<_>>()
        };
        let powers = || forward.parities().flat_map(errors).map(f64::log10).filter(|power| power.is_finite());
        let lowest = powers().fold(-5.0, f64::min).floor().max(-12.0);
        Self { lowest: lowest as i32, highest: powers().fold(-1.0, f64::max).ceil().min(6.0) as i32 }
    }

    fn y(&self, error: f64) -> f64 {
        let (lowest, highest) = (f64::from(self.lowest), f64::from(self.highest));
        let power = if error == 0.0 { lowest - 1.0 } else { error.log10().clamp(lowest, highest) };
        TOP + (HEIGHT - TOP - BOTTOM) * (highest - power) / (highest - lowest + 1.0)
    }
}

fn plot(f: &mut Formatter<'_>, forward: &Forward) -> fmt::Result {
    let (scale, stages) = (Scale::of(forward), &forward.main.stages);
    let x = |index: usize| LEFT + (WIDTH - LEFT - RIGHT) * (index as f64 + 0.5) / stages.len() as f64;
    let rule = |f: &mut Formatter<'_>, class: &str, y: f64| {
        writeln!(f, "<path class=\"{class}\" d=\"M{LEFT} {y:.1}H{}\"/>", WIDTH - RIGHT)
    };
    writeln!(
        f,
        "<svg viewBox=\"0 0 {WIDTH} {HEIGHT}\" role=\"img\" aria-label=\"Relative error by layer\">"
    )?;
    for error in (scale.lowest..=scale.highest).map(|power| 10f64.powi(power)).chain([0.0]) {
        let label = if error == 0.0 { "0".into() } else { format!("{error:.0e}") };
        rule(f, "grid", scale.y(error))?;
        writeln!(f, "<text x=\"{}\" y=\"{:.1}\">{label}</text>", LEFT - 8.0, scale.y(error) + 4.0)?;
    }
    if let Some(tolerance) = forward.parities().find_map(|parity| parity.tolerance) {
        rule(f, "limit", scale.y(tolerance))?;
        writeln!(f, "<text x=\"{}\" y=\"{:.1}\">tolerance</text>", WIDTH - RIGHT, scale.y(tolerance) - 6.0)?;
    }
    let every = stages.len().div_ceil(48);
    for (index, stage) in stages.iter().enumerate().filter(|(_, stage)| stage.layer.unwrap_or(0) % every == 0)
    {
        let place = format!("translate({:.1} {}) rotate(-50)", x(index) + 4.0, HEIGHT - BOTTOM + 14.0);
        writeln!(f, "<text transform=\"{place}\">{}</text>", Text(&stage.name))?;
    }
    for (series, parity) in forward.parities().enumerate() {
        let points =
            || parity.stages.iter().enumerate().map(|(index, stage)| (x(index), scale.y(stage.error), stage));
        let line: String = points().map(|(x, y, _)| format!("{x:.1},{y:.1} ")).collect();
        writeln!(f, "<g class=\"series{series}\"><polyline points=\"{line}\"/>")?;
        for (x, y, stage) in points() {
            let class = if stage.tokens_over > 0 { " class=\"bad\"" } else { "" };
            let title = format!("<title>{}: {:.2e}</title>", Text(&stage.name), stage.error);
            writeln!(f, "<circle{class} cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3.5\">{title}</circle>")?;
        }
        writeln!(f, "</g>")?;
    }
    write!(f, "</svg>\n<p class=\"legend\">")?;
    for (series, parity) in forward.parities().enumerate() {
        write!(f, "<span class=\"series{series}\">{}</span> ", Text(&parity.title))?;
    }
    writeln!(
        f,
        "Layers: the largest relative L2 error of a token. Logits: the largest error over the largest logit.</p>"
    )
}
