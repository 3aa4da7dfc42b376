//! Keeps `docs/commands.md` equal to what `--help` says. `ZOO_RENEW=1 cargo test reference` rewrites it.

use clap::{Arg, Command, CommandFactory};

use super::Cli;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md");
const OPENING: &str = "# Commands

This page is generated from `--help`. Every command takes `--json`, which prints its result as [JSON](json.md), and
`--quiet`. Results go to stdout, and progress and messages to stderr. The exit status is 0 for success, 1 for \"checked,
and it differs or is damaged\", and 2 for \"could not do it\". [From slime](from-slime.md) has slime's spellings.
";

/// The arguments of a command under one heading, as rows of a table.
#[derive(Clone, PartialEq)]
struct Heading<'a> {
    heading: &'a str,
    rows: Vec<String>,
}

impl Heading<'_> {
    fn title(&self) -> &str {
        self.heading.split(" (").next().unwrap_or(self.heading)
    }

    fn link(&self) -> String {
        format!("[{}](#{})", self.title(), self.title().to_lowercase().replace(' ', "-").replace('\'', ""))
    }

    fn holds(&self, other: &Heading) -> bool {
        self.heading == other.heading && other.rows.iter().all(|row| self.rows.contains(row))
    }
}

fn row(arg: &Arg) -> String {
    let mut help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    if arg.get_action().takes_values() {
        let values: Vec<String> =
            arg.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
        if !values.is_empty() {
            help += &format!(" [values: {}]", values.join(", "));
        }
        if let ([default], false) = (arg.get_default_values(), arg.is_hide_default_value_set()) {
            help += &format!(" [default: {}]", default.to_string_lossy());
        }
    }
    let name = match (arg.is_positional(), arg.get_short()) {
        // clap brackets those that one of slime's options can stand in for. The usage line is exact.
        (true, _) => arg.to_string().replace(['<', '>', '[', ']'], ""),
        (false, Some(short)) => format!("-{short}, {arg}"),
        (false, None) => arg.to_string(),
    };
    format!("| `{}` | {} |\n", name.replace('|', r"\|"), help.replace('|', r"\|"))
}

fn table(rows: &[String]) -> String {
    if rows.is_empty() {
        String::new()
    } else {
        format!("\n| Argument | Meaning |\n|---|---|\n{}", rows.concat())
    }
}

fn groups(command: &Command) -> Vec<Heading<'_>> {
    let options = command.get_arguments().filter(|arg| !arg.is_positional());
    let is_shown = |arg: &&Arg| !arg.is_hide_set() && !arg.is_global_set() && arg.get_id() != "help";
    let mut groups: Vec<Heading> = Vec::new();
    for arg in command.get_positionals().chain(options).filter(is_shown) {
        let heading = arg.get_help_heading().unwrap_or_default();
        match groups.iter_mut().find(|group| group.heading == heading) {
            Some(group) => group.rows.push(row(arg)),
            None => groups.push(Heading { heading, rows: vec![row(arg)] }),
        }
    }
    groups
}

/// For each heading, the group that the most commands hold, if that is more than one. It is printed once.
fn shared_groups<'a>(commands: &[&'a Command]) -> Vec<Heading<'a>> {
    let all: Vec<Heading> = commands.iter().flat_map(|command| groups(command)).collect();
    let holders = |group: &Heading| all.iter().filter(|other| other.holds(group)).count();
    let mut shared = Vec::new();
    for Heading { heading, .. } in all.iter().filter(|group| !group.heading.is_empty()) {
        let candidates = all.iter().filter(|group| group.heading == *heading && holders(group) > 1);
        let best = candidates.max_by_key(|group| holders(group) * group.rows.len());
        shared.extend(best.filter(|group| !shared.contains(*group)).cloned());
    }
    shared
}

fn section(command: &Command, shared: &[Heading]) -> String {
    let (mut rows, mut links) = (Vec::new(), Vec::new());
    for mut group in groups(command) {
        if let Some(common) = shared.iter().find(|common| group.holds(common)) {
            links.push(common.link());
            group.rows.retain(|row| !common.rows.contains(row));
        }
        rows.extend(group.rows);
    }
    let (name, about) = (command.get_bin_name().unwrap_or_default(), command.get_about().unwrap_or_default());
    let usage = command.clone().render_usage().to_string().replace("Usage: ", "").replace("\n       ", "\n");
    let also = if links.is_empty() { String::new() } else { format!("\nAlso: {}.\n", links.join(", ")) };
    format!("\n## {name}\n\n{about}.\n\n```text\n{usage}\n```\n{}{also}", table(&rows))
}

fn leaves(command: &Command) -> Vec<&Command> {
    let inner: Vec<&Command> = command.get_subcommands().filter(|it| it.get_name() != "help").collect();
    if inner.is_empty() { vec![command] } else { inner.into_iter().flat_map(leaves).collect() }
}

fn page() -> String {
    let mut cli = Cli::command();
    cli.build();
    let commands = leaves(&cli);
    let shared = shared_groups(&commands);
    let mut page = OPENING.to_owned();
    page.extend(commands.iter().map(|command| section(command, &shared)));
    page += "\n## Shared options\n";
    page.extend(shared.iter().map(|group| format!("\n### {}\n{}", group.title(), table(&group.rows))));
    page
}

#[test]
fn the_command_reference_is_current() {
    if std::env::var_os("ZOO_RENEW").is_some() {
        std::fs::write(PATH, page()).unwrap();
    }
    assert!(std::fs::read_to_string(PATH).unwrap() == page(), "run `ZOO_RENEW=1 cargo test reference`");
}
