//! Reads the generated tokens and their log-probabilities from a reply.
//!
//! | Engine | `logprobs` has | The generated token | Other candidates |
//! |---|---|---|---|
//! | vLLM | a list for each field | in `token_ids`, and as `token_id:7` | as `token_id:7` |
//! | SGLang | the same | in `token_ids`; as text alone in older versions | as text |
//! | llama.cpp | `content`, with an entry for each token | `id` | `id` |
//!
//! Each token is the context of all later ones, so reading stops at the first that is not known for sure.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::spelling::Spellings;
use crate::error::{Error, Result, bail, ensure};

/// Rounding may lift a certain token just above 0.
const LARGEST_LOGPROB: f64 = 1e-3;
/// A text that stands for more tokens, as `�` does, is near some token's value whatever the model.
const MOST_NAMESAKES: usize = 3;
const MOST_CANDIDATES: usize = 20;

/// One generated token.
pub struct Step {
    pub token: u32,
    /// None for a token that llama.cpp took from a draft.
    pub logprob: Option<f64>,
    /// The likeliest tokens at this position.
    pub top: Vec<Candidate>,
}

pub struct Candidate {
    /// It is one of these. None if its text is unknown, or stands for too many.
    pub ids: Vec<u32>,
    pub logprob: f64,
}

#[derive(Deserialize)]
struct Reply {
    choices: Vec<Choice>,
    usage: Option<Usage>,
}

#[derive(Default, Deserialize)]
struct Usage {
    prompt_tokens: Option<usize>,
    completion_tokens: Option<usize>,
}

#[derive(Deserialize)]
struct Choice {
    text: Option<String>,
    logprobs: Option<Logprobs>,
    token_ids: Option<Vec<u32>>,
    prompt_token_ids: Option<Vec<u32>>,
}

#[derive(Deserialize)]
struct Logprobs {
    content: Option<Vec<Entry>>,
    tokens: Option<Vec<String>>,
    token_logprobs: Option<Vec<Option<f64>>>,
    top_logprobs: Option<Vec<Option<TopByText>>>,
}

type TopByText = BTreeMap<String, Option<f64>>;

/// A token, in whichever ways the server names it.
#[derive(Default, Deserialize)]
struct Entry {
    id: Option<u32>,
    #[serde(default)]
    token: String,
    bytes: Option<Vec<u8>>,
    logprob: Option<f64>,
    top_logprobs: Option<Vec<Entry>>,
}

/// The steps up to the first doubtful token, or none if the reply has no log-probabilities.
pub fn read(reply: &Value, prompt: &[u32], spellings: &Spellings) -> Result<Option<Vec<Step>>> {
    let Reply { choices, usage } = Reply::deserialize(reply).map_err(|error| match reply.get("error") {
        Some(error) => Error::new(format!("the server reports an error: {error}")),
        None => Error::new(format!("the reply is malformed: {error}")),
    })?;
    let Ok([choice]) = <[Choice; 1]>::try_from(choices) else {
        bail!("the reply is malformed: it does not have exactly one choice");
    };
    let usage = usage.unwrap_or_default();
    // Some gateways fill the counts with 0.
    let prompt_length = usage.prompt_tokens.filter(|&count| count > 0).unwrap_or(prompt.len());
    ensure!(
        prompt_length == prompt.len() && choice.prompt_token_ids.is_none_or(|ids| ids == prompt),
        "the server changed the prompt: it was sent {} tokens, and ran {prompt_length}", prompt.len();
        "it must take a list of token ids as it is, and add no token or template"
    );
    let Some(logprobs) = choice.logprobs else { return Ok(None) };
    let entries = logprobs.into_entries(choice.token_ids)?;
    if entries.iter().all(|entry| entry.logprob.is_none()) {
        return Ok(None);
    }

    let may_have_gaps = usage.completion_tokens != Some(entries.len());
    // The text says nothing from its first broken character on.
    let mut text = choice.text.as_deref().and_then(|text| text.split('\u{fffd}').next());
    let mut steps = Vec::new();
    for entry in &entries {
        let Some(token) = entry.identify(&mut text, steps.is_empty(), spellings)? else { break };
        if may_have_gaps && entry.follows_gap(token, spellings)? {
            break;
        }
        steps.push(entry.step(token, spellings)?);
    }
    Ok(Some(steps))
}

