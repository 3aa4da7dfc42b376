//! A report as one HTML page, with no script and nothing to fetch. All text goes through [`Text`].

use std::fmt::{self, Display, Formatter};

use super::outline::{Paragraph, figure, not_proved, sections, served};
use super::plot::Plot;
use crate::verify::{Finding, Forward, Report, Verdict};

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
        writeln!(f, "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">")?;
        writeln!(f, r#"<meta name="viewport" content="width=device-width, initial-scale=1">"#)?;
        writeln!(f, "<title>zoo verify: {}</title>", report.verdict())?;
        writeln!(f, "<style>\n{STYLE}</style>\n</head>\n<body>")?;
        header(f, report)?;
        plots(f, report)?;
        checks(f, report)?;
        if let Some(weights) = report.weights.as_ref().filter(|weights| !weights.tolerated.is_empty()) {
            tolerated(f, &weights.tolerated)?;
        }
        report.forward.iter().try_for_each(|forward| stages(f, forward))?;
        writeln!(f, "<footer>zoo {}</footer>\n</body>\n</html>", env!("CARGO_PKG_VERSION"))
    }
}

fn class(passed: bool) -> &'static str {
    if passed { "good" } else { "bad" }
}

fn header(f: &mut Formatter<'_>, report: &Report) -> fmt::Result {
    let (verdict, summary) = (report.verdict(), report.summary());
    let class = class(verdict == Verdict::Pass);
    writeln!(f, r#"<header class="{class}"><h1>{verdict}</h1><p>{}</p></header><dl>"#, Text(&summary))?;
    for subject in &report.checkpoints {
        let (source, description) =
            (Text(&subject.source), Text(subject.description.as_deref().unwrap_or_default()));
        writeln!(f, "<dt>{}</dt><dd><code>{source}</code> {description}</dd>", subject.side)?;
    }
    if let Some(server) = &report.server {
        writeln!(f, "<dt>server</dt><dd>{}</dd>", Text(&served(server)))?;
    }
    writeln!(f, "</dl>")
}

fn plots(f: &mut Formatter<'_>, report: &Report) -> fmt::Result {
    if let Some(forward) = &report.forward {
        writeln!(f, "<h2>Error of the forward pass by layer</h2>\n{}", Plot::of_passes(forward))?;
    }
    if let Some(weights) = &report.weights
        && (report.forward.is_none() || !weights.differing.is_empty() || !weights.tolerated.is_empty())
    {
        writeln!(f, "<h2>Error of the weights by layer</h2>\n{}", Plot::of_weights(weights))?;
    }
    Ok(())
}

fn checks(f: &mut Formatter<'_>, report: &Report) -> fmt::Result {
    writeln!(f, "<h2>Checks</h2>")?;
    for section in sections(report) {
        let Paragraph { title, passed, headline, details } = &section;
        writeln!(
            f,
            r#"<section class="{}"><h3>{title} <span>{}</span></h3>"#,
            class(*passed),
            section.state()
        )?;
        writeln!(f, "<p>{}</p>", Text(headline))?;
        list(f, details)?;
        writeln!(f, "</section>")?;
    }
    let notes: Vec<String> = report.remarks().cloned().collect();
    for (title, lines) in [("Notes", notes), ("Not proved", not_proved(report).collect())] {
        if !lines.is_empty() {
            writeln!(f, "<h2>{title}</h2>")?;
            list(f, &lines)?;
        }
    }
    Ok(())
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
    let (shown, all) = (findings.len().min(MOST_ROWS), findings.len());
    let count = if shown < all { format!("the worst {shown} of {all}") } else { all.to_string() };
    writeln!(f, "<details><summary>Tensors within tolerance ({count})</summary>")?;
    writeln!(f, "<table><tr><th>Tensor</th><th>Relative error</th><th>Largest error</th></tr>")?;
    for (name, errors) in findings[..shown].iter().filter_map(|one| Some((&one.name, one.errors.as_ref()?))) {
        let (relative, largest) = (figure(errors.relative_error), figure(errors.max_abs_error.into()));
        writeln!(f, "<tr><td><code>{}</code></td><td>{relative}</td><td>{largest}</td></tr>", Text(name))?;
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
        forward
            .parities()
            .try_for_each(|parity| write!(f, "<td>{}</td>", figure(parity.stages[index].error)))?;
    }
    writeln!(f, "</tr></table></details>")
}
