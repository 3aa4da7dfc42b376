//! Sorts Megatron's flags out of a command line, so that they may stand anywhere on it.
//!
//! slime's converter takes `${MODEL_ARGS[@]}` in between its own options, and clap wants them after
//! `--`. A *loose* flag is one before `--` that the command does not have. It moves behind `--` if it is
//! known as Megatron's, or stands among such flags and resembles no option of zoo's. Any other stays,
//! so that a mistyped option gets clap's error and suggestion.

use std::ffi::OsString;

use clap::Command;

use crate::megatron::table::{self, SPEC};

/// The subcommands of `zoo convert` that take Megatron's flags.
const COMMANDS: [&str; 2] = ["hf-to-dist", RESHARD];
const RESHARD: &str = "reshard";
const VOCABULARY: &str = "--vocab-size";
/// `zoo verify` has an option of this name too.
const SEED: &str = "--seed";
/// slime's own, which ends some of its lists of flags.
const SLIME_SWITCH: &str = "--allgather-cp";
/// Options of zoo's under Megatron's names. Among other flags they are the run's, and may be repeated.
const SHARED: [&str; 8] = [
    VOCABULARY,
    "--tensor-model-parallel-size",
    "--pipeline-model-parallel-size",
    "--expert-model-parallel-size",
    "--expert-tensor-parallel-size",
    "--decoder-first-pipeline-num-layers",
    "--decoder-last-pipeline-num-layers",
    "--make-vocab-size-divisible-by",
];

/// The words of a command line, with the loose flags and their values behind `--`.
pub fn sort(words: Vec<OsString>, zoo: &Command) -> Vec<OsString> {
    let texts: Vec<String> = words.iter().map(|word| word.to_string_lossy().into()).collect();
    let end = texts.iter().position(|word| word == "--").unwrap_or(texts.len());
    let Some(command) = subcommand(&texts[..end], zoo) else { return words };
    let own = [options_of(zoo), options_of(command), vec!["--help".into()]].concat();
    let is_loose = |flag: &str| !own.iter().any(|option| option == flag);
    // `--fp8` here is a slip for another command of zoo's, though Megatron has a field of that name.
    let is_misplaced = |flag: &str| flag != SEED && is_an_option_anywhere(flag, zoo);
    let is_megatrons = |flag: &str| table::is_megatrons(flag) && !is_misplaced(flag);
    if !texts[..end].iter().filter_map(|word| flag_in(word)).any(|flag| is_loose(flag) && is_megatrons(flag))
    {
        return words;
    }

    let (mut kept, mut moved) = (Vec::new(), Vec::new());
    let mut at = 0;
    while at < end {
        let moves = |flag: &&str| match is_loose(flag) {
            true => is_megatrons(flag) || !(resembles(flag, &own) || is_misplaced(flag)),
            false => SHARED.contains(flag),
        };
        let Some(flag) = flag_in(&texts[at]).filter(moves) else {
            kept.push(words[at].clone());
            at += 1;
            continue;
        };
        let values = if texts[at] == flag { count_values(flag, &texts[at + 1..end]) } else { 0 };
        let group = &words[at..=at + values];
        moved.extend_from_slice(group);
        // A trainer's checkpoint is also read with the run's vocabulary.
        if flag == VOCABULARY && command.get_name() == RESHARD {
            kept.extend_from_slice(group);
        }
        at += group.len();
    }
    let behind = words.into_iter().skip(end + 1);
    kept.into_iter().chain(["--".into()]).chain(moved).chain(behind).collect()
}

/// The command that a line names, if it takes Megatron's flags.
fn subcommand<'a>(words: &[String], zoo: &'a Command) -> Option<&'a Command> {
    let mut names = words.iter().skip(1).filter(|word| !word.starts_with('-'));
    let command = zoo.find_subcommand(names.next()?)?.find_subcommand(names.next()?)?;
    COMMANDS.contains(&command.get_name()).then_some(command)
}

