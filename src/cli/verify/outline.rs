//! A report in words, as sections that the terminal and the HTML page both show.

use crate::error::counted;
use crate::forward::TensorType;
use crate::verify::{Agreement, Comparison, Finding, Forward, Input, Parity, Report, Setting, SideFiles};

/// How many of the largest tolerated errors are named.
const WORST: usize = 3;

pub struct Paragraph {
    pub title: &'static str,
    pub passed: bool,
    pub headline: String,
    pub details: Vec<String>,
}

impl Paragraph {
    pub fn state(&self) -> &'static str {
        if self.passed { "ok" } else { "failed" }
    }
}

/// An error to three digits.
pub fn figure(error: f64) -> String {
    if error == 0.0 { "0".into() } else { format!("{error:.2e}") }
}

pub fn sections(report: &Report) -> Vec<Paragraph> {
    let mut sections = vec![soundness(report)];
    sections.extend(report.settings.as_deref().map(settings));
    sections.extend(report.side_files.as_ref().map(side_files));
    if !report.absent_sections.is_empty() {
        let lines = report.absent_sections.iter().map(|out| out.sentence());
        let outcome = if report.strict { "which --strict refuses" } else { "so the rest was checked" };
        let headline = format!("{}, {outcome}", lines.collect::<Vec<_>>().join(" and "));
        sections.push(Paragraph { title: "sections", passed: !report.strict, headline, details: Vec::new() });
    }
    sections.extend(report.weights.as_ref().map(weights));
    if let Some(all) = &report.forward {
        sections.push(forward(all));
        sections.extend(all.controls.iter().map(|control| passes("control", control)));
        if let Some(failed) = sections.iter_mut().rfind(|section| !section.passed) {
            failed.details.extend(all.diagnosis.iter().cloned());
        }
    }
    sections.extend(report.server.as_ref().map(server));
    sections
}

/// A server's URL, and what it says of itself.
pub fn served(Agreement { url, engine, model, .. }: &Agreement) -> String {
    let words: Vec<&str> = engine.iter().chain(model).map(String::as_str).collect();
    if words.is_empty() { url.clone() } else { format!("{url} ({})", words.join(", ")) }
}

/// What stays open, one line for each thing.
pub fn not_proved(report: &Report) -> impl Iterator<Item = String> {
    report.not_proved.iter().map(|entry| format!("{} ({})", entry.what, entry.why))
}

fn soundness(report: &Report) -> Paragraph {
    let details: Vec<String> = (report.problems.iter())
        .map(|problem| {
            let side =
                if report.checkpoints.len() > 1 { format!("{}: ", problem.side) } else { String::new() };
            let hint = problem.hint.as_ref().map_or(String::new(), |hint| format!(" ({hint})"));
            format!("{side}{}{hint}", problem.message)
        })
        .collect();
    let headline =
        if details.is_empty() { report.checked.join(", ") } else { counted(details.len(), "problem") };
    Paragraph { title: "soundness", passed: details.is_empty(), headline, details }
}

fn settings(settings: &[Setting]) -> Paragraph {
    let headline = match settings.len() {
        0 => "those that affect the result agree".into(),
        count => counted(count, "difference"),
    };
    Paragraph {
        title: "settings",
        passed: settings.is_empty(),
        headline,
        details: settings.iter().map(Setting::to_string).collect(),
    }
}

fn side_files(SideFiles { compared, differences }: &SideFiles) -> Paragraph {
    let headline = match differences.len() {
        0 => format!("the same {}", compared.join(", ")),
        count => counted(count, "difference"),
    };
    let details = differences.iter().map(|one| format!("{}: {}", one.subject, one.message)).collect();
    Paragraph { title: "files", passed: differences.is_empty(), headline, details }
}

fn weights(weights: &Comparison) -> Paragraph {
    let Comparison { compared, equal, tolerances, differing, tolerated, .. } = weights;
    let counts = [(*equal, "equal"), (tolerated.len(), "within tolerance"), (differing.len(), "different")];
    let counts =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!(", {count} {state}"));
    let mut details: Vec<String> = tolerances.iter().map(|bound| format!("tolerance: {bound}")).collect();
    if differing.is_empty() && tolerated.is_empty() {
        details.clear();
    } else if differing.is_empty() {
        details.extend(tolerated.iter().take(WORST).filter_map(|Finding { name, errors, .. }| {
            Some(format!("worst: {name}, relative error {:.2e}", errors.as_ref()?.relative_error))
        }));
    }
    details.extend(differing.iter().map(|finding| format!("{}: {}", finding.name, describe(finding))));
    let headline = format!("{}{}", counted(*compared, "tensor"), counts.collect::<String>());
    Paragraph { title: "weights", passed: differing.is_empty(), headline, details }
}