impl Logprobs {
    fn into_entries(self, ids: Option<Vec<u32>>) -> Result<Vec<Entry>> {
        let values = self.token_logprobs.filter(|values| !values.is_empty());
        let (Some(tokens), Some(values)) = (self.tokens, values) else {
            return Ok(self.content.unwrap_or_default());
        };
        let tops = self.top_logprobs.unwrap_or_default();
        let ids = ids.unwrap_or_default();
        ensure!(
            [values.len(), tops.len(), ids.len()].iter().all(|&count| count == tokens.len() || count == 0),
            "the reply is malformed: its lists of tokens and log-probabilities differ in length"
        );
        let candidate = |(token, logprob)| Entry { token, logprob, ..Entry::default() };
        let mut tops = tops.into_iter().map(|top| Some(top?.into_iter().map(candidate).collect()));
        let mut ids = ids.into_iter();
        let entry = |(token, logprob)| Entry {
            id: ids.next(),
            token,
            bytes: None,
            logprob,
            top_logprobs: tops.next().flatten(),
        };
        Ok(tokens.into_iter().zip(values).map(entry).collect())
    }
}

impl Entry {
    /// The id that the server states, in a field or as the token's text.
    fn stated_id(&self) -> Option<u32> {
        self.id.or_else(|| self.token.strip_prefix("token_id:")?.parse().ok())
    }

    /// The tokens that it may be.
    fn ids(&self, spellings: &Spellings) -> Result<Vec<u32>> {
        self.stated_id().map_or_else(|| spellings.shown_as(&self.token), |id| Ok(vec![id]))
    }

    /// The generated token. `text` is the completion from here on, and settles what the token's own text
    /// does not: SentencePiece shows both `▁the` and `the` as `the`. A part of a character is never settled.
    fn identify(
        &self,
        text: &mut Option<&str>,
        is_first: bool,
        spellings: &Spellings,
    ) -> Result<Option<u32>> {
        if let Some(id) = self.stated_id() {
            return Ok(Some(id));
        }
        let ids = spellings.shown_as(&self.token)?;
        let mut whole = Vec::new();
        for &id in &ids {
            whole.extend(spellings.bytes_of(id)?.and_then(|bytes| Some((id, str::from_utf8(bytes).ok()?))));
        }
        let rest = text.take();
        // The completion's own first space may have been dropped too.
        let is_doubtful = is_first && whole.len() > 1 && !rest.is_some_and(|rest| rest.starts_with(' '));
        let fitting: Vec<_> =
            whole.iter().filter_map(|(id, own)| Some((*id, rest?.strip_prefix(own)?))).collect();
        Ok(match (&fitting[..], &whole[..]) {
            (&[(id, rest)], _) if !is_doubtful => {
                *text = Some(rest);
                Some(id)
            }
            (_, &[(id, _)]) if ids.len() == 1 => Some(id),
            _ => None,
        })
    }

    /// llama.cpp leaves out a token that ends within a character, and adds its bytes to the next entry's.
    fn follows_gap(&self, token: u32, spellings: &Spellings) -> Result<bool> {
        match self.bytes.as_deref() {
            Some(bytes) if !bytes.is_ascii() => Ok(spellings.bytes_of(token)? != Some(bytes)),
            _ => Ok(false),
        }
    }

    fn step(&self, token: u32, spellings: &Spellings) -> Result<Step> {
        let Some(logprob) = self.logprob else {
            bail!("a generated token has no log-probability"; "JSON has no NaN, so the server may have computed one");
        };
        let mut top = Vec::new();
        for entry in self.top_logprobs.iter().flatten().take(MOST_CANDIDATES) {
            let ids = Some(entry.ids(spellings)?).filter(|ids| ids.len() <= MOST_NAMESAKES);
            top.extend(entry.logprob.map(|logprob| Candidate { ids: ids.unwrap_or_default(), logprob }));
        }
        let largest = top.iter().map(|candidate| candidate.logprob).fold(logprob, f64::max);
        ensure!(
            largest <= LARGEST_LOGPROB,
            "the server gives {largest:.2} as a log-probability, and those are never above 0";
            "it may be set to give logits, as by vLLM's `logprobs_mode`"
        );
        // llama.cpp gives a drafted token the probability 1, and no candidates.
        let is_drafted = logprob == 0.0 && self.top_logprobs.as_ref().is_some_and(Vec::is_empty);
        Ok(Step { token, logprob: (!is_drafted).then_some(logprob), top })
    }
}
