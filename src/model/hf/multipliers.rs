//! The constant factors that config.json states.

use serde_json::json;

use super::ConfigView;
use crate::error::Result;
use crate::mapping::Head;
use crate::model::layer::beside_mamba::Factors;
use crate::model::multipliers::Multipliers;

const FACTORS: [&str; 3] = ["embedding_multiplier", "residual_multiplier", "logits_scaling"];
const SCORES: &str = "attention_multiplier";

impl ConfigView<'_> {
    /// Other families use these keys otherwise, so they are refused where the conventions do not name them.
    pub(super) fn multipliers(&self, head: Head) -> Result<Multipliers> {
        let settings = &self.settings;
        if self.conventions.beside_mamba {
            return Factors(settings).of_ends(head);
        }
        if !self.conventions.multipliers {
            settings.allow(SCORES, &[json!(false)])?;
            FACTORS.iter().try_for_each(|key| settings.allow(key, &[json!(1)]))?;
            return Ok(Multipliers::NONE);
        }
        let [embedding, residual, divisor] = FACTORS.map(|key| settings.positive(key));
        Ok(Multipliers {
            embedding: embedding?.unwrap_or(1.0),
            scores: Some(settings.positive(SCORES)?.unwrap_or(1.0)),
            residual: residual?.unwrap_or(1.0),
            logits: divisor?.filter(|_| head == Head::Vocabulary).map_or(1.0, f64::recip),
        })
    }
}
