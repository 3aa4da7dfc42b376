//! Has the server continue the prompts.
//!
//! It samples at temperature 1, from the whole vocabulary and with no penalty. Some engines report the
//! model's log-probabilities, and others those that they sample from: under these settings both are the same.

use serde_json::{Value, json};

use super::http::{Endpoint, Refusal};
use super::models::Served;
use super::prompts::Prompts;
use super::reply::{self, Step};
use super::spelling::Spellings;
use crate::error::{Error, Result, counted, ensure};
use crate::model::split_mix;

/// The most that OpenAI's interface allows.
const CANDIDATES: usize = 5;
/// Every reply is then about as slow, and one that is cut short loses little.
const TOKENS_PER_REQUEST: usize = 32;
/// A prompt is given up after this many requests in a row that add no token. The last asks for only one.
const MOST_MISSES: usize = 6;
/// The mean of fewer errors says too little.
const FEWEST_TOKENS: usize = 64;

/// A prompt, and what the server made of it.
pub struct Sequence {
    pub prompt: Vec<u32>,
    pub steps: Vec<Step>,
}

impl Sequence {
    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.prompt.iter().copied().chain(self.steps.iter().map(|step| step.token))
    }

    /// The steps that have log-probabilities, each with the position of its token.
    pub fn scored(&self) -> impl Iterator<Item = (usize, &Step)> {
        (self.prompt.len()..).zip(&self.steps).filter(|(_, step)| step.logprob.is_some())
    }
}

pub struct Generator<'a> {
    endpoint: &'a Endpoint,
    served: &'a Served,
    spellings: &'a Spellings<'a>,
    /// The number that the last request's seed was made from.
    draw: u64,
    /// Whether the server refused the fields that engines add to OpenAI's.
    is_strict: bool,
    gave_logprobs: bool,
    /// The errors of the requests that were made again.
    pub failures: Vec<Error>,
}

impl<'a> Generator<'a> {
    pub fn new(endpoint: &'a Endpoint, served: &'a Served, spellings: &'a Spellings<'a>, seed: u64) -> Self {
        let draw = split_mix(seed);
        Self {
            endpoint,
            served,
            spellings,
            draw,
            is_strict: false,
            gave_logprobs: false,
            failures: Vec::new(),
        }
    }

    pub fn continue_all(&mut self, prompts: &Prompts) -> Result<Vec<Sequence>> {
        let sequences = prompts.ids.iter().map(|prompt| self.continue_one(prompt, prompts.new_tokens));
        let sequences = sequences.collect::<Result<Vec<_>>>()?;
        let scored = sequences.iter().flat_map(Sequence::scored).count();
        ensure!(
            scored >= FEWEST_TOKENS,
            "{} gave {} that zoo could identify and that had log-probabilities, and a verdict needs {FEWEST_TOKENS}",
            self.endpoint, counted(scored, "token");
            "a server that gives no token ids must have the tokenizer that is in the checkpoint"
        );
        Ok(sequences)
    }

    fn continue_one(&mut self, prompt: &[u32], wanted: usize) -> Result<Sequence> {
        let mut sequence = Sequence { prompt: prompt.to_vec(), steps: Vec::new() };
        let (mut count, mut misses) = (TOKENS_PER_REQUEST, 0);
        while sequence.steps.len() < wanted && misses < MOST_MISSES {
            count = count.min(wanted - sequence.steps.len());
            let so_far: Vec<u32> = sequence.tokens().collect();
            let mut steps = match self.complete(&so_far, count)? {
                Ok(reply) => self.read(&reply, &so_far)?,
                // llama.cpp fails on its own text if that is not UTF-8, as a broken model's often is not.
                Err(Refusal { status: 500, error }) if misses + 1 < MOST_MISSES => {
                    self.failures.push(error);
                    Vec::new()
                }
                Err(refusal) => return Err(refusal.error),
            };
            steps.truncate(count);
            misses = if steps.is_empty() { misses + 1 } else { 0 };
            // Where little of a reply is of use, shorter ones waste less.
            count = (count / 2).max(2 * steps.len()).clamp(1, TOKENS_PER_REQUEST);
            sequence.steps.extend(steps);
        }
        // One reply without any says nothing: llama.cpp has none if it ends within its first character.
        ensure!(
            self.gave_logprobs,
            "{} gives no log-probabilities", self.endpoint;
            "its completions route must honour `logprobs`; some servers need a flag for that, and some gateways drop it"
        );
        Ok(sequence)
    }

    fn complete(&mut self, prompt: &[u32], count: usize) -> Result<Result<Value, Refusal>> {
        self.draw = self.draw.wrapping_add(1);
        match self.endpoint.ask("completions", Some(&self.request(prompt, count)))? {
            Err(Refusal { status: 400 | 422, .. }) if !self.is_strict && !self.gave_logprobs => {
                self.is_strict = true;
                self.complete(prompt, count)
            }
            outcome => Ok(outcome),
        }
    }

    fn request(&self, prompt: &[u32], count: usize) -> Value {
        let mut request = json!({
            "prompt": prompt,
            "max_tokens": count,
            "logprobs": 1,
            "temperature": 1.0,
            "top_p": 1.0,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            // Every engine takes 31 bits.
            "seed": split_mix(self.draw) >> 33,
        });
        if let Some(name) = &self.served.name {
            request["model"] = name.as_str().into();
        }
        if !self.is_strict {
            request["logprobs"] = CANDIDATES.into();
            // Unless they are stated, vLLM takes these from the model's generation_config.json.
            request["top_k"] = (-1).into();
            request["min_p"] = 0.0.into();
            request["repetition_penalty"] = 1.0.into();
            request["ignore_eos"] = true.into();
            request["skip_special_tokens"] = false.into();
            request["return_token_ids"] = true.into();
            request["return_tokens_as_token_ids"] = true.into();
        }
        request
    }

    fn read(&mut self, reply: &Value, prompt: &[u32]) -> Result<Vec<Step>> {
        let steps = reply::read(reply, prompt, self.spellings).map_err(|error| {
            // It may repeat the server's words.
            let quoted = Error::new(self.endpoint.quote(&error.to_string()));
            error
                .way_out()
                .into_iter()
                .fold(quoted, Error::hint)
                .context(format!("{}/completions", self.endpoint))
        })?;
        self.gave_logprobs |= steps.is_some();
        Ok(steps.unwrap_or_default())
    }
}
