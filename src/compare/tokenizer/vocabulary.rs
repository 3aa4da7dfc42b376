//! The tokens, their ids and their merges, from whichever file holds them.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::config::{AddedToken, TokenizerConfig, compare_added};
use super::{Outcome, Sides, bytes, have_same_files, json, of_each, sentencepiece, text};
use crate::checkpoint::Checkpoint;
use crate::error::{AddContext, Error, Result, counted, some_of};

pub const FAST: &str = "tokenizer.json";
const PLAIN: &str = "vocab.json";
const MERGES: &str = "merges.txt";

#[derive(Default)]
struct Vocabulary {
    ids: BTreeMap<String, u64>,
    /// The tokens that are matched in a text before it is cut.
    added: BTreeMap<String, AddedToken>,
    /// The pairs that BPE joins, first to last.
    merges: Option<Vec<(String, String)>>,
    /// By id, where scores decide between tokens.
    scores: Option<Vec<f32>>,
    /// SentencePiece's other settings.
    rules: Option<Vec<u8>>,
}

pub fn is_file(path: &str) -> bool {
    holds_tokens(path) || path == MERGES
}

fn holds_tokens(path: &str) -> bool {
    let is_model = [".model", ".tiktoken"].iter().any(|ending| path.ends_with(ending));
    path == FAST || path == PLAIN || (is_model && !path.contains('/'))
}

/// A side's files of tokens. The first is the one that transformers loads.
fn files(side: &Checkpoint) -> Vec<&str> {
    let mut files =
        Vec::from_iter(side.side_files.keys().map(String::as_str).filter(|path| holds_tokens(path)));
    files.sort_by_key(|path| (*path != FAST, *path != PLAIN));
    files
}

/// A token as its vocabulary writes it.
pub struct Token {
    pub id: u32,
    pub text: String,
    pub is_added: bool,
}

/// The tokens of the file that transformers loads, or none if there is no such file.
pub fn tokens_of(side: &Checkpoint) -> Result<Vec<Token>> {
    let Some(file) = files(side).first().copied() else { return Ok(Vec::new()) };
    let Vocabulary { ids, added, .. } = Vocabulary::read(side, file)?;
    let token = |(text, id): (String, u64)| {
        Some(Token { id: id.try_into().ok()?, is_added: added.contains_key(&text), text })
    };
    Ok(ids.into_iter().filter_map(token).collect())
}

pub fn compare(sides: Sides, configs: &[TokenizerConfig; 2], outcome: &mut Outcome) -> Result<()> {
    let [our_files, their_files] = sides.map(files);
    let (Some(&our_file), Some(&their_file)) = (our_files.first(), their_files.first()) else {
        return Ok(());
    };
    let [mut ours, mut theirs] = of_each(sides, |side| Vocabulary::read(side, files(side)[0]))?;
    ours.complete(&configs[0]);
    theirs.complete(&configs[1]);
    let differences = ours.differences(&theirs);
    let is_same = differences.is_empty();
    outcome.differences.extend(differences);
    if is_same {
        // A class of transformers adds its default special tokens, which only a later save writes down.
        let named: BTreeSet<&String> = configs.iter().flat_map(TokenizerConfig::special_tokens).collect();
        let alone = |one: &Vocabulary, other: &Vocabulary| -> Vec<String> {
            one.added
                .keys()
                .filter(|token| !other.added.contains_key(*token) && !named.contains(token))
                .cloned()
                .collect()
        };
        let alone = [alone(&ours, &theirs), alone(&theirs, &ours)].concat();
        if !alone.is_empty() && ours.rules.is_none() && theirs.rules.is_none() {
            let tokens = some_of(alone.iter().map(|token| format!("{token:?}")));
            outcome.differences.push(format!("only one side matches {tokens} as an added token"));
        }
        outcome.differences.extend(compare_added(&ours.added, &theirs.added));
    }
    if ours.merges.is_some() != theirs.merges.is_some() {
        outcome
            .doubts
            .push(format!("A's {our_file} and B's {their_file} agree in their ids; only one has merges"));
    }

    // Other programs read the other files, so those that both sides have must agree too.
    for &file in our_files.iter().filter(|file| their_files.contains(file)) {
        let is_read = |path: &str| path == file || (file == PLAIN && path == MERGES);
        if [our_file, their_file] != [file; 2] && !have_same_files(sides, is_read)? {
            let [ours, theirs] = of_each(sides, |side| Vocabulary::read(side, file))?;
            outcome
                .differences
                .extend(ours.differences(&theirs).iter().map(|line| format!("{file}: {line}")));
        }
    }
    Ok(())
}

