//! The parallel sizes at which Megatron can hold a model, and what each rank then holds.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::config::Config;
use crate::error::Result;
use crate::mapping::{Family, Parallelism, Role, Section, Setting, Stored};
use crate::ops::open::Mapped;
use crate::tensor::DType;

const LARGEST_SIZE: usize = 1024;
/// Every size divides where a mapping marks no axis.
const MOST_TRIED: usize = 48;
/// The GPUs of one node, beyond which TP is rarely used.
const USUAL_TP: usize = 8;

#[derive(Serialize)]
pub struct Sizing {
    /// For `pp`, the sizes that give even stages.
    pub valid_sizes: BTreeMap<&'static str, Vec<usize>>,
    /// The largest PP, with uneven stages.
    pub layers: usize,
    pub per_rank: Vec<Share>,
}

/// The weights of the fullest rank, without gradients or optimizer state.
#[derive(Serialize)]
pub struct Share {
    pub tp: usize,
    pub pp: usize,
    pub ep: usize,
    pub etp: usize,
    pub bytes: usize,
}

struct Sizer<'a> {
    family: &'a Family,
    config: &'a Config,
    setting: Setting,
    stored: BTreeMap<String, Stored>,
}

impl Sizer<'_> {
    /// The elements on the fullest rank; an error where the sizes do not fit.
    fn fullest(&self, sizes: Parallelism) -> Result<usize> {
        let mut stages = vec![0usize; sizes.pp];
        for (key, stored) in &self.stored {
            let elements = stored.elements_per_rank(key, &sizes)?;
            for index in 0..stored.stack().map_or(1, |layer| layer.count) {
                let stage = &mut stages[stored.stage(index, &sizes)?];
                *stage = stage.saturating_add(elements);
            }
        }
        self.family
            .expand(self.config, &Setting { parallelism: sizes, ..self.setting.clone() })?
            .admissible()?;
        Ok(stages.into_iter().max().unwrap_or(0))
    }
}

impl Sizing {
    /// None if the family has no Megatron layout.
    pub fn of(
        mapped: &Mapped,
        config: &Config,
        dtype: DType,
        given: Option<Parallelism>,
    ) -> Result<Option<Self>> {
        let Mapped { family, setting, .. } = mapped;
        let trainers = family.trainers();
        let Some(&target) = trainers.iter().find(|it| **it == setting.target).or(trainers.first()) else {
            return Ok(None);
        };
        let setting = Setting { target, layer_keys: None, ..setting.clone() };
        let mut layout = family.expand(config, &setting)?;
        if !setting.vision {
            layout = layout.without(Section::Vision);
        }
        let sizer = Sizer { family, config, setting, stored: layout.stored()? };

        let (one, layers) = (Parallelism::default(), layout.pipeline_layers());
        let mut distinct: Vec<(&String, &Stored)> = Vec::new();
        for entry in &sizer.stored {
            if distinct.iter().all(|known| known.1.axes != entry.1.axes) {
                distinct.push(entry);
            }
        }
        let valid = |with: &dyn Fn(usize) -> Parallelism| -> Vec<usize> {
            // Most sizes fail this, which is much quicker than expanding the mapping again.
            let divides = |size: &usize| {
                distinct.iter().all(|(key, it)| it.elements_per_rank(key, &with(*size)).is_ok())
            };
            (1..=LARGEST_SIZE)
                .filter(divides)
                .take(MOST_TRIED)
                .filter(|size| sizer.fullest(with(*size)).is_ok())
                .collect()
        };
        let mut valid_sizes = BTreeMap::from([
            ("tp", valid(&|tp| Parallelism { tp, ..one })),
            ("pp", (1..=layers).filter(|pp| layers.is_multiple_of(*pp)).collect()),
        ]);
        let has_experts = layout.rules.iter().any(|rule| rule.role == Role::Expert);
        valid_sizes.insert("ep", if has_experts { valid(&|ep| Parallelism { ep, ..one }) } else { vec![1] });
        if has_experts {
            valid_sizes.insert("etp", valid(&|etp| Parallelism { etp, ..one }));
        }

        let by_tp =
            valid_sizes["tp"].iter().filter(|tp| **tp <= USUAL_TP).map(|&tp| Parallelism { tp, ..one });
        let by_ep = valid_sizes["ep"].iter().filter(|ep| **ep > 1).map(|&ep| Parallelism { ep, ..one });
        let share = |sizes: Parallelism| {
            let Parallelism { tp, pp, ep, etp, .. } = sizes;
            Ok(Share { tp, pp, ep, etp, bytes: sizer.fullest(sizes)?.saturating_mul(dtype.size()) })
        };
        let shown: Vec<Parallelism> = given.map_or_else(|| by_tp.chain(by_ep).collect(), |given| vec![given]);
        let per_rank = shown.into_iter().map(share).collect::<Result<_>>()?;
        Ok(Some(Self { valid_sizes, layers, per_rank }))
    }
}