fn options_of(command: &Command) -> Vec<String> {
    let names = |arg: &clap::Arg| {
        let all = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
        all.map(|name| format!("--{name}")).collect::<Vec<_>>()
    };
    command.get_arguments().flat_map(names).collect()
}

/// The flag that a word starts with. A word may hold its value too, or a whole quoted list of flags.
fn flag_in(word: &str) -> Option<&str> {
    word.trim_start()
        .split(|c: char| c == '=' || c.is_whitespace())
        .next()
        .filter(|flag| flag.starts_with("--"))
}

fn is_an_option_anywhere(flag: &str, command: &Command) -> bool {
    options_of(command).iter().any(|option| option == flag)
        || command.get_subcommands().any(|below| is_an_option_anywhere(flag, below))
}

/// Whether a flag is one of the options with a slip of the hand in it, or cut short.
fn resembles(flag: &str, options: &[String]) -> bool {
    let slips = if flag.len() > "--force".len() { 2 } else { 1 };
    options.iter().any(|option| option.starts_with(flag) || strsim::osa_distance(flag, option) <= slips)
}

/// How many of the words that follow a flag are its values, and not SRC, DST or an option.
fn count_values(flag: &str, following: &[String]) -> usize {
    let is_option =
        |word: &String| word.strip_prefix('-').is_some_and(|rest| !rest.starts_with(char::is_numeric));
    let words = &following[..following.iter().position(is_option).unwrap_or(following.len())];
    // Unquoted, a list such as `[0, 1, 1]` arrives in pieces.
    let is_piece = |word: &&String| word.chars().all(|c| c.is_ascii_digit() || "[](),*+".contains(c));
    let first = match flag {
        _ if flag == SLIME_SWITCH || table::is_switch(flag) => {
            return words
                .iter()
                .take(1)
                .filter(|word| ["false", "true"].contains(&&*word.to_lowercase()))
                .count();
        }
        SPEC if words.first().is_some_and(|word| word != "local") => 2,
        _ => 1,
    };
    words.len().min(first) + words.iter().skip(first).take_while(is_piece).count()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::Cli;

    fn sorted(line: &str) -> String {
        let words = format!("zoo convert {line}").split(' ').map(OsString::from).collect();
        sort(words, &Cli::command())[2..].join(" ".as_ref()).into_string().unwrap()
    }

    #[test]
    fn loose_flags_move_with_their_values_and_nothing_else() {
        for (line, expected) in [
            ("hf-to-dist --swiglu --num-layers 2 a b -f", "hf-to-dist a b -f -- --swiglu --num-layers 2"),
            ("hf-to-dist a --spec m f b -- --seed 1", "hf-to-dist a b -- --spec m f --seed 1"),
            ("hf-to-dist --moe-layer-freq [0, 1] a b", "hf-to-dist a b -- --moe-layer-freq [0, 1]"),
            ("hf-to-dist --of-a-fork -1 --save b --swiglu", "hf-to-dist --save b -- --of-a-fork -1 --swiglu"),
            ("hf-to-dist a b --vocab-size=9 --swiglu", "hf-to-dist a b -- --vocab-size=9 --swiglu"),
            ("reshard a b --vocab-size 9 --swiglu", "reshard a b --vocab-size 9 -- --vocab-size 9 --swiglu"),
            ("hf-to-dist --swiglu --dryrun --int4 --forc", "hf-to-dist --dryrun --int4 --forc -- --swiglu"),
            (
                "hf-to-dist --seed 1 --moe-permute-fusion a b",
                "hf-to-dist a b -- --seed 1 --moe-permute-fusion",
            ),
            ("hf-to-dist --swiglu --allgather-cp a b", "hf-to-dist a b -- --swiglu --allgather-cp"),
        ] {
            assert_eq!(sorted(line), expected);
        }
        for line in ["hf-to-dist a b --vocab-size 9 --whatever", "dist-to-hf a b --swiglu"] {
            assert_eq!(sorted(line), line);
        }
    }
}