impl Vocabulary {
    fn read(side: &Checkpoint, file: &str) -> Result<Self> {
        let vocabulary = match file {
            FAST => Self::of_fast(&json(side, FAST)?),
            PLAIN => Self::of_plain(&json(side, PLAIN)?, text(side, MERGES)?.as_deref()),
            _ => {
                let bytes = bytes(side, file)?.unwrap_or_default();
                Self::of_tiktoken(&bytes).or_else(|| Self::of_sentencepiece(&bytes))
            }
        };
        vocabulary.ok_or_else(|| Error::damaged("it holds no vocabulary that zoo can read")).context(file)
    }

    fn of_fast(file: &Value) -> Option<Self> {
        let model = &file["model"];
        let mut vocabulary = match &model["vocab"] {
            // Unigram lists each token with its score.
            Value::Array(pairs) => Self {
                ids: numbered(pairs.iter().map(|pair| Some(pair[0].as_str()?.to_owned())))?,
                scores: Some(pairs.iter().map(|pair| Some(pair[1].as_f64()? as f32)).collect::<Option<_>>()?),
                ..Self::default()
            },
            ids => Self::of_plain(ids, None)?,
        };
        if let Some(merges) = model["merges"].as_array() {
            let merge = |merge: &Value| match merge {
                Value::String(line) => split_merge(line),
                pair => Some((pair[0].as_str()?.to_owned(), pair[1].as_str()?.to_owned())),
            };
            vocabulary.merges = Some(merges.iter().map(merge).collect::<Option<_>>()?);
        }
        for token in file["added_tokens"].as_array().into_iter().flatten() {
            let (content, token) = AddedToken::of(token["id"].as_u64()?, token)?;
            vocabulary.add(content, token);
        }
        Some(vocabulary)
    }

    fn of_plain(ids: &Value, merges: Option<&str>) -> Option<Self> {
        let ids = ids.as_object()?.iter().map(|(token, id)| Some((token.clone(), id.as_u64()?)));
        let mut vocabulary = Self { ids: ids.collect::<Option<_>>()?, ..Self::default() };
        if let Some(merges) = merges {
            let lines = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
            vocabulary.merges = Some(lines.map(split_merge).collect::<Option<_>>()?);
        }
        Some(vocabulary)
    }

    /// Each line has a token's bytes in Base64, and its id. The ids are also the order of the merges.
    fn of_tiktoken(bytes: &[u8]) -> Option<Self> {
        let entry = |line: &str| {
            let (token, id) = line.split_once(' ')?;
            let token = BASE64_STANDARD.decode(token).ok()?.into_iter().map(byte_as_char).collect();
            Some((token, id.trim().parse().ok()?))
        };
        let lines = str::from_utf8(bytes).ok()?.lines().filter(|line| !line.is_empty());
        let ids: BTreeMap<String, u64> = lines.map(entry).collect::<Option<_>>()?;
        (!ids.is_empty()).then(|| Self { ids, ..Self::default() })
    }

    fn of_sentencepiece(bytes: &[u8]) -> Option<Self> {
        let model = sentencepiece::parse(bytes)?;
        let ids = numbered(model.pieces.into_iter().map(Some))?;
        Some(Self { ids, scores: Some(model.scores), rules: Some(model.rules), ..Self::default() })
    }

