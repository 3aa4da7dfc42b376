//! A verification as one HTML page.

use std::fmt::{self, Display, Formatter};

use super::outline::{Paragraph, figure, not_proved, sections, served};
use super::plot::Plot;
use crate::cli::page::{MOST_ROWS, Text, frame, list};
use crate::verify::{Finding, Forward, Report, Verdict};

pub struct Page<'a>(pub &'a Report);

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let report = self.0;
        frame(f, &format!("zoo verify: {}", report.verdict()), |f| {
            header(f, report)?;
            plots(f, report)?;
            checks(f, report)?;
            if let Some(weights) = report.weights.as_ref().filter(|weights| !weights.tolerated.is_empty()) {
                tolerated(f, &weights.tolerated)?;
            }
            report.forward.iter().try_for_each(|forward| stages(f, forward))
        })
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
