//! The tokenizer that was saved with an adapter, which goes with the rows that it trained.

use crate::checkpoint::Tensors;
use crate::config::{LONGEST_JSON, parse_json};
use crate::error::{AddContext, Result, ensure};

/// Any one of these holds a whole vocabulary.
const VOCABULARIES: [&str; 4] = ["tokenizer.json", "tokenizer.model", "tiktoken.model", "vocab.json"];
/// The other files that hold tokens. All must come from one tokenizer.
const SUPPLEMENTS: [&str; 3] = ["merges.txt", "added_tokens.json", "special_tokens_map.json"];
const CONFIG: &str = "tokenizer_config.json";
const PROCESSORS_TEMPLATE: &str = "chat_template.json";

fn holds_tokens(path: &str) -> bool {
    VOCABULARIES.contains(&path) || SUPPLEMENTS.contains(&path)
}

fn is_template(path: &str) -> bool {
    path.starts_with("chat_template.") || path.starts_with("additional_chat_templates/")
}

/// Whether a path in an adapter's folder is part of its tokenizer: tokens, config, code or chat template.
pub fn is_tokenizer_file(path: &str) -> bool {
    holds_tokens(path) || is_template(path) || path.starts_with("tokeniz") && !path.contains('/')
}

/// Whether the files make a tokenizer.
pub fn is_in(files: &Tensors) -> bool {
    VOCABULARIES.iter().any(|name| files.contains_key(*name))
}

/// Puts a tokenizer in the place of that among `side_files`, and its chat template if it has one.
pub fn replace(side_files: &mut Tensors, tokenizer: &Tensors) -> Result<()> {
    let has_template = has_template(tokenizer).context(CONFIG)?;
    // A processor ignores `tokenizer_config.json`, so only another file replaces its `chat_template.json`.
    let has_template_file = tokenizer.keys().any(|path| path.starts_with("chat_template."));
    let is_replaced = |path: &str| match path {
        PROCESSORS_TEMPLATE => has_template_file,
        _ => holds_tokens(path) || has_template && is_template(path),
    };
    side_files.retain(|path, _| !is_replaced(path));
    side_files.extend(tokenizer.clone());
    Ok(())
}

/// A template in `tokenizer_config.json` counts too: the base's `chat_template.jinja` would override it.
fn has_template(tokenizer: &Tensors) -> Result<bool> {
    if tokenizer.keys().any(|path| is_template(path)) {
        return Ok(true);
    }
    let Some(config) = tokenizer.get(CONFIG) else { return Ok(false) };
    ensure!(config.bytes() as u64 <= LONGEST_JSON, "it is larger than the limit of {LONGEST_JSON} bytes");
    Ok(!parse_json(&config.to_bytes()?)?["chat_template"].is_null())
}
