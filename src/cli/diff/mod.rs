//! `zoo diff`.

mod html;

use std::path::PathBuf;

use super::compute::ResourceArgs;
use super::output::printable;
use super::page::{check_report, write_report};
use super::source::SourceArgs;
use super::{Output, Status};
use crate::diff::{Change, Diff, Group, diff};
use crate::error::{Result, counted, some_of};

#[derive(clap::Args)]
pub struct Args {
    /// The earlier version, in any format, or a Hub id
    a: PathBuf,
    /// The later one
    b: PathBuf,
    /// How many rows of each table to print
    #[arg(long, value_name = "N", default_value = "10")]
    top: usize,
    /// Also write the result as one HTML page, with heat maps
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    #[command(flatten)]
    resources: ResourceArgs,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    args.report.as_deref().map_or(Ok(()), check_report)?;
    let found = args.resources.context(output).enter(|| diff(&args.source.of(&args.a), &args.b))?;
    output.result(&found, || text(&found, args.top))?;
    args.report.map_or(Ok(()), |path| write_report(&path, &html::Page(&found).to_string()))?;
    Ok(Status::Success)
}

const COLUMNS: [&str; 3] = ["relative change", "cosine", "values changed"];

fn figures(change: &Change) -> [String; 3] {
    let or_dash = |figure: Option<String>| figure.unwrap_or("-".into());
    let share = match 100.0 * change.share() {
        percent if percent > 0.0 && percent < 0.01 => "<0.01%".into(),
        percent => format!("{percent:.2}%"),
    };
    let relative = change.relative().map(|it| if it == 0.0 { "0".into() } else { format!("{it:.2e}") });
    [or_dash(relative), or_dash(change.cosine().map(|it| format!("{it:.6}"))), share]
}

fn tables(diff: &Diff) -> [(&'static str, Vec<&Group>); 5] {
    let all = [
        ("role", &diff.roles),
        ("module", &diff.modules),
        ("layer", &diff.layers),
        ("expert", &diff.experts),
        ("tensor", &diff.tensors),
    ];
    all.map(|(title, groups)| (title, groups.iter().filter(|group| group.change.has_moved()).collect()))
}

fn headline(diff: &Diff) -> String {
    let (moved, all) = (diff.tensors.len(), counted(diff.tensors.len() + diff.unchanged.len(), "tensor"));
    let [relative, cosine, share] = figures(&diff.total);
    match moved {
        0 => format!("None of {all} moved"),
        _ => format!(
            "{moved} of {all} moved: relative change {relative}, cosine {cosine}, {share} of the values"
        ),
    }
}

/// All that is in no table.
fn remarks(diff: &Diff) -> Vec<String> {
    let still = |groups: &[Group]| {
        Vec::from_iter(groups.iter().filter(|it| !it.change.has_moved()).map(|it| it.name.clone()))
    };
    let not_finite = diff.tensors.iter().filter(|it| it.change.not_finite > 0).map(|it| it.name.clone());
    let mut lists = vec![("with a NaN or an infinity that is new or gone", "tensor", not_finite.collect())];
    if diff.total.has_moved() {
        let groups = [
            ("role", &diff.roles),
            ("module", &diff.modules),
            ("layer", &diff.layers),
            ("expert", &diff.experts),
        ];
        lists.extend(groups.map(|(noun, groups)| ("did not move", noun, still(groups))));
        lists.push(("did not move", "tensor", diff.unchanged.clone()));
    }
    let others = [
        ("only in A", &diff.only_in_a),
        ("only in B", &diff.only_in_b),
        ("of another shape", &diff.other_shape),
    ];
    lists.extend(others.map(|(what, names)| (what, "tensor", names.clone())));
    let line = |(what, noun, names): (&str, &str, Vec<String>)| {
        let shown = names.iter().map(|name| name.replace(", ", " "));
        (!names.is_empty()).then(|| format!("{} {what}: {}", counted(names.len(), noun), some_of(shown)))
    };
    let mut lines: Vec<String> = lists.into_iter().filter_map(line).collect();
    lines.extend(diff.settings.iter().map(|setting| format!("setting {setting}")));
    lines.extend(diff.side_files.iter().cloned());
    if diff.settings.is_empty() && diff.side_files.is_empty() {
        lines.push("no difference was found in the settings or the tokenizer".into());
    }
    lines.extend(diff.notes.iter().map(|note| format!("note: {note}")));
    lines
}

fn text(diff: &Diff, top: usize) -> String {
    let mut lines = vec![format!("A: {}", diff.a), format!("B: {}", diff.b), String::new(), headline(diff)];
    let row = |[a, b, c]: [&str; 3], name: &str| format!("{a:>15}  {b:>9}  {c:>14}  {name}");
    for (title, groups) in tables(diff).into_iter().filter(|(_, groups)| top > 0 && !groups.is_empty()) {
        let count =
            if groups.len() > top { format!(", the first {top} of {}", groups.len()) } else { String::new() };
        lines.extend([String::new(), row(COLUMNS, &format!("by {title}{count}"))]);
        lines.extend(
            groups
                .iter()
                .take(top)
                .map(|it| row(figures(&it.change).each_ref().map(String::as_str), &it.name)),
        );
    }
    printable(lines.into_iter().chain([String::new()]).chain(remarks(diff)))
}