    fn add(&mut self, content: String, token: AddedToken) {
        // An added token that the vocabulary also has must have one id in both.
        match self.ids.get(&content) {
            Some(id) if *id != token.id => self.ids.insert(format!("{content} (as added)"), token.id),
            _ => self.ids.insert(content.clone(), token.id),
        };
        self.added.insert(content, token);
    }

    /// Adds the tokens that only the config has, as transformers does on loading.
    fn complete(&mut self, config: &TokenizerConfig) {
        for (content, token) in &config.added {
            if !self.added.contains_key(content) {
                self.add(content.clone(), token.clone());
            }
        }
        let mut next = self.ids.values().max().map_or(0, |last| last.saturating_add(1));
        for content in config.special_tokens() {
            if let Some(token) = self.added.get_mut(content) {
                token.special = Some(true);
            } else if !self.ids.contains_key(content) {
                self.ids.insert(content.clone(), next);
                next = next.saturating_add(1);
            }
        }
    }

    fn differences(&self, other: &Self) -> Vec<String> {
        let tokens: BTreeSet<&String> = self.ids.keys().chain(other.ids.keys()).collect();
        let moved =
            Vec::from_iter(tokens.into_iter().filter(|token| self.ids.get(*token) != other.ids.get(*token)));
        if !moved.is_empty() {
            let id =
                |side: &Self, token: &String| side.ids.get(token).map_or("absent".into(), u64::to_string);
            let examples = moved
                .iter()
                .map(|token| format!("{token:?} ({} in A, {} in B)", id(self, token), id(other, token)));
            return vec![format!(
                "the ids of {} differ: {}",
                counted(moved.len(), "token"),
                some_of(examples)
            )];
        }
        let mut differences = Vec::new();
        if let Some(index) = first_difference(&self.merges, &other.merges) {
            let [ours, theirs] = [self, other].map(|side| {
                let merge = side.merges.as_ref().and_then(|merges| merges.get(index));
                merge.map_or("absent".into(), |(left, right)| format!("{left:?} + {right:?}"))
            });
            differences.push(format!("merge {index} is {ours} in A, {theirs} in B"));
        }
        // A tokenizer.json made from SentencePiece's file may list more tokens than that.
        let is_scored = |id: &usize| {
            [self, other].iter().all(|side| side.scores.as_ref().is_some_and(|all| *id < all.len()))
        };
        if let Some(id) = first_difference(&self.scores, &other.scores).filter(is_scored) {
            differences.push(format!("token {id} has another score"));
        }
        if first_difference(&self.rules, &other.rules).is_some() {
            differences.push("SentencePiece's normalizer, algorithm or types of tokens differ".into());
        }
        differences
    }
}

/// Where two lists part, if both sides have one.
fn first_difference<T: PartialEq>(ours: &Option<Vec<T>>, theirs: &Option<Vec<T>>) -> Option<usize> {
    let (ours, theirs) = (ours.as_ref()?, theirs.as_ref()?);
    (0..ours.len().max(theirs.len())).find(|&index| ours.get(index) != theirs.get(index))
}

fn numbered(tokens: impl Iterator<Item = Option<String>>) -> Option<BTreeMap<String, u64>> {
    tokens.zip(0..).map(|(token, id)| Some((token?, id))).collect()
}

fn split_merge(line: &str) -> Option<(String, String)> {
    let (left, right) = line.split_once(' ')?;
    Some((left.into(), right.into()))
}

/// How byte-level BPE writes a byte: a visible one as itself, the others as the letters from U+0100 on.
pub fn byte_as_char(byte: u8) -> char {
    let offset = match byte {
        0..=0x20 => u32::from(byte),
        0x7f..=0xa0 => u32::from(byte) - 0x7f + 0x21,
        0xad => 0x43,
        _ => return byte.into(),
    };
    char::from_u32(0x100 + offset).expect("a letter")
}
