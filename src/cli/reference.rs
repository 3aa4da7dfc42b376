//! Keeps `docs/commands.md` equal to what `--help` says. `ZOO_RENEW=1 cargo test reference` rewrites it.

use clap::{Arg, Command, CommandFactory};

use super::Cli;

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md");
const OPENING: &str = "# Commands

This page is generated from `--help`. Every command takes `--json`, which prints its result as JSON, and `--quiet`.
The exit status is 0 for success, 1 for \"checked, and it differs or is damaged\", and 2 for \"could not do it\".
";

fn row(arg: &Arg) -> String {
    let mut help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    if arg.get_action().takes_values() {
        let values: Vec<String> =
            arg.get_possible_values().iter().map(|it| it.get_name().to_owned()).collect();
        if !values.is_empty() {
            help += &format!(" ({})", values.join(", "));
        }
        if let [default] = arg.get_default_values() {
            help += &format!(" [default: {}]", default.to_string_lossy());
        }
    }
    format!("| `{}` | {} |\n", arg.to_string().replace('|', r"\|"), help.replace('|', r"\|"))
}

/// A command's table rows under each heading, in order.
fn groups(command: &Command) -> Vec<(&str, String)> {
    let mut groups: Vec<(&str, String)> = Vec::new();
    let shown = |arg: &&Arg| !arg.is_hide_set() && !arg.is_global_set() && arg.get_id() != "help";
    for arg in command
        .get_positionals()
        .chain(command.get_arguments().filter(|arg| !arg.is_positional()))
        .filter(shown)
    {
        let heading = arg.get_help_heading().unwrap_or_default();
        match groups.iter_mut().find(|group| group.0 == heading) {
            Some(group) => group.1 += &row(arg),
            None => groups.push((heading, row(arg))),
        }
    }
    groups
}

fn leaves(command: &Command) -> Vec<&Command> {
    let inner: Vec<&Command> = command.get_subcommands().filter(|it| it.get_name() != "help").collect();
    if inner.is_empty() { vec![command] } else { inner.into_iter().flat_map(leaves).collect() }
}

fn page() -> String {
    const TABLE: &str = "| Argument | Meaning |\n|---|---|\n";
    let mut cli = Cli::command();
    cli.build();
    let commands = leaves(&cli);
    let all: Vec<(&str, String)> = commands.iter().flat_map(|command| groups(command)).collect();
    // Of the groups with one heading, the commonest is printed once for all that have it.
    let count = |group: &(&str, String)| all.iter().filter(|other| *other == group).count();
    let mut shared: Vec<&(&str, String)> = Vec::new();
    for (heading, _) in all.iter().filter(|group| !group.0.is_empty()) {
        let commonest = all.iter().filter(|group| group.0 == *heading).max_by_key(|group| count(group));
        shared.extend(commonest.filter(|group| count(group) > 1 && !shared.contains(group)));
    }

    let mut page = OPENING.to_owned();
    for command in commands {
        let (mut rows, mut links) = (String::new(), Vec::new());
        for (heading, own) in groups(command) {
            match shared
                .iter()
                .find(|group| group.0 == heading && group.1.lines().all(|line| own.contains(line)))
            {
                Some((_, common)) => {
                    let title = heading.split(" (").next().unwrap_or(heading);
                    links.push(format!(
                        "[{title}](#{})",
                        title.to_lowercase().replace(' ', "-").replace('\'', "")
                    ));
                    rows.extend(own.split_inclusive('\n').filter(|line| !common.contains(line)));
                }
                None => rows += &own,
            }
        }
        let (name, about) =
            (command.get_bin_name().unwrap_or_default(), command.get_about().unwrap_or_default());
        page += &format!("\n## {name}\n\n{about}.\n");
        if !rows.is_empty() {
            page += &format!("\n{TABLE}{rows}");
        }
        if !links.is_empty() {
            page += &format!("\nAlso: {}.\n", links.join(", "));
        }
    }
    page += "\n## Shared options\n";
    for (heading, rows) in shared {
        page += &format!("\n### {}\n\n{TABLE}{rows}", heading.split(" (").next().unwrap_or(heading));
    }
    page
}

#[test]
fn the_command_reference_is_current() {
    if std::env::var_os("ZOO_RENEW").is_some() {
        std::fs::write(PATH, page()).unwrap();
    }
    assert!(std::fs::read_to_string(PATH).unwrap() == page(), "run `ZOO_RENEW=1 cargo test reference`");
}
