//! Chooses among the models that a server lists.

use serde::Deserialize;

use super::http::Endpoint;
use crate::error::{Result, bail, many_of};
use crate::option::SERVER_MODEL;
use crate::verify::Verify;

/// The model that requests name.
#[derive(Default)]
pub struct Served {
    /// None if the server has no list, and the user gave no name.
    pub name: Option<String>,
    /// Such as `vllm`.
    pub engine: Option<String>,
    /// The most tokens that a sequence may have.
    pub context: Option<usize>,
    pub notes: Vec<String>,
}

#[derive(Deserialize)]
struct Card {
    id: String,
    aliases: Option<Vec<String>>,
    owned_by: Option<String>,
    /// Where it was loaded from. vLLM lists one model once for each of its names.
    root: Option<String>,
    /// The base of a LoRA adapter.
    parent: Option<String>,
    max_model_len: Option<usize>,
    meta: Option<Meta>,
}

/// llama.cpp's.
#[derive(Deserialize)]
struct Meta {
    n_ctx: Option<usize>,
}

pub fn choose(endpoint: &Endpoint, options: &Verify) -> Result<Served> {
    let asked = options.server_model.as_deref();
    let list = match endpoint.ask("models", None)? {
        Ok(list) => list,
        // A gateway may pass on the completions route alone.
        Err(refusal) if matches!(refusal.status, 404 | 405 | 501) => {
            return Ok(Served { name: asked.map(Into::into), ..Served::default() });
        }
        Err(refusal) => return Err(refusal.error),
    };
    let cards = match Vec::<Card>::deserialize(&list["data"]) {
        Ok(cards) if cards.is_empty() => bail!("{endpoint} serves no model"),
        Ok(cards) => cards,
        Err(error) => {
            bail!("{endpoint}/models: the reply is malformed: {}", endpoint.quote(&error.to_string()))
        }
    };
    let names = many_of(cards.iter().map(|card| endpoint.quote(&card.id)));
    let mut notes = Vec::new();
    let card = match asked {
        // SGLang and llama.cpp answer to any name, so a mistyped adapter would be the base in silence.
        Some(name) => match named(&cards, name) {
            Some(card) => card,
            None => bail!("{endpoint} serves no model named {name}"; "it has {names}"),
        },
        None => match only_base(&cards).filter(|_| cards.len() == 1 || options.adapters.is_empty()) {
            Some(card) => card,
            None => bail!("{endpoint} serves several models: {names}"; "choose one with {SERVER_MODEL}"),
        },
    };
    if asked.is_none() && cards.iter().any(|card| card.parent.is_some()) {
        notes.push(format!("the server has adapters too, which {SERVER_MODEL} chooses: it lists {names}"));
    }
    let base = cards.iter().find(|base| Some(&base.id) == card.parent.as_ref()).unwrap_or(card);
    let name = match asked {
        // SGLang applies an adapter only under the name `base:adapter`.
        _ if card.parent.is_some() && card.owned_by.as_deref() == Some("sglang") => {
            format!("{}:{}", base.id, card.id)
        }
        Some(name) => name.to_owned(),
        None => card.id.clone(),
    };
    let context = base.max_model_len.or(base.meta.as_ref().and_then(|meta| meta.n_ctx));
    Ok(Served { name: Some(name), engine: card.owned_by.clone(), context, notes })
}

fn named<'a>(cards: &'a [Card], name: &str) -> Option<&'a Card> {
    cards.iter().find(|card| {
        let with_base = card.parent.as_ref().map(|base| format!("{base}:{}", card.id));
        [&card.id].into_iter().chain(card.aliases.iter().flatten()).chain(&with_base).any(|one| one == name)
    })
}

/// The one model that is no adapter, under the first of its names.
fn only_base(cards: &[Card]) -> Option<&Card> {
    let mut bases = cards.iter().filter(|card| card.parent.is_none() || cards.len() == 1);
    let first = bases.next()?;
    bases.all(|other| other.root.is_some() && other.root == first.root).then_some(first)
}
