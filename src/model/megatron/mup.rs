//! What `--use-mup` changes in a forward pass.

use super::Reader;
use super::beside_mamba::BESIDE_MAMBA;
use super::positions::head_size;
use crate::error::Result;
use crate::mapping::Head;
use crate::model::layer::beside_mamba::Factors;
use crate::model::multipliers::Multipliers;

impl Reader<'_> {
    pub(super) fn multipliers(&self) -> Result<Multipliers> {
        let args = self.args;
        if args.is_set(BESIDE_MAMBA)? {
            args.allow("use_mup", &[false.into()])?;
            return Factors(args).of_ends(self.source.head);
        }
        let or = |key, usual| args.positive(key).map(|value| value.unwrap_or(usual));
        let residual = or("zoo_residual_multiplier", 1.0)?;
        if !args.is_set("use_mup")? {
            return Ok(Multipliers { residual, ..Multipliers::NONE });
        }
        let power = args.number("mup_attn_scale_power")?.unwrap_or(1.0);
        let scores = or("mup_base_head_dim", 1.0)?.sqrt() / (head_size(args)? as f64).powf(power);
        // Left at 1, the factor on the logits undoes the growth in width.
        let (logits, hidden) = (or("mup_output_mult", 1.0)?, self.hidden as f64);
        let logits = if logits == 1.0 { or("mup_base_hidden_size", hidden)? / hidden } else { logits };
        if self.source.head.is_scores() && logits != 1.0 {
            let note = "a run multiplies the scores by mup_output_mult too, and the forward pass does not";
            self.notes.borrow_mut().insert(note);
        }
        Ok(Multipliers {
            embedding: or("mup_embedding_mult", 1.0)?,
            scores: Some(or("softmax_scale", scores)?),
            residual,
            logits: if self.source.head == Head::Vocabulary { logits } else { 1.0 },
        })
    }
}