fn describe(Finding { a, b, errors, cause, .. }: &Finding) -> String {
    let facts = match (a, b, errors) {
        (_, _, Some(errors)) => {
            let example = errors.example.as_ref().map_or(String::new(), |example| {
                format!(", {:?} is {:?} in A and {:?} in B", example.index, example.a, example.b)
            });
            let (differing, all, error) = (errors.differing_elements, errors.elements, errors.relative_error);
            format!("{differing} of {all} values, relative error {error:.2e}{example}")
        }
        (Some(TensorType { shape: a, .. }), Some(TensorType { shape: b, .. }), _) => {
            format!("shape {a:?} in A, {b:?} in B")
        }
        (Some(_), ..) => "missing from B".into(),
        _ => "missing from A".into(),
    };
    cause.as_ref().map_or(facts.clone(), |cause| format!("{} ({facts})", cause.message))
}

fn forward(forward: &Forward) -> Paragraph {
    let mut section = passes("forward", &forward.main);
    let tokens = match forward.input {
        Input::Random => counted(forward.tokens, "token"),
        text => format!("{} of {text}", counted(forward.tokens, "token")),
    };
    let patches = forward.patches.map_or(String::new(), |count| format!(" and {count} patches"));
    section.headline += &format!(" ({tokens}{patches} on {})", forward.device);
    section.passed &= forward.excess_kl().is_none();
    let logits = forward.main.logits.iter().map(|logits| {
        let (error, kl, agreement) = (figure(logits.error), figure(logits.kl), 100.0 * logits.top1_agreement);
        if !logits.are_of_tokens() {
            return format!("{}: error {error}", logits.name);
        }
        format!("{}: error {error}, KL {kl}, top-1 agreement {agreement:.1}%", logits.name)
    });
    let features = forward.image_features().map(|error| format!("image features: error {}", figure(error)));
    section.details.splice(0..0, logits.chain(features));
    section.details.extend(forward.max_kl.map(|most| format!("tolerance: KL up to {most:e}")));
    section
}

fn server(server: &Agreement) -> Paragraph {
    let Agreement { tolerance, figures, input, device, arithmetic, .. } = server;
    let headline = format!(
        "log-probabilities: error {:.4}, tolerance {tolerance:.4} ({} after {} of {input}, on {device})",
        figures.error,
        counted(figures.tokens, "token"),
        counted(server.prompts, "prompt"),
    );
    let mut details = vec![
        format!("rounding alone ({arithmetic}): error {:.4}", figures.noise),
        format!("generated tokens alone: error {:.4}, KL {}", figures.sampled_error, figure(figures.kl)),
    ];
    details.extend(server.max_kl.map(|most| format!("tolerance: KL up to {most:e}")));
    Paragraph { title: "server", passed: server.failures().is_empty(), headline, details }
}

fn passes(title: &'static str, parity: &Parity) -> Paragraph {
    let largest = parity.stages.iter().map(|stage| stage.error).fold(0.0, f64::max);
    let outcome = match (parity.divergent(), parity.tolerance) {
        (Some(stage), Some(tolerance)) => {
            format!("diverges first at {}, error {:.2e}, tolerance {tolerance:e}", stage.name, stage.error)
        }
        (Some(stage), None) => format!("NaN or infinity from {} on", stage.name),
        (None, Some(tolerance)) => format!("largest error {}, tolerance {tolerance:e}", figure(largest)),
        (None, None) => "measured, as the weights are not identical".into(),
    };
    Paragraph {
        title,
        passed: parity.divergent().is_none(),
        headline: format!("{}: {outcome}", parity.title),
        details: if parity.tolerance.is_none() { worst_layers(parity) } else { Vec::new() },
    }
}

/// The layers that add the most error.
fn worst_layers(parity: &Parity) -> Vec<String> {
    let layers = parity.stages.windows(2).filter(|pair| pair[1].layer.is_some());
    let mut growth: Vec<_> = layers.map(|pair| (pair[1].error - pair[0].error, &pair[1].name)).collect();
    growth.retain(|(added, _)| *added > 0.0);
    growth.sort_by(|(one, _), (other, _)| other.total_cmp(one));
    growth
        .iter()
        .take(WORST)
        .map(|(added, name)| format!("worst: {name} adds {added:.2e} of error"))
        .collect()
}
