//! Text to tokens, with the checkpoint's own tokenizer.

use crate::checkpoint::Checkpoint;
use crate::error::{AddContext, Error, Result, bail, ensure};

const FILE: &str = "tokenizer.json";

pub fn has_tokenizer(checkpoint: &Checkpoint) -> bool {
    checkpoint.side_files.contains_key(FILE)
}

/// The ids that transformers' `tokenizer(text)` gives, special tokens included.
pub fn tokenize(checkpoint: &Checkpoint, text: &str) -> Result<Vec<u32>> {
    let ids = Tokenizer::of(checkpoint)?.encode(text, true)?.get_ids().to_vec();
    ensure!(!ids.is_empty(), "the text has no tokens");
    Ok(ids)
}

pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let Some(file) = checkpoint.side_files.get(FILE) else {
            bail!(
                "the model has no {FILE}, so it cannot read text";
                "add that file, which transformers writes with `tokenizer.save_pretrained`"
            );
        };
        let mut tokenizer =
            tokenizers::Tokenizer::from_bytes(file.to_bytes()?).map_err(Error::new).context(FILE)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::new).context(FILE)?;
        Ok(Self(tokenizer))
    }

    /// The ids of a text alone, with no special tokens around it.
    pub fn plain_ids(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode(text, false)?.get_ids().to_vec())
    }

    /// The special tokens that it puts before every text.
    pub fn start_ids(&self) -> Result<Vec<u32>> {
        let probe = self.encode("a", true)?;
        let count = probe.get_special_tokens_mask().iter().take_while(|&&mark| mark == 1).count();
        Ok(probe.get_ids()[..count].to_vec())
    }

    fn encode(&self, text: &str, special: bool) -> Result<tokenizers::Encoding> {
        self.0.encode_fast(text, special).map_err(Error::new).context(FILE)
    }
}
