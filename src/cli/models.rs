//! `zoo models`.

use super::source::MappingArgs;
use super::{Output, Status};
use crate::describe::models::{self, Entry};
use crate::error::Result;

const HEADINGS: [&str; 6] = ["model_type", "Trainers", "Paddle", "MTP", "Vision", "Checked against"];

type Row = [String; HEADINGS.len()];

#[derive(clap::Args)]
pub struct Args {
    /// Print the table as Markdown
    #[arg(long)]
    markdown: bool,
    #[command(flatten)]
    mappings: MappingArgs,
}

pub fn run(args: Args, output: &Output) -> Result<Status> {
    let entries = models::list(&args.mappings.library()?)?;
    let rows: Vec<Row> = [HEADINGS.map(str::to_owned)].into_iter().chain(entries.iter().map(row)).collect();
    output.result(&entries, || if args.markdown { markdown(&rows) } else { aligned(&rows) })
}

fn row(entry: &Entry) -> Row {
    let mark = |has| if has { "yes" } else { "-" }.to_owned();
    let trainers: Vec<&str> = entry.trainers.iter().map(|trainer| trainer.name()).collect();
    let references = match entry.checked_against.is_empty() {
        true => "no trainer's own output".to_owned(),
        false => entry.checked_against.join(", "),
    };
    let model_type = entry.model_type.clone();
    let trainers = if trainers.is_empty() { mark(false) } else { trainers.join(", ") };
    [model_type, trainers, mark(entry.paddle), mark(entry.mtp), mark(entry.vision), references]
}

fn aligned(rows: &[Row]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &Row| {
        let cells = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column)));
        format!("{}\n", cells.collect::<Vec<_>>().join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

fn markdown(rows: &[Row]) -> String {
    let line = |row: &Row| format!("| `{}` | {} |\n", row[0], row[1..].join(" | "));
    let rule = format!("{}|\n", "|---".repeat(HEADINGS.len()));
    [line(&rows[0]), rule].into_iter().chain(rows[1..].iter().map(line)).collect()
}
