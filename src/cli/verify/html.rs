//! A report as one HTML page, with no script and nothing to fetch. All text goes through [`Text`].

use std::fmt::{self, Display, Formatter};

use super::outline::{Section, sections};
use super::plot::Plot;
use crate::ops::verify::{Finding, Forward, Report, Verdict};

const STYLE: &str = include_str!("report.css");
/// Longer lists are cut: the JSON has them whole.
const MOST_ROWS: usize = 500;

/// Text that stays text, in an element or an attribute.
pub struct Text<'a>(pub &'a str);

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
            writeln!(f, "<h2>Error by layer</h2>\n{}", Plot::of_passes(forward))?;
        }
        if let Some(weights) = &report.weights
            && (report.forward.is_none() || weights.identical < weights.compared)
        {
            writeln!(f, "<h2>Error of the weights by layer</h2>\n{}", Plot::of_weights(weights))?;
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
    write!(
        f,
        "<details><summary>The error after each stage of the pass</summary>\n<table><tr><th>Stage</th>"
    )?;
    forward.parities().try_for_each(|parity| write!(f, "<th>{}</th>", Text(&parity.title)))?;
    for (index, stage) in forward.main.stages.iter().enumerate() {
        write!(f, "</tr>\n<tr><td>{}</td>", Text(&stage.name))?;
        forward.parities().try_for_each(|parity| write!(f, "<td>{:.2e}</td>", parity.stages[index].error))?;
    }
    writeln!(f, "</tr></table></details>")
}
